"""Chooses the kernels for a device."""

import torch

from specstep.ops.backend import Backend
from specstep.ops.reference import ReferenceBackend


def select_backend(device: torch.device) -> Backend:
    """Returns the fastest backend that works on a device."""
    return ReferenceBackend(device)
