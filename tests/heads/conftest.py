import pytest

from support.heads import HEADS


@pytest.fixture(params=HEADS)
def head(request, heads):
    return heads(request.param)
