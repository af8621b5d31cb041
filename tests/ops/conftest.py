import pytest

from support.cpu_paths import X86_PATHS
from support.opt_in_paths import build_modelled_library


@pytest.fixture(scope="session")
def modelled_library(tmp_path_factory):
    if not X86_PATHS:
        pytest.skip("the software model of the instructions needs AVX2")
    return build_modelled_library(tmp_path_factory.mktemp("modelled"))
