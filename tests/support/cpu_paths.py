"""What the tests of the C++ model kernels share."""

from contextlib import contextmanager

import torch

from specstep.ops.native import default_paths

NATIVE_PATHS = default_paths()[1:]
X86_PATHS = [path for path in NATIVE_PATHS if path != "portable"]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
