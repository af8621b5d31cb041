import asyncio
import sys

import psutil
import pytest
import torch

from specstep import SamplingParams
from specstep.ops.native import available_paths


@pytest.mark.skipif(sys.platform != "linux" or len(available_paths()) < 2, reason="needs libgomp")
def test_an_async_call_ends_the_callers_pool_and_it_comes_back(library):
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
        with_pool = threads()
        asyncio.run(library.generate_async([1], SamplingParams(max_tokens=8)))
        assert with_pool - threads()
        assert torch.get_num_threads() == 2 and torch.ones(1 << 20).sum() == 1 << 20
    finally:
        torch.set_num_threads(before)
