"""Rewrites a job's outputs as the parts of a chat's answer."""

import dataclasses
import hashlib
from collections.abc import Callable
from functools import partial

from specstep.chat.markers import Markers
from specstep.chat.options import ChatOptions
from specstep.chat.parser import Parser
from specstep.chat.reply import Reply
from specstep.chat.shipped import ShippedParser
from specstep.core.outputs import CompletionOutput, FunctionCall, ToolCall
from specstep.core.request import LlmRequest

_ID_BYTES = 12


@dataclasses.dataclass
class _Sample:
    reply: Reply
    parser: Parser | ShippedParser
    num_read: int = 0
    unread: str = ""


class ChatReader:
    """A `Job.rewrite`. It reads token by token, so a stream is parsed as a whole answer is.

    Args:
        options: The request's.
        markers: The tokens that the parser must see, even where the text skips them.
        make_parser: Makes a sample's parser.
        prompt: The prompt's text.
    """

    def __init__(
        self,
        options: ChatOptions,
        markers: Markers,
        make_parser: Callable[[Reply], Parser | ShippedParser],
        prompt: str,
    ) -> None:
        self._options, self._markers, self._make_parser = options, markers, make_parser
        self._prompt_hash = hashlib.blake2b(prompt.encode(), digest_size=_ID_BYTES)
        self._samples: dict[int, _Sample] = {}

    def __call__(self, output: CompletionOutput, request: LlmRequest) -> CompletionOutput:
        """Returns a sample's new output with the reasoning and the calls taken out of its text."""
        if output.index not in self._samples:
            skips = request.sampling_params.skip_special_tokens
            reply = Reply(self._options, partial(self._markers.unmark, skip_special_tokens=skips))
            self._samples[output.index] = _Sample(reply, self._make_parser(reply))
        sample, reason = self._samples[output.index], output.finish_reason
        num_reasoning_tokens = self._read(sample, output.text, request)
        if reason:
            sample.parser.feed(sample.unread)
            sample.parser.close(is_cut=reason != "stop")
            sample.reply.close()
        reasoning, text, functions = sample.reply.take()
        numbered = enumerate(functions, sample.reply.num_calls - len(functions))
        return dataclasses.replace(
            output,
            text=text,
            reasoning_content=reasoning or None,
            num_reasoning_tokens=num_reasoning_tokens,
            tool_calls=[self._name(output.index, *each) for each in numbered],
            finish_reason="tool_calls" if reason == "stop" and sample.reply.num_calls else reason,
        )

    def _read(self, sample: _Sample, new: str, request: LlmRequest) -> int:
        """Feeds each token whose text no stop string holds back, and counts those that reason."""
        assert request.output_text
        parser, text, start, count = sample.parser, sample.unread + new, 0, 0
        for length in request.output_text.lengths[sample.num_read :]:
            if start + length > len(text):
                break
            token, was_reasoning = (
                request.tokens[request.prompt_len + sample.num_read],
                parser.is_reasoning,
            )
            parser.feed(self._markers.mark(token, text[start : start + length]))
            count += was_reasoning or parser.is_reasoning
            start, sample.num_read = start + length, sample.num_read + 1
        sample.unread = text[start:]
        return count

    def _name(self, sample_index: int, place: int, function: FunctionCall) -> ToolCall:
        """The id is not random, since it may be in the next prompt, which all ranks must share."""
        digest = self._prompt_hash.copy()
        digest.update(repr((sample_index, place, function)).encode())
        return ToolCall(id=f"call_{digest.hexdigest()}", function=function)
