"""Frequency tests, and proof that they notice the usual faults."""

import itertools
import math
from collections import Counter

import pytest
import torch

from specstep.ops.sampling import philox, reference, rules
from specstep.ops.sampling.interface import Column, Drafts, Entry, Filters, Rule, Table
from specstep.sampler import get_rejected_indices, sample_rejected, torch_sampler
from support.sampler_loop import (
    constant,
    copies,
    expected_probs,
    frequencies,
    generate,
    make_sampler,
    step,
)

TARGET = [
    [0.1, 0.45, 0.38, 0.07],
    [0.5, 0.05, 0.15, 0.3],
    [0.2, 0.3, 0.1, 0.4],
    [0.4, 0.3, 0.2, 0.1],
]
DRAFT = [
    [0.45, 0.3, 0.05, 0.2],
    [0.2, 0.25, 0.25, 0.3],
    [0.3, 0.5, 0.15, 0.05],
    [0.1, 0.2, 0.3, 0.4],
]
OPTIONS = {"temperature": 0.6, "top_p": 0.75, "max_tokens": 3}


def joint_p_value(device, verification, seeded=False, drawn=True, count=3000, **options):
    """The chi-square test of whole outputs against the target's own distribution."""
    target, draft = (torch.tensor(table, device=device).log() for table in (TARGET, DRAFT))
    requests = copies(count, seeded=seeded, **OPTIONS, **options)
    outputs = generate(make_sampler(verification), requests, target, draft, k=2, drawn=drawn)
    seen, logits, terms = Counter(map(tuple, outputs)), target.tolist(), []
    for tokens in itertools.product(range(4), repeat=3):
        expected = count * math.prod(
            expected_probs(logits[(0, *tokens)[i]], requests[0], list(tokens[:i]))[tokens[i]]
            for i in range(3)
        )
        if expected:
            terms.append((seen[tokens] - expected) ** 2 / expected)
        elif seen[tokens]:
            return 0
    return torch.special.gammaincc(*torch.tensor([len(terms) - 1, sum(terms)]) / 2).item()


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
@pytest.mark.parametrize(("seeded", "drawn"), [(False, True), (True, True), (False, False)])
def test_whole_outputs_follow_the_target(device, verification, seeded, drawn):
    assert joint_p_value(device, verification, seeded, drawn) > 1e-4


def test_whole_outputs_follow_the_target_under_penalties(device):
    options = {"frequency_penalty": 0.7, "repetition_penalty": 1.3, "logit_bias": {3: 0.5}}
    assert joint_p_value(device, "block", count=600, **options) > 1e-4


def unfiltered_q(patch):
    real = reference._draft_probs
    patch(reference, "_draft_probs", lambda table, *rest: real(Table(table.words, False), *rest))


def reused_noise(patch):
    real = philox.gumbels

    def gumbels(table, key, purpose, *rest):
        return real(table, key, torch.full_like(purpose, philox.Purpose.DRAFT), *rest)

    patch(philox, "gumbels", gumbels)


def redrawing_from_p(patch):
    patch(rules, "residual", lambda p, q, weight: p)


def temperature_after_top_p(patch):
    real = reference.filtered_logprobs

    def filtered_logprobs(rows, table):
        cut_first = Table(table.words.clone())
        cut_first.floats(Column.SCALE).fill_(1)
        return real(real(rows, cut_first), Table(table.words, False))

    patch(reference, "filtered_logprobs", filtered_logprobs)


def off_by_one_row(patch):
    real = rules.row_at
    patch(rules, "row_at", lambda rows, index: real(rows, (index - 1).clamp(min=0)))


@pytest.mark.parametrize("verification", ["rejection", "block"])
@pytest.mark.parametrize(
    "plant", [unfiltered_q, reused_noise, redrawing_from_p, temperature_after_top_p, off_by_one_row]
)
def test_a_planted_fault_fails_that_test(reference_kernels, monkeypatch, verification, plant):
    plant(monkeypatch.setattr)
    assert joint_p_value("cpu", verification, seeded=True) < 1e-4


