"""Kernels: a PyTorch reference, C++ for CPUs and Triton for GPUs."""
