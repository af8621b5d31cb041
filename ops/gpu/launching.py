"""What the model kernels share: how they start, and the interpreter's stand-ins."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from specstep.ops.gpu.first_use import is_interpreted

INTERPRETED = tl.constexpr(is_interpreted())


@functools.cache
def architecture(device: torch.device) -> int:
    """Returns a device's compute capability, 90 for an H100, or 0 under the interpreter."""
    if is_interpreted():
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def launching_on(tensor: Tensor) -> AbstractContextManager[object]:
    """Makes a tensor's device the current one, or has the interpreter overflow as a GPU does.

    Kernels compute on masked lanes and padding rows, which may hold anything. The interpreter
    computes with NumPy, which would warn of each infinity and NaN among them.
    """
    if is_interpreted():
        import numpy

        return numpy.errstate(all="ignore")
    return torch.cuda.device(tensor.get_device())


def launch(
    kernel: Any, grid: tuple[int, ...], first: Tensor, /, *args: Any, **options: Any
) -> None:
    """Starts a kernel on its first argument's device.

    From Hopper on, it may start while the kernel before it still runs, which hides the gap
    between the two. So it takes `overlap`, and calls `await_inputs` before it touches memory.
    """
    overlap = architecture(first.device) >= 90
    with launching_on(first):
        # Without contraction, a formula rounds the same way in every kernel that holds it.
        kernel[grid](
            first, *args, overlap=overlap, launch_pdl=overlap, enable_fp_fusion=False, **options
        )


def aligned(x: Tensor) -> Tensor:
    """Returns `x` contiguous and on a 16-byte edge: Triton orders a sum by its input's layout."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


@triton.jit
def release_next(overlap: tl.constexpr):
    """Lets the next kernel start, as far as its `await_inputs`."""
    if overlap:
        gdc_launch_dependents()


@triton.jit
def await_inputs(overlap: tl.constexpr):
    """Waits until every earlier kernel has finished."""
    if overlap:
        gdc_wait()


@triton.jit
def dot(a, b, total):
    """Adds `a @ b` to a float32 `total`, in the order of the inner dimension."""
    if INTERPRETED:  # It would multiply the bit patterns of bfloat16 numbers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