def first_tokens(device, rule, p, q, count):
    """Runs one round of two drafts for `count` requests, on the kernels alone."""
    kernels = torch_sampler.select_sampling_kernels(device)
    draft_logits, key = q.log().repeat(2, 1), torch.tensor([count], device=device)
    place = {"draft_stride": len(q), "draft_address": draft_logits.data_ptr()}
    words = Table.pack([Entry(Filters(), 0, rule, num_drafts=2, **place)], device).words
    table = Table(words.repeat(count, 1), has_cut=False)
    table.words[:, Column.STREAM] = torch.arange(count)
    table.words[:, Column.FIRST_DRAFT] = 2 * torch.arange(count)
    tokens = key.new_empty(count, 2)
    for j in (0, 1):
        tokens[:, j] = kernels.draw(draft_logits, table, key, tokens[:, :j]).tokens
    drafts = Drafts(tokens.flatten(), 2, [draft_logits] * count)
    return kernels.verify(p.log().repeat(3, 1), table, key, drafts)[:, 2]


@pytest.mark.parametrize("rule", [Rule.REJECTION, Rule.BLOCK, Rule.COUPLED])
def test_more_samples_approach_the_target_and_nothing_else(device, rule):
    p, q, *unrelated = torch.rand(102, 10).mul(2).softmax(dim=-1).to(device)
    distances = []
    for count in (5, 50_000):
        seen = first_tokens(device, rule, p, q, count).bincount(minlength=10) / count
        distances.append([(seen - p).norm(), (seen - torch.stack(unrelated)).norm(dim=1).mean()])
    (target_before, others_before), (target_after, others_after) = distances
    assert target_before / target_after > 20 * others_before / others_after


@pytest.mark.parametrize(
    ("p", "q", "drawn", "options", "expected"),
    [
        ((0.5, 0.5), (0.6, 0.4), False, {}, (0.5, 0.5)),
        ((0.56, 0.24, 0.1, 0.1), (0.3, 0.3, 0.2, 0.2), True, {"top_k": 2}, (0.7, 0.3, 0, 0)),
        ((0.1, 0.5, 0.4), (0.6, 0.35, 0.05), True, {"seeded": True}, (0.1, 0.5, 0.4)),
        ((0.3, 0.7), (math.nan, 0.5), True, {}, (0.3, 0.7)),
    ],
    ids=["argmax draft", "filtered draft", "seeded redraw", "NaN draft"],
)
def test_the_first_token_follows_the_target(device, p, q, drawn, options, expected):
    requests = copies(5000, temperature=1, **options)
    step(make_sampler("rejection"), requests, constant(p, device), constant(q, device), 1, drawn)
    seen = frequencies([request.tokens[1] for request in requests], len(p))
    assert seen == pytest.approx(expected, abs=0.025)


def test_seeded_block_verification_does_not_reuse_numbers_in_later_rounds(device):
    requests = copies(6000, seeded=True, temperature=1, max_tokens=3)
    target, draft = constant((0.3, 0.7), device), constant((0.7, 0.3), device)
    outputs = torch.tensor(generate(make_sampler("block"), requests, target, draft, k=3))
    assert outputs.float().mean(dim=0).tolist() == pytest.approx([0.7] * 3, abs=0.02)


def test_the_two_rejection_functions_are_as_close_to_the_target_as_direct_sampling():
    count, generator = 50_000, torch.Generator().manual_seed(0)
    weights = torch.rand(3, 500)
    weights.scatter_(1, weights.topk(400, largest=False).indices, 0)
    q, p = (weights / weights.sum(dim=1, keepdim=True)).split([1, 2])
    tokens = [
        sample_rejected(q, p, generator, 0).item()
        if len(get_rejected_indices(q, p, generator, [draft]))
        else draft
        for draft in torch.multinomial(q[0], count, replacement=True).tolist()
    ]

    def divergence(tokens):
        seen = torch.tensor(frequencies(tokens, 500))
        return (seen * (seen / p[0]).log())[seen > 0].sum()

    direct = torch.multinomial(p[0], count, replacement=True)
    assert abs(divergence(tokens) - divergence(direct)) < 0.01
