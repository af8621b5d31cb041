"""Linear layers whose results do not depend on the other rows or columns.

One program sums each output from the first input to the last, so tiles of any size give the same
bits, and the size can follow the shape.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.backend import RmsNorm
from specstep.ops.gpu.decoding import coding, load_quantized
from specstep.ops.gpu.launching import architecture, await_inputs, dot, launch, release_next
from specstep.ops.gpu.operands import new_rounded_copy, operand
from specstep.ops.gpu.tiles import FEW_ROWS, Tile, choose_tile, shape_of, tuned
from specstep.ops.gpu.weights import WIDTH_UNIT, Weight

_UNIT, _FEW_ROWS = tl.constexpr(WIDTH_UNIT), tl.constexpr(FEW_ROWS)
_LINE_BYTES, _LINES_AT_ONCE = tl.constexpr(128), tl.constexpr(4)
# A few microseconds of an H100's memory, for about the columns whose programs start first.
_EARLY_BYTES, _EARLY_COLUMNS = 8 * 2**20, tl.constexpr(8192)


@triton.jit
def _prefetch(matrix_ptr, columns, row_bytes, early_bytes):
    """Asks the L2 cache for the start of each column's weights. It is a hint, and loads nothing."""
    rows_ptr = matrix_ptr.to(tl.pointer_type(tl.int8)) + columns[:, None] * row_bytes
    lines = tl.arange(0, _LINES_AT_ONCE)[None, :] * _LINE_BYTES
    for start in range(0, tl.minimum(early_bytes, row_bytes), _LINES_AT_ONCE * _LINE_BYTES):
        ptrs = rows_ptr + tl.minimum(start + lines, row_bytes - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [ptrs], tl.int32, False, 1
        )


@triton.jit
def multiply(
    x_ptr,
    rows,
    is_row,
    matrix_ptr,
    scales_ptr,
    columns,
    num_units,
    num_groups,
    code: tl.constexpr,
    tile_depth: tl.constexpr,
    swap: tl.constexpr,
):
    """Returns the `[rows, columns]` float32 products of an operand's rows and a matrix's."""
    width, depth = num_units * _UNIT, tl.arange(0, tile_depth)[None, :]
    x_ptrs = x_ptr + rows[:, None] * width + depth
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    if swap:
        total = tl.trans(total)
    for start in range(0, width, tile_depth):
        inside = depth < width - start
        x = tl.load(x_ptrs + start, is_row[:, None] & inside, 0.0)
        if scales_ptr is None:
            w = tl.load(matrix_ptr + columns[:, None] * width + depth + start, inside, 0.0)
        else:
            place = (columns, start, num_units, num_groups)
            w = load_quantized(matrix_ptr, scales_ptr, *place, tile_depth, x.dtype, code)
        total = dot(w, tl.trans(x), total) if swap else dot(x, tl.trans(w), total)
    if swap:
        total = tl.trans(total)
    return total


@triton.jit
def tile_columns_of(column_tile, num_columns, count: tl.constexpr):
    """Returns a tile's columns. The last column stands in for those past it."""
    return tl.minimum(column_tile * count + tl.arange(0, count), num_columns - 1).to(tl.int64)


@triton.jit
def finish(
    total,
    rows,
    is_row,
    column_tile,
    residual_ptr,
    out_ptr,
    rounded_ptr,
    num_outputs,
    residual_stride,
    gated: tl.constexpr,
):
    """Applies the activation to a tile's products, adds the residual, and stores them."""
    if gated:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total = gate * tl.sigmoid(gate) * up
    outputs = column_tile * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    is_output = is_row[:, None] & (outputs < num_outputs)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + rows[:, None] * residual_stride + outputs, is_output)
    tl.store(out_ptr + rows[:, None] * num_outputs + outputs, total, is_output)
    if rounded_ptr is not None:
        tl.store(rounded_ptr + rows[:, None] * num_outputs + outputs, total, is_output)


@triton.jit(do_not_specialize=["num_rows", "num_units", "row_bytes", "early_bytes"])
def _matmul_kernel(
    x_ptr,  # [rows, width]
    matrix_ptr,  # These three are a `Weight`'s.
    scales_ptr,
    bias_ptr,
    residual_ptr,  # [rows, outputs], or None
    out_ptr,  # [rows, outputs] float32
    rounded_ptr,  # The same in the operand's type, or None
    num_rows,
    residual_stride,
    row_bytes,
    early_bytes,
    num_columns,
    num_outputs,
    num_units,
    num_groups,
    gated: tl.constexpr,
    code: tl.constexpr,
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
    columns, is_row = tile_columns_of(column_tile, num_columns, tile_columns), rows < num_rows
    if overlap and tile_rows == _FEW_ROWS:
        # The weights depend on no earlier kernel, so memory can work while the small ones run.
        is_early = column_tile * tile_columns < _EARLY_COLUMNS
        _prefetch(matrix_ptr, columns, row_bytes, tl.where(is_early, early_bytes, 0))
    await_inputs(overlap)

    weights = (matrix_ptr, scales_ptr, columns, num_units, num_groups)
    total = multiply(x_ptr, rows, is_row, *weights, code, tile_depth, swap)
    release_next(overlap)  # Any earlier, and waiting programs would crowd out working ones.
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns)[None, :]
    results = (residual_ptr, out_ptr, rounded_ptr)
    finish(total, rows, is_row, column_tile, *results, num_outputs, residual_stride, gated)


def product_options(weight: Weight, tile: Tile) -> dict[str, Any]:
    """Returns the arguments that a weight and a tile give every kernel that multiplies."""
    return {
        "num_columns": len(weight.matrix),
        "num_outputs": weight.outputs,
        "num_units": weight.width // WIDTH_UNIT,
        "num_groups": weight.num_groups,
        "gated": weight.gated,
        "code": coding(weight.form, tile.depth),
        "tile_rows": tile.rows,
        "tile_columns": tile.columns,
        "tile_depth": tile.depth,
        "swap": tile.swap,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def linear(x: Tensor, weight: Weight, norm: RmsNorm | None, residual: Tensor | None) -> Tensor:
    """See `Backend.linear`."""
    return product(operand(x, weight.form.dtype, norm, weight.order), weight, residual)


def product(x: Tensor, weight: Weight, residual: Tensor | None, tile: Tile | None = None) -> Tensor:
    """Does `linear` on what `operand` has made of its input, with the best tile known or `tile`."""
    columns, out = len(weight.matrix), x.new_empty((len(x), weight.outputs), dtype=torch.float32)
    if not out.numel():
        return out
    if residual is not None and residual.stride(1) != 1:
        residual = residual.contiguous()
    if tile is None and len(x) <= FEW_ROWS:
        tile = tuned.get(shape_of(weight))
    tile = tile or choose_tile(len(x), columns, weight.form, architecture(x.device))
    launch(
        _matmul_kernel,
        (triton.cdiv(len(x), tile.rows) * triton.cdiv(columns, tile.columns),),
        x,
        weight.matrix,
        weight.scales,
        weight.bias,
        residual,
        out,
        new_rounded_copy(out, weight.form.dtype) if weight.gated else None,
        len(x),
        0 if residual is None else residual.stride(0),
        weight.matrix.nbytes // columns,
        _EARLY_BYTES // min(columns, _EARLY_COLUMNS.value) if tile.prefetches else 0,
        **product_options(weight, tile),
    )
    return out
