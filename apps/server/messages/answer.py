"""Writes an answer as Anthropic's message and its events."""

import json
import math
from collections.abc import Iterator

from specstep.apps.server.blocks import Block, BlockAnswer, Json
from specstep.apps.server.errors import ApiError
from specstep.apps.server.messages.body import SIGNED

# By a block's kind, the type of its deltas and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesAnswer(BlockAnswer):
    """The answer of `/v1/messages`."""

    id_prefix, id_header = "msg", "request-id"

    def whole(self) -> Json:
        """See `BlockAnswer.whole`."""
        content = [
            _content(block, block.text)
            | ({"thinking": "", "signature": SIGNED + block.text} if self._hides(block) else {})
            for block in self._blocks
        ]
        return self._message() | {"content": content} | self._ending()

    def _on_start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def _on_open(self, block: Block) -> Iterator[Json]:
        content = _content(block, "")
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _on_text(self, block: Block, text: str) -> Iterator[Json]:
        kind, name = _DELTAS[block.kind]
        if not self._hides(block):
            yield _delta(block, {"type": kind, name: text})

    def _on_close(self, block: Block) -> Iterator[Json]:
        if self._hides(block):
            yield _delta(block, {"type": "signature_delta", "signature": SIGNED + block.text})
        yield {"type": "content_block_stop", "index": block.index}

    def _on_end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _on_error(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body()

    def _hides(self, block: Block) -> bool:
        return block.kind == "reasoning" and self._body.thinking.display != "summarized"

    def _message(self) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        unended: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return head | unended | {"usage": self._usage()}

    def _ending(self) -> Json:
        assert self._latest
        reason, stop = "end_turn", None
        if self._latest.finish_reason == "tool_calls":
            reason = "tool_use"
        elif self._latest.finish_reason == "length":
            has_asked = self._num_tokens == self._body.max_tokens
            reason = "max_tokens" if has_asked else "model_context_window_exceeded"
        elif isinstance(self._latest.stop_reason, str):
            reason, stop = "stop_sequence", self._latest.stop_reason
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Unlike OpenAI's, its count of input tokens leaves out the cached ones."""
        return {
            "input_tokens": self._num_prompt - self._num_cached,
            "cache_read_input_tokens": self._num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_tokens,
        }


def _content(block: Block, text: str) -> Json:
    if call := block.call:
        arguments = json.loads(text or "{}", parse_float=_finite)
        return {"type": "tool_use", "id": call.id, "name": call.function.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _finite(text: str) -> float | str:
    """Keeps a number too large for a float as text, since JSON could not hold its infinity."""
    return value if math.isfinite(value := float(text)) else text
