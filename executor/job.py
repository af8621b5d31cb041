"""One prompt on its way through the executor."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from specstep.core.outputs import CompletionOutput, RequestOutput
from specstep.core.request import LlmRequest
from specstep.core.results import SpeculationStats
from specstep.core.sampling_params import SamplingParams


@dataclass(frozen=True)
class Submission:
    """All that is needed to build a prompt's requests, on any rank.

    Attributes:
        request_id: The id of its first sample; the others follow.
        prompt: The prompt's text, if it came as text.
        token_ids: The prompt's tokens.
        params: Its options.
        cache_salt: The caller's.
        group: See `LlmRequest`.
    """

    request_id: int
    prompt: str | None
    token_ids: list[int]
    params: SamplingParams
    cache_salt: str | None
    group: int


class Job:
    """A prompt's requests, one for each sample, and the parts of its stream not yet read.

    Only the thread that runs a step calls `publish`; any thread may read.

    Attributes:
        is_finished: Whether the last part has been published.
        listeners: Each is given the job, in the stepping thread, after a part is published. It
            must not block.
        rewrite: If set, it is given each sample's new output and its request, and returns the
            output to publish.
    """

    def __init__(self, submission: Submission, requests: list[LlmRequest], streams: bool) -> None:
        self.submission = submission
        self.requests = requests
        self.is_finished = False
        self.listeners: list[Callable[[Job], object]] = []
        self.rewrite: Callable[[CompletionOutput, LlmRequest], CompletionOutput] | None = None
        self._streams = streams
        self._parts: deque[RequestOutput] = deque()
        # For each unfinished sample, the tokens and the pieces of text published so far.
        self._published = dict.fromkeys(range(len(requests)), (0, 0))
        self._logits: defaultdict[int, list[Tensor]] = defaultdict(list)

    def has_parts(self) -> bool:
        """Says whether there is a part to read."""
        return bool(self._parts)

    def take_parts(self) -> Iterator[RequestOutput]:
        """Yields the unread parts. A job that does not stream has one, the whole result."""
        while self._parts:
            yield self._parts.popleft()

    def publish(self) -> None:
        """Makes a part of what the requests have gained since the last one."""
        if self.submission.params.return_generation_logits:
            for index in self._published:  # At every step, or they would fill a GPU.
                runs = self.requests[index].py_result.take_generation_logits()
                self._logits[index] += [rows.cpu() for rows in runs]
        has_ended = all(request.is_finished for request in self.requests)
        if self.is_finished or not (self._streams or has_ended):
            return
        outputs = [new for index in list(self._published) if (new := self._advance(index))]
        if outputs:
            self._parts.append(self._wrap(outputs, has_ended))
            self.is_finished = has_ended
            for listener in self.listeners:
                listener(self)
            if has_ended:
                self.listeners = []  # One that holds the job would keep it in a cycle.

    def _advance(self, index: int) -> CompletionOutput | None:
        request, (num_tokens, num_pieces) = self.requests[index], self._published[index]
        pieces = request.output_text.pieces if request.output_text else []
        if request.is_finished:
            del self._published[index]
        elif request.num_output_tokens > num_tokens:
            self._published[index] = (request.num_output_tokens, len(pieces))
        else:
            return None
        has_logprobs = request.sampling_params.logprobs is not None
        logits = self._logits.pop(index, None)
        output = CompletionOutput(
            index=index,
            text="".join(pieces[num_pieces:]),
            token_ids=request.tokens[request.prompt_len + num_tokens :],
            logprobs=request.py_result.logprobs[num_tokens:] if has_logprobs else None,
            token_sources=request.py_result.token_sources[num_tokens:],
            finish_reason=request.finish_reason,
            stop_reason=request.stop_reason,
            error=request.error,
            generation_logits=torch.cat(logits) if logits else None,
        )
        return self.rewrite(output, request) if self.rewrite else output

    def _wrap(self, outputs: list[CompletionOutput], finished: bool) -> RequestOutput:
        submission = self.submission
        has_logprobs = submission.params.prompt_logprobs is not None
        return RequestOutput(
            request_id=submission.request_id,
            prompt=submission.prompt,
            prompt_token_ids=submission.token_ids,
            prompt_logprobs=self.requests[0].py_result.prompt_logprobs if has_logprobs else None,
            outputs=outputs,
            speculation=sum((request.speculation for request in self.requests), SpeculationStats()),
            finished=finished,
            num_cached_tokens=self.requests[0].num_cached_tokens,
        )
