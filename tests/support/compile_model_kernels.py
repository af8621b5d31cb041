"""Compiles the model kernels for an architecture without a device: `python THIS_FILE 90`.

It goes through the real launchers, and prints each kernel's name and shared memory in bytes.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from specstep.ops.backend import AttentionSpec, Branches, Experts, KvPages, RaggedBatch, RmsNorm
from specstep.ops.gpu import attention, decoding, experts, launching, linear, weights
from specstep.ops.gpu.trials import matrix_of
from specstep.ops.gpu.weights import Form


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
    for module in (launching, linear, experts):
        module.architecture = lambda device: architecture


def launch_every_kernel():
    norm = RmsNorm(torch.ones(128), 1e-5)
    int4 = Form(torch.float16, 4, group_size=64, has_zeros=True, has_order=True)
    float8 = Form(torch.bfloat16, 8, is_float8=True)
    for rows, form in ((1, int4), (1, Form(torch.float32)), (2**14, Form(torch.bfloat16))):
        weight = weights.pack([matrix_of(form, 128, 128)] * 2, torch.ones(256), gated=True)
        linear.linear(torch.ones(rows, 128), weight, norm, torch.ones(rows, 128))

    weight = weights.pack([matrix_of(float8, 128, 128)])
    decoding.embed(weight, torch.zeros(1))
    router, x = weights.pack([torch.ones(16, 128).bfloat16()]), torch.ones(1, 128)
    experts.experts(x, Experts(router, [weight] * 16, [weight] * 16, 2, True), norm, x, None)

    spec = AttentionSpec((0, 0), 128, 1.0, torch.ones(1, 128), None, norm, norm)
    cache = KvPages(*torch.ones(2, 1, 1, 16 * 128, dtype=torch.bfloat16), 16)
    for rows, has_side_rows in ((1, True), (512, False)):
        numbers = torch.zeros(rows, dtype=torch.int32)
        branches = Branches(numbers, numbers[:, None]) if has_side_rows else None
        batch = RaggedBatch(numbers, numbers, numbers[None], rows, branches)
        attention.attention(torch.ones(rows, 4 * 128), cache, batch, spec)


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    launch_every_kernel()
