"""Adds up every draft and outcome of the real rules, and compares the total with the target's."""

import itertools
import math
from collections import defaultdict

import pytest
import torch

from specstep import ModelDrafter, ScheduledRequests
from specstep.core.token_hash import extend_hash
from specstep.ops.sampling import rules
from specstep.ops.sampling.interface import Column, DraftSample, Rule
from specstep.ops.sampling.reference import ReferenceKernels, filtered_logprobs
from support.engines import TableEngine
from support.sampler_loop import expected_probs, make_request, make_sampler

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


class EveryOutcome(ReferenceKernels):
    """Kernels whose draws follow a script, so that a real step can be run once for each outcome.

    They find the side drafts that a step reaches by their contexts. Others give a wrong token.
    """

    def __init__(self, script, request):
        self.script, self.request = script, request
        self.taken, self.others, self.chance = [], [], 1.0

    def choose(self, weights):
        weights = [float(weight) for weight in weights]
        possible = [index for index, weight in enumerate(weights) if weight > 1e-9]
        if len(self.taken) < len(self.script):
            choice = self.script[len(self.taken)]
        else:
            choice = possible[0]
            self.others += [[*self.taken, other] for other in possible[1:]]
        self.taken.append(choice)
        self.chance *= weights[choice] / sum(weights)
        return choice

    def draw(self, logits, table, key, earlier):
        q = self.probs(logits, table)
        return DraftSample(torch.tensor([self.choose(q[0])]), q.amax(dim=-1))

    def verify(self, logits, table, key, drafts):
        p = filtered_logprobs(logits.expand(len(table.words), -1, -1), table)[0].exp().double()
        tokens = self.verify_chain(p[: drafts.max_len + 1], table, drafts)
        result = torch.full((len(table.words), 3 + drafts.max_len), -1, dtype=torch.int32)
        result[:, :3] = 0
        result[0, 1 : 2 + len(tokens)] = torch.tensor([len(tokens) - 1, *tokens])
        contexts = table.ints(Column.CONTEXT_LOW).remainder(2**32).tolist()
        while (context := extend_hash(self.request.token_hash, tokens) % 2**32) in contexts:
            entry = contexts.index(context)
            tokens.append(self.choose(p[table.ints(Column.FIRST_ROW)[entry]]))
            result[entry, 2] = tokens[-1]
        return result

    def verify_chain(self, p, table, drafts):
        chain, rule = drafts.tokens.tolist(), table.ints(Column.RULE)[0]
        if rule == Rule.COUPLED:
            tokens = []
            while tokens == chain[: len(tokens)]:
                tokens.append(self.choose(p[len(tokens)]))
            return tokens
        q = filtered_logprobs(drafts.logits[0].expand(len(table.words), -1, -1), table)[:1]
        rule = rules.block if rule == Rule.BLOCK else rules.rejection
        inputs = drafts.tokens[None], p[None], q.exp().double()
        edges = thresholds(rule, *inputs)
        signs = torch.tensor([2 * self.choose([edge, 1 - edge]) - 1 for edge in edges[0]])
        kept, weights = rule(*inputs, edges + MARGIN * signs)
        return [*chain[:kept], self.redraw(chain[:kept], weights[0], inputs[2][0])]

    def redraw(self, kept, weights, q):
        return self.choose(weights)


class RatioTestOverSiblings(EveryOutcome):
    """Tests the side drafts beside a refused draft as if they too had been drawn."""

    def redraw(self, kept, weights, q):
        draft = self.request.draft
        for token, parent in list(zip(draft.tokens, draft.parents, strict=True))[len(q) :]:
            if parent == len(kept) - 1:
                p, own = weights / weights.sum(), q[len(kept)]
                ratio = min(p[token] / own[token], 1)
                if self.choose([1 - ratio, ratio]):
                    return token
                weights = rules.residual(p, own)
        return self.choose(weights)


class SumGrammar:
    """Bans the last token wherever the output so far adds up to an odd number."""

    def __init__(self):
        self.total = 0

    def allowed(self, drafts, first_row=0):
        sums = itertools.accumulate(drafts, initial=self.total)
        return torch.tensor([[True, True, total % 2 == 0] for total in sums])[first_row:]

    def accept(self, token):
        self.total += token


def tree_error(kernels_type, verification, has_edits):
    """Enumerates a step with a real tree. Also returns the most side drafts that one kept."""
    p, q = torch.randn(2, VOCAB, VOCAB, generator=torch.Generator().manual_seed(3))
    options = {"temperature": 0.9, "max_tokens": 9}
    if has_edits:
        options |= {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "bad_words": ["bab"]}
    added, scripts, deepest = defaultdict(float), [[]], 0
    while scripts:
        request, sampler = make_request(**options), make_sampler(verification)
        request.grammar = SumGrammar() if has_edits else None
        kernels = sampler._kernels[p.device] = kernels_type(scripts.pop(), request)
        step = ScheduledRequests(generation_requests=[request])
        ModelDrafter(TableEngine(q, runs_side_drafts=True), sampler, 2, 7).prepare_draft_tokens(
            step
        )
        sampler.update_requests(sampler.sample_async(step, TableEngine(p).forward(step.feeds())))
        added[*request.output_token_ids,] += kernels.chance
        scripts += kernels.others
        deepest = max(deepest, request.last.num_side_drafts)

    target = {}
    for prefix in itertools.chain.from_iterable(map(sequences, range(K + 1))):
        row = p[(0, *prefix)[-1]].tolist()
        row[2] -= math.inf if has_edits and sum(prefix) % 2 else 0
        target[prefix] = expected_probs(row, request, list(prefix))
    return largest_error(added, target), deepest


@pytest.mark.parametrize("verification", ["rejection", "block", "coupled"])
@pytest.mark.parametrize("has_edits", [False, True])
def test_a_real_tree_gives_every_sequence_the_targets_probability(verification, has_edits):
    error, deepest = tree_error(EveryOutcome, verification, has_edits)
    assert error < 1e-6
    assert deepest == 2


def test_a_ratio_test_over_the_likeliest_siblings_is_biased():
    assert tree_error(RatioTestOverSiblings, "rejection", False)[0] > 1e-3
