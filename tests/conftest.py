import os
import signal

import pytest
import torch

from support.pairs import write_pair


def pytest_configure():
    # A shell's background job ignores SIGINT, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Workers that each spun a pool of threads would slow each other down.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    """Writes each kind of head once, when it is first asked for."""
    from support.heads import HEADS  # It imports transformers' models, which is slow.

    written = {}

    def get(kind):
        if kind not in written:
            torch.manual_seed(0)
            written[kind] = HEADS[kind](tmp_path_factory.mktemp(kind))
        return written[kind]

    return get
