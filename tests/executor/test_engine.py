"""Commands between steps. `ranks/jobs/calls.py` has those under mpirun."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from specstep import LLM, RequestError, SamplingParams, SpecstepError

PARAMS = SamplingParams(max_tokens=30, ignore_eos=True)


@pytest.fixture
def llm(pair):
    with LLM(pair.target, kv_cache_tokens=256, device="cpu") as llm:
        yield llm


def tokens_of(parts):
    return [token for part in parts for token in part.outputs[0].token_ids]


def steps(executor):
    return executor.stats.steps


def wait_for_command(engine):
    deadline = time.monotonic() + 30
    while not engine._commands:
        assert time.monotonic() < deadline
        time.sleep(0.001)


class Hold:
    """A logits processor that keeps the first step from ending until `action` has returned."""

    def __init__(self, action):
        self.has_begun, self._action = threading.Event(), action
        self.params = SamplingParams(max_tokens=30, ignore_eos=True, logits_processor=self)

    def __call__(self, tokens, logits):
        if not self.has_begun.is_set():
            self.has_begun.set()
            self._action()


def test_a_command_waits_for_the_running_step_and_comes_before_the_next(llm):
    hold = Hold(lambda: wait_for_command(llm.engine))
    with ThreadPoolExecutor(1) as pool:
        streamed = pool.submit(tokens_of, llm.stream("a", hold.params))
        assert hold.has_begun.wait(30)
        assert llm.engine.call(steps) == 1
        assert streamed.result() == tokens_of(llm.generate("a", PARAMS))


def test_a_commands_error_is_its_callers_alone(llm):
    stream = llm.stream("a", PARAMS)
    first = next(stream)
    with pytest.raises(ZeroDivisionError):
        llm.engine.call(lambda executor: 1 / 0)
    assert tokens_of([first, *stream]) == tokens_of(llm.generate("a", PARAMS))


def test_a_command_cannot_wait_for_its_own_engine(llm):
    for again in (lambda: llm.engine.call(steps), lambda: llm.generate("a"), llm.shutdown):
        with pytest.raises(SpecstepError, match="cannot wait for its own LLM"):
            llm.engine.call(lambda executor, again=again: again())
    [result] = llm.generate("a", SamplingParams(logits_processor=lambda *_: llm.generate("a")))
    assert "cannot wait for its own LLM" in result.outputs[0].error
    assert len(tokens_of(llm.generate("a", PARAMS))) == 30


def test_ctrl_c_withdraws_a_command_that_has_not_begun(llm):
    has_left, ran = threading.Event(), []

    def interrupt():
        wait_for_command(llm.engine)
        time.sleep(0.05)  # Until its caller waits.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        has_left.wait(30)

    hold = Hold(interrupt)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(llm.generate, "a", hold.params)
        assert hold.has_begun.wait(30)
        with pytest.raises(KeyboardInterrupt):
            llm.engine.call(ran.append)
        has_left.set()
        assert len(tokens_of(result.result())) == 30 and not ran


def test_shutdown_refuses_a_waiting_command_and_later_ones(llm):
    engine, has_begun, may_end = llm.engine, threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        # A server that never gets to its first step.
        pool.submit(engine.serve, may_end.is_set, lambda: (has_begun.set(), may_end.wait(30)))
        assert has_begun.wait(30)
        waiting = pool.submit(engine.call, steps)
        wait_for_command(engine)
        llm.shutdown()
        may_end.set()
        for call in (waiting.result, lambda: engine.call(steps)):
            with pytest.raises(SpecstepError, match="shut down"):
                call()


def test_the_serving_thread_runs_commands_and_outlives_their_errors(llm):
    def client():
        with pytest.raises(ZeroDivisionError):
            llm.engine.call(lambda executor: 1 / 0)
        return llm.engine.call(lambda executor: threading.current_thread())

    clients = []
    with ThreadPoolExecutor(1) as pool:
        llm.engine.serve(lambda: clients[0].done(), lambda: clients.append(pool.submit(client)))
    assert clients[0].result() is threading.current_thread() and not llm.engine.failure


def test_a_caller_goes_on_by_itself_when_serving_ends(llm):
    clients = []

    def start():
        clients.append(pool.submit(llm.engine.call, steps))
        wait_for_command(llm.engine)

    with ThreadPoolExecutor(1) as pool:
        llm.engine.serve(lambda: True, start)
        assert clients[0].result(30) == 0


def test_started_ranks_obey_in_the_same_gap_and_survive_a_bad_command(pair, llm, tmp_path):
    def note(executor):
        (tmp_path / str(os.getpid())).write_text(f"{executor.stats.steps} {executor.has_requests}")

    def notes():
        split.engine.call(note)
        return [path.read_text() for path in tmp_path.iterdir()]

    lock = threading.Lock()
    with LLM(pair.target, kv_cache_tokens=256, device="cpu", tensor_parallel_size=2) as split:
        stream = split.stream("a", PARAMS)
        next(stream)
        assert notes() == ["1 True"] * 2
        stream.close()
        assert notes() == ["1 False"] * 2
        with pytest.raises(ZeroDivisionError):
            split.engine.call(lambda executor: 1 / 0)
        with pytest.raises(RequestError, match="the command cannot be sent"):
            split.engine.call(lambda executor: lock)
        assert tokens_of(split.generate("a", PARAMS)) == tokens_of(llm.generate("a", PARAMS))
