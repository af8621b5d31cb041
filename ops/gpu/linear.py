"""Linear layers whose results do not depend on the other rows or columns.

One program sums each output from the first input to the last, so tiles of any size give the same
bits, and the size can follow the shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from specstep.ops.backend import Quantization, RmsNorm
from specstep.ops.gpu.launching import (
    INTERPRETED,
    aligned,
    architecture,
    await_inputs,
    dot,
    launch,
    release_next,
)
from specstep.ops.gpu.tiles import choose_tile
from specstep.ops.reference import INT8_GROUP, quantize_int8

_GROUP = tl.constexpr(INT8_GROUP)
_ROWS_PER_QUANTIZATION = 4096


@dataclass(frozen=True)
class Weight:
    """A packed layer. A gated one has each gate's row just before its up projection's.

    Attributes:
        matrix: `[columns, width]`, the inputs padded with zeros to whole int8 groups.
        scales: `[columns, width / INT8_GROUP]` bfloat16, for an int8 matrix.
        bias: `[columns]` float32.
        inputs: The width before padding.
        gated: Whether two columns make one output.
    """

    matrix: Tensor
    scales: Tensor | None
    bias: Tensor | None
    inputs: int
    gated: bool

    @property
    def nbytes(self) -> int:
        """The memory it holds."""
        return self.matrix.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def operand_dtype(self) -> torch.dtype:
        """The type that both sides of the product have."""
        return (self.matrix if self.scales is None else self.scales).dtype


def pack(
    parts: Sequence[Tensor],
    bias: Tensor | None,
    gated: bool,
    quantization: Quantization,
    device: torch.device,
) -> Weight:
    """See `Backend.pack`."""

    def join(pieces: Sequence[Tensor]) -> Tensor:
        pieces = [piece.to(device) for piece in pieces]
        return torch.stack(pieces, dim=1).flatten(0, 1) if gated else torch.cat(pieces)

    matrix, scales = join(parts), None
    inputs = matrix.shape[1]
    if bias is not None:
        bias = join(bias.float().chunk(2))
    if quantization:
        pieces = [quantize_int8(rows) for rows in matrix.split(_ROWS_PER_QUANTIZATION)]
        matrix = torch.cat([levels.flatten(1).to(torch.int8) for levels, _ in pieces])
        scales = torch.cat([steps.flatten(1).bfloat16() for _, steps in pieces])
    elif inputs % INT8_GROUP:
        matrix = functional.pad(matrix, (0, -inputs % INT8_GROUP))
    return Weight(matrix.contiguous(), scales, bias, inputs, gated)


def embed(weight: Weight, token_ids: Tensor) -> Tensor:
    """See `Backend.embed`."""
    rows = weight.matrix.index_select(0, token_ids).float()
    if weight.scales is not None:
        scales = weight.scales.index_select(0, token_ids).unsqueeze(-1)
        rows = (rows.unflatten(1, (-1, INT8_GROUP)) * scales).flatten(1)
    return rows[:, : weight.inputs].contiguous()


@triton.jit
def _operand_kernel(
    x_ptr,  # [rows, inputs] float32
    norm_ptr,  # [inputs] float32, or None; with it, one block holds a whole row
    out_ptr,  # [rows, width]
    inputs,
    width,
    eps,
    block: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * block + tl.arange(0, block)
    x = tl.load(x_ptr + row * inputs + channels, channels < inputs, 0.0)
    if norm_ptr is not None:
        gain = tl.load(norm_ptr + channels, channels < inputs, 0.0)
        x = x * tl.rsqrt(tl.sum(x * x) / inputs + eps) * gain
    tl.store(out_ptr + row * width + channels, x, channels < width)


def _operand(x: Tensor, weight: Weight, norm: RmsNorm | None) -> Tensor:
    """Norms `[rows, inputs]`, and gives it the weight's type and padding."""
    width = weight.matrix.shape[1]
    out = x.new_empty((len(x), width), dtype=weight.operand_dtype)
    block = triton.next_power_of_2(width) if norm else 1024
    launch(
        _operand_kernel,
        (len(x), triton.cdiv(width, block)),
        aligned(x),
        aligned(norm.weight) if norm else None,
        out,
        weight.inputs,
        width,
        norm.eps if norm else 0.0,
        block=block,
        num_warps=8 if block > 1024 else 4,
    )
    return out


