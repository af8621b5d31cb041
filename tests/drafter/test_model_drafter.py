import pytest
import torch

from specstep import (
    LlmRequest,
    ModelDrafter,
    PyExecutor,
    SamplingParams,
    ScheduledRequests,
    SpecstepError,
)
from support.engines import TableEngine, counting_table, make_sampler, run


def drafted(drafter, *requests):
    drafter.prepare_draft_tokens(ScheduledRequests(generation_requests=list(requests)))
    return [request.py_draft_tokens for request in requests]


@pytest.mark.parametrize("length", [1, 4])
def test_each_draft_comes_with_its_row_of_raw_logits(length):
    engine, request = TableEngine(counting_table(9)), LlmRequest(0, [2], SamplingParams(top_k=3))
    assert request.py_draft_logits is None and request.py_target_probs is None
    assert drafted(ModelDrafter(engine, make_sampler(), length), request) == [[3, 4, 5, 6][:length]]
    assert torch.equal(request.py_draft_logits, engine.table[2 : 2 + length])


@pytest.mark.parametrize(
    ("sampler", "asks"),
    [(make_sampler(), True), (make_sampler(enable_mixed_sampler=False), False), (object(), False)],
)
def test_logits_are_asked_for_exactly_under_a_mixed_torch_sampler(sampler, asks):
    engine, request = TableEngine(counting_table(9)), LlmRequest(0, [2])
    assert drafted(ModelDrafter(engine, sampler, 2), request) == [[3, 4]]
    assert engine.feeds[0].return_generation_logits is asks
    assert (request.py_draft_logits is not None) is asks


@pytest.mark.parametrize("answer", [None, torch.tensor([3]), torch.zeros(2, 9)])
def test_missing_logits_are_a_clear_error(answer):
    engine = TableEngine(counting_table(9))
    engine.forward = lambda feeds: answer
    with pytest.raises(SpecstepError, match="asked for generation logits"):
        drafted(ModelDrafter(engine, make_sampler(), 2), LlmRequest(0, [2]))


def test_an_engine_may_return_token_ids_when_no_logits_are_asked_for():
    engine = TableEngine(counting_table(9))
    engine.forward = lambda feeds: torch.tensor([7])
    drafter = ModelDrafter(engine, make_sampler(enable_mixed_sampler=False), 2)
    assert drafted(drafter, LlmRequest(0, [2])) == [[7, 7]]


def test_drafts_end_early_at_eos_and_at_every_limit():
    engine = TableEngine(counting_table(20), max_seq_len=10)
    requests = [
        LlmRequest(0, [0], eos_token_ids=[2]),
        LlmRequest(1, [3], SamplingParams(max_tokens=2)),
        LlmRequest(2, [6]),
        LlmRequest(3, [9], SamplingParams(draft_len=0)),
        LlmRequest(4, [12] * 8),
        LlmRequest(5, [12] * 11),
    ]
    drafts = drafted(ModelDrafter(engine, make_sampler(), 4), *requests)
    assert drafts == [[1, 2], [4], [7, 8, 9, 10], [], [13, 14, 15], []]
    for request, tokens in zip(requests, drafts, strict=True):
        logits = request.py_draft_logits
        assert ([] if logits is None else logits.argmax(-1).tolist()) == tokens


def test_logits_that_await_verification_survive_drafting_for_others():
    drafter = ModelDrafter(TableEngine(counting_table(9)), make_sampler(), 2)
    first, second = LlmRequest(0, [0]), LlmRequest(1, [5])
    drafted(drafter, first)
    drafted(drafter, second)
    assert first.py_draft_logits.argmax(-1).tolist() == [1, 2]


def test_the_cache_forgets_drafts_that_somebody_replaced():
    drafter = ModelDrafter(TableEngine(counting_table(9)), make_sampler(), 3)
    request = LlmRequest(0, [0])
    drafted(drafter, request)
    request.py_draft_tokens = [4, 4, 4]
    request.add_step([4, 4, 5], max_seq_len=100)
    assert drafted(drafter, request) == [[6, 7, 8]]


def test_accepted_drafts_do_not_run_through_the_draft_again():
    sampler, rows = make_sampler(), []
    drafter = ModelDrafter(TableEngine(counting_table(50), on_pass=rows.append), sampler, 4)
    executor = PyExecutor(TableEngine(counting_table(50)), sampler, drafter)
    run(executor, [LlmRequest(0, [0], SamplingParams(max_tokens=16))])
    assert rows == [2, 1, 1, 1] * 3  # Only the last draft and the bonus token are new.


def test_the_draft_catches_up_after_a_pause():
    sampler, request = make_sampler(), LlmRequest(0, [0], SamplingParams(max_tokens=31))
    drafter = ModelDrafter(TableEngine(counting_table(50)), sampler, 4)
    executor = PyExecutor(TableEngine(counting_table(50)), sampler, drafter)
    executor.add_request(request)
    for length in [4] * 3 + [0] * 10 + [4] * 2:
        drafter.max_draft_len = length
        executor.step()
    assert request.output_token_ids == list(range(1, 32))
    assert request.speculation.accepted == request.speculation.drafted == 16


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_a_self_draft_is_always_accepted_as_requests_change_rows(verification):
    table = torch.randn(6, 6) * 2
    sampler = make_sampler(verification=verification)
    executor = PyExecutor(TableEngine(table), sampler, ModelDrafter(TableEngine(table), sampler, 3))
    requests = [
        LlmRequest(i, [i], SamplingParams(max_tokens=3 + 9 * i, temperature=0.4 + i, top_k=i + 2))
        for i in range(4)
    ]
    run(executor, requests)
    assert all(r.speculation.accepted == r.speculation.drafted > 0 for r in requests)
