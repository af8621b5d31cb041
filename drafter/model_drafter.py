"""Drafts with a small model."""

import math
from collections.abc import Sequence
from itertools import accumulate, compress, count
from typing import Any, cast

import torch
from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.core.processors import may_have_state
from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import Cost, Draft, PassOutput
from specstep.core.tree import Path, check_tree_size
from specstep.core.validation import check_int
from specstep.drafter.base import Drafter
from specstep.drafter.copier import Copier
from specstep.drafter.fed_sequence import FedSequence
from specstep.drafter.forest import Forest
from specstep.drafter.head_watch import HeadWatch
from specstep.drafter.lookahead import Lookahead
from specstep.drafter.pass_cost import PassCost
from specstep.drafter.slot_drafter import SlotDrafter
from specstep.drafter.tree import add_side_drafts
from specstep.drafter.weighing import Scales
from specstep.models.engine import BoundedCache, ModelEngine, logits_of
from specstep.models.native_engine import NativeEngine
from specstep.models.slot_model import WholeModel
from specstep.sampler import SampleState, TorchSampler
from specstep.sampler.candidates import Candidates
from specstep.sampler.logprobs import to_host


class ModelDrafter(Drafter):
    """Runs a draft model for a few tokens, and hands them and their logits to the request.

    The draft shares only token ids and logits with the target, so its shape is its own.
    `py_draft_logits` is a view of a buffer that the next step reuses.

    Args:
        draft_engine: The draft model, with the target's token ids. Its output layer may be padded
            to another width. Or a head from `load_engine`, which needs `observe` to be called.
        sampler: The sampler that will verify the drafts. If it is a `TorchSampler` with
            `enable_mixed_sampler` on, drafts are drawn and their logits kept. Otherwise they are
            the draft's likeliest tokens.
        max_draft_len: The most drafts in a row.
        max_total_draft_tokens: A larger number, up to 64, makes a tree of that many drafts, which
            needs a `TorchSampler` and a target that `runs_side_drafts`. A budget takes it as a cap.

    Attributes:
        lookahead: Guesses the drafts, if the engine `has_spare_rows` to try them in.
    """

    weighs_each_draft = True

    def __init__(
        self,
        draft_engine: ModelEngine,
        sampler: Any,
        max_draft_len: int,
        max_total_draft_tokens: int | None = None,
    ) -> None:
        self.draft_engine, self.engines = draft_engine, [draft_engine]
        self.sampler = sampler
        self.max_draft_len = check_int("max_draft_len", max_draft_len)
        self.max_total_draft_tokens = check_tree_size(max_total_draft_tokens, max_draft_len)
        self.makes_trees = isinstance(sampler, TorchSampler)
        if max_total_draft_tokens and not self.makes_trees:
            raise ValueError("max_total_draft_tokens needs a TorchSampler to verify the tree")
        self.drafts_in_one_pass = getattr(draft_engine, "drafts_in_one_pass", False)
        self.lookahead = Copier() if getattr(draft_engine, "has_spare_rows", False) else None
        self._cache = draft_engine if isinstance(draft_engine, BoundedCache) else None
        has_ranks = isinstance(sampler, TorchSampler) and sampler.guard is not None
        self._may_be_split = has_ranks and getattr(draft_engine, "is_split", True)
        self._watch = None
        if hasattr(draft_engine, "observe"):
            head: Any = draft_engine
            self.hidden_layers = head.hidden_layers
            self.max_draft_len = min(self.max_draft_len, head.max_draft_len)
            self._watch = HeadWatch(head, is_quiet=has_ranks and sampler.ranks.rank > 0)
        self._sequences: dict[int, FedSequence] = {}
        self._logits_buffer = torch.empty(0, 0, 0)
        self._in_buffer: list[int] = []

    @property
    def return_generation_logits(self) -> bool:
        """Whether the draft engine is asked for its logits."""
        return isinstance(self.sampler, TorchSampler) and self.sampler.enable_mixed_sampler

    def prepare_draft_tokens(self, scheduled: ScheduledRequests) -> None:
        """Sets `py_draft_tokens` and `py_draft_logits` on each generation request.

        A prompt is fed to the draft model only once it has its first token, so that the draft
        never delays that token. Every token drawn is kept, so stopping early is exact.
        """
        scheduled.stopwatch.lap()
        scheduled.propose({})
        unread = {request: self._roll_back(request) for request in scheduled.generation_requests}
        if sequences := list(filter(None, map(self._begin, unread))):
            # Longest first, so that those still drafting are the first rows of each buffer.
            sequences.sort(key=lambda sequence: -sequence.limit)
            # A pass that catches up says little of the usual ones, but prices the next catch-up.
            first_rows = sum(n if (n := unread[each.request]) > 2 else 1 for each in sequences)
            scheduled.propose(self._run(sequences, scheduled, first_rows))
        scheduled.stopwatch.lap()

    def observe(
        self, scheduled: ScheduledRequests, outputs: PassOutput, state: SampleState
    ) -> None:
        """Shows a head the target's pass."""
        if self._watch:
            self._watch.observe(scheduled, outputs)
            for request in scheduled.context_requests:  # Its id may be in use again.
                self._sequences.pop(request.request_id, None)

    def free(self, request_id: int) -> None:
        """Drops a request from the draft's cache."""
        self._sequences.pop(request_id, None)
        self.draft_engine.free(request_id)
        if self.lookahead:
            self.lookahead.free(request_id)

    def in_slots(self, sampler: TorchSampler) -> SlotDrafter | None:
        """See `Drafter.in_slots`. A subclass may draft another way."""
        engine: Any = self.draft_engine
        if type(self) is not ModelDrafter or self.sampler is not sampler:
            return None
        model = engine.in_slots() if self._watch and hasattr(engine, "in_slots") else None
        if type(engine) is NativeEngine and engine.recorder:
            model = WholeModel(engine)
        options = (self.return_generation_logits, self.max_total_draft_tokens)
        return model and SlotDrafter(self.max_draft_len, model, *options, watch=self._watch)

    def guess_cost(self, target: Cost) -> PassCost | None:
        """Guesses a pass's time from the model's size, if the engine tells it."""
        return PassCost.of(self.draft_engine) or super().guess_cost(target)

    def is_on_trial(self) -> bool:
        """A head is, until there are enough drafts to tell whether it reads the wrong layers."""
        return self._watch is not None and self._watch.needs_drafts

    def count_unread(self, request: LlmRequest) -> int:
        """Counts the request's tokens that the model has not cached."""
        if self._watch:
            return 1
        sequence = self._sequences.get(request.request_id)
        if sequence is None:  # It may have run in slots.
            return len(request.tokens) - self.draft_engine.num_cached(request.request_id)
        return len(request.tokens) - (sequence.count_valid() if sequence.request is request else 0)

    def _roll_back(self, request: LlmRequest) -> int:
        """Forgets refused drafts, or all of an id's earlier request. Returns `count_unread`."""
        unread = self.count_unread(request)
        if sequence := self._sequences.get(request.request_id):
            if sequence.request is request:
                self.draft_engine.truncate(request.request_id, len(request.tokens) - unread)
            else:
                self.free(request.request_id)
        return unread

    def _begin(self, request: LlmRequest) -> FedSequence | None:
        length, engine = len(request.tokens), self.draft_engine
        # The last draft is never fed, so it needs no room in the draft's own context.
        draft_limit = engine.max_seq_len + 1
        target_limit = getattr(self.sampler, "max_seq_len", draft_limit)
        limit = min(self.max_draft_len, request.room_for_drafts(target_limit), draft_limit - length)
        if limit <= 0 or request.is_finished:
            return None
        sequence = self._sequences.setdefault(request.request_id, FedSequence(request))
        tokens, vocab_size = sequence.tokens, engine.vocab_size
        del tokens[length:]
        tokens += [token if token < vocab_size else 0 for token in request.tokens[len(tokens) :]]
        sequence.drafts, sequence.limit, sequence.num_disputes = [], limit, request.num_disputes
        fits = self._cache is None or self._cache.reserve(self._feed(sequence), limit - 1)
        return sequence if fits else None

    def _feed(self, sequence: FedSequence) -> Feed:
        return Feed(
            sequence.request.request_id,
            sequence.tokens,
            len(sequence.tokens),
            sequence.drafts,
            return_generation_logits=self.return_generation_logits,
            cache_salt=sequence.request.cache_salt,
        )

    def _plant(self, sequences: list[FedSequence], scheduled: ScheduledRequests) -> Forest | None:
        """Returns the step's trees, unless its drafts are chains that nobody weighs."""
        sizes = [self._tree_size(sequence.request) for sequence in sequences]
        prices = scheduled.prices
        if not (prices or any(sizes)):
            return None
        scales = prices and Scales(prices, len(sequences), self.drafts_in_one_pass)
        depths = {sequence.request: sequence.limit for sequence in sequences}
        return Forest(depths, sizes, scales, getattr(self.draft_engine, "runs_side_drafts", False))

    def _tree_size(self, request: LlmRequest) -> int:
        size = self.max_total_draft_tokens if request.share.size is None else request.share.size
        return 0 if not size or may_have_state(request.sampling_params.logits_processor) else size

    def _run(
        self, sequences: list[FedSequence], scheduled: ScheduledRequests, first_rows: int
    ) -> dict[LlmRequest, Draft]:
        first, ahead = sequences[0], None
        forest = self._plant(sequences, scheduled)
        branching = forest if forest and forest.branches else None
        # A skipped pass would change a fixed tree, and a seeded text must not depend on the batch.
        if self.lookahead and len(sequences) == 1 and not (forest and forest.has_fixed_tree):
            ahead = Lookahead(self.draft_engine, self.lookahead, first.request)
        # A split model's passes must have the same shape on every rank, so the ranks compare each
        # draw. For one that may not be split, padding every feed to the most it could hold will do.
        is_split = getattr(self.draft_engine, "is_split", False)
        agree = self._may_be_split and bool(is_split or scheduled.prices or ahead)
        is_padded = self._may_be_split and not agree
        active, is_fed = list(range(len(sequences))), True
        for step in range(first.limit):
            fed = [r for r, s in enumerate(sequences) if step < s.limit] if is_padded else active
            if not fed:
                break
            sides: list[list[Path] | None] = [None] * len(fed)
            if branching and step and is_fed:
                sides = [branching.side_drafts(row, row in active, is_padded) for row in fed]
            if ahead:
                logits = ahead.forward(self._feed(first), first.limit - 1 - step, sides[0])
            else:
                logits = self._forward([sequences[r] for r in fed], step, sides, bool(branching))
            if not active:
                continue
            logits, num_rows, found = self._fit(logits), logits.shape[0], list[Candidates]()
            starts = [0, *accumulate(1 + len(side or ()) for side in sides)]
            if is_padded:
                starts = [starts[row] for row in active]
            if branching:
                places = zip(active, starts, strict=False)
                forks = [f for r, at in places for f in branching.forks(r, sequences[r].drafts, at)]
                found = self.sampler.rank_drafts(forks, logits, branching.width) if forks else []
            if num_rows > len(active):
                logits = logits[:1] if ahead else logits[starts[: len(active)]]
            if step == 0:
                tokens = logits.new_empty((len(sequences), 0), dtype=torch.int64)
                buffer = None if ahead else self._buffer_for(logits, sequences)
            if buffer is not None:
                buffer[_as_index(active), step] = logits

            requests = [sequences[row].request for row in active]
            new_tokens, confidence = self._choose(requests, logits, tokens, agree, found)
            tokens = torch.cat((tokens, new_tokens.view(-1, 1)), dim=1)
            is_seen = bool(tokens.is_cpu or branching)
            chains: dict[int, Any] = dict(
                zip(active, tokens.tolist() if is_seen else tokens, strict=True)
            )
            for row, own in chains.items():
                sequences[row].drafts = own

            go_on = [not sequences[row].is_complete for row in active]
            if forest:
                forest.grow(chains, confidence.tolist(), found)
                is_timed = is_fed and not (step and self.drafts_in_one_pass)
                scheduled.stopwatch.lap(is_timed * (num_rows if step else first_rows))
                is_fed = not (ahead and ahead.has_logits_after(int(first.drafts[-1])))
                takes_pass = is_fed and not self.drafts_in_one_pass
                go_on = list(map(min, go_on, forest.go_on(active, takes_pass, is_fed)))
            if not all(go_on):
                active = list(compress(active, go_on))
                tokens = tokens[_as_index(list(compress(count(), go_on)))] if active else tokens

        drafts = {}
        for row, sequence in enumerate(sequences):
            own, request = sequence.drafts, sequence.request
            sequence.logits = None if buffer is None else buffer[row, : len(own)]
            kept = ahead.finish() if ahead else sequence.logits
            kept = self._fit(kept) if kept is not None and self.return_generation_logits else None
            drafts[request] = Draft(own[:], kept, drawn=request.draft.drawn)
        if not is_seen:
            unseen = [cast(Tensor, sequence.drafts) for sequence in sequences]
            copies = to_host(torch.cat(unseen)).split(list(map(len, unseen)))
            for sequence, own in zip(sequences, copies, strict=True):
                sequence.drafts = own
        return forest.finish(drafts) if forest else drafts

    def _forward(
        self,
        sequences: list[FedSequence],
        step: int,
        sides: Sequence[list[Path] | None],
        branches: bool,
    ) -> Tensor:
        feeds, needs_logits = list(map(self._feed, sequences)), self.return_generation_logits
        needs_logits, rows = needs_logits or branches, 0
        for feed, side in zip(feeds, sides, strict=True):
            if len(feed.drafts) < step:
                feed.drafts = [*feed.drafts, *[0] * (step - len(feed.drafts))]
            if side is not None:
                add_side_drafts(feed, side)
            feed.return_generation_logits = needs_logits
            rows += feed.num_logits
        out = logits_of(self.draft_engine.forward(feeds))
        if not isinstance(out, Tensor):
            given = type(out).__name__
        elif out.dim() in ((2,) if needs_logits else (1, 2)) and len(out) == rows:
            return out
        else:
            given = f"a tensor of shape {list(out.shape)}"
        wanted = "generation logits" if needs_logits else "logits or token ids"
        raise SpecstepError(
            f"the draft engine was asked for {wanted} for {rows} rows, but returned {given}"
        )

    def _fit(self, logits: Tensor) -> Tensor:
        """Cuts or pads logits to the target's width, and replaces token ids that it lacks."""
        width = getattr(self.sampler, "vocab_size", None)
        if width is None or logits.shape[1:] == (width,):
            return logits
        if logits.dim() == 1:
            return logits.where(logits < width, 0)
        return torch.nn.functional.pad(logits, (0, width - logits.shape[1]), value=-math.inf)

    def _choose(
        self,
        requests: list[LlmRequest],
        logits: Tensor,
        earlier: Tensor,
        agree: bool,
        found: list[Candidates],
    ) -> tuple[Tensor, Tensor]:
        """Returns `[n]` next drafts, and the `[n]` top probabilities of their rows."""
        if logits.dim() == 2 and isinstance(self.sampler, TorchSampler):
            drawn = self.return_generation_logits
            return self.sampler.sample_drafts(
                requests, logits, earlier, drawn=drawn, agree=agree, candidates=found
            )
        tokens = logits.argmax(-1) if logits.dim() == 2 else logits
        return tokens, torch.ones_like(tokens, dtype=torch.float32)

    def _buffer_for(self, logits: Tensor, sequences: list[FedSequence]) -> Tensor | None:
        """Returns the `[requests, steps, vocab]` buffer, which is replaced only to grow."""
        if not self.return_generation_logits:
            return None
        buffer, steps = self._logits_buffer, sequences[0].limit
        is_alike = buffer.dtype == logits.dtype and buffer.shape[2] == logits.shape[1]
        if len(buffer) < len(logits) or buffer.shape[1] < steps or not is_alike:
            shape = (max(len(buffer), len(logits)), max(buffer.shape[1], steps), logits.shape[1])
            with torch.inference_mode(False):  # Later steps write to it, in any mode.
                self._logits_buffer = logits.new_empty(shape)
        # A loop may draft for others before it verifies.
        for sequence in filter(None, map(self._sequences.get, self._in_buffer)):
            draft = sequence.request.draft
            if draft.logits is not None and draft.logits is sequence.logits:
                sequence.request.draft = draft._replace(logits=draft.logits.clone())
        self._in_buffer = [sequence.request.request_id for sequence in sequences]
        return self._logits_buffer


def _as_index(rows: list[int]) -> slice | list[int]:
    """Spells the first rows as a slice, which a GPU needs no copy of."""
    return slice(len(rows)) if rows[-1] == len(rows) - 1 else rows
