"""`auto` with captured steps, on a device whose clock follows a model of its costs."""

import pytest

from specstep import (
    DraftBudget,
    LlmRequest,
    ModelDrafter,
    NGramDrafter,
    PyExecutor,
    SamplingParams,
)
from specstep.models.decoder import Decoder
from support.engines import make_sampler, run
from support.graphs import CpuRecorder, capturing
from support.native import native_engine, random_tokens


def timed(pair, monkeypatch, count, draft_len, free_rows):
    """Returns the device's seconds, the requests and the log. Its draft costs a fifth."""
    now = [0.0]
    recorder, forward = CpuRecorder(clock=lambda: now[0]), Decoder.forward
    with capturing(lambda: recorder):
        target, draft = native_engine(pair.target), native_engine(pair.draft)
    target.weight_bytes, draft.weight_bytes = 5e7, 1e7

    def costly(decoder, token_ids, *args):
        share = 1 if decoder is target.decoder else 0.2
        now[0] += share * max(1, len(token_ids) / free_rows) / 200
        return forward(decoder, token_ids, *args)

    monkeypatch.setattr(Decoder, "forward", costly)
    sampler = make_sampler(verification="auto")
    drafter = NGramDrafter(0, beside=ModelDrafter(draft, sampler, 16))
    budget = DraftBudget(target, drafter, sampler)
    budget.tree_size = 0
    executor = PyExecutor(target, sampler, drafter, budget=budget, draft_len=draft_len)
    # A first run is not a replay, and would count three times.
    executor.graphs.captures.first_run = lambda work, _: (work(), work)[1]
    params = SamplingParams(max_tokens=120)
    requests = [LlmRequest(index, random_tokens(4, index), params) for index in range(count)]
    run(executor, requests)
    monkeypatch.undo()
    return now[0], executor.stats, recorder.log.count("wait")


@pytest.mark.parametrize(("count", "free_rows", "least"), [(1, 64, 1.3), (16, 4, 0.95)])
def test_it_drafts_where_rows_are_cheap_and_stops_where_they_are_not(
    pair, monkeypatch, count, free_rows, least
):
    plain, *_ = timed(pair, monkeypatch, count, 0, free_rows)
    seconds, stats, waits = timed(pair, monkeypatch, count, None, free_rows)

    assert plain / seconds > least
    assert waits <= stats.steps
    assert stats.seconds["draft"] + stats.seconds["target"] == pytest.approx(seconds, rel=0.1)
