"""Writes an answer as OpenAI's response object and its events."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from specstep.apps.server.blocks import Block, BlockAnswer, Json
from specstep.apps.server.errors import ApiError
from specstep.executor.job import Job

_ECHOED = {"instructions", "metadata", "parallel_tool_calls", "reasoning", "tool_choice", "tools"}
# By a block's kind, what its events are called and how its id begins.
_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponsesAnswer(BlockAnswer):
    """The answer of `/v1/responses`."""

    id_prefix, id_header = "resp", "x-request-id"

    def __init__(self, body: Any, job: Job, model: str) -> None:
        super().__init__(body, job, model)
        self._created, self._numbers = int(time.time()), itertools.count()

    def whole(self) -> Json:
        """See `BlockAnswer.whole`."""
        usage = {
            "input_tokens": self._num_prompt,
            "input_tokens_details": {"cached_tokens": self._num_cached, "cache_write_tokens": 0},
            "output_tokens": self._num_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning},
            "total_tokens": self._num_prompt + self._num_tokens,
        }
        return self._response("incomplete" if self._is_cut else "completed") | {
            "output": [self._item(block, is_done=True) for block in self._blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "usage": usage,
        }

    @property
    def _is_cut(self) -> bool:
        return self._latest is not None and self._latest.finish_reason == "length"

    def _on_start(self) -> Iterator[Json]:
        response = self._response("in_progress")
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def _on_open(self, block: Block) -> Iterator[Json]:
        item = self._item(block, is_done=False)
        yield self._event("output_item.added", output_index=block.index, item=item)
        if not block.call:
            yield self._event("content_part.added", **self._place(block), part=_part(block, ""))

    def _on_text(self, block: Block, text: str) -> Iterator[Json]:
        yield self._text_event(block, "delta", delta=text)

    def _on_close(self, block: Block) -> Iterator[Json]:
        text, item = block.text, self._item(block, is_done=True)
        if block.call:
            yield self._text_event(block, "done", name=block.call.function.name, arguments=text)
        else:
            yield self._text_event(block, "done", text=text)
            yield self._event("content_part.done", **self._place(block), part=_part(block, text))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _on_end(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def _on_error(self, error: ApiError) -> Iterator[Json]:
        if self._latest is None:
            yield from self._on_start()
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": str(error)}
        # OpenAI's client raises only for an event that has an `error`.
        yield self._event("error", **cause, param=error.param, **error.body()) | {"type": "error"}
        yield self._event("failed", response=self._response("failed") | {"error": cause})

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, block: Block, stage: str, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{_NAMES[block.kind]}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}{self.id.removeprefix(self.id_prefix)}{block.index}"

    def _item(self, block: Block, *, is_done: bool) -> Json:
        text = block.text if is_done else ""
        is_cut = self._is_cut and block.is_last and not block.call
        status = "in_progress" if not is_done else "incomplete" if is_cut else "completed"
        item: Json = {"id": self._item_id(block), "status": status}
        if call := block.call:
            function = {"call_id": call.id, "name": call.function.name, "arguments": text}
            return item | {"type": "function_call", **function}
        item["content"] = [_part(block, text)] if is_done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _response(self, status: str) -> Json:
        params = self._job.submission.params
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **self._body.model_dump(include=_ECHOED),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "max_output_tokens": params.max_tokens,
            "store": False,
        }


def _part(block: Block, text: str) -> Json:
    part: Json = {"type": _NAMES[block.kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
