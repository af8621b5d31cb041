"""Compiles the model kernels for an architecture without a device: `python THIS_FILE 90`.

It goes through the real launchers, and prints each kernel's name and shared memory in bytes.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from specstep.ops.backend import AttentionSpec, Branches, KvPages, RaggedBatch, RmsNorm
from specstep.ops.gpu import attention, launching, linear


class AbsentDriver:
    """All that Triton asks of a driver before it launches."""

    def __init__(self, architecture):
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_instead_of_launching(architecture):
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        compiled = run(kernel, *args, warmup=True, **options)
        print(compiled.name, compiled.metadata.shared)
        return compiled

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(AbsentDriver(architecture))
    launching.architecture = linear.architecture = lambda device: architecture


def launch_every_kernel():
    cpu, norm = torch.device("cpu"), RmsNorm(torch.ones(128), 1e-5)
    for rows, dtype, quantization in (
        (1, torch.bfloat16, "int8"),
        (1, torch.float32, None),
        (1, torch.bfloat16, None),
        (2**14, torch.float16, None),
    ):
        parts = torch.ones(2, 128, 128, dtype=dtype).unbind()
        weight = linear.pack(parts, torch.ones(256), True, quantization, cpu)
        linear.linear(torch.ones(rows, 128), weight, norm, torch.ones(rows, 128))

    spec = AttentionSpec((0, 0), 128, 1.0, torch.ones(1, 128), None, norm, norm)
    cache = KvPages(*torch.ones(2, 1, 1, 16 * 128, dtype=torch.bfloat16), 16)
    for rows in (1, 512):
        numbers = torch.zeros(rows, dtype=torch.int32)
        for branches in (None, Branches(numbers, numbers[:, None])):
            batch = RaggedBatch(numbers, numbers, numbers[None], rows, branches)
            attention.attention(torch.ones(rows, 4 * 128), cache, batch, spec)


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    launch_every_kernel()
