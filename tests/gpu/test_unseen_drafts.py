"""The GPU's way through a step, on a CPU whose draft tokens claim to be on another device."""

import torch

from specstep import LlmRequest, ModelDrafter, PyExecutor, SamplingParams, TorchSampler
from support.native import native_engine


def is_not_a_draft(tensor):
    """Drafts are views of the drafter's `[requests, steps]` token buffer."""
    return tensor.dtype != torch.int64 or tensor._base is None or tensor._base.dim() != 2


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
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(is_not_a_draft), raising=False)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append(1) or tolist(self))

    actual = run_steps(pair, 12)

    assert [request.tokens for request in actual] == [request.tokens for request in expected]
    assert all(isinstance(request.draft_tokens, torch.Tensor) for request in actual)
    assert len(reads) == 12
