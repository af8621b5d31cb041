"""Chooses the sampling kernels for a device."""

import torch

from specstep.ops.sampling.cpu import load_cpu_kernels
from specstep.ops.sampling.interface import SamplingKernels
from specstep.ops.sampling.reference import ReferenceKernels


def select_sampling_kernels(device: torch.device) -> SamplingKernels:
    """Returns the fastest sampling kernels that run on `device`. Cheap enough for every call."""
    if device.type == "cpu":
        return load_cpu_kernels() or ReferenceKernels()
    return ReferenceKernels()
