import pytest
import torch

from support.heads import HEADS


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    """Writes each kind of head once, when it is first asked for."""
    written = {}

    def get(kind):
        if kind not in written:
            torch.manual_seed(0)
            written[kind] = HEADS[kind](tmp_path_factory.mktemp(kind))
        return written[kind]

    return get


@pytest.fixture(params=HEADS)
def head(request, heads):
    return heads(request.param)
