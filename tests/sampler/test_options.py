"""Every option means the same with speculation as without."""

import math
import random

import pytest
import torch

from specstep import LlmRequest, SamplingParams
from support.sampler_loop import (
    constant,
    copies,
    edited_logits,
    expected_probs,
    generate,
    make_request,
    make_sampler,
    step,
    verify,
)

VOCAB, EOS = 8, 7
CHOICES = {
    "temperature": [0, 0.5, 1.4],
    "top_k": [1, 3, 5],
    "top_p": [0.4, 0.9],
    "min_p": [0.05, 0.3],
    "min_tokens": [3, 9],
    "stop_token_ids": [[2]],
    "stop": ["bd", ["a", "ef"]],
    "repetition_penalty": [0.8, 1.6],
    "presence_penalty": [-0.5, 1.0],
    "frequency_penalty": [0.4],
    "logit_bias": [{1: 2.0, 3: -math.inf}],
    "allowed_token_ids": [[0, 1, 2, 4, 5, 6, 7]],
    "bad_words": [["b"], ["ab", "cde", "ee", "fa"]],
    "logprobs": [0, 3],
    "logprobs_mode": ["processed"],
}


def random_requests(count, seed=0):
    rng = random.Random(seed)
    return [
        make_request(
            rng.choices(range(VOCAB), k=rng.randint(1, 4)),
            eos=[EOS],
            max_tokens=12,
            seed=rng.getrandbits(64),
            **{name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.4},
        )
        for _ in range(count)
    ]


def models(device):
    target = torch.randn(VOCAB, VOCAB) * 1.5
    return target.to(device), (target + torch.randn(VOCAB, VOCAB) * 0.7).to(device)


def test_speculation_equals_plain_decoding_under_random_options(device):
    target, draft = models(device)

    def run(k, drawn=True):
        requests = random_requests(60)
        generate(make_sampler("auto"), requests, target, draft, k, drawn)
        assert not k or sum(request.speculation.accepted for request in requests) > 60
        return [(r.tokens, r.text, r.py_result.logprobs, r.finish_reason) for r in requests]

    assert run(0) == run(1) == run(4) == run(3, drawn=False)


def test_each_row_has_the_options_applied_with_earlier_drafts_as_history(device):
    target, draft = models(device)
    requests, sampler, table = random_requests(80, seed=1), make_sampler(), target.tolist()
    for _ in range(3):
        requests = [request for request in requests if not request.is_finished]
        before = [(request.tokens[-1], request.output_token_ids) for request in requests]
        step(sampler, requests, target, draft, k=3)
        for request, (last, output) in zip(requests, before, strict=True):
            drafts = request.py_draft_tokens
            for i, row in enumerate(request.py_target_probs.tolist()):
                expected = expected_probs(table[[last, *drafts][i]], request, output + drafts[:i])
                assert row == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_a_self_draft_is_always_accepted_since_it_gets_the_same_options(device, verification):
    target, _ = models(device)
    requests = random_requests(30, seed=2) + copies(5, top_p=0.8, max_tokens=12)
    generate(make_sampler(verification), requests, target, target, k=3)
    assert not any("corrected" in request.py_result.token_sources for request in requests)


def test_greedy_processed_logprobs_are_those_before_the_temperature(device):
    target, _ = models(device)
    request = make_request(max_tokens=1, logit_bias={2: 1.0}, logprobs=8, logprobs_mode="processed")
    generate(make_sampler(), [request], target)
    expected = torch.tensor(edited_logits(target[0].tolist(), request, [])).log_softmax(dim=0)
    [entry] = request.py_result.logprobs
    assert [entry[i].logprob for i in range(VOCAB)] == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_penalty_counts_the_drafts_before_each_row(device):
    model = torch.tensor([3, 2.5, 2.2, 0], device=device).expand(4, 4)
    request = make_request(presence_penalty=2, max_tokens=4)
    assert generate(make_sampler(), [request], model, model, k=4) == [[0, 1, 2, 0]]
    assert request.speculation.steps == 1


def test_temperature_zero_and_an_unset_temperature_share_a_batch(device):
    requests = [make_request(temperature=0), make_request(temperature=1), make_request(top_k=2)]
    step(make_sampler(), requests, constant((0.5, 0.3, 0.2), device))
    probs = torch.cat([request.py_target_probs for request in requests]).cpu()
    torch.testing.assert_close(probs, torch.tensor([[1, 0, 0], [0.5, 0.3, 0.2], [0.625, 0.375, 0]]))


@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}])
@pytest.mark.parametrize("batch", [1, 16])
def test_ties_at_a_cut_go_to_the_lower_id(device, options, batch):
    model, requests = (
        constant((0.4, 0.2, 0.2, 0.2), device),
        copies(batch, max_tokens=40, **options),
    )
    outputs = generate(make_sampler(), requests, model, model, k=3)
    assert all(set(output) == {0, 1} for output in outputs)


