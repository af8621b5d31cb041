"""Trees of drafts: a user's own, a draft model's, and what a step does along a side path."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from specstep import (
    LLM,
    DraftBudget,
    Drafter,
    LlmRequest,
    ModelDrafter,
    NGramDrafter,
    PyExecutor,
    RequestError,
    SamplingParams,
    ScheduledRequests,
)
from specstep.core.sampling_params import GuidedDecodingParams
from specstep.core.tree import paths_of
from specstep.drafter.pass_cost import PassCost
from specstep.ops.sampling import philox
from specstep.ops.sampling.interface import Entry, Filters, Flag, Rule, Table
from support.engines import TableEngine, counting_table, make_sampler, run
from support.pairs import visible

# After token 0 of a counting target: the chain 1 7 7, and the side path 2 3 under its first draft.
TOKENS, PARENTS = [1, 7, 7, 5, 2, 6, 3], [-1, 0, 1, -1, 0, 4, 4]


def tree_engine(table=None, **abilities):
    table = counting_table(9) if table is None else table
    return TableEngine(table, runs_side_drafts=True, **abilities)


def own_step(table=None, tokens=TOKENS, parents=PARENTS, **options):
    """Runs one step of a user's loop over a tree that it sets."""
    request = LlmRequest(0, [0], SamplingParams(**options), return_generation_logits=True)
    request.py_draft_parents, request.py_draft_tokens = parents, tokens
    step = ScheduledRequests(generation_requests=[request])
    target, sampler = tree_engine(table), make_sampler()
    state = sampler.sample_async(step, target.forward(step.feeds()))
    verdict = state.verdict
    sampler.update_requests(state)
    target.truncate(0, len(request.tokens) - 1)
    return request, verdict, target


def test_a_step_reports_the_side_path_that_it_kept():
    table = counting_table(9) + torch.rand(9, 9)
    request, verdict, target = own_step(table, logprobs=0)
    assert request.output_token_ids == [1, 2, 3, 4]
    assert (verdict.tokens.tolist(), verdict.paths) == ([[1, 2, 3, 4]], [[0, 4, 6]])
    assert verdict.num_accepted.tolist() == [request.py_num_accepted_draft_tokens] == [3]
    assert request.py_result.token_sources == ["accepted"] * 3 + ["bonus"]
    assert torch.equal(request.py_result.generation_logits, table[:4])
    assert [list(entry) for entry in request.py_result.logprobs] == [[1], [2], [3], [4]]
    assert target.cached[0] == [0, 1]


def test_a_token_in_place_of_a_side_drafts_children_is_a_correction():
    request, _, _ = own_step(tokens=TOKENS[:-1], parents=PARENTS[:-1])
    assert request.py_result.token_sources == ["accepted", "accepted", "corrected"]


@pytest.mark.parametrize("options", [{"stop_token_ids": [2]}, {"max_tokens": 2}])
def test_a_stop_rule_ends_a_side_path_before_a_bad_row(options):
    table = counting_table(9)
    table[3] = math.nan
    request, _, _ = own_step(table, **options)
    assert (request.output_token_ids, request.error) == ([1, 2], None)
    assert torch.equal(request.py_result.generation_logits, table[:2])
    assert request.last.num_side_drafts == 1


@pytest.mark.parametrize(
    ("token", "output"), [(5, [1, 2, 3, 4]), (6, [1, 2, 3, 4]), (3, [1, 2, 3])]
)
def test_a_side_drafts_bad_row_is_an_error_only_where_it_is_reached(token, output):
    table = counting_table(9)
    table[token] = math.nan
    request, verdict, _ = own_step(table)
    assert request.output_token_ids == output
    assert bool(request.error) == bool(verdict.table[0, 0]) == (token == 3)


def test_a_processor_with_state_sees_only_the_rows_that_give_tokens():
    seen = []
    request, _, _ = own_step(logits_processor=lambda tokens, _: seen.append(tokens))
    assert request.output_token_ids == [1, 2]
    assert seen == [[0], [0, 1]]


MALFORMED = [[-1, 0, 3, -1], [-1, 0], [-1, 0, -2, 0], [-1, 0, 0.0, 0], [-1, 0, -1, 0, 0]]


