"""The sampler that a step loop drives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import PassOutput
from specstep.core.step_views import LastStep
from specstep.core.token_hash import extend_hash
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.models.engine import logits_of
from specstep.ops.sampling import select_sampling_kernels
from specstep.ops.sampling.interface import (
    Drafts,
    DraftSample,
    Entry,
    Flag,
    Rule,
    SamplingKernels,
    Table,
    ids_on,
)
from specstep.ranks.communicator import Communicator, as_communicator
from specstep.sampler.batch import Batch, lay_out
from specstep.sampler.candidates import Candidates, Fork, find_candidates
from specstep.sampler.checks import check_rows, check_tensor
from specstep.sampler.guard import RankGuard
from specstep.sampler.logprobs import score_outputs, score_prompt, to_host
from specstep.sampler.plan import RULES, RequestPlan, Verification
from specstep.sampler.randomness import (
    DEFAULT_SEED,
    GlobalGenerator,
    check_seed,
    draw_key,
    unused_key,
)
from specstep.sampler.state import Outcome, SampleState, TargetProbs, Verified


class TorchSampler:
    """Draws drafts and verifies them, so that the output is distributed as the target's alone.

    Args:
        args: Its settings.
        communicator: The ranks that run this sampler in lockstep: a `torch.distributed` group, an
            mpi4py communicator, or an object with specstep's `Communicator` calls. Making the
            sampler and every step are then collective calls, in which the ranks compare results
            and adopt rank 0's.
        strict_ranks: Raises `RankError` instead when the ranks disagree.

    Attributes:
        vocab_size: The width of the target's logits, once a step has shown it.
        ranks: `communicator` as a `Communicator`.
    """

    @dataclass(frozen=True, kw_only=True)
    class Args:
        """A sampler's settings.

        Attributes:
            max_seq_len: A request ends with `"length"` at this many tokens.
            max_draft_len: The most drafts that an executor gives a request.
            max_num_sequences: The most requests that an executor runs at once.
            max_beam_width: Only 1.
            enable_mixed_sampler: Whether a model drafter draws its drafts and keeps their logits,
                rather than taking its likeliest tokens.
            random_seed: The global generator's seed, which must be the same on every rank.
            verification: `"rejection"`, `"block"` or `"coupled"`. `None` is rejection and `"auto"`
                is block, but both are coupled for requests with a seed.
        """

        max_seq_len: int
        max_draft_len: int = MAX_DRAFT_LEN
        max_num_sequences: int = 64
        max_beam_width: int = 1
        enable_mixed_sampler: bool = True
        random_seed: int = DEFAULT_SEED
        verification: Verification = None

        def __post_init__(self) -> None:
            check_int("max_seq_len", self.max_seq_len, low=1)
            check_int("max_draft_len", self.max_draft_len)
            check_int("max_num_sequences", self.max_num_sequences, low=1)
            if self.max_beam_width != 1:
                raise bad_value("max_beam_width", self.max_beam_width, "1")
            check_choice("enable_mixed_sampler", self.enable_mixed_sampler, (False, True))
            check_seed("random_seed", self.random_seed)
            check_choice("verification", self.verification, RULES)

    def __init__(
        self, args: Args, communicator: Communicator | Any = None, *, strict_ranks: bool = False
    ) -> None:
        self.args = args
        self.communicator = communicator
        self.vocab_size: int | None = None
        self._generator = GlobalGenerator(int(args.random_seed))
        ranks = self.ranks = as_communicator(communicator)
        self.guard = RankGuard(ranks, self._generator, strict_ranks) if ranks.size > 1 else None
        self._plans: WeakKeyDictionary[LlmRequest, RequestPlan] = WeakKeyDictionary()
        self._kernels: dict[torch.device, SamplingKernels] = {}
        self._draft_table: tuple[list[Entry], Table] | None = None
        # Coupled requests without a seed must meet their drafts' noise again when verified.
        self._round_key: Tensor | None = None
        self._round_streams: dict[RequestPlan, int] = {}

    @property
    def enable_mixed_sampler(self) -> bool:
        """See `Args`."""
        return self.args.enable_mixed_sampler

    @property
    def max_seq_len(self) -> int:
        """See `Args`."""
        return self.args.max_seq_len

    @property
    def rank_mismatches(self) -> int:
        """The times that the ranks have disagreed."""
        return self.guard.mismatches if self.guard else 0

    def get_generator(self, device: torch.device | str) -> torch.Generator:
        """Returns the generator of all draws without a seed, made on `device` at first use."""
        return self._generator.on(torch.device(device))

    def set_global_seed(self, seed: int) -> None:
        """Starts the global generator again from `seed`."""
        self._generator.reseed(check_seed("seed", seed))
        self._end_round()

    def sample_drafts(
        self,
        requests: Sequence[LlmRequest],
        logits: Tensor,
        drafts: Tensor,
        *,
        drawn: bool = True,
        agree: bool = True,
        candidates: list[Candidates] | None = None,
    ) -> DraftSample:
        """Chooses each request's next draft under all its options, without waiting for the device.

        Args:
            requests: At least one.
            logits: `[requests, vocab]` raw draft logits. Not changed.
            drafts: `[requests, j]` int64 on the same device: the drafts so far in this step.
            drawn: Whether to draw, after which `py_draft_logits` must hold these rows, or to take
                the likeliest token, after which it must be `None`.
            agree: Makes this a collective call that gives every rank rank 0's result, and waits.
                Only a draft model that is split over the ranks needs that.
            candidates: From `rank_drafts`. Agreeing makes them rank 0's too, in place.

        Returns:
            The tokens, and each row's largest probability (at temperature 1 if greedy). A row
            with NaN or without a token gives token 0 and confidence 0, and costs only the draft.
        """
        if not requests:
            raise bad_value("requests", requests, "a list of at least one request")
        logits = check_rows("logits", logits, len(requests))
        device = logits.device
        drafts = check_tensor("drafts", drafts, (len(requests), "j"), device).long()
        step = drafts.shape[1]
        plans = [self.plan_of(request) for request in requests]
        if editing := [row for row, plan in enumerate(plans) if plan.edits(requests[row])]:
            logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for row in editing:
                plans[row].edit(requests[row], logits[row : row + 1], drafts[row], step)

        key, streams = (
            self._noise(plans, device) if drawn else (unused_key(device), [0] * len(plans))
        )
        entries = [
            plan.entry(row, streams[row], requests[row].token_hash)
            for row, plan in enumerate(plans)
        ]
        if not drawn:
            entries = [entry._replace(rule=Rule.GREEDY) for entry in entries]
        table = self._pack_drafts(entries, device)
        drew = self.kernels_on(device).draw(logits, table, key, drafts)
        if self.guard and agree:
            drew = self.guard.agree_on_draws(requests, drew, candidates or [])
        if drawn:
            tokens = drew.tokens.tolist() if drew.tokens.is_cpu else drew.tokens.unbind()
            for request, token in zip(requests, tokens, strict=True):
                request.draft = request.draft._replace(drawn=(*request.draft.drawn[:step], token))
        return drew

    def rank_drafts(self, forks: Sequence[Fork], logits: Tensor, count: int) -> list[Candidates]:
        """Finds the best side drafts at places in trees, under all options. It waits for a GPU.

        Under coupled noise they are the best of `log q + G`, and otherwise the likeliest.

        Args:
            forks: At least one.
            logits: `[rows, vocab]` raw draft logits. Not changed.
            count: The most tokens for each fork.
        """
        logits = check_rows("logits", logits)
        device, plans = logits.device, [self.plan_of(fork.request) for fork in forks]
        pairs = list(zip(forks, plans, strict=True))
        if editing := [(fork, plan) for fork, plan in pairs if plan.edits(fork.request)]:
            logits = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for (request, path, row), plan in editing:
                plan.edit(request, logits[row : row + 1], ids_on(device, path), len(path))
        key, streams = 0, [plan.own_stream for plan in plans]
        if self.args.verification == "coupled":
            round_key, streams = self._noise(plans, device)
            key = int(round_key)
        entries = [
            plan.entry(row, stream, extend_hash(request.token_hash, path))
            for ((request, path, row), plan), stream in zip(pairs, streams, strict=True)
        ]
        return find_candidates(self.kernels_on(device), logits, entries, key, count)

    def agree_on_drafts(self, scheduled_requests: ScheduledRequests) -> None:
        """Cuts a chain that would pass `max_seq_len`, and gives every rank rank 0's drafts."""
        for request in scheduled_requests.generation_requests:
            draft, room = request.draft, self.max_seq_len - len(request.tokens)
            if len(draft.tokens) > room > 0 and draft.parents is None:
                logits = None if draft.logits is None else draft.logits[: room - 1]
                request.draft = draft._replace(tokens=draft.tokens[: room - 1], logits=logits)
        if self.guard:
            self.guard.agree_on_drafts(scheduled_requests)

    def sample_async(
        self,
        scheduled_requests: ScheduledRequests,
        model_outputs: PassOutput | Tensor | Mapping[str, Any],
    ) -> SampleState:
        """Starts verifying a step's drafts and drawing its new tokens, and sets `py_target_probs`.

        Only a grammar or a logits processor makes it wait for the device, to see the drafts.

        Args:
            scheduled_requests: The step's requests, with their drafts.
            model_outputs: What the engine has returned, or a mapping with its `"logits"`. They are
                `[rows, vocab]`, with `num_logits` rows for each request in turn; surplus rows are
                ignored. They are not changed, but are copied for `py_target_probs`, unless a
                `PassOutput` hands them over for good.
        """
        logits, is_owned = _read_outputs(model_outputs)
        state = SampleState(scheduled_requests, scheduled_requests.all_requests())
        if not state.requests:
            return state
        batch, prompts = lay_out(state.requests, scheduled_requests.proposal, logits, self.plan_of)
        raw_logits = batch.raw_logits
        kernels = self.kernels_on(raw_logits.device)
        self.vocab_size = raw_logits.shape[1]
        state.verified = self._verify(batch, is_owned) if batch.slots else None
        for slot in batch.slots:
            assert state.verified
            if slot.path:
                break
            request, first_row = slot.request, slot.first_row
            probs = TargetProbs(kernels, state.verified.logits, slot.rows, slot.plan.filters)
            request.py_target_probs = state.target_probs[request] = probs
            if request.return_generation_logits:
                rows = slice(first_row, first_row + 1 + len(slot.draft.tokens))
                state.generation_logits[request] = raw_logits[rows].clone()
        for request, first_row in prompts:
            state.prompts[request] = score_prompt(kernels, raw_logits, request, first_row)
        if raw_logits.is_cuda:
            state.event = torch.cuda.current_stream(raw_logits.device).record_event()
        return state

    def update_requests(self, state: SampleState) -> None:
        """Waits for a step's result, and applies it to each of its requests."""
        self._outcomes(state)
        for request in state.requests:
            self.process_draft_tokens(request, state)

    def process_draft_tokens(self, request: LlmRequest, state: SampleState) -> int:
        """Applies one request's result, once, and returns the number of its drafts accepted.

        Tokens are appended up to the first stop. A request that has ended is left as it is.
        """
        if request not in state.index_of:
            raise ValueError("request must be one of those that state was sampled for")
        if request not in state.num_accepted:
            outcome = self._outcomes(state)[state.index_of[request]]
            is_live = not request.is_finished
            state.num_accepted[request] = self._apply(request, outcome, state) if is_live else 0
            if request.is_finished:
                self._plans.pop(request, None)
                if request in state.target_probs:
                    state.target_probs[request].release_batch()
        return state.num_accepted[request]

    def _outcomes(self, state: SampleState) -> list[Outcome]:
        """The step's one wait for the device."""
        if state.outcomes is None:
            state.outcomes = state.read_outcomes()
            if self.guard:
                state.outcomes = self.guard.agree_on_outcomes(state.requests, state.outcomes)
        return state.outcomes

    def _apply(self, request: LlmRequest, outcome: Outcome, state: SampleState) -> int:
        if start := outcome.prompt_start:
            # By position, since a chunk runs again after preemption.
            scored = request.py_result.prompt_logprobs
            scored.extend([None] * (start - len(scored)))
            scored[start : start + len(outcome.prompt_logprobs)] = outcome.prompt_logprobs
        if outcome.tokens:
            kept = request.add_step(
                outcome.tokens, self.max_seq_len, outcome.logprobs, outcome.side_path
            )
            if (logits := state.generation_logits.get(request)) is not None:
                request.py_result.append_generation_logits(logits[outcome.rows[:kept]])
        else:
            request.last = LastStep()
        if outcome.error is not None:
            request.finish("error", outcome.error)
        return request.py_num_accepted_draft_tokens

    def _verify(self, batch: Batch, is_owned: bool) -> Verified:
        kernels = self.kernels_on(batch.raw_logits.device)
        plans = [slot.plan for slot in batch.slots]
        key, streams = self.draw_noise(plans, batch.raw_logits.device)
        entries, drafts = batch.pack(streams)

        def keeps(index: int, logits: Tensor, count: int) -> bool:
            entry, q = entries[index], drafts.logits[index]
            entry = entry._replace(num_drafts=count, flags=entry.flags | Flag.NO_BONUS)
            first = Drafts(drafts.tokens, count, [q if q is None else q[:count]], drafts.dtype)
            table = Table.pack([entry], logits.device)
            [(_, kept, *tokens)] = kernels.verify(logits, table, key, first).tolist()
            request = batch.slots[index].request
            return kept == count and not request.ends_with(tokens[:count], self.max_seq_len)

        logits = batch.edited_logits(is_owned, keeps)
        result = kernels.verify(logits, Table.pack(entries, logits.device), key, drafts)
        is_scored = any(plan.params.logprobs is not None for plan in plans)
        logprobs = score_outputs(kernels, batch, logits, result[:, 2:]) if is_scored else {}
        return Verified(batch.slots, logits, result, to_host(result), logprobs)

    def plan_of(self, request: LlmRequest) -> RequestPlan:
        """Returns a request's options in the kernels' terms."""
        plan = self._plans.get(request)
        if plan is None or plan.params is not request.sampling_params:
            plan = self._plans[request] = RequestPlan(request, self.args.verification)
        return plan

    def kernels_on(self, device: torch.device) -> SamplingKernels:
        """Returns the kernels that it uses on a device."""
        if device not in self._kernels:
            self._kernels[device] = select_sampling_kernels(device)
        return self._kernels[device]

    def draw_noise(
        self, plans: list[RequestPlan], device: torch.device
    ) -> tuple[Tensor, list[int]]:
        """Returns the `[1]` key of a verification and each request's stream, and ends the round."""
        noise = self._noise(plans, device)
        self._end_round()
        return noise

    def _noise(self, plans: list[RequestPlan], device: torch.device) -> tuple[Tensor, list[int]]:
        """Returns a call's key, and each request's stream.

        Only the requests that use the key are numbered, so the others have no effect on them.
        """
        keyed = [plan for plan in plans if plan.needs_key]
        if not keyed:
            return unused_key(device), [plan.own_stream for plan in plans]
        generator = self._generator.on(device)
        if self._round_key is None or self.args.verification != "coupled":
            self._round_key, self._round_streams = draw_key(generator, device), {}
        streams = self._round_streams
        for plan in keyed:
            streams.setdefault(plan, len(streams))
        return self._round_key, [streams.get(plan, plan.own_stream) for plan in plans]

    def _end_round(self) -> None:
        self._round_key, self._round_streams = None, {}

    def _pack_drafts(self, entries: list[Entry], device: torch.device) -> Table:
        """Reuses the table from one draft to the next, which saves a copy to the device."""
        last = self._draft_table
        if last is None or last[0] != entries or last[1].words.device != device:
            last = self._draft_table = (entries, Table.pack(entries, device))
        return last[1]


def _read_outputs(outputs: Any) -> tuple[Any, bool]:
    """Returns the logits, and whether they are handed over for good."""
    if isinstance(outputs, PassOutput | Tensor):
        return logits_of(outputs), isinstance(outputs, PassOutput)
    if not isinstance(outputs, Mapping) or "logits" not in outputs:
        raise bad_value("model_outputs", outputs, 'logits, or a mapping with "logits"')
    return outputs["logits"], False