@triton.jit
def _dequantize(levels, scales):
    """Multiplies `[columns, depth]` int8 by its groups' scales."""
    if INTERPRETED:  # It has no bfloat16 arithmetic.
        scales = scales.to(tl.float32)
    spread = tl.broadcast_to(scales[:, :, None], (scales.shape[0], scales.shape[1], _GROUP))
    return levels.to(scales.dtype) * tl.reshape(spread, levels.shape)


@triton.jit(do_not_specialize=["num_rows"])
def _matmul_kernel(
    x_ptr,  # [rows, width]
    matrix_ptr,  # [columns, width]
    scales_ptr,  # [columns, num_groups], or None
    bias_ptr,  # [columns], or None
    residual_ptr,  # [rows, outputs], or None
    out_ptr,  # [rows, outputs]
    num_rows,
    num_columns,
    num_outputs,
    width,
    num_groups,
    residual_stride,
    gated: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
    swap: tl.constexpr,
    overlap: tl.constexpr,
):
    # Neighbouring programs share columns, so that a weight leaves memory once.
    row_tiles = tl.cdiv(num_rows, tile_rows)
    column_tile = tl.program_id(0) // row_tiles
    rows = (tl.program_id(0) % row_tiles * tile_rows + tl.arange(0, tile_rows)).to(tl.int64)
    columns = column_tile * tile_columns + tl.arange(0, tile_columns)
    columns = tl.minimum(columns, num_columns - 1).to(tl.int64)
    is_row = (rows < num_rows)[:, None]
    await_inputs(overlap)

    depth = tl.arange(0, tile_depth)[None, :]
    x_ptrs = x_ptr + rows[:, None] * width + depth
    matrix_ptrs = matrix_ptr + columns[:, None] * width + depth
    total = tl.zeros((tile_rows, tile_columns), tl.float32)
    if swap:
        total = tl.trans(total)
    for start in range(0, width, tile_depth):
        inside = depth < width - start
        x = tl.load(x_ptrs + start, is_row & inside, 0.0)
        w = tl.load(matrix_ptrs + start, inside, 0.0)
        if scales_ptr is not None:
            groups = start // _GROUP + tl.arange(0, tile_depth // _GROUP)[None, :]
            scales_ptrs = scales_ptr + columns[:, None] * num_groups + groups
            w = _dequantize(w, tl.load(scales_ptrs, groups < num_groups, 0.0))
        total = dot(w, tl.trans(x), total) if swap else dot(x, tl.trans(w), total)
    release_next(overlap)  # Any earlier, and waiting programs would crowd out working ones.
    if swap:
        total = tl.trans(total)

    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns)[None, :]
    if gated:
        gate, up = tl.split(tl.reshape(total, (tile_rows, tile_columns // 2, 2)))
        total = gate * tl.sigmoid(gate) * up
    outputs = column_tile * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    is_output = is_row & (outputs < num_outputs)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + rows[:, None] * residual_stride + outputs, is_output)
    tl.store(out_ptr + rows[:, None] * num_outputs + outputs, total, is_output)


def linear(x: Tensor, weight: Weight, norm: RmsNorm | None, residual: Tensor | None) -> Tensor:
    """See `Backend.linear`."""
    columns, width = weight.matrix.shape
    out = x.new_empty((len(x), columns // 2 if weight.gated else columns))
    if not out.numel():
        return out
    if residual is not None and residual.stride(1) != 1:
        residual = residual.contiguous()
    tile = choose_tile(len(x), columns, weight.matrix.dtype, architecture(x.device))
    launch(
        _matmul_kernel,
        (triton.cdiv(len(x), tile.rows) * triton.cdiv(columns, tile.columns),),
        _operand(x, weight, norm),
        weight.matrix,
        weight.scales,
        weight.bias,
        residual,
        out,
        len(x),
        columns,
        out.shape[1],
        width,
        0 if weight.scales is None else weight.scales.shape[1],
        0 if residual is None else residual.stride(0),
        gated=weight.gated,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        tile_depth=tile.depth,
        swap=tile.swap,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out
