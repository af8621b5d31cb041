"""Compiles the sampling kernels for an architecture without a device: `python THIS_FILE 90`."""

import sys

import torch
from compile_model_kernels import compile_instead_of_launching
from triton.compiler import CompiledKernel

from specstep.ops.sampling.gpu.kernels import TritonKernels, run_trial

if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    # A kernel's later launches go straight to what was compiled.
    CompiledKernel.__getitem__ = lambda kernel, grid: lambda *args: None
    run_trial(TritonKernels(), torch.device("cpu"))
