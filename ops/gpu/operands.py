"""The input of a product: normed, rounded to the weights' type, and padded as they are.

Attention and a gated layer are each followed by a product without a norm. They write its operand
beside their own result, which saves the launch that would round it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from specstep.ops.backend import RmsNorm
from specstep.ops.gpu.launching import aligned, await_inputs, launch, release_next
from specstep.ops.gpu.weights import WIDTH_UNIT

_rounded_copies = WeakIdKeyDictionary()


def new_rounded_copy(out: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Returns a tensor that the kernel which writes `out` must fill too, if one could be of use."""
    if dtype == torch.float32 or out.shape[1] % WIDTH_UNIT:
        return None
    copy = _rounded_copies[out] = torch.empty_like(out, dtype=dtype)
    return copy


def rounded_copy(x: Tensor) -> Tensor | None:
    """Returns the copy that was written with `x`, if any."""
    return _rounded_copies.get(x)


@triton.jit
def _operand_kernel(
    x_ptr,  # [rows, inputs] float32
    norm_ptr,  # [inputs] float32, or None; with it, one block holds a whole row
    order_ptr,  # [width], or None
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
    places = tl.program_id(1) * block + tl.arange(0, block)
    channels, inside = places, places < inputs
    if order_ptr is not None:
        channels = tl.load(order_ptr + places, inside, 0)
    x = tl.load(x_ptr + row * inputs + channels, inside, 0.0)
    if norm_ptr is not None:
        gain = tl.load(norm_ptr + channels, inside, 0.0)
        x = x * tl.rsqrt(tl.sum(x * x) / inputs + eps) * gain
    tl.store(out_ptr + row * width + places, x, places < width)


def operand(
    x: Tensor, dtype: torch.dtype, norm: RmsNorm | None = None, order: Tensor | None = None
) -> Tensor:
    """Turns `[rows, inputs]` float32 into the `[rows, width]` that a `Weight` multiplies."""
    copy, inputs = rounded_copy(x), x.shape[1]
    if copy is not None and copy.dtype == dtype and norm is None and order is None:
        return copy
    width = inputs + -inputs % WIDTH_UNIT
    out = x.new_empty((len(x), width), dtype=dtype)
    if not len(x):
        return out
    block = triton.next_power_of_2(width) if norm else 1024
    launch(
        _operand_kernel,
        (len(x), triton.cdiv(width, block)),
        aligned(x),
        aligned(norm.weight) if norm else None,
        order,
        out,
        inputs,
        width,
        norm.eps if norm else 0.0,
        block=block,
        num_warps=8 if block > 1024 else 4,
    )
    return out
