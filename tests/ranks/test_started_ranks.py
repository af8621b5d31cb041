"""`LLM(tensor_parallel_size=N)` in a plain process."""

import asyncio
import subprocess
import sys
import threading
import time

import psutil
import pytest

from specstep import LLM, RankError, RequestError, SamplingParams
from specstep.ranks.launch import launched_rank, launched_size
from specstep.ranks.link import default_timeout
from support.engines import FunctionDrafter
from support.mpi_jobs import run_job
from support.pairs import visible
from support.updates import stored

PROMPTS = [[1, 2, 3], [4] * 400]


def params(**options):
    return SamplingParams(max_tokens=12, temperature=1, seed=1, prompt_logprobs=1, **options)


def load(models, ranks, **options):
    """Returns an `LLM` and the processes that it started."""
    before = set(psutil.Process().children())
    llm = LLM(models / "bare", tensor_parallel_size=ranks, device="cpu", **options)
    return llm, set(psutil.Process().children()) - before


class Unloadable:
    def __call__(self, tokens, logits):
        return logits

    def __reduce__(self):
        return int, ("no number",)


def test_started_ranks_equal_one_rank_and_end_at_shutdown(models, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("SPECSTEP_RANK_ROUTE", "messages")
    options = [params(), params(logits_processor=lambda tokens, logits: -logits)]
    expected = visible(load(models, 1)[0].generate(PROMPTS, options))
    llm, children = load(models, 3, draft=models / "bare", draft_len=2)
    with llm:
        assert len(children) == 2
        assert visible(llm.generate(PROMPTS, options)) == expected

        lock = threading.Lock()
        with pytest.raises(RequestError, match="logits_processor cannot be sent"):
            llm.generate([1], params(logits_processor=lambda tokens, logits: lock and logits))
        [result] = llm.generate([1], params(logits_processor=Unloadable()))
        assert "logits_processor cannot be sent" in result.outputs[0].error
        assert visible([asyncio.run(llm.generate_async(PROMPTS[0], params()))]) == expected[:1]

        new, alone = stored(models / "draft"), load(models, 1)[0]
        new = {name: new[name] for name in sorted(new)[::2]}
        stream = llm.stream(PROMPTS[0], params())
        next(stream), llm.sleep()
        with pytest.raises(ValueError, match="has no tensor"):
            llm.update_weights({"norm": new["lm_head.weight"]})
        llm.update_weights(new), llm.update_weights(new, draft=True), llm.wake_up()
        alone.update_weights(new)
        assert list(stream)[-1].outputs[0].finish_reason == "length"
        assert visible(llm.generate(PROMPTS, options)) == visible(alone.generate(PROMPTS, options))
    assert not any(child.is_running() for child in children)


def test_a_rank_killed_while_idle_is_noticed(models):
    llm, [child] = load(models, 2)
    with llm:
        child.kill()
        deadline = time.monotonic() + 20
        while not llm.engine.failure and time.monotonic() < deadline:
            time.sleep(0.05)
        assert llm.engine.failure
        with pytest.raises(RankError, match="rank 1 was killed by signal 9"):
            llm.generate([1])


def test_a_drafter_that_cannot_be_sent_is_refused_at_once(models):
    with pytest.raises(ValueError, match="cannot be sent to the other ranks"):
        load(models, 2, draft=FunctionDrafter(threading.Lock().locked))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("none", None),
        ("raise", "RankError: rank 1 failed: OSError: the disk is on fire"),
        ("SIGSTOP", "RankError: rank 1 has not answered for 3 s"),
        ("parent-SIGINT", "KeyboardInterrupt"),
        ("parent-SIGKILL", ""),
    ],
)
def test_a_script_runs_once_and_leaves_no_process(models, fault, cause):
    done = run_job("failing.py", models / "bare", fault, 2, timeout=90, SPECSTEP_RANK_TIMEOUT="3")
    assert done.stdout.count("the script runs") == 1
    assert (done.returncode == 0) == ("the script ends" in done.stdout) == (cause is None)
    assert cause in done.stderr if cause else not done.stderr


def test_one_rank_needs_no_mpi(models):
    code = (
        "import sys, specstep.ranks.launch; assert 'torch' not in sys.modules;"
        "sys.modules['mpi4py'] = None; from specstep import LLM, SamplingParams;"
        "LLM(sys.argv[1], device='cpu').generate([1], SamplingParams(max_tokens=2))"
    )
    subprocess.run([sys.executable, "-c", code, models / "bare"], check=True, timeout=90)


@pytest.mark.parametrize("prefix", ["PMI_", "OMPI_COMM_WORLD_"])
def test_the_rank_comes_from_the_launchers_variables(monkeypatch, prefix):
    assert (launched_rank(), launched_size()) == (0, 1)
    monkeypatch.setenv(f"{prefix}RANK", "2")
    monkeypatch.setenv(f"{prefix}SIZE", "3")
    assert (launched_rank(), launched_size()) == (2, 3)


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_time_out_is_refused(monkeypatch, text):
    monkeypatch.setenv("SPECSTEP_RANK_TIMEOUT", text)
    with pytest.raises(ValueError, match="SPECSTEP_RANK_TIMEOUT must be a number of seconds"):
        default_timeout()
