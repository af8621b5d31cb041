"""`TorchSampler` behind TensorRT-LLM's `Sampler` interface."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.results import TokenLogprobs
from specstep.core.scheduled import ScheduledRequests
from specstep.core.validation import bad_value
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
    runtime_draft_len: None = None
    draft_history_update: None = None


class TrtllmSampler:
    """Verifies the drafts of TensorRT-LLM's `LlmRequest` objects, and appends their tokens.

    A request that cannot be sampled ends as `CANCELLED`, with the cause logged; the rest go on.

    Args:
        sampler: Does the work. Its `max_seq_len` is the executor's.
    """

    SampleState = TrtllmSampleState

    def __init__(self, sampler: TorchSampler) -> None:
        self.sampler = sampler
        self._finish_reason = library("bindings.executor").FinishReason
        self._complete = library("bindings").LlmRequestState.GENERATION_COMPLETE
        self._mirrors: dict[int, LlmRequest] = {}

    def validate_request(self, request: Any) -> None:
        """Raises a `ValueError` that names an option that cannot be followed."""
        _refuse_unsupported(request)
        catch_up(None, request)

    def release_request(self, request: Any) -> None:
        """Forgets a request that the executor has ended."""
        self._mirrors.pop(request.py_request_id, None)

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
            num_drafts = len(request.py_draft_tokens or ()) if index >= num_contexts else 0
            num_real = request.py_draft_tokens_effective_len
            request.py_num_draft_tokens_verified = (
                num_drafts if num_real is None else min(num_real, num_drafts)
            )
            request.py_num_accepted_draft_tokens = num_accepted
            request.py_rewind_len = num_drafts - num_accepted
            request.py_decoding_iter += 1
            if request.state == self._complete:
                self.release_request(request)

    def sample_in_graph(self, model_outputs: Any, sample_type: Any) -> None:
        """Does nothing: `sample_async` does all the work."""

    def setup_sampler_step(self, scheduled_requests: Any) -> None:
        """Does nothing."""

    def get_cache_indirection(self) -> None:
        """There is none without beam search."""

    def is_generation_model(self) -> bool:
        """Always true."""
        return True

    @staticmethod
    def beam_width(scheduled_requests: Iterable[Any]) -> int:
        """The first request's, or 0 without any."""
        return next((request.py_beam_width for request in scheduled_requests), 0)

    def _mirror(self, request: Any, drafts: list[int]) -> LlmRequest | None:
        known = self._mirrors.get(request.py_request_id)
        try:
            _refuse_unsupported(request)
            mirror = self._mirrors[request.py_request_id] = catch_up(known, request)
        except ValueError as error:
            logger.error("request %s cannot be sampled: %s", request.py_request_id, error)
            return None
        mirror.py_draft_tokens = drafts
        return mirror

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
            rows = zip(mirror.tokens[start:], scored, strict=False)
            request.py_result.append_log_probs([[_logprobs(request, *row) for row in rows]])
        return min(num_accepted, count)

    def _stop_reason(self, request: Any, mirror: LlmRequest, length: int) -> Any:
        """Says why the request ends after the mirror's first `length` tokens, if it does."""
        if length == len(mirror.tokens) and mirror.finish_reason in ("stop", "length"):
            reasons = self._finish_reason
            return reasons.END_ID if mirror.finish_reason == "stop" else reasons.LENGTH
        for word in request.py_stop_words_list or ():
            if word and mirror.tokens[max(length - len(word), 0) : length] == list(word):
                return self._finish_reason.STOP_WORDS
        return None


def _refuse_unsupported(request: Any) -> None:
    if request.py_beam_width != 1:
        raise bad_value("beam_width", request.py_beam_width, "1")
    if (decay := request.sampling_config.top_p_decay) not in (None, 1):
        raise bad_value("top_p_decay", decay, "unset or 1")


def _logprobs(request: Any, token: int, row: TokenLogprobs) -> Any:
    """Writes one position as TensorRT-LLM does, with the sampled token first."""
    if request.py_logprobs_simple_format and not request.py_num_logprobs:
        return row[token].logprob
    logprob = library("executor.result").Logprob
    return {each: logprob(row[each].logprob, row[each].rank) for each in (token, *row)}


def _take_rows(logits: Tensor, rows: list[int]) -> Tensor:
    """Picks rising rows, with no copy when they are the first ones."""
    if not rows or rows[-1] == len(rows) - 1:
        return logits
    return logits[to_device(torch.tensor(rows), logits.device)]
