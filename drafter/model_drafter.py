"""Drafts with a small model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.core.validation import check_int
from specstep.drafter.base import Drafter
from specstep.models.engine import BoundedCache, ModelEngine
from specstep.sampler import TorchSampler

Proceed: TypeAlias = Callable[[list[LlmRequest], list[float]], Sequence[bool]]


@dataclass(slots=True)
class _Sequence:
    """A request's tokens as the draft is fed them: 0 stands for any that it does not have."""

    request: LlmRequest
    tokens: list[int] = field(default_factory=list)

    def follow(self, vocab_size: int) -> None:
        tokens = self.request.tokens
        del self.tokens[len(tokens) :]
        self.tokens += [token if token < vocab_size else 0 for token in tokens[len(self.tokens) :]]


@dataclass(slots=True)
class Draft:
    """One request's drafts in one round."""

    request: LlmRequest
    start: int
    limit: int
    tokens: list[int] | Tensor = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether no further draft fits or could be kept."""
        tokens = self.tokens
        has_ended = isinstance(tokens, list) and tokens[-1] in self.request.end_token_ids
        return has_ended or len(tokens) == self.limit

    @property
    def is_pending(self) -> bool:
        """Whether the request is yet to have these drafts verified."""
        request = self.request
        return request.draft_tokens is self.tokens and len(request.tokens) == self.start


class ModelDrafter(Drafter):
    """Runs a draft model for a few tokens, and hands them and their logits to the request.

    The draft shares only token ids and logits with the target, so its shape is its own.
    `py_draft_logits` is a view of a buffer that the next step reuses.

    Args:
        draft_engine: The draft model, with the target's token ids. Its output layer may be padded
            to another width.
        sampler: The sampler that will verify the drafts. If it is a `TorchSampler` with
            `enable_mixed_sampler` on, drafts are drawn and their logits kept. Otherwise they are
            the draft's likeliest tokens.
        max_draft_len: The most drafts a step.
    """

    def __init__(self, draft_engine: ModelEngine, sampler: Any, max_draft_len: int) -> None:
        self.draft_engine = draft_engine
        self.sampler = sampler
        self.max_draft_len = check_int("max_draft_len", max_draft_len)
        self._cache = draft_engine if isinstance(draft_engine, BoundedCache) else None
        self._sequences: dict[int, _Sequence] = {}
        self._last_drafts: dict[int, Draft] = {}
        self._logits_buffer = torch.empty(0, 0, 0)

    @property
    def engines(self) -> list[ModelEngine]:
        """The draft model."""
        return [self.draft_engine]

    @property
    def return_generation_logits(self) -> bool:
        """Whether the draft engine is asked for its logits."""
        return isinstance(self.sampler, TorchSampler) and self.sampler.enable_mixed_sampler

    def prepare_draft_tokens(
        self, scheduled: ScheduledRequests, *, proceed: Proceed | None = None
    ) -> None:
        """Sets `py_draft_tokens` and `py_draft_logits` on each generation request.

        Args:
            scheduled: The step's requests. A prompt is fed to the draft model only once it has
                its first token, so that the draft never delays that token.
            proceed: Called after each pass with the requests that ran and each one's top
                probability; says which go on. Every token drawn is kept, so any answer is exact.
        """
        for request in scheduled.generation_requests:
            self._roll_back(request)
            request.clear_drafts()
        drafts = [draft for r in scheduled.generation_requests if (draft := self._begin(r))]
        if drafts:
            # Longest first, so that those still drafting are the first rows of each buffer.
            drafts.sort(key=lambda draft: -draft.limit)
            self._run(drafts, proceed)

    def free(self, request_id: int) -> None:
        """Drops a request from the draft's cache."""
        self._sequences.pop(request_id, None)
        self._last_drafts.pop(request_id, None)
        self.draft_engine.free(request_id)

    def _roll_back(self, request: LlmRequest) -> None:
        """Forgets the drafts that the request did not keep, or all of an id's earlier request."""
        sequence = self._sequences.get(request.request_id)
        if sequence is not None and sequence.request is not request:
            self.free(request.request_id)
        if last := self._last_drafts.pop(request.request_id, None):
            num_valid = last.start + request.num_kept_of(last.tokens)
            self.draft_engine.truncate(request.request_id, min(num_valid, len(request.tokens) - 1))

    def _begin(self, request: LlmRequest) -> Draft | None:
        length = len(request.tokens)
        # The last draft is never fed, so it needs no room in the draft's own context.
        draft_limit = self.draft_engine.max_seq_len + 1
        target_limit = getattr(self.sampler, "max_seq_len", draft_limit)
        limit = min(self.max_draft_len, request.room_for_drafts(target_limit), draft_limit - length)
        if limit <= 0 or request.is_finished:
            return None
        sequence = self._sequences.setdefault(request.request_id, _Sequence(request))
        sequence.follow(self.draft_engine.vocab_size)
        draft = Draft(request, length, limit)
        if self._cache and not self._cache.reserve(self._feed(draft), limit - 1):
            return None
        return draft

    def _feed(self, draft: Draft) -> Feed:
        request = draft.request
        return Feed(
            request.request_id,
            self._sequences[request.request_id].tokens,
            draft.start,
            draft.tokens,
            return_generation_logits=self.return_generation_logits,
            cache_salt=request.cache_salt,
        )

    def _run(self, drafts: list[Draft], proceed: Proceed | None) -> None:
        keep_logits, max_steps = self.return_generation_logits, drafts[0].limit
        active = list(range(len(drafts)))
        for step in range(max_steps):
            requests = [drafts[row].request for row in active]
            logits = self._fit(self._forward([self._feed(drafts[row]) for row in active]))
            if step == 0:
                tokens = logits.new_empty(len(drafts), max_steps, dtype=torch.int64)
                kept_logits = self._buffer_for(logits, max_steps) if keep_logits else None

            rows = slice(len(active)) if active[-1] == len(active) - 1 else active
            new_tokens, confidence = self._choose(requests, logits, tokens[rows, :step])
            tokens[rows, step] = new_tokens
            if kept_logits is not None:
                kept_logits[rows, step] = logits
            for row in active:
                so_far = tokens[row, : step + 1]
                drafts[row].tokens = so_far.tolist() if so_far.is_cpu else so_far

            go_on = proceed(requests, confidence.tolist()) if proceed else [True] * len(active)
            active = [
                row
                for row, wanted in zip(active, go_on, strict=True)
                if wanted and not drafts[row].is_complete
            ]
            if not active:
                break

        for row, draft in enumerate(drafts):
            draft.request.draft_tokens = draft.tokens
            if kept_logits is not None:
                draft.request.py_draft_logits = kept_logits[row, : len(draft.tokens)]
            self._last_drafts[draft.request.request_id] = draft

    def _forward(self, feeds: list[Feed]) -> Tensor:
        out = self.draft_engine.forward(feeds)
        needs_logits = self.return_generation_logits
        if not isinstance(out, Tensor):
            given = type(out).__name__
        elif out.dim() in ((2,) if needs_logits else (1, 2)) and len(out) == len(feeds):
            return out
        else:
            given = f"a tensor of shape {list(out.shape)}"
        wanted = "generation logits" if needs_logits else "logits or token ids"
        raise SpecstepError(
            f"the draft engine was asked for {wanted} for {len(feeds)} rows, but returned {given}"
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
        self, requests: list[LlmRequest], logits: Tensor, earlier: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns `[n]` next drafts, and the `[n]` top probabilities of their rows."""
        if logits.dim() == 2 and isinstance(self.sampler, TorchSampler):
            drawn = self.return_generation_logits
            sample = self.sampler.sample_drafts(requests, logits, earlier, drawn=drawn)
            return sample.tokens, sample.confidence
        tokens = logits.argmax(-1) if logits.dim() == 2 else logits
        return tokens, torch.ones_like(tokens, dtype=torch.float32)

    def _buffer_for(self, logits: Tensor, steps: int) -> Tensor:
        """Returns the `[requests, steps, vocab]` buffer, which is replaced only to grow."""
        buffer = self._logits_buffer
        is_alike = buffer.dtype == logits.dtype and buffer.shape[2] == logits.shape[1]
        if len(buffer) < len(logits) or buffer.shape[1] < steps or not is_alike:
            shape = (max(len(buffer), len(logits)), max(buffer.shape[1], steps), logits.shape[1])
            self._logits_buffer = logits.new_empty(shape)
        for draft in self._last_drafts.values():
            if draft.is_pending and draft.request.py_draft_logits is not None:
                draft.request.py_draft_logits = draft.request.py_draft_logits.clone()
        return self._logits_buffer
