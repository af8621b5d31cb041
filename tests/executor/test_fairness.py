"""One caller's requests hold up another's for a step or two at most."""

import random

import pytest

from specstep import LLM, LlmRequest, PyExecutor, RequestError, SamplingParams
from specstep.drafter import copier
from specstep.drafter.suffix_automaton import SuffixAutomaton
from specstep.sampler import fixed_edits
from support.engines import FunctionDrafter, TableEngine, counting_table, make_sampler


def executor_with(requests, **options):
    """Returns an executor that holds the requests, as one caller's, and the rows of its passes."""
    rows, drafter = [], FunctionDrafter(lambda request: [0] * request.max_drafts)
    engine = TableEngine(counting_table(16), on_pass=rows.append)
    executor = PyExecutor(engine, make_sampler(), drafter, draft_len=0, **options)
    for request in requests:
        request.group = 0
        executor.add_request(request)
    return executor, rows


def steps_for_two_tokens(executor):
    other, steps = LlmRequest(999, [1], SamplingParams(max_tokens=2)), 0
    other.group = 1
    executor.add_request(other)
    while not other.is_finished:
        executor.step()
        steps += 1
    assert other.output_token_ids == [2, 3]
    return steps


def test_a_short_prompt_gets_in_between_the_chunks_of_a_long_one():
    long = LlmRequest(0, [1] * 4000)
    executor, rows = executor_with([long], max_num_tokens=100)
    executor.step()
    assert steps_for_two_tokens(executor) == 2
    assert long.is_mid_prompt and max(rows) <= 101


def test_a_caller_that_fills_the_batch_lets_another_in():
    executor, _ = executor_with([LlmRequest(index, [1]) for index in range(128)])
    executor.step()
    assert steps_for_two_tokens(executor) == 2


def test_many_long_drafts_take_turns_and_keep_their_length():
    params = SamplingParams(draft_len=64, max_tokens=70)
    requests = [LlmRequest(index, [1], params) for index in range(64)]
    executor, rows = executor_with(requests)
    executor.step(), executor.step()
    assert rows[-1] == 4 * 65
    assert steps_for_two_tokens(executor) == 2 and rows[-1] == 65 + 1
    while executor.has_requests:
        executor.step()
    assert len({tuple(each.tokens) for each in requests}) == 1
    assert len({each.speculation.drafted for each in requests[:-1]}) == 1  # The last made way.


@pytest.mark.parametrize(
    ("owner", "name", "most"), [(fixed_edits, "FixedEdits", 1), (copier, "SuffixAutomaton", 2)]
)
def test_the_samples_of_a_prompt_share_their_preparation(pair, monkeypatch, owner, name, most):
    built, build = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: built.append(1) or build(*given))
    params = SamplingParams(n=16, max_tokens=6, logit_bias={5: 1}, prediction="abc")
    with LLM(pair.target, draft="ngram", draft_len=2) as llm:
        llm.generate("abcabc", params)
    assert len(built) == most


def test_forks_of_an_index_equal_fresh_ones():
    rng = random.Random(0)
    start = rng.choices(range(3), k=40)
    base = SuffixAutomaton(start)
    for _ in range(20):
        fork, fresh = base.fork(), SuffixAutomaton(start)
        for token in rng.choices(range(4), k=30):
            fork.append(token), fresh.append(token)
            assert fork.repeat == fresh.repeat


def test_a_text_far_past_the_limit_is_refused_on_its_start(pair, monkeypatch):
    with LLM(pair.target) as llm:
        lengths, encode = [], llm.tokenizer.encode
        monkeypatch.setattr(
            llm.tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text)
        )
        with pytest.raises(RequestError, match="context limit of 2048"):
            llm.generate("a" * 250_000)
    assert sum(lengths) < 20_000
