"""Where the Triton kernels' tests run: on a GPU, or on the CPU under the interpreter.

Triton reads TRITON_INTERPRET as it defines a kernel, its own library's included, so one process
cannot do both. `tests/gpu/test_without_a_gpu.py` starts the interpreted run.
"""

import numpy
import pytest
import torch

from specstep.ops.gpu.first_use import is_interpreted

ON_GPU = not is_interpreted()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
gpu_or_interpreter = [pytest.mark.gpu] if ON_GPU else []


def _patch_the_language_once_per_function():
    """The interpreter scans all of Triton at each call inside a kernel: most of a test's time."""
    from triton.runtime.interpreter import InterpretedFunction

    first_call = InterpretedFunction.__call__

    def call(function, *args, **kwargs):
        if function.fn in function.rewritten_fn:
            return function.rewrite()(*args, **kwargs)
        return first_call(function, *args, **kwargs)

    InterpretedFunction.__call__ = call


def _sum_products_in_order():
    """The interpreter's `dot` calls BLAS, whose rounding may depend on a row's place in a tile."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(builder, a, b, total, *options):
        result = total.data.copy()
        left, right = (numpy.asarray(x.data, result.dtype) for x in (a, b))
        for k in range(left.shape[-1]):
            result += left[:, k, None] * right[k]
        return TensorHandle(result, total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot


if is_interpreted():
    _patch_the_language_once_per_function()
    _sum_products_in_order()
