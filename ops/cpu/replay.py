"""Records a run of CPU kernel calls once, and replays it with one native call.

Streaming the weights empties the caches, so the Python between two kernels runs cold: it would
take a quarter of a small draft's pass. A replay also keeps its threads together throughout.
"""

import ctypes
from collections.abc import Iterator, Sequence
from struct import Struct, pack
from typing import Any, NamedTuple

from torch import Tensor, get_num_threads

from specstep.ops.backend import RaggedBatch
from specstep.ops.cpu import calls as cpu_calls

# Tensors are numbered: these three, and then the temporaries.
_ABSENT, _INPUT, _OUTPUT = range(3)
LINEAR, ATTENTION, COLUMNS, GATHER = range(4)
_STEP = Struct("P4q")


class RecordedCall(NamedTuple):
    """One call of `linear` or `attention`, or on several ranks a slice or a gather of columns.

    Attributes:
        fixed: The bytes of its arguments other than the activations and the batch.
        owned: What those bytes point to. A gather's is called with the output to finish it.
    """

    kind: int
    fixed: bytes
    owned: Any
    x: Tensor
    residual: Tensor | None
    out: Tensor


class Replay:
    """The function that turned `x` into `result` by `calls`, for any rows and any batch."""

    def __init__(
        self, library: ctypes.CDLL, calls: Sequence[RecordedCall], x: Tensor, result: Tensor
    ) -> None:
        self._library = library
        self._calls = calls = list(_with_slices(calls))
        self._inputs, self._outputs = x.shape[1], result.shape[1]
        numbers, self._widths = _number_tensors(calls, x, result)
        self._steps = b"".join(
            _STEP.pack(_address(call.fixed), call.kind, *tensors)
            for call, tensors in zip(calls, numbers, strict=True)
        )
        self._first_step = _address(self._steps) or 0
        self._written_by = [output - _OUTPUT for _, _, output in numbers]

    def __call__(self, x: Tensor, batch: RaggedBatch) -> Tensor:
        """Maps `[rows, inputs]` to a new `[rows, outputs]`, with the bits of the separate calls."""
        batch_bytes, (rows,), _ = cpu_calls.encode_batch(batch)
        x = cpu_calls.dense_rows("x", x, rows, self._inputs)
        written = [x.new_empty((rows, width)) for width in (self._outputs, *self._widths)]
        tensors = pack(f"{2 + len(written)}P", 0, x.data_ptr(), *map(Tensor.data_ptr, written))
        call, done = pack("P", _address(tensors)) + batch_bytes + pack("q", get_num_threads()), 0
        while True:
            steps = pack("Pq", self._first_step + done * _STEP.size, len(self._calls) - done)
            if (status := self._library.replay(steps + call)) >= 0:
                cpu_calls.raise_fault(status)
                return written[0]
            # A rank is late, and only Python can tell whether it has failed.
            done -= status
            self._calls[done - 1].owned(written[self._written_by[done - 1]])


def _with_slices(calls: Sequence[RecordedCall]) -> Iterator[RecordedCall]:
    """Puts a copy before each call whose residual is some columns of an earlier tensor."""
    for call in calls:
        if (view := call.residual) is not None and (whole := view._base) is not None:
            fixed = pack("3q", view.storage_offset(), view.shape[1], whole.shape[1])
            yield RecordedCall(COLUMNS, fixed, None, whole, None, view)
        yield call


def _address(data: bytes) -> int | None:
    return ctypes.c_void_p.from_buffer(ctypes.c_char_p(data)).value


def _number_tensors(
    calls: Sequence[RecordedCall], x: Tensor, result: Tensor
) -> tuple[list[tuple[int, int, int]], list[int]]:
    """Gives each call's input, residual and output numbers, and each temporary's width.

    A temporary that no later call reads is used again, so a few serve any number of layers.
    """
    last_use = {id(t): index for index, call in enumerate(calls) for t in (call.x, call.residual)}
    number_of = {id(None): _ABSENT, id(x): _INPUT}
    numbers, widths = [], list[int]()
    busy_until: list[int] = []
    for index, call in enumerate(calls):
        if id(call.x) not in number_of or id(call.residual) not in number_of:
            raise ValueError("a recorded function may only chain linear and attention calls")
        if call.out is result:
            number_of[id(result)] = _OUTPUT
        else:
            width = call.out.shape[1]
            spare = (i for i, end in enumerate(busy_until) if end < index and widths[i] == width)
            slot = next(spare, len(widths))
            if slot == len(widths):
                widths.append(width)
                busy_until.append(index)
            busy_until[slot] = last_use.get(id(call.out), index)
            number_of[id(call.out)] = _OUTPUT + 1 + slot
        numbers.append(
            (number_of[id(call.x)], number_of[id(call.residual)], number_of[id(call.out)])
        )
    if number_of.get(id(result)) != _OUTPUT:
        raise ValueError("a recorded function must return the output of one of its calls")
    return numbers, widths
