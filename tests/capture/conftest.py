import pytest

from specstep.ops.native import load_library


@pytest.fixture(autouse=True)
def needs_kernels():
    if not (load_library("model") and load_library("sampling")):
        pytest.skip("the reference is never captured")
