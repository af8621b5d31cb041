"""Chooses the kernels for a device."""

import torch

from specstep.ops.backend import Backend
from specstep.ops.cpu import CpuBackend
from specstep.ops.gpu.first_use import checked, runs_triton
from specstep.ops.native import load_library
from specstep.ops.reference import ReferenceBackend


def select_backend(device: torch.device) -> Backend:
    """Returns the fastest backend that works on a device."""
    if runs_triton(device):
        return checked("model kernels", lambda: _triton_backend(device)) or ReferenceBackend(device)
    if device.type == "cpu" and load_library("model"):
        return CpuBackend()
    return ReferenceBackend(device)


def _triton_backend(device: torch.device) -> Backend:
    from specstep.ops.gpu.backend import TritonBackend

    return TritonBackend(device)