@pytest.mark.parametrize("parents", MALFORMED)
def test_a_malformed_tree_is_an_error_in_a_users_loop(parents):
    with pytest.raises(ValueError, match="py_draft_parents of request 0"):
        own_step(tokens=[1, 2, 3, 4], parents=parents)


class TreeDrafter(Drafter):
    def __init__(self, offsets=TOKENS, parents=PARENTS):
        self.offsets, self.parents = offsets, parents

    def prepare_draft_tokens(self, scheduled):
        for request in scheduled.generation_requests:
            request.py_draft_tokens = [request.tokens[-1] + offset for offset in self.offsets]
            request.py_draft_parents = self.parents


def count_steps(drafter, runs_side_drafts=True, **options):
    target = TableEngine(counting_table(40), runs_side_drafts=runs_side_drafts)
    request = LlmRequest(0, [0], SamplingParams(max_tokens=13))
    assert run(PyExecutor(target, make_sampler(), drafter, **options), [request]) == [
        list(range(1, 14))
    ]
    return request.speculation.steps - 1


@pytest.mark.parametrize(("draft_len", "steps"), [(4, 3), (2, 4), (1, 6)])
def test_an_executor_cuts_a_users_tree_to_the_depth(draft_len, steps):
    assert count_steps(TreeDrafter(), draft_len=draft_len) == steps


@pytest.mark.parametrize(
    ("drafter", "runs_side_drafts", "message", "steps"),
    [
        (TreeDrafter(), False, "a tree, which the target cannot run", 6),
        (TreeDrafter([*TOKENS[:-1], 99]), True, "not a token id", 4),
        (TreeDrafter([1, 99, *TOKENS[2:]]), True, "not a token id", 6),
        *[(TreeDrafter([1, 2, 7, 7], each), True, "py_draft_parents", 4) for each in MALFORMED],
    ],
)
def test_an_executor_drops_what_it_cannot_run_and_warns_once(
    drafter, runs_side_drafts, message, steps
):
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert count_steps(drafter, runs_side_drafts) == steps
    assert len(caught) == 1


@pytest.mark.parametrize("opens", [False, True])
def test_a_fixed_tree_has_its_size_and_takes_only_its_chains_passes(opens):
    p = 2 * torch.randn(30, 30)
    draft = TableEngine(p + torch.randn(30, 30), runs_side_drafts=opens)
    sampler = make_sampler()
    drafter, target, passes = ModelDrafter(draft, sampler, 4, 16), tree_engine(p), []
    draft.on_pass = lambda _: passes.append(draft.feeds[0])
    executor, deepest = PyExecutor(target, sampler, drafter), 0
    executor.add_request(
        request := LlmRequest(0, [0], SamplingParams(max_tokens=99, temperature=1))
    )
    executor.step()
    for _ in range(12):
        passes.clear()
        executor.step()
        tree, fed = request.last.draft, {()}
        assert (len(tree.tokens), len(tree.chain), tree.depth, len(passes)) == (16, 4, 4, 4)
        assert len(set(paths_of(tree.tokens, tree.parents))) == 16
        for feed in passes:
            paths = paths_of(feed.drafts, feed.parents or range(-1, len(feed.drafts) - 1))
            assert {path[:-1] for path in paths} <= fed
            assert feed.num_logits == 1 + feed.num_side_drafts
            fed |= set(paths)
        assert drafter.count_unread(request) <= 2 + request.last.num_side_drafts
        deepest = max(deepest, request.last.num_side_drafts)
    assert (deepest > 1) == opens


@pytest.mark.parametrize("verification", ["rejection", "block"])
def test_a_seeded_text_under_a_fixed_tree_does_not_depend_on_the_batch(verification):
    p, error = torch.randn(2, 12, 12)

    def text(*others):
        sampler = make_sampler(verification=verification)
        drafter = ModelDrafter(tree_engine(2 * p + error, has_spare_rows=True), sampler, 4, 16)
        params = [SamplingParams(max_tokens=80, temperature=1, seed=1), *others]
        requests = [LlmRequest(i, [0], each) for i, each in enumerate(params)]
        return run(PyExecutor(tree_engine(2 * p), sampler, drafter), requests)[0]

    assert text() == text(SamplingParams(max_tokens=80, draft_len=1))


