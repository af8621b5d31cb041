"""Memory is freed at once, without the garbage collector."""

import asyncio
import contextlib
import gc
import weakref

import pytest
import torch

from specstep import LLM, GuidedDecodingParams, NGramDecodingConfig, SamplingParams
from support.pairs import engines


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def large_tensors():
    tensors = (
        each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
    )
    return {id(tensor): tuple(tensor.shape) for tensor in tensors if tensor.numel() > 4000}


@pytest.mark.parametrize(
    "options",
    [{}, {"draft_len": 3}, {"backend": "transformers"}, {"tensor_parallel_size": 2}],
    ids=str,
)
def test_shutdown_frees_the_weights_and_the_caches(pair, options):
    pytest.importorskip("llguidance")
    LLM(pair.target, backend=options.get("backend", "auto")).shutdown()  # Imports make cycles.
    gc.collect()
    before = large_tensors()
    llm = LLM(pair.target, draft=pair.draft, device="cpu", **options)
    guide = GuidedDecodingParams(regex="a+")
    llm.generate("a", SamplingParams(max_tokens=8, temperature=1, guided_decoding=guide))
    asyncio.run(llm.generate_async("a", SamplingParams(max_tokens=8)))
    held = [weakref.ref(each) for each in (*engines(llm), llm.engine.jobs.grammars)]
    with contextlib.suppress(ZeroDivisionError):
        llm.engine.call(lambda executor: 1 / 0)
    llm.shutdown()
    assert [each() for each in held] == [None] * 3
    assert [shape for key, shape in large_tensors().items() if key not in before] == []


def test_an_aborted_request_keeps_no_logits(pair):
    with LLM(pair.target, draft=pair.draft, draft_len=3) as llm:
        stream = llm.stream("a", SamplingParams(temperature=1, ignore_eos=True))
        next(stream), next(stream)
        [request] = llm.engine.executor.scheduler.running.values()
        stream.close()
    assert request.finish_reason == "abort"
    assert request.py_target_probs is request.py_draft_logits is None


@pytest.mark.parametrize("config", [None, NGramDecodingConfig(max_matching_ngram_size=3)])
def test_ended_requests_are_not_kept(pair, config):
    drafts = {"speculative_config": config} if config else {"draft": pair.draft, "draft_len": 2}
    with LLM(pair.target, **drafts) as llm:
        jobs = [
            llm.engine.jobs.create(p, SamplingParams(max_tokens=9), streams=False) for p in "ab"
        ]
        held = [weakref.ref(job.requests[0]) for job in jobs]
        list(llm.engine.read(jobs))
        del jobs
        llm.generate("c", SamplingParams(max_tokens=9))
        assert [each() for each in held] == [None, None]
