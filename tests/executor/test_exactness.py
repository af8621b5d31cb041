import math
import random
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
import torch

from specstep import LLM, LlmRequest, ModelDrafter, PyExecutor, SamplingParams
from specstep.audit.statistics import fit_frequencies
from specstep.core.results import SpeculationStats
from support.checkpoints import table_checkpoint
from support.engines import TableEngine, counting_table, make_sampler, run
from support.pairs import visible, write_pair

P = torch.tensor([[0.1, 0.5, 0.4], [0.7, 0.2, 0.1], [0.25, 0.15, 0.6]])
Q = torch.tensor([[0.6, 0.35, 0.05], [0.3, 0.3, 0.4], [0.5, 0.3, 0.2]])
LENGTH, DRAWS = 4, 3000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_greedy_output_is_the_same_for_every_draft_length_alone_and_in_a_batch(tmp_path, dtype):
    pair, rng = write_pair(tmp_path, dtype), random.Random(0)
    prompts = [rng.choices(range(256), k=rng.randint(1, 40)) for _ in range(20)]
    params = SamplingParams(max_tokens=64, logprobs=2)
    with LLM(pair.target) as plain:
        expected = visible(plain.generate(prompts, params))
    with LLM(pair.target, draft=pair.draft, enable_prefix_caching=False) as llm:
        for length in range(1, 8):
            results = llm.generate(prompts, replace(params, draft_len=length))
            assert visible(results) == expected
            assert 0 < results[0].speculation.accepted < results[0].speculation.drafted
            alone = llm.generate([prompts[length]], replace(params, draft_len=length))
            assert visible(alone) == [expected[length]]


def random_options(rng, stateless):
    def shift_by_length(tokens, logits):
        logits[(len(tokens) + tokens[-1]) % 256] += 4

    shift_by_length.stateless = stateless
    choices = {
        "temperature": rng.choice([0, 0.3, 0.8, 1.5]),
        "top_k": rng.choice([2, 5, 40]),
        "top_p": rng.choice([0.3, 0.9]),
        "min_p": 0.05,
        "n": 2,
        "stop": rng.sample("abcdefghijklmnop", 4),
        "stop_token_ids": rng.sample(range(256), 5),
        "ignore_eos": True,
        "min_tokens": 9,
        "repetition_penalty": rng.choice([0.7, 1.4]),
        "presence_penalty": rng.choice([-1, 2]),
        "frequency_penalty": 0.7,
        "logit_bias": {256: 4.0, rng.randrange(256): 5.0},
        "allowed_token_ids": range(90, 130),
        "bad_words": ["a", "bc", "dd"],
        "logits_processor": shift_by_length,
        "logprobs": rng.choice([0, 3]),
        "prompt_logprobs": 2,
        "logprobs_mode": "processed",
        "prediction": "abcabc",
    }
    options = {name: value for name, value in choices.items() if rng.random() < 0.35}
    return SamplingParams(max_tokens=rng.randint(10, 30), seed=rng.randrange(99), **options)


@pytest.fixture(scope="module")
def mixes(pair):
    rng = random.Random(1)
    prompts = [rng.choices(range(97, 103), k=rng.randint(1, 40)) for _ in range(48)]
    params = [random_options(rng, stateless=index % 4 > 0) for index in range(len(prompts))]
    with LLM(pair.target, max_batch_size=1, enable_prefix_caching=False) as plain:
        expected = plain.generate(prompts, [replace(own, draft_len=0) for own in params])
    assert {result.outputs[0].finish_reason for result in expected} == {"stop", "length"}
    return prompts, params, visible(expected)


@pytest.mark.parametrize(
    ("draft", "options"),
    [
        ("draft", {"draft_len": 3}),
        ("draft", {"draft_len": 7, "kv_cache_tokens": 200, "max_num_tokens": 7}),
        ("draft", {"draft_len": 2, "enable_mixed_sampler": False}),
        ("draft", {"max_batch_size": 2, "random_seed": 0}),
        ("draft", {}),
        ("draft", {"draft_len": 3, "max_total_draft_tokens": 12, "kv_cache_tokens": 200}),
        ("draft", {"draft_len": 2, "max_total_draft_tokens": 6, "enable_mixed_sampler": False}),
        ("stranger", {"draft_len": 2}),
        ("ngram", {"draft_len": 5}),
    ],
)
def test_seeded_requests_with_any_options_equal_plain_decoding(pair, mixes, draft, options):
    prompts, params, expected = mixes
    with LLM(pair.target, draft=getattr(pair, draft, draft), **options) as llm:
        assert visible(llm.generate(prompts, params)) == expected


def follows_the_target(outputs):
    probs = {
        tokens: math.prod(P[a, b].item() for a, b in zip((0, *tokens), tokens, strict=False))
        for size in range(1, LENGTH + 1)
        for tokens in product(range(3), repeat=size)
    }
    counts = Counter(tuple(tokens[:size]) for tokens in outputs for size in range(1, LENGTH + 1))
    return fit_frequencies(counts, probs, len(outputs), false_alarm_rate=1e-4).passed


