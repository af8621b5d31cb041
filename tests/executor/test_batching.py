import math
import random

import pytest

from specstep import LLM, LlmRequest, PyExecutor, RequestError, SamplingParams
from support.engines import FunctionDrafter, TableEngine, counting_table, make_sampler, run
from support.pairs import engines, is_idle, visible

PARAMS = SamplingParams(max_tokens=60, ignore_eos=True, temperature=0.9, seed=3, logprobs=1)


def prompts(count, length):
    rng = random.Random(count)
    return [rng.choices(range(256), k=length + index) for index in range(count)]


def count_rows(engine):
    """Returns a list that gets the number of rows of each of the engine's passes."""
    rows, run_decoder = [], engine.run_decoder
    engine.run_decoder = lambda ids, *rest: (rows.append(len(ids)), run_decoder(ids, *rest))[1]
    return rows


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_preempted_requests_equal_their_solo_output(pair, caches_prefixes):
    batch = prompts(4, 20)
    with LLM(pair.target) as plain:
        expected = [visible(plain.generate([prompt], PARAMS))[0] for prompt in batch]
    options = {"kv_cache_tokens": 144, "enable_prefix_caching": caches_prefixes}
    with LLM(pair.target, draft=pair.draft, draft_len=4, max_num_tokens=9, **options) as llm:
        assert visible(llm.generate(batch, PARAMS)) == expected
        assert llm.engine.executor.scheduler.num_preemptions >= 2
        assert is_idle(llm)


def test_a_long_prompt_is_fed_in_chunks_while_others_keep_generating():
    engine = TableEngine(counting_table(300))
    executor = PyExecutor(engine, make_sampler(), max_num_tokens=16)
    short, long = LlmRequest(0, [0]), LlmRequest(1, range(100))
    executor.add_request(short)
    executor.step()
    executor.add_request(long)
    for step in range(1, 8):
        executor.step()
        assert engine.num_cached(1) == min(16 * step, 100)
        assert short.num_output_tokens == step + 1
    assert long.output_token_ids == [100]


def test_no_more_than_the_batch_size_run_at_once():
    sizes = []
    engine = TableEngine(counting_table(30), on_pass=sizes.append)
    requests = [LlmRequest(i, [i], SamplingParams(max_tokens=1 + i)) for i in range(9)]
    outputs = run(PyExecutor(engine, make_sampler(max_num_sequences=3)), requests)
    assert outputs == [list(range(i + 1, 2 * i + 2)) for i in range(9)]
    assert max(sizes) == 3


def test_an_always_wrong_draft_leaks_no_page(pair):
    with LLM(pair.target, draft=pair.stranger, draft_len=6, enable_prefix_caching=False) as llm:
        for prompt in prompts(20, 7):
            llm.generate([prompt], SamplingParams(max_tokens=12))
            assert is_idle(llm)


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_an_abort_frees_both_caches_at_any_stage(pair, steps):
    with LLM(pair.target, draft=pair.draft, draft_len=4, max_num_tokens=16) as llm:
        executor, request = llm.engine.executor, LlmRequest(0, prompts(1, 30)[0], PARAMS)
        executor.add_request(request)
        for _ in range(steps):
            executor.step()
        executor.abort(0)
        executor.abort(0)
        assert request.finish_reason == "abort"
        assert is_idle(llm)


def test_a_request_that_ends_between_draft_and_verify_gets_no_token():
    engine = TableEngine(counting_table(9))
    drafter = FunctionDrafter(lambda request: request.finish("abort") or [2, 3])
    assert run(PyExecutor(engine, make_sampler(), drafter), [LlmRequest(0, [0])]) == [[1]]
    assert not engine.cached


@pytest.mark.parametrize("drafts", [[2, 3, 4, 5, 6, 7, 8], [2, -1, 4], [99], ["2"], None])
def test_a_drafters_junk_is_cut_with_one_warning(drafts, recwarn):
    drafter = FunctionDrafter(lambda request: drafts)
    executor = PyExecutor(TableEngine(counting_table(9)), make_sampler(), drafter)
    assert run(executor, [LlmRequest(0, [0], SamplingParams(max_tokens=4))]) == [[1, 2, 3, 4]]
    is_junk = drafts in ([2, -1, 4], [99], ["2"])
    assert ["FunctionDrafter drafted" in str(each.message) for each in recwarn] == [True] * is_junk


def test_nan_logits_end_only_their_request():
    table = counting_table(20)
    table[2] = math.nan
    requests = [LlmRequest(i, [10 * i], SamplingParams(max_tokens=5)) for i in range(2)]
    outputs = run(PyExecutor(TableEngine(table), make_sampler()), requests)
    assert outputs == [[1, 2], [11, 12, 13, 14, 15]]
    assert requests[0].finish_reason == "error" and "NaN" in requests[0].error


def test_a_failed_step_ends_the_running_requests_and_spares_the_waiting():
    engine = TableEngine(counting_table(9), on_pass=lambda rows: 1 / 0)
    executor = PyExecutor(engine, make_sampler(max_num_sequences=1))
    first, second = (LlmRequest(i, [0], SamplingParams(max_tokens=2)) for i in range(2))
    executor.add_request(first)
    executor.add_request(second)
    with pytest.raises(RequestError, match="already in use"):
        executor.add_request(second)
    with pytest.raises(ZeroDivisionError):
        executor.step()
    engine.on_pass = None
    run(executor, [])
    assert (first.finish_reason, second.output_token_ids, engine.cached) == ("error", [1, 2], {})


def test_a_repeated_prompt_is_run_once_in_both_models_unless_its_salt_differs(pair):
    with LLM(pair.target, draft=pair.draft, draft_len=2) as llm:
        [prompt], params = prompts(1, 1000), SamplingParams(max_tokens=4, temperature=1, seed=1)
        first = visible(llm.generate([prompt], params))
        target_rows, draft_rows = map(count_rows, engines(llm))
        assert visible(llm.generate([prompt], params)) == first
        assert sum(target_rows) < 30 and sum(draft_rows) < 30
        assert visible(llm.generate([prompt], params, cache_salt="other")) == first
        assert sum(target_rows) > 1000 and sum(draft_rows) > 1000


@pytest.mark.parametrize("caches_prefixes", [False, True])
def test_samples_share_their_prompt(pair, caches_prefixes):
    with LLM(pair.target, enable_prefix_caching=caches_prefixes, max_num_tokens=128) as llm:
        rows = count_rows(engines(llm)[0])
        params = SamplingParams(max_tokens=8, temperature=1.5, seed=1, n=4, prompt_logprobs=0)
        [result] = llm.generate(prompts(1, 300), params)
    assert sum(rows) < 300 + 4 * 24
    assert [output.index for output in result.outputs] == [0, 1, 2, 3]
    assert len({tuple(output.token_ids) for output in result.outputs}) == 4
    assert len(result.prompt_logprobs) == 300
