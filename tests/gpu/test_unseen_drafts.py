"""The GPU's way through a step, on a CPU whose draft tokens claim to be on another device."""

import re
import sys

import torch

from specstep import LlmRequest, ModelDrafter, PyExecutor, SamplingParams, TorchSampler
from support.native import native_engine


def is_called_by_the_step():
    """The CPU kernels stand in for a GPU's, and so may read what they like."""
    caller = sys._getframe(2).f_globals["__name__"]
    return bool(re.match(r"specstep\.(core|models|sampler|drafter|executor)", caller))


def is_cpu(tensor):
    return not (tensor.dtype == torch.int64 and is_called_by_the_step())


class HostReads(torch.overrides.TorchFunctionMode):
    """Lists the calls that would wait for a GPU."""

    WAITING = frozenset(
        {"item", "tolist", "numpy", "cpu", "nonzero", "equal"}
        | {"__int__", "__float__", "__bool__", "__index__", "__contains__", "__array__"}
    )

    def __init__(self):
        super().__init__()
        self.names, self.on_host = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "to" and args[1:2] == ("cpu",) and args[0].dtype == torch.int64:
            self.on_host.append(args[0].clone())  # The step's one wait covers this copy too.
            return self.on_host[-1]
        is_copy = bool(args) and any(getattr(args[0], "_base", None) is t for t in self.on_host)
        if function.__name__ in self.WAITING and is_called_by_the_step() and not is_copy:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


def run_steps(pair, count):
    sampler = TorchSampler(TorchSampler.Args(max_seq_len=256, max_num_sequences=3))
    drafter = ModelDrafter(native_engine(pair.draft), sampler, 4)
    executor = PyExecutor(native_engine(pair.target), sampler, drafter)
    options = ({}, {"temperature": 0.8, "top_p": 0.9}, {"seed": 1, "top_k": 9, "draft_len": 2})
    requests = [
        LlmRequest(index, list(range(index, 5 + 2 * index)), SamplingParams(**option))
        for index, option in enumerate(options)
    ]
    for request in requests:
        executor.add_request(request)
    for _ in range(count):
        executor.step()
    return requests


def test_drafts_that_the_host_never_reads_give_the_same_tokens(pair, monkeypatch):
    expected = run_steps(pair, 12)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(is_cpu), raising=False)

    with HostReads() as reads:
        actual = run_steps(pair, 12)

    assert [request.tokens for request in actual] == [request.tokens for request in expected]
    assert all(isinstance(request.last.draft.tokens, torch.Tensor) for request in actual)
    assert reads.names == ["tolist"] * 12