@pytest.mark.parametrize(
    "options",
    [
        {"verification": "rejection", "draft_len": 2},
        {"verification": "block", "draft_len": 2},
        {"verification": "coupled", "draft_len": 2},
        {"enable_mixed_sampler": False, "draft_len": 2},
        {"max_batch_size": 3},
    ],
)
def test_several_tokens_follow_the_targets_joint_distribution(tmp_path, options):
    target = table_checkpoint(tmp_path / "p", P.log(), intermediate_size=4096)
    draft = table_checkpoint(tmp_path / "q", Q.log())
    with LLM(target, draft=draft, random_seed=0, **options) as llm:
        [result] = llm.generate([[0]], SamplingParams(max_tokens=LENGTH, temperature=1, n=DRAWS))
    assert result.speculation.accepted > DRAWS / 4
    assert follows_the_target([output.token_ids for output in result.outputs])


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_side_drafts_leave_the_joint_distribution_as_it_is(verification):
    sampler = make_sampler(verification=verification)
    drafter = ModelDrafter(TableEngine(Q.log(), runs_side_drafts=True), sampler, 2, 6)
    target = TableEngine(P.log(), runs_side_drafts=True)
    params = SamplingParams(max_tokens=LENGTH, temperature=1)
    requests = [LlmRequest(i, [0], params) for i in range(DRAWS)]
    assert follows_the_target(run(PyExecutor(target, sampler, drafter), requests))
    assert sum(request.last.num_side_drafts == 2 for request in requests) > DRAWS / 60


def test_a_side_draft_counts_as_an_accepted_draft_of_its_step():
    sampler, draft = make_sampler(), TableEngine(counting_table(9) + 2 * counting_table(9, 5))
    target = TableEngine(counting_table(9), runs_side_drafts=True)
    executor = PyExecutor(target, sampler, ModelDrafter(draft, sampler, 2, 4))
    request = LlmRequest(0, [0], SamplingParams(max_tokens=6))
    assert run(executor, [request]) == [[1, 2, 3, 4, 5, 6]]
    assert request.py_result.token_sources == ["plain", *["accepted", "bonus"] * 2, "plain"]
    assert request.speculation == SpeculationStats(drafted=4, accepted=2, steps=4)
    assert executor.stats.accepted == {0: 2}


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_more_tokens_approach_the_target_and_nothing_else(verification):
    p, q, *unrelated = torch.rand(102, 10).mul(2).softmax(dim=-1)

    def distances(num_requests, length):
        sampler = make_sampler(verification=verification)
        drafter = ModelDrafter(TableEngine(q.log()), sampler, 4)
        executor = PyExecutor(TableEngine(p.log()), sampler, drafter)
        params = SamplingParams(max_tokens=length, temperature=1)
        outputs = run(executor, [LlmRequest(i, [0], params) for i in range(num_requests)])
        seen = torch.tensor(outputs).flatten().bincount(minlength=10) / (num_requests * length)
        return (seen - p).norm(), (seen - torch.stack(unrelated)).norm(dim=1).mean()

    target_before, others_before = distances(1, 5)
    target_after, others_after = distances(500, 100)
    assert target_before / target_after > 20 * others_before / others_after


def test_a_verifier_that_trusts_every_draft_fails_that_test():
    sampler = make_sampler()
    sample_async = sampler.sample_async

    def verify_against_the_target_itself(scheduled, outputs):
        for request in scheduled.generation_requests:
            if drafts := request.py_draft_tokens:
                request.py_draft_logits = P.log()[[request.tokens[-1], *drafts[:-1]]]
        return sample_async(scheduled, outputs)

    sampler.sample_async = verify_against_the_target_itself
    drafter = ModelDrafter(TableEngine(Q.log()), sampler, 2)
    params = SamplingParams(max_tokens=LENGTH, temperature=1)
    requests = [LlmRequest(i, [0], params) for i in range(DRAWS)]
    assert not follows_the_target(run(PyExecutor(TableEngine(P.log()), sampler, drafter), requests))


def test_one_seed_over_many_prompts_keeps_their_variety(tmp_path):
    prompts = [[i // 16, i % 16] for i in range(200)]
    with LLM(table_checkpoint(tmp_path, torch.zeros(16))) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=8, temperature=1, seed=7, n=2))
    assert len({output.text for result in results for output in result.outputs}) == 400


def test_a_seed_fixes_the_text_whatever_ran_before_or_beside_it(pair):
    def seeded(seed):
        return SamplingParams(max_tokens=30, temperature=1, seed=seed)

    unseeded = SamplingParams(max_tokens=10, temperature=1)
    with LLM(pair.target, draft=pair.draft, draft_len=3) as llm:
        [fresh] = visible(llm.generate("hello", seeded(7)))
        llm.generate(["other"] * 20, unseeded)
        beside = llm.generate(
            ["a", "hello", "b", "hello"], [unseeded, seeded(7), unseeded, seeded(8)]
        )
    assert visible(beside)[1] == fresh != visible(beside)[3]


def test_a_random_seed_repeats_a_whole_script_under_auto(pair):
    def script(random_seed):
        with LLM(pair.target, draft=pair.draft, random_seed=random_seed) as llm:
            torch.rand(random.randint(1, 9))
            results = llm.generate(["a", "b"], SamplingParams(max_tokens=40, temperature=1))
        return visible(results), [result.speculation for result in results]

    assert script(5) == script(5) != script(6)
    assert script(None) != script(None)
