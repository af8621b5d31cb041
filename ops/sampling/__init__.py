"""The sampler's kernels: their interface, their noise, and an implementation for each device."""

from specstep.ops.sampling.select import select_sampling_kernels

__all__ = ["select_sampling_kernels"]