def test_auto_grows_trees_in_the_passes_that_also_try_guesses(pair):
    params = SamplingParams(max_tokens=60, temperature=0.4, seed=2, logprobs=1, ignore_eos=True)
    with LLM(pair.target, draft=pair.draft, random_seed=0, max_total_draft_tokens=12) as llm:
        expected = visible(llm.generate("abcabcab", replace(params, draft_len=0)))
        budget, [_, draft] = llm.engine.executor.budget, llm.engine.executor.engines
        budget.draft_cost, budget.verify_cost = PassCost(1e-9, 10), PassCost(1, 30)
        with mock.patch.object(draft, "forward", wraps=draft.forward) as forward:
            assert visible(llm.generate("abcabcab", params)) == expected
    feeds = [call.args[0][0] for call in forward.call_args_list]
    assert any(0 < feed.num_side_drafts < feed.num_logits - 1 for feed in feeds)


@pytest.mark.parametrize("flags", [0, Flag.SEEDED])
def test_the_noise_of_chosen_tokens_is_the_kernels(flags):
    entries = [Entry(Filters(), 0, Rule.COUPLED, flags, 2**64 - 3, i, 2**63 + i) for i in range(3)]
    table, nothing = Table.pack(entries, torch.device("cpu")), torch.zeros(3, 0, dtype=torch.int64)
    purpose = torch.full((3,), philox.Purpose.COUPLED)
    expected = philox.gumbels(table, torch.tensor([-5]), purpose, nothing, slice(1), 200)[:, 0]
    actual = philox.coupled_gumbels(entries, -5, np.tile(np.arange(200), (3, 1)))
    assert np.allclose(actual, expected.numpy(), atol=1e-3)


@pytest.mark.parametrize("seed", [None, 4])
def test_coupled_side_drafts_are_chosen_with_the_targets_noise(seed):
    # Without the noise, three drafts of twenty equal tokens would seldom hold the target's.
    sampler = make_sampler(verification="coupled", enable_mixed_sampler=False)
    drafter = ModelDrafter(tree_engine(torch.zeros(20)), sampler, 1, 3)
    request = LlmRequest(0, [0], SamplingParams(max_tokens=41, temperature=1, seed=seed))
    run(PyExecutor(tree_engine(torch.zeros(20)), sampler, drafter), [request])
    assert request.speculation.accepted == 20


def test_a_tree_under_a_grammar_gives_plain_decodings_bits(pair):
    pytest.importorskip("llguidance")
    guide = GuidedDecodingParams(regex=r"(ab|a[c-e]x|[0-2]{2}y){4,9}")
    params = [
        SamplingParams(max_tokens=30, temperature=1.5, seed=seed, guided_decoding=guide, logprobs=1)
        for seed in range(6)
    ]
    with LLM(pair.target, draft=pair.stranger, draft_len=3, max_total_draft_tokens=10) as llm:
        plain = llm.generate(["a"] * 6, [replace(each, draft_len=0) for each in params])
        assert visible(llm.generate(["a"] * 6, params)) == visible(plain)


@pytest.mark.parametrize(
    "options",
    [
        {"draft": "draft", "draft_len": 4, "max_total_draft_tokens": 3},
        {"draft": "draft", "max_total_draft_tokens": 65},
        {"draft": "draft", "max_total_draft_tokens": 0},
        {"draft": "ngram", "max_total_draft_tokens": 8},
        {"max_total_draft_tokens": 8},
    ],
)
def test_llm_refuses_a_tree_that_it_cannot_make(options):
    with pytest.raises(ValueError, match="max_total_draft_tokens"):
        LLM("never loaded", **options)


def test_a_loops_parts_refuse_a_tree_that_they_cannot_make_or_run():
    sampler, chains = make_sampler(), TableEngine(counting_table(9))
    drafter = ModelDrafter(chains, sampler, 2, 4)
    for make in (
        lambda: ModelDrafter(chains, sampler, 5, 4),
        lambda: ModelDrafter(chains, object(), 2, 4),
        lambda: PyExecutor(chains, sampler, drafter),
        lambda: DraftBudget(chains, drafter, sampler),
        lambda: DraftBudget(tree_engine(), NGramDrafter(), sampler, max_total_draft_tokens=4),
    ):
        with pytest.raises(ValueError, match="max_total_draft_tokens"):
            make()
    with pytest.raises(RequestError, match="max_total_draft_tokens"):
        request = LlmRequest(0, [0], SamplingParams(draft_len=5))
        PyExecutor(tree_engine(), sampler, drafter).add_request(request)
