"""What may happen to a request, or to its caller, while a captured step is on its way."""

import weakref

import pytest
import torch

from specstep import LlmRequest, ModelDrafter, PyExecutor, SamplingParams, TorchSampler
from specstep.executor.commands import reset_prefix_cache
from specstep.models.slots import Slots
from support.engines import make_sampler, run
from support.graphs import capturing
from support.native import native_engine, on_thread_ranks, random_tokens

pytestmark = pytest.mark.filterwarnings("error:specstep")


def executor_of(target, draft, size=None, **options):
    with capturing():
        target, draft = (native_engine(each, **options) for each in (target, draft))
    sampler = make_sampler(verification="auto")
    return PyExecutor(target, sampler, ModelDrafter(draft, sampler, 3, size))


def start(executor, requests, steps):
    for request in requests:
        executor.add_request(request)
    for _ in range(steps):
        executor.step()


def test_a_request_behind_its_twin_keeps_the_pages_that_its_step_fills(pair):
    """A side draft that is kept is not cached, which leaves room for a prefix hit."""
    params = SamplingParams(temperature=1, seed=1, max_tokens=40, logprobs=0)
    first, second = (LlmRequest(index, [1, 2], params, cache_salt="") for index in range(2))
    executor = executor_of(pair.target, pair.draft, 12, page_size=2)

    run(executor, [first]), run(executor, [second])

    assert second.py_result.logprobs == first.py_result.logprobs


def test_a_request_that_got_no_token_takes_no_rows_in_the_next_step(pair):
    executor = executor_of(pair.target, pair.draft)
    stuck = LlmRequest(0, [9], SamplingParams(allowed_token_ids=[1], draft_len=0))
    stuck.bad_word_ids = ((1, 1),)

    start(executor, [stuck, LlmRequest(1, [9])], 3)

    [(step, _)] = executor.graphs.steps.values()
    assert stuck.finish_reason == "error" and step.board.first_rows[1] == 0


def test_a_steps_depth_does_not_limit_the_next(pair):
    executor, request = executor_of(pair.target, pair.draft), LlmRequest(0, [1, 2])
    vars(executor.scheduler.limits)["draft_len"] = 0
    start(executor, [request], 2)

    vars(executor.scheduler.limits)["draft_len"] = 3
    executor.step()

    assert request.num_pending == 4


def test_a_reset_leaves_no_step_running_and_none_of_its_logits(pair):
    executor = executor_of(pair.target, pair.draft)
    start(executor, [LlmRequest(0, [1, 2])], 3)
    flight, log = weakref.ref(executor._flight), executor.engine.recorder.log

    log.clear()
    reset_prefix_cache(executor)

    assert flight() is None and log == ["wait"]


def test_calls_may_enter_and_leave_inference_mode(pair):
    def generate(executor, count):
        params = SamplingParams(max_tokens=5, presence_penalty=1, logprobs=1)
        return run(executor, [LlmRequest(i, random_tokens(3), params) for i in range(count)])[0]

    with torch.inference_mode():
        executor = executor_of(pair.target, pair.draft)
        executor.graphs._slots.double()
        expected = generate(executor, 1)

    assert generate(executor, 1) == generate(executor, 2) == expected


def test_slots_that_cannot_grow_stay_as_they_are(monkeypatch):
    slots, zeros = Slots(torch.device("cpu"), 2), torch.zeros
    slots.array("large", 1000)

    def limited(size, **options):
        if size[-1] == 1000:
            raise torch.OutOfMemoryError
        return zeros(size, **options)

    monkeypatch.setattr(torch, "zeros", limited)
    with pytest.raises(torch.OutOfMemoryError):
        slots.double()

    assert {len(each) for each in slots.first(9).values()} == {slots.capacity} == {2}


def test_no_rank_captures_steps_unless_all_can(pair):
    def work(ranks):
        sampler = TorchSampler(make_sampler().args, ranks)
        draft = native_engine(pair.draft, cuda_graphs=ranks.rank == 0)
        target = native_engine(pair.target, communicator=ranks)
        return PyExecutor(target, sampler, ModelDrafter(draft, sampler, 3)).graphs

    with capturing():
        assert on_thread_ranks(2, work) == [None, None]
