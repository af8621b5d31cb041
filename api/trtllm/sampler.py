"""`TorchSampler` behind TensorRT-LLM's `Sampler` interface."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.ops.sampling.interface import to_device
from specstep.sampler import TorchSampler
from specstep.sampler.state import SampleState as OwnState
from specstep.trtllm.mirror import BEAM, catch_up, library

logger = logging.getLogger("specstep")


@dataclass
class TrtllmSampleState:
    """A step in flight. `device` and `host` are `None`, so the overlap scheduler must be off."""

    scheduled_requests: Any
    requests: list[Any]
    mirrors: list[LlmRequest | None] = field(repr=False)
    own: OwnState = field(repr=False)
    sampler_event: torch.cuda.Event | None = None
    device: None = None
    host: None = None


class TrtllmSampler:
    """Verifies the drafts of TensorRT-LLM's `LlmRequest` objects, and appends their tokens.

    A request that cannot be sampled ends as `CANCELLED`, with the cause logged; the rest go on.

    Args:
        sampler: Does the work. Its `max_seq_len` is the executor's.
        set_target_probs: Whether sampled requests with drafts get `py_target_probs`, as from
            TensorRT-LLM's sampler. Nothing here reads them, so `False` saves time.
    """

    SampleState = TrtllmSampleState

    def __init__(self, sampler: TorchSampler, *, set_target_probs: bool = True) -> None:
        self.sampler = sampler
        self._set_target_probs = set_target_probs
        self._finish_reason = library("bindings.executor").FinishReason
        self._complete = library("bindings").LlmRequestState.GENERATION_COMPLETE
        # By slot, because a sampler is never told that a request was cancelled.
        self._mirrors: dict[int, LlmRequest] = {}

    def sample_async(
        self,
        scheduled_requests: Any,
        model_outputs: Mapping[str, Any],
        num_context_logits_prefix_sum: Sequence[int] | None = None,
        resource_manager: Any = None,
    ) -> TrtllmSampleState:
        """Starts a step on `model_outputs["logits"]`, without waiting for the device."""
        contexts = list(scheduled_requests.context_requests)
        requests = [*contexts, *scheduled_requests.generation_requests]
        ends = num_context_logits_prefix_sum or range(len(contexts) + 1)
        mirrors, rows, end = [], list[int](), 0
        for index, request in enumerate(requests):
            is_context = index < len(contexts)
            drafts = [] if is_context else request.py_draft_tokens or []
            end = ends[index + 1] if is_context else end + 1 + len(drafts)
            mirrors.append(mirror := self._mirror(request, drafts))
            if mirror:
                first = end - 1 - len(drafts)
                rows += range(first, first + mirror.num_logits)

        scheduled = ScheduledRequests(generation_requests=list(filter(None, mirrors)))
        logits = _take_rows(model_outputs["logits"], rows)
        own = self.sampler.sample_async(scheduled, {"logits": logits})
        for request, mirror in zip(requests, mirrors, strict=True):
            request.py_target_probs = self._target_probs(mirror) if mirror else None
        return TrtllmSampleState(scheduled_requests, requests, mirrors, own, own.event)

    def update_requests(self, state: TrtllmSampleState, resource_manager: Any = None) -> None:
        """Waits for a step, and gives its tokens to each request that is past its prompt."""
        num_contexts = len(state.scheduled_requests.context_requests)
        for index, (request, mirror) in enumerate(zip(state.requests, state.mirrors, strict=True)):
            is_mid_prompt = index < num_contexts and request.context_remaining_length != 0
            if request.state == self._complete or is_mid_prompt:
                continue
            num_accepted = self._apply(request, mirror, state.own) if mirror else 0
            if request.state != self._complete and (not mirror or mirror.error):
                request.finish_by(self._finish_reason.CANCELLED, BEAM)
            has_drafts = index >= num_contexts and bool(request.py_draft_tokens)
            allocated = request.py_draft_pages_allocated if has_drafts else 0
            request.py_num_accepted_draft_tokens = num_accepted
            request.py_rewind_len = allocated - num_accepted
            request.py_decoding_iter += 1

    def setup_sampler_step(self, scheduled_requests: Any) -> None:
        """Does nothing."""

    def get_cache_indirection(self) -> None:
        """There is none without beam search."""

    def is_generation_model(self) -> bool:
        """Always true."""
        return True

    def should_provide_draft_probs(self, request: Any) -> bool:
        """Always true."""
        return True

    @staticmethod
    def beam_width(scheduled_requests: Iterable[Any]) -> int:
        """Always 1."""
        return 1

    def _mirror(self, request: Any, drafts: list[int]) -> LlmRequest | None:
        slot = request.py_seq_slot
        try:
            mirror = self._mirrors[slot] = catch_up(self._mirrors.get(slot), request)
        except ValueError as error:
            logger.error("request %s cannot be sampled: %s", request.py_request_id, error)
            return None
        are_drawn = drafts and not getattr(request, "py_draft_use_greedy_sampling", False)
        logits = request.py_draft_logits if are_drawn else None
        # Tokens past the last row of logits are padding for a CUDA graph, and were never drawn.
        mirror.py_draft_tokens = drafts if logits is None else drafts[: len(logits)]
        mirror.py_draft_logits = None if logits is None else logits[: len(drafts)]
        return mirror

    def _target_probs(self, mirror: LlmRequest) -> Tensor | None:
        is_sampled = mirror.py_draft_tokens and not mirror.sampling_params.is_greedy
        return mirror.py_target_probs if is_sampled and self._set_target_probs else None

    def _apply(self, request: Any, mirror: LlmRequest, state: OwnState) -> int:
        start, num_scored = len(mirror.tokens), len(mirror.py_result.logprobs)
        num_accepted = self.sampler.process_draft_tokens(mirror, state)
        if mirror.error:
            logger.error("request %s failed: %s", request.py_request_id, mirror.error)
        count = 0
        while start + count < len(mirror.tokens) and request.state != self._complete:
            request.add_new_token(mirror.tokens[start + count], BEAM)
            count += 1
            if (reason := self._stop_reason(request, mirror, start + count)) is not None:
                request.finish_by(reason, BEAM)
        if scored := mirror.py_result.logprobs[num_scored : num_scored + count]:
            logprob = library("executor.result").Logprob
            entries = [{t: logprob(v.logprob, v.rank) for t, v in row.items()} for row in scored]
            request.py_result.append_log_probs([entries])
        return min(num_accepted, count)

    def _stop_reason(self, request: Any, mirror: LlmRequest, length: int) -> Any:
        """Says why the request ends after the mirror's first `length` tokens, if it does."""
        if length == len(mirror.tokens) and mirror.finish_reason in ("stop", "length"):
            reasons = self._finish_reason
            return reasons.END_ID if mirror.finish_reason == "stop" else reasons.LENGTH
        for word in _stop_words(request):
            if mirror.tokens[max(length - len(word), 0) : length] == word:
                return self._finish_reason.STOP_WORDS
        return None


def _stop_words(request: Any) -> list[list[int]]:
    """Unpacks `[flat ids, end offsets padded with -1]`."""
    ids, ends = request.py_stop_words_list or ([], [])
    return [ids[start:end] for start, end in pairwise([0, *ends]) if end > start >= 0]


def _take_rows(logits: Tensor, rows: list[int]) -> Tensor:
    """Picks rising rows, with no copy when they are the first ones."""
    if not rows or rows[-1] == len(rows) - 1:
        return logits
    return logits[to_device(torch.tensor(rows), logits.device)]
