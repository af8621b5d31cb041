"""The model operations on the C++ kernels in `csrc/model`."""

from specstep.ops.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
