"""How a matrix lies in device memory. `decoding.py` reads it.

A quantised row is int32 words, in blocks of four. Word `t` of a block has the block's weight
`16 b + 4 t + 2 j + h` at bit `16 h + 8 j + 4 b`, where `b` is 0 for weights of 8 bits. Triton gives
just those weights to thread `t` of four, so a thread decodes only what it loads, two at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specstep.ops.backend import UNLIMITED, Quantization
from specstep.ops.formats import (
    Float8,
    GgufBlocks,
    GroupedInts,
    Matrix,
    pack_nibbles,
    round_to_int4,
    unpack_nibbles,
)
from specstep.ops.reference import INT8_GROUP, quantize_int8

# Rows are padded with zeros to a multiple of this many inputs.
WIDTH_UNIT = 32
_ROWS_AT_ONCE = 4096


class Form(NamedTuple):
    """All of a matrix that its kernels are compiled for.

    Attributes:
        dtype: The type that both sides of the product have.
        bits: Of a quantised weight; 0 for one of `dtype`.
        is_float8: Whether those bits are a float or a level.
        group_size: The adjacent weights that share a scale; `UNLIMITED` for a whole row.
        scales_dtype: The scales' type.
        has_zeros: Whether each group has a zero.
        has_order: Whether the inputs are permuted.
    """

    dtype: torch.dtype
    bits: int = 0
    is_float8: bool = False
    group_size: int = UNLIMITED
    scales_dtype: torch.dtype = torch.float32
    has_zeros: bool = False
    has_order: bool = False


@dataclass(frozen=True)
class Weight:
    """A packed layer. A gated one has each gate's row just before its up projection's.

    Attributes:
        form: How to read it.
        matrix: `[columns, width]` or, if quantised, `[columns, width * bits / 32]` int32.
        inputs: The width before padding.
        gated: Whether two columns make one output.
        bias: `[columns]` float32.
        scales: `[columns, groups]`. A group's zero is the lowest byte of its float32 scale.
        order: `[width]` int32, the input that each place in a row multiplies.
    """

    form: Form
    matrix: Tensor
    inputs: int
    gated: bool
    bias: Tensor | None = None
    scales: Tensor | None = None
    order: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """The memory it holds."""
        tensors = (self.matrix, self.scales, self.order)
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def width(self) -> int:
        """The inputs, with their padding."""
        return self.inputs + -self.inputs % WIDTH_UNIT

    @property
    def outputs(self) -> int:
        """The width of the layer's result."""
        return len(self.matrix) // 2 if self.gated else len(self.matrix)

    @property
    def num_groups(self) -> int:
        """The scales in a row."""
        return 0 if self.scales is None else self.scales.shape[1]


def prepare(part: Matrix, quantization: Quantization, device: torch.device) -> Matrix:
    """Brings a matrix to the device, in a format that has kernels."""
    if isinstance(part, GgufBlocks):
        pieces = [part[rows].dequantize().to(device, part.dtype) for rows in _slices(len(part))]
        return torch.cat(pieces)
    part = part.to(device)
    if not isinstance(part, Tensor) or not quantization:
        return part
    return round_to_int4(part) if quantization == "int4" else _round_to_int8(part)


def _slices(count: int) -> list[slice]:
    """Splits rows into pieces whose temporaries are small."""
    return [slice(first, first + _ROWS_AT_ONCE) for first in range(0, count or 1, _ROWS_AT_ONCE)]


def _round_to_int8(matrix: Tensor) -> GroupedInts:
    inputs, levels, scales = matrix.shape[1], [], []
    for rows in _slices(len(matrix)):
        signed, steps = quantize_int8(matrix[rows])
        levels.append((signed + 128).flatten(1)[:, :inputs].to(torch.uint8))
        scales.append(steps.flatten(1).bfloat16())
    return GroupedInts(8, inputs, INT8_GROUP, torch.cat(levels), torch.cat(scales))


def form_of(part: Matrix) -> Form:
    """Describes a prepared matrix."""
    if isinstance(part, Tensor):
        return Form(part.dtype)
    assert isinstance(part, GroupedInts | Float8)
    dtype = torch.float16 if part.dtype == torch.float16 else torch.bfloat16
    group_size = UNLIMITED if part.scales.shape[1] == 1 else part.group_size
    if isinstance(part, Float8):
        return Form(dtype, 8, True, group_size, torch.float32)
    has_zeros, has_order = part.zeros is not None, part.order is not None
    # A load is fetched ahead only if it has four bytes, and a tile may need just one larger group.
    scales_dtype = torch.float32 if has_zeros or group_size > WIDTH_UNIT else part.scales.dtype
    return Form(dtype, part.bits, False, group_size, scales_dtype, has_zeros, has_order)


def are_alike(parts: Sequence[Matrix]) -> bool:
    """Says whether prepared matrices can be stacked into one."""
    if len({form_of(part) for part in parts}) > 1:
        return False
    orders = [order for part in parts if (order := _order(part)) is not None]
    return all(torch.equal(order, orders[0]) for order in orders[1:])


def pack(parts: Sequence[Matrix], bias: Tensor | None = None, gated: bool = False) -> Weight:
    """Stacks prepared matrices that are alike. See `Backend.pack`."""

    def join(pieces: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(pieces), dim=1).flatten(0, 1) if gated else torch.cat(list(pieces))

    form, inputs = form_of(parts[0]), parts[0].shape[1]
    matrix = join([_lay_out(part) for part in parts]).contiguous()
    if bias is not None:
        bias = join(bias.to(matrix.device, torch.float32).chunk(2))
    scales = join([_scales(part, form) for part in parts]).contiguous() if form.bits else None
    order = _order(parts[0])
    if order is not None:
        padding = torch.arange(inputs, inputs + -inputs % WIDTH_UNIT, device=matrix.device)
        order = torch.cat((order, padding)).int()
    return Weight(form, matrix, inputs, gated, bias, scales, order)


def _order(part: Matrix) -> Tensor | None:
    return part.order if isinstance(part, GroupedInts) else None


def _scales(part: Matrix, form: Form) -> Tensor:
    assert isinstance(part, GroupedInts | Float8)
    scales = part.scales.to(form.scales_dtype)
    if isinstance(part, Float8) or part.zeros is None:
        return scales
    return (scales.view(torch.int32) & -256 | part.zeros).view(torch.float32)


def _padded(rows: Tensor) -> Tensor:
    missing = -rows.shape[1] % WIDTH_UNIT
    return functional.pad(rows, (0, missing)) if missing else rows


def _lay_out(part: Matrix) -> Tensor:
    if isinstance(part, Tensor):
        return _padded(part)
    return torch.cat([_to_words(part[rows]) for rows in _slices(len(part))])


def _to_words(part: Matrix) -> Tensor:
    if isinstance(part, Float8):
        bits, codes = 8, part.values.view(torch.uint8)
    else:
        assert isinstance(part, GroupedInts)
        bits, codes = part.bits, unpack_nibbles(part.levels) if part.bits == 4 else part.levels
    # From [block, b, t, j, h] to [block, t, h, j, b], which is the order of the bits.
    codes = _padded(codes).unflatten(1, (-1, 8 // bits, 4, 2, 2))
    codes = codes.permute(0, 1, 3, 5, 4, 2).flatten(1)
    if bits == 4:
        codes = pack_nibbles(codes)
    return codes.contiguous().view(torch.int32)
