"""Where the Triton kernels' tests run: on a GPU, or on the CPU under the interpreter.

Triton reads TRITON_INTERPRET as it defines a kernel, its own library's included, so one process
cannot do both. `tests/gpu/test_without_a_gpu.py` starts the interpreted run.
"""

import pytest
import torch

from specstep.ops.gpu.first_use import is_interpreted

DEVICE = torch.device("cpu" if is_interpreted() else "cuda")
gpu_or_interpreter = [] if is_interpreted() else [pytest.mark.gpu]
