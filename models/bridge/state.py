"""What a model remembers of one sequence, in forms that can forget its last tokens."""

from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from torch import Tensor

_SPARE_ROWS = 32

MemoryKey: TypeAlias = tuple[str | int, ...]


class Memory(Protocol):
    """One part of a layer's state."""

    def settle(self, length: int) -> None:
        """Promises that the first `length` tokens stay, so that older state may go."""

    def truncate(self, length: int) -> None:
        """Goes back to the state after `length` tokens, no fewer than have settled."""


class Tape:
    """A row for each token, on the last dimension but one: keys, values or a convolution's input.

    Args:
        reach: How many rows a new token looks back over; `None` for all.
    """

    def __init__(self, reach: int | None) -> None:
        self.reach = reach
        self._buffer: Tensor | None = None
        self._start = self._end = 0

    @property
    def token_bytes(self) -> int:
        """The memory that one more token takes."""
        return 0 if self._buffer is None else self._buffer[..., :1, :].nbytes

    def append(self, rows: Tensor) -> None:
        """Adds `[..., tokens, features]`."""
        held, count = self._end - self._start, rows.shape[-2]
        if self._buffer is None or held + count > self._buffer.shape[-2]:
            self._move(rows, self._start, (held + count) * 5 // 4)
        assert self._buffer is not None
        self._buffer.narrow(-2, held, count).copy_(rows)
        self._end += count

    def last(self, count: int) -> Tensor:
        """Returns a view of the last `count` rows, or of all if there are fewer."""
        assert self._buffer is not None
        held = self._end - self._start
        return self._buffer[..., max(held - count, 0) : held, :]

    def settle(self, length: int) -> None:
        """See `Memory.settle`. Rows go once they outnumber those in reach."""
        if self.reach is not None and self._buffer is not None:
            start = length - self.reach
            if start - self._start > max(self._end - start, _SPARE_ROWS):
                self._move(self._buffer, start, self._end - start)

    def truncate(self, length: int) -> None:
        """See `Memory.truncate`."""
        self._end = length

    def _move(self, like: Tensor, start: int, capacity: int) -> None:
        buffer = like.new_empty((*like.shape[:-2], capacity + _SPARE_ROWS, like.shape[-1]))
        if kept := self._end - start:
            buffer[..., :kept, :] = self.last(kept)
        self._buffer, self._start = buffer, start


class Snapshots:
    """A recurrent state after each token that may turn out to be the last one kept."""

    def __init__(self) -> None:
        self.after: dict[int, Tensor] = {}

    def settle(self, length: int) -> None:
        """See `Memory.settle`."""
        self.after = {count: state for count, state in self.after.items() if count >= length}

    def truncate(self, length: int) -> None:
        """See `Memory.truncate`."""
        self.after = {count: state for count, state in self.after.items() if count <= length}


@dataclass
class SequenceState:
    """One request's state in every layer.

    Attributes:
        length: The tokens that it has taken in.
        settled: How many of them can no longer be refused.
        memories: By kind and layer, made on first use.
    """

    length: int = 0
    settled: int = 0
    memories: dict[MemoryKey, Memory] = field(default_factory=dict)

    def settle(self, length: int) -> None:
        """Takes the first `length` tokens as final."""
        self.settled = max(self.settled, length)
        for memory in self.memories.values():
            memory.settle(self.settled)

    def truncate(self, length: int) -> None:
        """Goes back to `length` tokens, or to none if the state at that point has gone."""
        if length >= self.length:
            return
        if length < self.settled and not all(map(_keeps_everything, self.memories.values())):
            length = 0
        if length <= 0:
            self.memories.clear()
        for memory in self.memories.values():
            memory.truncate(length)
        self.length = max(length, 0)
        self.settled = min(self.settled, self.length)


@dataclass(frozen=True, slots=True)
class Row:
    """One sequence's part in a pass.

    Attributes:
        state: As it was before the pass; the pass adds to its memories.
        tokens: The new tokens.
        num_settled: The sequence's length without the tokens that may be refused.
        num_logits: Logits are wanted for this many of the last tokens.
    """

    state: SequenceState
    tokens: list[int]
    num_settled: int
    num_logits: int

    @property
    def may_keep(self) -> range:
        """How many of the new tokens the sequence may be left with, apart from none."""
        return range(max(self.num_settled - self.state.length, 1), len(self.tokens) + 1)

    def advance(self) -> None:
        """Records in the state that the pass has run."""
        self.state.length += len(self.tokens)
        self.state.settle(self.num_settled)


def _keeps_everything(memory: Memory) -> bool:
    return isinstance(memory, Tape) and memory.reach is None
