"""`sleep`, `wake_up` and `reset_prefix_cache` change no output."""

import asyncio
import ctypes
import mmap
import sys
import weakref

import pytest
import torch

from specstep import LLM, SamplingParams, SpecstepError
from specstep.models.offload import Offload
from specstep.ops.native import PATH_VARIABLE, load_library
from support.graphs import capturing
from support.heads import HEADS
from support.pairs import engines, visible
from support.updates import PROMPT, draft_logits, logits, saved_with, stored, trained

PARAMS = SamplingParams(max_tokens=24, temperature=1, seed=2, logprobs=1, ignore_eos=True)


def resident_bytes(tensors):
    """Asks the system how many of the tensors' pages are in memory."""
    total = 0
    for tensor in tensors:
        first = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        flags = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE))()
        size = ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(first), size, flags) == 0
        total += sum(flag & 1 for flag in flags) * mmap.PAGESIZE
    return total


@pytest.mark.skipif(
    sys.platform != "linux", reason="others may keep the pages until they are needed"
)
def test_sleep_gives_the_caches_memory_back(pair):
    llm = LLM(pair.target, draft=pair.draft, draft_len=3, kv_cache_tokens=4096, device="cpu")
    caches = [tensor for engine in engines(llm) for tensor in engine.cache_tensors]
    llm.generate([[i] * 250 for i in range(16)], SamplingParams(max_tokens=4, ignore_eos=True))
    expected, full = visible(llm.generate(PROMPT, PARAMS)), resident_bytes(caches)
    assert full > 0.8 * sum(tensor.nbytes for tensor in caches)
    for call, value in ((llm.sleep, 3), (llm.wake_up, "weights"), (llm.wake_up, ["cache"])):
        with pytest.raises(ValueError, match=r"(level|tags) must be"):
            call(value)
    llm.sleep(), llm.sleep(), llm.wake_up(["weights"])
    assert resident_bytes(caches) < 0.05 * full
    with pytest.raises(SpecstepError, match="asleep; call wake_up"):
        llm.generate("a")
    llm.wake_up(), llm.wake_up()
    assert visible(llm.generate(PROMPT, PARAMS)) == expected


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_running_requests_wait_for_wake_up(pair, backend):
    llm = LLM(pair.target, draft=pair.draft, draft_len=3, backend=backend)
    expected = llm.generate(PROMPT, PARAMS)[0].outputs[0].token_ids
    stream, other = llm.stream(PROMPT, PARAMS), llm.stream(PROMPT, PARAMS)
    parts = [next(stream), next(stream)]
    next(other)
    llm.sleep()
    with pytest.raises(SpecstepError, match="asleep"):  # Nobody else would wake it.
        list(other)
    llm.wake_up()
    assert [t for part in (*parts, *stream) for t in part.outputs[0].token_ids] == expected


def test_an_async_call_waits_through_a_sleep(pair):
    llm = LLM(pair.target)

    async def main():
        stream = llm.stream_async(PROMPT, SamplingParams(ignore_eos=True))
        count = len((await anext(stream)).outputs[0].token_ids)
        llm.sleep()
        [request] = llm.engine.executor.scheduler.waiting.values()
        length = request.num_output_tokens
        await asyncio.sleep(0.05)
        assert request.num_output_tokens == length
        llm.wake_up()
        while count <= length:
            count += len((await anext(stream)).outputs[0].token_ids)
        await stream.aclose()

    asyncio.run(main())


def test_after_a_reset_a_prompt_is_computed_again(pair):
    llm = LLM(pair.target, draft=pair.draft, draft_len=3)
    expected = logits(llm)
    stream = llm.stream(PROMPT, PARAMS)  # It holds the prefix.
    next(stream), next(stream)
    llm.reset_prefix_cache()
    for tensor in (tensor for engine in engines(llm) for tensor in engine.cache_tensors):
        tensor.fill_(torch.nan)
    assert logits(llm) == expected


def check_a_round_of_training(target, draft, tmp_path, device, backend):
    """Sleeps, updates and wakes on a device that has its own memory."""
    options = {"draft": draft, "draft_len": 2, "device": device, "backend": backend}
    options |= {"kv_cache_tokens": 256, "draft_quantization": None}
    llm, new = LLM(target, **options), trained(stored(target))
    before = logits(llm), draft_logits(llm)
    held = [t for each in engines(llm) for t in (*each.cache_tensors, *each.weight_table.memory())]
    llm.sleep()
    assert not any(tensor.untyped_storage().nbytes() for tensor in held)
    llm.wake_up()
    assert (logits(llm), draft_logits(llm)) == before

    llm.sleep(level=2)
    llm.wake_up(tags=["weights"])
    assert all(t.untyped_storage().nbytes() for t in engines(llm)[0].weight_table.memory())
    assert not any(t.untyped_storage().nbytes() for t in engines(llm)[0].cache_tensors)
    llm.sleep()
    llm.update_weights(new)
    llm.wake_up(tags=["kv_cache"])
    fresh = LLM(saved_with(target, tmp_path / "new", new), **options)
    assert (logits(llm), draft_logits(llm)) == (logits(fresh), draft_logits(fresh))

    old = [(name, tensor.to(device)) for name, tensor in sorted(stored(target).items())]
    for part in (old[::2], old[1::2]):  # Under the graphs that have just been captured.
        llm.update_weights(part)
    assert (logits(llm), draft_logits(llm)) == before


@pytest.mark.filterwarnings("ignore:the target has kept")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_weights_that_leave_the_device_come_back(tmp_path, monkeypatch, device, backend):
    if device == "cpu":  # The reference holds no addresses, so it can stand in for a GPU.
        monkeypatch.setenv(PATH_VARIABLE, "reference")
        monkeypatch.setattr("specstep.models.offload.has_own_memory", lambda device: True)
    head = HEADS["dflash"](tmp_path)
    check_a_round_of_training(head.target, head.draft, tmp_path, device, backend)


@pytest.mark.skipif(not load_library("model"), reason="the reference is never captured")
def test_graphs_see_an_update_and_end_with_a_sleep(pair, tmp_path, monkeypatch):
    new, options = trained(stored(pair.target)), {"draft": pair.draft, "draft_len": 3}
    fresh = LLM(saved_with(pair.target, tmp_path, new), **options)
    expected = visible(fresh.generate(PROMPT, PARAMS))
    monkeypatch.setattr("specstep.models.offload.has_own_memory", lambda device: True)
    for method in ("drop_caches", "move_weights"):  # The CPU's kernels keep their addresses.
        monkeypatch.setattr(Offload, method, lambda *_: None)
    with capturing():
        llm = LLM(pair.target, device="cpu", **options)
        graphs, stream = llm.engine.executor.graphs, llm.stream(PROMPT, PARAMS)
        next(stream), next(stream), next(stream)
        llm.update_weights(new)
        assert graphs.steps and visible(llm.generate(PROMPT, PARAMS)) == expected
        recorder = weakref.ref(graphs.captures.recorder)
        llm.sleep()
        llm.wake_up()
        assert not graphs.steps
        assert visible(llm.generate(PROMPT, PARAMS)) == expected and recorder() is None


@pytest.mark.gpu
def test_sleep_frees_a_gpus_memory_and_its_graphs(pair, tmp_path):
    check_a_round_of_training(pair.target, pair.draft, tmp_path, "cuda", "native")
    llm = LLM(pair.target, kv_cache_tokens=2**19, device="cuda")
    cache, _ = sum(tensor.nbytes for tensor in engines(llm)[0].cache_tensors), logits(llm)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    llm.sleep()
    assert reserved - torch.cuda.memory_reserved() > 0.9 * cache
