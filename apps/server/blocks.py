"""An answer as a row of blocks, which OpenAI's Responses and Anthropic's Messages both are."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from specstep.apps.server.errors import ApiError
from specstep.apps.server.writing import to_named_events
from specstep.core.outputs import CompletionOutput, RequestOutput, ToolCall
from specstep.executor.job import Job

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    """Reasoning, text, or a call, whose text is its arguments."""

    kind: Kind
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    is_last: bool = False

    @property
    def text(self) -> str:
        """All of it so far."""
        return "".join(self.pieces)


class BlockAnswer(ABC):
    """`Answer`, for a protocol of blocks. Its subclasses word them.

    Calls come last, so that the blocks are the same wherever a step has cut the output.

    Args:
        body: The request, as it came.
        job: Its one job, of one sample.
        model: The model's name.
    """

    id_prefix: ClassVar[str]
    id_header: ClassVar[str]
    is_slow_to_write = False

    def __init__(self, body: Any, job: Job, model: str) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._body, self._job, self._model = body, job, model
        self._blocks: list[Block] = []
        self._calls: list[ToolCall] = []
        self._unsent: list[Json] = []
        self._latest: CompletionOutput | None = None
        self._num_prompt = len(job.submission.token_ids)
        self._num_cached = self._num_tokens = self._num_reasoning = 0

    def add(self, parts: list[RequestOutput]) -> None:
        """Takes in parts of the job's stream."""
        for part in parts:
            [output], self._num_cached = part.outputs, part.num_cached_tokens
            if self._latest is None:
                self._send(self._on_start())
            self._latest = output
            self._num_tokens += len(output.token_ids)
            self._num_reasoning += output.num_reasoning_tokens
            self._calls += output.tool_calls
            if output.reasoning_content:
                self._write("reasoning", output.reasoning_content)
            if output.text:
                self._write("text", output.text)
            if output.finish_reason:
                self._finish()

    def events(self, *, is_long: bool = False) -> bytes:
        """Returns what a stream has gained."""
        events, self._unsent = self._unsent, []
        return to_named_events(events)

    def last_events(self, error: ApiError | None) -> bytes:
        """Returns a stream's end."""
        self._send(self._on_error(error) if error else self._on_end())
        return self.events()

    @abstractmethod
    def whole(self) -> Json:
        """Returns the response of a request that does not stream."""

    @abstractmethod
    def _on_start(self) -> Iterator[Json]: ...

    @abstractmethod
    def _on_open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _on_text(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _on_close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _on_end(self) -> Iterator[Json]: ...

    @abstractmethod
    def _on_error(self, error: ApiError) -> Iterator[Json]: ...

    def _send(self, events: Iterator[Json]) -> None:
        if self._body.stream:
            self._unsent += events

    def _write(self, kind: Kind, text: str, call: ToolCall | None = None) -> None:
        blocks = self._blocks
        if call or not blocks or blocks[-1].kind != kind:
            if blocks:
                self._send(self._on_close(blocks[-1]))
            blocks.append(Block(kind, len(blocks), call))
            self._send(self._on_open(blocks[-1]))
        blocks[-1].pieces.append(text)
        self._send(self._on_text(blocks[-1], text))

    def _finish(self) -> None:
        for call in self._calls:
            self._write("call", call.function.arguments, call)
        if not self._blocks:  # Clients read the first block without asking whether there is one.
            self._write("text", "")
        self._blocks[-1].is_last = True
        self._send(self._on_close(self._blocks[-1]))
