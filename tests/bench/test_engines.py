import ast
import dataclasses
import os
from contextlib import closing
from functools import partial
from inspect import getsource
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from specstep.apps.bench.checkpoints import write_misleading
from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.engines.hugging_face import TransformersSpec
from specstep.apps.bench.engines.llama_cpp import LlamaSpec, speculation_flags
from specstep.apps.bench.engines.loop import LoopEngine
from specstep.apps.bench.engines.own import OwnEngine, OwnSpec
from specstep.core.errors import SpecstepError

WORK = Work(prompts=[[5, 6, 7, 8]], max_tokens=9, ignore_eos=True)
PLAIN = dataclasses.replace(WORK, speculates=False)
SHORTER = dataclasses.replace(WORK, max_tokens=8)


def own(pair, **arguments):
    arguments = {"model": pair.target, "draft": pair.target, "draft_len": 3, **arguments}
    return OwnSpec((*arguments.items(), ("draft_quantization", None)))


def counts(timing):
    return timing.prompt_tokens, timing.new_tokens, timing.decode_tokens, timing.steps


def test_every_engine_leaves_the_first_token_out_of_decoding(pair, llama):
    spec = TransformersSpec(model=str(pair.target), draft=None, dtype="float32", device="cpu")
    with closing(LlamaSpec(server=llama.server, gguf=llama.fast, context=64).start(1)) as server:
        timings = [engine.run(PLAIN) for engine in (own(pair).load(), spec.load(), server)]
    assert [counts(timing) for timing in timings] == [(4, 9, 8, 8)] * 3
    assert (timings[2].first_token_seconds, timings[2].decode_seconds) == (0.25, 0.8)


def test_a_perfect_draft_is_always_kept_and_a_misleading_one_never(pair, tmp_path):
    write_misleading(str(pair.target), tmp_path)
    perfect, misled = (own(pair, draft=draft).load().run(WORK) for draft in (pair.target, tmp_path))
    assert perfect.checksum == misled.checksum != own(pair).load().run(SHORTER).checksum
    assert (perfect.steps, perfect.drafted, perfect.accepted) == (2, 6, 6)
    assert (misled.steps, misled.accepted) == (8, 0)
    assert misled.drafted > 0


@pytest.mark.parametrize("tied", [False, True])
def test_the_misleading_draft_has_its_originals_logits_rotated(pair, tmp_path, tied):
    config = AutoConfig.from_pretrained(pair.target, tie_word_embeddings=tied)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "good")
    AutoTokenizer.from_pretrained(pair.target).save_pretrained(tmp_path / "good")
    write_misleading(str(tmp_path / "good"), tmp_path / "bad")
    good, bad = (
        torch.from_numpy(own(pair, model=tmp_path / name, draft=None).load().score([5, 6, 7]))
        for name in ("good", "bad")
    )
    assert torch.equal(bad, good.roll(good.shape[1] // 2, dims=1))


@pytest.mark.parametrize("caches", [False, True])
def test_tokens_from_the_prefix_cache_are_counted(pair, caches):
    engine = own(pair, enable_prefix_caching=caches).load()
    work = Work(prompts=[list(range(70))], max_tokens=1)
    assert [bool(engine.run(work).cached_tokens) for _ in range(2)] == [False, caches]


def test_only_the_target_reuses_a_prefill_and_only_for_a_repeat(pair, monkeypatch):
    engine = dataclasses.replace(own(pair), reuses_prefill=True).load()
    target, draft = engine._models
    rows, run_decoder = [], draft.run_decoder
    monkeypatch.setattr(
        draft, "run_decoder", lambda ids, *rest: rows.append(len(ids)) or run_decoder(ids, *rest)
    )
    cached, draft_rows = [], []
    for length in (70, 70, 71):
        rows.clear()
        timing = engine.run(dataclasses.replace(WORK, prompts=[list(range(length))]))
        cached.append(timing.cached_tokens)
        draft_rows.append(rows[0])
    assert (cached, draft_rows) == ([0, 64, 0], [71, 71, 72])
    assert target.cache.pool.num_held == 0


def test_the_timed_loop_is_the_manuals():
    page = (Path(__file__).parents[2] / "docs" / "embedding.md").read_text()
    manual = ast.unparse(ast.parse(page.split("```python")[1].split("```")[0])).splitlines()
    timed = [line.strip() for line in ast.unparse(ast.parse(getsource(LoopEngine))).splitlines()]
    parts = [line for line in manual if line.startswith(("args", "sampler", "drafter", "budget"))]
    steps = [line.strip() for line in manual if line.startswith(("while", " "))]
    assert len(parts) == 4 and set(parts) <= set(timed)
    assert timed[-len(steps) - 1 :] == [*steps, "yield requests"]


def test_llama_cpp_reuses_a_prefill_only_for_a_repeat(llama):
    spec = LlamaSpec(server=llama.server, gguf=llama.fast, context=64, reuses_prefill=True)
    with closing(spec.start(1)) as server:
        for prompt in ([1, 2], [1, 2], [1, 3]):
            server.run(Work(prompts=[prompt], max_tokens=2))
    assert [request["body"]["cache_prompt"] for request in llama.requests()] == [False, True, False]


def test_a_worker_is_frozen_when_idle_and_reports_errors_in_one_line(pair):
    before = set(psutil.Process().children())
    with closing(own(pair).start(1)) as worker:
        [child] = set(psutil.Process().children()) - before
        timing = worker.run(WORK)
        assert worker.call(OwnEngine.describe)["weight_bytes"] > 0
        assert len(worker.call(OwnEngine.score, [5, 6, 7])) == 3
        os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOWAIT)
        assert child.status() == psutil.STATUS_STOPPED
        with pytest.raises(SpecstepError, match="out of range"):
            worker.run(Work(prompts=[[10**6]], max_tokens=1))
        with pytest.raises(SpecstepError, match="specstep has ended"):
            worker.run(WORK)
    assert counts(timing) == (4, 9, 8, 2)
    assert timing.peak_bytes > timing.base_bytes > 1e7
    assert not child.is_running()


def test_llama_cpp_samples_as_we_do_without_a_prompt_cache(llama):
    flags = speculation_flags((llama.fast, 5, 0.4))
    spec = LlamaSpec(server=llama.server, gguf=llama.fast, context=64, flags=flags, slots=2)
    with closing(spec.start(3)) as server:
        timing = server.run(Work(prompts=[[1], [2, 3]], max_tokens=9, temperature=0.8, top_p=0.95))
    [request] = llama.requests()
    wanted = {"samplers": ["temperature", "top_p"], "top_p": 0.95, "cache_prompt": False}
    assert wanted.items() <= request["body"].items()
    wanted = {"--host": "127.0.0.1", "--threads": "3", "--ctx-size": "128", "--cache-ram": "0"}
    assert wanted.items() <= request["flags"].items()
    assert (*counts(timing), timing.drafted, timing.accepted) == (3, 18, 16, 14, 8, 2)
    assert not psutil.pid_exists(request["pid"])


def test_llama_cpp_failures_quote_its_own_words(llama):
    spec = partial(LlamaSpec, server=llama.server, context=4)
    with pytest.raises(SpecstepError, match="did not start: failed to load model"):
        spec(gguf=llama.broken).start(1)
    refused = pytest.raises(SpecstepError, match="context is too small")
    with closing(spec(gguf=llama.fast).start(1)) as server, refused:
        server.run(WORK)
