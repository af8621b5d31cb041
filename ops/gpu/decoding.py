"""Turns the words of `weights.py` into numbers, for a product or an embedding.

Instructions that convert are slower than memory, and `sm_80` has none for FP8. So a weight's bits
are masked into a 16-bit float, two to a register, which is then a power of two times the stored
number. The scale makes up for that power. All but the product with the scale is exact.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import INTERPRETED, await_inputs, launch, release_next
from specstep.ops.gpu.weights import WIDTH_UNIT, Form, Weight

_UNIT = tl.constexpr(WIDTH_UNIT)
_EMBED_BLOCK = 1024


def coding(form: Form, depth: int) -> tuple[int, bool, bool, int, int]:
    """Gives a kernel that reads `depth` inputs at a time its `code`.

    That is four fields of the form, and the size of the runs of inputs that never cross the edge
    of a group or of the `depth`.
    """
    run = math.gcd(form.group_size, depth)
    return form.bits, form.is_float8, form.has_zeros, form.group_size, run


@triton.jit
def _split_words(words, bits: tl.constexpr):
    """Turns `[columns, words]` into `[columns, depth / 2]`, with a weight low in each half.

    Shifts by a range would be shorter, but Triton then sends every weight through shared memory.
    """
    words = tl.reshape(words, (words.shape[0], words.shape[1] // 4, 4))
    pairs = tl.join(words, words >> 8)
    if bits == 4:
        pairs = tl.permute(tl.join(pairs, pairs >> 4), (0, 1, 4, 2, 3))
    return tl.reshape(pairs, (words.shape[0], words.shape[1] * 64 // bits))


@triton.jit
def _as_floats(pairs, dtype: tl.constexpr):
    """Reads `[columns, depth / 2]` int32 as `[columns, depth]` of a 16-bit type."""
    if INTERPRETED:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:  # The same, but the compiler cannot split the work before it into halves too.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), True, 1
        )
    halves = tl.reshape(tl.join(low, high), (pairs.shape[0], 2 * pairs.shape[1]))
    if INTERPRETED and dtype == tl.bfloat16:  # It has no bfloat16 arithmetic.
        return (halves.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return halves.to(dtype, bitcast=True)


@triton.jit
def _spread(by_run, values):
    """Repeats each of `[columns, runs]` over its run of the `values`, and in their type."""
    by_run = by_run.to(values.dtype)[:, :, None]
    spread = tl.broadcast_to(
        by_run, (by_run.shape[0], by_run.shape[1], values.shape[1] // by_run.shape[1])
    )
    return tl.reshape(spread, values.shape)


@triton.jit
def load_quantized(
    matrix_ptr,
    scales_ptr,
    columns,
    start,
    num_units,
    num_groups,
    depth: tl.constexpr,
    dtype: tl.constexpr,
    code: tl.constexpr,
    widens: tl.constexpr = False,
):
    """Returns `[columns, depth]` weights, from input `start`. Those past the end are finite.

    They have `dtype`, to which a scale is rounded first, or with `widens` they are float32.
    """
    bits: tl.constexpr = code[0]
    is_float8: tl.constexpr = code[1]
    has_zeros: tl.constexpr = code[2]
    group_size: tl.constexpr = code[3]
    run: tl.constexpr = code[4]
    is_half: tl.constexpr = dtype == tl.float16

    places = start // _UNIT * bits + tl.arange(0, depth // _UNIT * bits)[None, :]
    row_words = num_units * bits
    words = tl.load(matrix_ptr + columns[:, None] * row_words + places, places < row_words, 0)
    pairs, runs = _split_words(words, bits), tl.arange(0, depth // run)[None, :]
    # In the first form Triton sees that they are adjacent.
    groups = start // run + runs if run == group_size else (start + runs * run) // group_size
    scales = tl.load(scales_ptr + columns[:, None] * num_groups + groups, groups < num_groups, 0.0)
    scales = scales.to(tl.float32)

    # What the stored number 1 becomes.
    unit: tl.constexpr = 2.0 ** (
        (-8 if is_half else -120) if is_float8 else (-9 if is_half else -6)
    )
    if is_float8:  # With its fields in place, only the exponent's bias is wrong.
        fields = (pairs & 0x007F007F) << (7 if is_half else 4) | (pairs & 0x00800080) << 8
        values = _as_floats(fields, dtype)
    else:  # A level's bits are that many times the least number above zero.
        values = _as_floats(pairs & (0x00010001 * (2**bits - 1)), dtype)
        lift = tl.full(values.shape, 2.0**15 if is_half else 2.0**127, values.dtype)
        if has_zeros:
            both = scales.to(tl.int32, bitcast=True)
            scales = (both & -256).to(tl.float32, bitcast=True)
            offsets = _spread((both & 255).to(tl.float32) * -unit, values)
        else:
            offsets = tl.full(values.shape, -unit * 2 ** (bits - 1), values.dtype)
        values = tl.fma(values, lift, offsets)
    if widens:
        values = values.to(tl.float32)
    return values * _spread(scales * (1 / unit), values)


@triton.jit(do_not_specialize=["num_units"], do_not_specialize_on_alignment=["ids_ptr"])
def _embed_kernel(
    ids_ptr,  # [rows] int64
    matrix_ptr,
    scales_ptr,
    order_ptr,
    out_ptr,  # [rows, inputs] float32
    inputs,
    num_units,
    num_groups,
    code: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * block
    column = tl.load(ids_ptr + row + tl.arange(0, 1))
    places = start + tl.arange(0, block)[None, :]
    inside = places < inputs
    if scales_ptr is None:
        values = tl.load(matrix_ptr + column[:, None] * (num_units * _UNIT) + places, inside)
    else:
        place = (column, start, num_units, num_groups)
        values = load_quantized(matrix_ptr, scales_ptr, *place, block, tl.float16, code, True)
    if order_ptr is not None:
        places = tl.load(order_ptr + places, inside, 0)
    tl.store(out_ptr + row * inputs + places, values.to(tl.float32), inside)


def embed(weight: Weight, token_ids: Tensor) -> Tensor:
    """See `Backend.embed`. Nothing is rounded to 16 bits."""
    out = token_ids.new_empty((len(token_ids), weight.inputs), dtype=torch.float32)
    if out.numel():
        launch(
            _embed_kernel,
            (len(token_ids), triton.cdiv(weight.inputs, _EMBED_BLOCK)),
            token_ids.long().contiguous(),
            weight.matrix,
            weight.scales,
            weight.order,
            out,
            weight.inputs,
            weight.width // WIDTH_UNIT,
            weight.num_groups,
            code=coding(weight.form, _EMBED_BLOCK),
            block=_EMBED_BLOCK,
        )
    return out
