"""Records a run of CPU kernel calls once, and replays it with one native call.

Streaming the weights empties the caches, so the Python between two kernels runs cold: it would
take a quarter of a small draft's pass. A replay also keeps its threads together throughout.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, float32, get_num_threads, int64

from specstep.ops.backend import RaggedBatch
from specstep.ops.cpu.calls import check_tensor, encode_batch, raise_fault
from specstep.ops.native import Library, constant, ffi, pointer

_LINE_FLOATS = 16


class RecordedCall(NamedTuple):
    """One operation of the backend, or on several ranks a slice or a gather of columns.

    Attributes:
        kind: The name of its `StepKind`.
        fields: The fields of its `Step` that are particular to that kind.
        owned: What those point to. A gather's finishes it, given its output's address and rows.
        routes: What a stage of a mixture reads beside `x`.
        repeats: The output's rows for each row of the pass.
    """

    kind: str
    fields: dict[str, Any]
    owned: Any
    x: Tensor
    residual: Tensor | None
    out: Tensor
    routes: Tensor | None = None
    repeats: int = 1

    @property
    def read(self) -> tuple[Tensor | None, ...]:
        """Its inputs."""
        return self.x, self.residual, self.routes


class Replay:
    """The `Layers` that turned `x` into `result` by `calls`, for any rows and any batch.

    Attributes:
        most_repeats: The most rows that any of its tensors has for each row of a pass.
    """

    def __init__(
        self, library: Library, calls: Sequence[RecordedCall], x: Tensor, result: Tensor
    ) -> None:
        self._library = library
        self._calls = calls = list(_with_slices(calls))
        self.most_repeats = max((call.repeats for call in calls), default=1)
        self._inputs, self._outputs = x.shape[1], result.shape[1]
        place_of, self._scratch_width = _place_tensors(calls, x, result)
        selected = _selected_tensors(calls)
        self._selects = id(result) in selected
        steps = [
            {
                "kind": constant("StepKind", call.kind),
                "is_selected": id(call.out) in selected,
                "input": place_of[id(call.x)],
                "residual": place_of[id(call.residual)],
                "output": place_of[id(call.out)],
                "routes": place_of[id(call.routes)],
                "repeats": call.repeats,
                "input_width": call.x.shape[1],
                "output_width": call.out.shape[1],
                **call.fields,
            }
            for call in calls
        ]
        self._steps = ffi().new("Step[]", steps)

    def __call__(self, x: Tensor, batch: RaggedBatch, wanted: Tensor) -> Tensor:
        """See `Layers`. The result is a new tensor, with the bits of the separate calls."""
        fields, x = encode_batch.uncached(batch), x.contiguous()
        rows, _ = check_tensor("x", x, float32, fields["rows"], self._inputs)
        (num_wanted,) = check_tensor("the wanted rows", wanted, int64, None)
        scratch_rows = max(rows, num_wanted)
        out = x.new_empty((num_wanted if self._selects else rows, self._outputs))
        scratch = x.new_empty((scratch_rows, self._scratch_width))
        call = ffi().new(
            "ReplayCall *",
            {
                "steps": self._steps,
                "count": len(self._steps),
                "batch": fields,
                "wanted": pointer(wanted),
                "num_wanted": num_wanted,
                "x": pointer(x),
                "out": pointer(out),
                "scratch": pointer(scratch),
                "scratch_rows": scratch_rows,
            },
        )
        while True:
            raise_fault(self._library.replay(call, get_num_threads()))
            if not call.is_late:
                return out
            # Only Python can tell whether a rank that is late has failed.
            self._calls[call.done - 1].owned(call.late_output, call.late_rows)


def _with_slices(calls: Sequence[RecordedCall]) -> Iterator[RecordedCall]:
    """Puts a copy before each call whose residual is some columns of an earlier tensor."""
    for call in calls:
        if (view := call.residual) is not None and (whole := view._base) is not None:
            fields = {"first_column": view.storage_offset()}
            yield RecordedCall("kCopyColumns", fields, None, whole, None, view)
        yield call


def _selected_tensors(calls: Sequence[RecordedCall]) -> set[int]:
    """Gives the ids of the outputs that have the wanted rows, and not the whole batch's."""
    selected: set[int] = set()
    for call in calls:
        is_selected = id(call.x) in selected
        mixes = call.residual is not None and (id(call.residual) in selected) != is_selected
        if mixes or (is_selected and call.kind in ("kAttention", "kSelectRows")):
            raise ValueError("a recorded function cannot mix the wanted rows with the batch's")
        if is_selected or call.kind == "kSelectRows":
            selected.add(id(call.out))
    return selected


def _place_tensors(
    calls: Sequence[RecordedCall], x: Tensor, result: Tensor
) -> tuple[dict[int, int], int]:
    """Gives the `Place` of each tensor by its id, and the scratch's width.

    A temporary that no later call reads is used again, so a few serve any number of layers.
    """
    last_use = {id(t): index for index, call in enumerate(calls) for t in call.read}
    place_of = {id(None): constant("Place", "kAbsent"), id(x): constant("Place", "kInput")}
    busy_until: dict[tuple[int, int], int] = {}  # By each temporary's place and width.
    total = 0
    for index, call in enumerate(calls):
        if any(id(tensor) not in place_of for tensor in call.read):
            raise ValueError("a recorded function may only chain the backend's operations")
        if call.out is result:
            place_of[id(result)] = constant("Place", "kOutput")
            continue
        width = call.repeats * call.out.shape[1]
        width += -width % _LINE_FLOATS
        spare = (at for (at, size), end in busy_until.items() if end < index and size == width)
        place = place_of[id(call.out)] = next(spare, total)
        busy_until[place, width] = last_use.get(id(call.out), index)
        total = max(total, place + width)
    if not any(call.out is result for call in calls):
        raise ValueError("a recorded function must return the output of one of its calls")
    return place_of, total
