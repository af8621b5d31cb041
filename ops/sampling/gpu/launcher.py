"""Starts kernels that are compiled once, whatever their arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from specstep.ops.gpu import launching


class Kernel:
    """Decorates a kernel whose first argument is a tensor, and whose last is `overlap`.

    Nothing is specialised on a value or an alignment. So the first-use check tries the very code
    that runs later, and a launch can skip Triton's search for a variant, which is most of its cost.
    Each tensor argument must keep one type, and each integer needs an annotation.
    """

    def __init__(self, function: Callable[..., None], num_warps: int = 4) -> None:
        names = list(inspect.signature(function).parameters)[:-1]
        self._source = triton.jit(function, do_not_specialize=names)
        self._num_warps = num_warps
        self._compiled: dict[torch.device, Any] = {}

    def __call__(self, rows: int, tiles: int, first: Tensor, *args: Tensor | int) -> None:
        """Runs a grid of `rows` by `tiles` programs on the first tensor's device."""
        device, grid = first.device, (rows, tiles, 1)
        overlap = launching.architecture(device) >= 90
        with launching.launching_on(first):
            if (compiled := self._compiled.get(device)) is not None:
                compiled[grid](first, *args, overlap)
                return
            self._compiled[device] = self._source[grid](
                first,
                *args,
                overlap,
                num_warps=self._num_warps,
                launch_pdl=overlap,
                enable_fp_fusion=False,  # So that a formula rounds alike in every kernel.
            )


def scalar_kernel(function: Callable[..., None]) -> Kernel:
    """Decorates a kernel that works on single numbers, for which one warp is enough."""
    return Kernel(function, num_warps=1)
