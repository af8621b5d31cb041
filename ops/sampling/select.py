"""Chooses the sampling kernels for a device."""

import functools

import torch

from specstep.ops.gpu.first_use import checked, runs_triton
from specstep.ops.sampling.cpu import load_cpu_kernels
from specstep.ops.sampling.interface import SamplingKernels
from specstep.ops.sampling.reference import ReferenceKernels


def select_sampling_kernels(device: torch.device) -> SamplingKernels:
    """Returns the fastest sampling kernels that run on `device`. Cheap enough for every call."""
    if runs_triton(device):
        return _triton_or_reference(device)
    if device.type == "cpu":
        return load_cpu_kernels() or ReferenceKernels()
    return ReferenceKernels()


@functools.cache
def _triton_or_reference(device: torch.device) -> SamplingKernels:
    def build() -> SamplingKernels:
        from specstep.ops.sampling.gpu.kernels import build_and_check

        return build_and_check(device)

    return checked("sampler", build) or ReferenceKernels()