@pytest.mark.parametrize(
    ("options", "possible"),
    [
        ({"temperature": 1e-300}, {1}),
        ({"temperature": 1e38}, {0, 1, 2}),
        ({"top_k": 10**30}, {0, 1, 2}),
        ({"top_p": 1e-300}, {1}),
        ({"min_p": 1}, {1}),
        ({"min_p": 1e-300}, {0, 1, 2}),
        ({"temperature": 1, "seed": -(2**63), "logprobs": 10**30}, {0, 1, 2}),
        ({"temperature": 1, "allowed_token_ids": [2, 2, 3, 10**30]}, {2}),
        ({"logit_bias": {0: 1e38, 10**30: 1}}, {0}),
        ({"repetition_penalty": 1e-300}, {0}),
        ({"bad_words": ["z", "zb"], "stop_token_ids": [10**30], "min_tokens": 9}, {1}),
    ],
)
def test_extreme_values_behave(device, options, possible):
    model = constant((0.3, 0.4, 0.3, 0), device)
    request = make_request(max_tokens=60, **options)
    assert set(*generate(make_sampler(), [request], model, model, k=3)) == possible
    assert request.finish_reason == "length"


class Alternating:
    """A grammar of 0, 1, 0, 1 and so on."""

    def __init__(self):
        self.kept = []

    def allowed(self, drafts, first_row=0):
        wanted = [(len(self.kept) + i) % 2 for i in range(len(drafts) + 1)]
        rows = torch.eye(3, dtype=torch.bool)[wanted]
        rows[1 + next((i for i, t in enumerate(drafts) if t != wanted[i]), len(drafts)) :] = True
        return rows[first_row:]

    def accept(self, token):
        self.kept.append(token)


def test_a_grammar_holds_on_every_row_and_follows_kept_tokens_only(device):
    model, sampler = constant((0.8, 0.1, 0.05, 0.05), device), make_sampler()
    request = LlmRequest(
        0, [0], SamplingParams(temperature=1, max_tokens=10), grammar=Alternating()
    )
    request.py_draft_tokens = [0, 0, 0]
    verify(sampler, [request], model)
    assert request.grammar.kept == [0, 1]
    assert generate(sampler, [request], model, model, k=3) == [[0, 1] * 5]
    assert request.speculation.steps == 3


@pytest.mark.parametrize("in_place", [True, False])
def test_a_logits_processor_sees_the_tokens_before_each_row(device, in_place):
    def count_up(tokens, logits):
        logits = logits if in_place else logits.clone()
        logits[(sum(tokens) + 1) % 5] += 100
        return None if in_place else logits

    count_up.stateless = True
    model = torch.zeros(5, 5, device=device)
    request = make_request(temperature=1, logits_processor=count_up, max_tokens=5)
    assert generate(make_sampler(), [request], model, model, k=4) == [[1, 2, 4, 3, 1]]
    assert request.speculation.steps == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits_processor": lambda tokens, logits: 1 / 0}, "ZeroDivisionError"),
        ({"logits_processor": lambda tokens, logits: "junk"}, "logits_processor failed"),
        ({"logits_processor": lambda tokens, logits: logits[:1]}, "shape [2]"),
        ({"logits_processor": lambda tokens, logits: logits > 0}, "torch.bool"),
        ({"logits_processor": lambda tokens, logits: logits * math.nan}, "NaN"),
        ({"allowed_token_ids": [5]}, "leave no token"),
        ({"allowed_token_ids": [1], "stop_token_ids": [1], "min_tokens": 1}, "leave no token"),
    ],
)
def test_options_that_fail_end_only_their_own_request(device, options, message):
    model = constant((0.0, 1.0), device)
    requests = [make_request(temperature=1, max_tokens=4, **own) for own in (options, {})]
    assert generate(make_sampler("auto"), requests, model, model, k=2) == [[], [1] * 4]
    assert requests[0].finish_reason == "error"
    assert message in requests[0].error


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
def test_a_row_without_tokens_is_an_error_only_where_plain_decoding_reaches_it(
    device, verification
):
    def refuse_after_zero(tokens, logits):
        assert tokens[-1] != 0

    requests = [make_request([1], temperature=1, logits_processor=refuse_after_zero) for _ in "ab"]
    for request in requests:
        request.py_draft_tokens = [0, 1]
    logits = torch.tensor([[0.0, 1.0]] * 3 + [[1.0, 0.0]] * 3, device=device).log()
    verify(make_sampler(verification), requests, logits)
    assert [(r.output_token_ids, r.finish_reason) for r in requests] == [
        ([1], None),
        ([0], "error"),
    ]
