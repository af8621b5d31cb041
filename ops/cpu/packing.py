"""Hands matrices to the C++ `pack`, row by row from where they lie, with no copy between."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, float32, get_num_threads, uint8

from specstep.ops import native
from specstep.ops.backend import Quantization
from specstep.ops.cpu.calls import check_tensor, new_struct
from specstep.ops.cpu.memory import Arena
from specstep.ops.formats import GGUF_BLOCKS, INT4_GROUP, Float8, GgufBlocks, GroupedInts, Matrix
from specstep.ops.native import FLOAT_TYPES, CData, Library, constant, ffi, pointer

_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class CpuWeight:
    """A C++ `Matrix`, and all that it points to. Each path has its own layout."""

    matrix: CData
    nbytes: int
    path: str
    owned: object


@dataclass(frozen=True)
class _Source:
    """One part, as C++ reads it.

    Attributes:
        dtype: The name of its `Dtype` once packed.
        rows: By the field of `PackCall` that lists their rows' addresses, tensors with dense rows.
        blocks: The fields of its `Blocks`, but for the `order`.
    """

    dtype: str
    rows: dict[str, Tensor]
    blocks: dict[str, Any]
    order: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows["stacked"])

    @property
    def layout(self) -> object:
        """Equal for parts that one packed matrix can hold."""
        order = None if self.order is None else self.order.numpy().tobytes()
        return self.dtype, self.rows["stacked"].dtype, self.blocks, order


class Packer:
    """Packs for one path. `layouts` names the `Dtype` of each type that has its own there."""

    def __init__(self, library: Library, path: str, layouts: Mapping[str, str]) -> None:
        self._library, self._path, self._layouts = library, path, layouts
        self._arena = Arena()

    def pack(
        self, parts: Sequence[Matrix], bias: Tensor | None, gated: bool, quantization: Quantization
    ) -> CpuWeight:
        """See `Backend.pack`. Neighbours of one format share a matrix, and others are joined."""
        shapes = [list(part.shape) for part in parts]
        if not shapes or any(len(s) != 2 or not 0 < s[1] == shapes[0][1] for s in shapes):
            raise ValueError(f"parts must be matrices with the same inputs, not {shapes}")
        if gated and shapes != [shapes[0]] * 2:
            raise ValueError(f"a gated layer needs two parts of one shape, not {shapes}")
        rows, inputs = sum(map(len, parts)), shapes[0][1]
        if bias is not None:
            bias = bias.detach().to(_CPU, float32, copy=True).contiguous()
            check_tensor("bias", bias, float32, rows)

        sources = [_describe(part, quantization) for part in parts]
        runs = [list(run) for _, run in groupby(sources, lambda source: source.layout)]
        if len(runs) == 1:
            return self._pack_alike(sources, inputs, bias, gated)
        sizes = [sum(map(len, run)) for run in runs]
        biases = [None] * len(runs) if bias is None else bias.split(sizes)
        pieces = [
            self._pack_alike(run, inputs, its_bias, gated=False)
            for run, its_bias in zip(runs, biases, strict=True)
        ]
        matrices = ffi().new("Matrix[]", [piece.matrix for piece in pieces])
        joined = new_struct(
            "Matrix",
            dtype=constant("Dtype", "kJoined"),
            inputs=inputs,
            outputs=rows // 2 if gated else rows,
            gated=gated,
            parts=matrices,
            num_parts=len(pieces),
        )
        nbytes = sum(piece.nbytes for piece in pieces)
        return CpuWeight(joined, nbytes, self._path, (pieces, matrices))

    def memory_of(self, matrix: CData) -> list[Tensor]:
        """See `Backend.memory_of`."""
        if matrix.num_parts:
            return [run for p in range(matrix.num_parts) for run in self.memory_of(matrix.parts[p])]
        bias_bytes = matrix.outputs * (1 + matrix.gated) * float32.itemsize
        runs = ((matrix.data, self._library.packed_bytes([matrix])), (matrix.bias, bias_bytes))
        return [torch.frombuffer(ffi().buffer(*run), dtype=uint8) for run in runs if all(run)]

    def _pack_alike(
        self, sources: Sequence[_Source], inputs: int, bias: Tensor | None, gated: bool
    ) -> CpuWeight:
        first, rows = sources[0], sum(map(len, sources))
        order = None if first.order is None else first.order.clone()
        matrix = new_struct(
            "Matrix",
            bias=ffi().NULL if bias is None else pointer(bias),
            dtype=constant("Dtype", self._layouts.get(first.dtype, first.dtype)),
            inputs=inputs,
            outputs=rows // 2 if gated else rows,
            gated=gated,
            interleaved=native.prefers_one_stream(),
            blocks={**first.blocks, "order": ffi().NULL if order is None else pointer(order)},
        )
        nbytes = self._library.packed_bytes([matrix])
        memory = self._arena.allocate(nbytes)
        matrix.data = memory.start
        self._fill(matrix, sources)
        return CpuWeight(matrix, nbytes, self._path, (memory, bias, order))

    def _fill(self, matrix: CData, sources: Sequence[_Source]) -> None:
        addresses = {
            field: torch.cat([_row_addresses(source.rows[field]) for source in sources])
            for field in sources[0].rows
        }
        call = {"matrix": matrix} | {field: pointer(rows) for field, rows in addresses.items()}
        if floats := FLOAT_TYPES.get(sources[0].rows["stacked"].dtype):
            call["source_dtype"] = constant("Dtype", floats)
        self._library.pack([call], get_num_threads())


def _describe(part: Matrix, quantization: Quantization) -> _Source:
    """Checks every size and index that C++ will rely on."""
    outputs, inputs = part.shape

    def rows(name: str, tensor: Tensor, dtype: torch.dtype, width: int) -> Tensor:
        moved = tensor.detach().to(_CPU)
        moved = moved if moved.stride(-1) == 1 else moved.contiguous()
        check_tensor(name, moved, dtype, outputs, width)
        return moved

    if isinstance(part, Tensor):
        dtype, matrix = _float_type("weights", part), rows("weights", part, part.dtype, inputs)
        if encoding := {"int4": "kRounded4", "int5": "kRounded5"}.get(quantization or ""):
            return _Source("kBlocks", {"stacked": matrix}, _blocks(encoding, INT4_GROUP))
        return _Source("kInt8" if quantization else dtype, {"stacked": matrix}, {})
    if isinstance(part, GgufBlocks):
        weights, size = GGUF_BLOCKS[part.kind]
        blocks = rows("blocks", part.blocks, uint8, inputs // weights * size)
        return _Source("kBlocks", {"stacked": blocks}, _blocks(f"k{part.kind}", weights))

    assert isinstance(part, Float8 | GroupedInts)
    if part.group_size < 1:
        raise ValueError(f"group_size must be positive, not {part.group_size}")
    groups = -(-inputs // part.group_size)
    if isinstance(part, Float8):
        held = {
            "stacked": rows("values", part.values, torch.float8_e4m3fn, inputs),
            "scales": rows("scales", part.scales, float32, groups),
        }
        return _Source("kBlocks", held, _blocks("kFloat8", part.group_size, "kFloat32"))
    held = {
        "stacked": rows("levels", part.levels, uint8, -(-inputs * part.bits // 8)),
        "scales": rows("scales", part.scales, part.scales.dtype, groups),
    }
    fields = _blocks(f"kInts{part.bits}", part.group_size, _float_type("scales", part.scales))
    if part.zeros is not None:
        held["zeros"], fields["has_zeros"] = rows("zeros", part.zeros, uint8, groups), True
    order = None if part.order is None else part.order.to(_CPU, torch.int32).contiguous()
    if order is not None and not torch.equal(order.sort().values, torch.arange(inputs).to(order)):
        raise ValueError(f"order must be a permutation of the {inputs} inputs")
    return _Source("kBlocks", held, fields, order)


def _blocks(encoding: str, group_size: int, scale_dtype: str = "kFloat16") -> dict[str, Any]:
    return {
        "encoding": constant("Encoding", encoding),
        "group_size": group_size,
        "scale_dtype": constant("Dtype", scale_dtype),
    }


def _float_type(name: str, tensor: Tensor) -> str:
    if tensor.dtype not in FLOAT_TYPES:
        raise ValueError(f"{name} must be float32, float16 or bfloat16, not {tensor.dtype}")
    return FLOAT_TYPES[tensor.dtype]


def _row_addresses(matrix: Tensor) -> Tensor:
    row_bytes = matrix.stride(0) * matrix.element_size()
    return torch.arange(len(matrix), device=_CPU) * row_bytes + matrix.data_ptr()
