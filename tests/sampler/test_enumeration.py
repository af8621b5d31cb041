"""Adds up every draft and outcome of the real rules, and compares the total with the target's."""

import itertools
import math
from collections import defaultdict

import pytest
import torch

from specstep.ops.sampling import rules

VOCAB, K = 3, 3
MARGIN = 1e-12


def sequences(length):
    return itertools.product(range(VOCAB), repeat=length)


def random_model(one_hot=False):
    """A distribution after every prefix; about one in five has an impossible token."""
    model = {}
    for prefix in itertools.chain.from_iterable(map(sequences, range(K + 1))):
        weights = torch.rand(VOCAB, dtype=torch.float64) ** 2
        weights *= weights == weights.max() if one_hot else weights >= 0.05 * weights.max()
        model[prefix] = (weights / weights.sum()).tolist()
    return model


def chance(model, tokens, start=0):
    return math.prod(model[tokens[:i]][tokens[i]] for i in range(start, len(tokens)))


def full_length(tokens, draft):
    return tokens


def no_drafts(tokens, draft):
    return ()


def before_an_unsure_row(tokens, draft):
    return tokens[: next((i for i in range(K) if max(draft[tokens[:i]]) < 0.55), K)]


def first_unlikely(tokens, draft):
    return next((i for i in range(K) if draft[tokens[:i]][tokens[i]] < 0.4), K)


def after_an_unlikely_token(tokens, draft):
    return tokens[: first_unlikely(tokens, draft) + 1]


def dropping_an_unlikely_token(tokens, draft):
    return tokens[: first_unlikely(tokens, draft)]


def thresholds(rule, drafts, p, q):
    if rule is rules.block:
        return rules.block_thresholds(drafts, p, q)[1]
    p_x, q_x = rules.draft_chances(drafts, p, q)
    return (p_x / q_x).nan_to_num(0).clamp(max=1)


def one_round(rule, target, draft, stop):
    """Returns the probability of each sequence that one round can add."""
    proposals = [tokens for tokens in sequences(K) if chance(draft, tokens)]
    cases = list(itertools.product(proposals, itertools.product((True, False), repeat=K)))
    drafts = torch.tensor([(*stop(tokens, draft), *[-1] * K)[:K] for tokens, _ in cases])
    p, q = (
        torch.tensor([[model[tokens[:i]] for i in range(n)] for tokens, _ in cases], dtype=float)
        for model, n in ((target, K + 1), (draft, K))
    )
    # Each uniform is put just below or just above its threshold, so a rule that compares it with
    # anything else gives another outcome.
    edges, below = thresholds(rule, drafts, p, q), torch.tensor([sides for _, sides in cases])
    kept, weights = rule(drafts, p, q, torch.where(below, edges - MARGIN, edges + MARGIN))
    odds = torch.where(below, edges, 1 - edges).prod(dim=1).tolist()
    last = (weights / weights.sum(dim=1, keepdim=True)).tolist()

    added = defaultdict(float)
    for (tokens, _), case_odds, count, probs in zip(cases, odds, kept.tolist(), last, strict=True):
        for token, prob in enumerate(probs):
            added[*tokens[:count], token] += chance(draft, tokens) * case_odds * prob
    return added


def largest_error(added, target):
    """Lets the target alone finish each sequence, and compares with the target throughout."""

    def total(tokens):
        return sum(added[tokens[:n]] * chance(target, tokens, n) for n in range(1, K + 2))

    return max(abs(total(tokens) - chance(target, tokens)) for tokens in sequences(K + 1))


@pytest.mark.parametrize("rule", [rules.rejection, rules.block])
@pytest.mark.parametrize(
    "stop", [full_length, no_drafts, before_an_unsure_row, after_an_unlikely_token]
)
@pytest.mark.parametrize("drawn", [True, False])
def test_every_sequence_has_the_targets_probability(rule, stop, drawn):
    for _ in range(8):
        target, draft = random_model(), random_model(one_hot=not drawn)
        assert largest_error(one_round(rule, target, draft, stop), target) < 1e-12


@pytest.mark.parametrize("rule", [rules.rejection, rules.block])
def test_dropping_an_unlikely_draft_is_biased(rule):
    target, draft = random_model(), random_model()
    assert largest_error(one_round(rule, target, draft, dropping_an_unlikely_token), target) > 1e-3


def test_block_keeps_more_drafts_than_rejection():
    gains = []
    for _ in range(8):
        target, draft = random_model(), random_model()
        block, rejection = (
            sum(
                len(tokens) * p for tokens, p in one_round(rule, target, draft, full_length).items()
            )
            for rule in (rules.block, rules.rejection)
        )
        gains.append(block - rejection)
    assert min(gains) > -1e-12
    assert max(gains) > 0.01


@pytest.mark.parametrize("length", range(K + 1))
def test_matching_gives_the_targets_own_tokens_after_any_drafts(length):
    cases = list(itertools.product(sequences(length), sequences(K + 1)))
    drafts = torch.tensor([(*tokens, *[-1] * K)[:K] for tokens, _ in cases])
    kept, last = rules.matching(drafts, torch.tensor([choices for _, choices in cases]))
    for (tokens, choices), count, token in zip(cases, kept.tolist(), last.tolist(), strict=True):
        assert (*tokens[:count], token) == choices[: count + 1]
        assert count == length or tokens[count] != token


@pytest.mark.parametrize("rule", [rules.rejection, rules.block])
@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-24])
@pytest.mark.parametrize("q", [(1.0, 0.0, 0.0), (0.5, 0.5, 0.0), (0.0, 0.0, 1.0)])
def test_an_impossible_draft_fails_on_any_uniform(rule, uniform, q):
    p = torch.tensor([[[0.0, 1.0, 0.0]] * 2])
    kept, weights = rule(torch.tensor([[0]]), p, torch.tensor([[q]]), torch.tensor([[uniform]]))
    assert kept.item() == 0
    assert weights[0].nonzero().tolist() == [[1]]


def test_an_empty_residual_falls_back_to_the_target():
    p = torch.tensor([0.25, 0.75])
    assert torch.equal(rules.residual(p, p), p)
