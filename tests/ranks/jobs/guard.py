"""Disagreements planted on rank 1."""

import os
import warnings
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from specstep import (
    DraftBudget,
    LlmRequest,
    ModelDrafter,
    PyExecutor,
    RankError,
    ScheduledRequests,
    TorchSampler,
)
from specstep.drafter.pass_cost import PassCost
from support.engines import FunctionDrafter, TableEngine, counting_table, run
from support.pairs import engines, is_idle, visible
from support.rank_checks import (
    PROMPTS,
    RANK,
    WORLD,
    assert_same_everywhere,
    folder,
    load,
    main,
    mismatches,
    params,
    run_alone,
)

warnings.filterwarnings("ignore", "at step")
SEEDED = params(temperature=1, seed=5, logprobs=2)


def after(owner, name, change):
    """Has rank 1 call `change(result, *arguments)` after each call of a method."""
    method = getattr(owner, name)

    def changed(*arguments):
        result = method(*arguments)
        change(result, *arguments)
        return result

    if RANK == 1:
        setattr(owner, name, changed)


def other_token(_, scheduled):
    request = scheduled.generation_requests[0]
    if request.py_draft_tokens:
        request.py_draft_tokens[0] = (request.py_draft_tokens[0] + 1) % 256


def other_length(_, scheduled):
    request = scheduled.generation_requests[-1]
    request.py_draft_tokens = request.py_draft_tokens[:1]
    if request.py_draft_logits is not None:
        request.py_draft_logits = request.py_draft_logits[:1]


def check_other_drafts_on_rank_1_change_nothing():
    for options in (SEEDED, params(temperature=1)):
        with load(draft_len=3, random_seed=1) as llm:
            expected = visible(llm.generate(PROMPTS, options))
        if options is SEEDED:
            assert expected == visible(run_alone(PROMPTS, options))
        for plant in (other_token, other_length):
            with load(draft_len=3, random_seed=1) as llm:
                after(llm.engine.executor.drafter, "prepare_draft_tokens", plant)
                assert visible(llm.generate(PROMPTS, options)) == expected, plant
                assert mismatches(llm) > 1
                assert is_idle(llm)


def check_a_draft_that_ends_early_on_rank_1_does_not_hang():
    options = params(stop_token_ids=[7], draft_len=4, logprobs=0)
    with load(draft_quantization=None) as llm:
        after(engines(llm)[1], "forward", lambda logits, _: logits[:, 7].fill_(1000))
        assert visible(llm.generate(PROMPTS, options)) == visible(run_alone(PROMPTS, options))
        assert mismatches(llm)


def check_a_split_draft_that_grows_another_tree_on_rank_1_does_not_hang():
    expected = visible(run_alone(PROMPTS, SEEDED))
    # Without a budget the feeds are padded, and with one the ranks compare each draw.
    for draft_len in (3, "auto"):
        with load(draft_len=draft_len, max_total_draft_tokens=9) as llm:
            assert engines(llm)[1].is_split
            after(engines(llm)[1], "forward", lambda logits, _: logits[:, ::2].add_(2))
            assert visible(llm.generate(PROMPTS, replace(SEEDED, draft_len=3))) == expected
            assert mismatches(llm)


def check_a_side_path_that_only_rank_0_ran_is_not_kept():
    sampler = TorchSampler(TorchSampler.Args(max_seq_len=99), WORLD)
    request, target = LlmRequest(0, [0], params()), TableEngine(counting_table(9))
    request.py_draft_tokens = [1, 7] if RANK else [1, 7, 2]
    request.py_draft_parents = None if RANK else [-1, 0, 0]
    step = ScheduledRequests(generation_requests=[request])
    sampler.update_requests(sampler.sample_async(step, target.forward(step.feeds())))
    target.truncate(0, len(request.tokens) - 1)
    assert (request.output_token_ids, target.cached[0]) == ([1, 2], [0, 1])


def check_rank_0_breaks_a_tie():
    with load(FunctionDrafter(lambda _: [4, 4, 4]), target="tie", draft_len=3) as llm:
        [engine] = engines(llm)
        after(engine, "forward", lambda logits, _: logits[:, 5].add_(1e-6))
        for part in llm.stream([0], params(14)):
            assert set(part.outputs[0].token_ids) == {4}
            assert_same_everywhere((part.outputs[0].token_ids, engine.num_cached(0)))
        assert mismatches(llm) == llm.engine.executor.stats.steps


def check_a_head_stays_in_lockstep_whatever_rank_1_sees():
    """Near the context limit, with a tie, and with requests of all lengths."""
    prompts = [[0] * 30, [1] * 5, [2] * 17]
    options = [params(None), SEEDED, params(temperature=1)]
    with load(folder("tie-head"), target="tie", draft_len=4, max_seq_len=32) as llm:
        target, head = engines(llm)
        after(target, "forward", lambda outputs, _: outputs.logits[:, 5].add_(1e-6))
        after(head, "forward", lambda logits, _: logits[:, 3].add_(9))
        results = llm.generate(prompts, options)
        assert results[0].outputs[0].token_ids == [4, 4]
        assert_same_everywhere([result.outputs[0].token_ids for result in results])
        assert mismatches(llm) and results[1].speculation.accepted and is_idle(llm)


def check_strict_ranks_name_the_step_the_request_and_the_rank():
    drafter = FunctionDrafter(lambda request: [RANK * request.request_id])
    with load(drafter, draft_len=2, strict_ranks=True) as llm:
        message = "at step 2, rank 1 is at odds with rank 0 over the drafts of request 1"
        for _ in range(2):
            with pytest.raises(RankError, match=message):
                llm.generate(PROMPTS, params())


def check_a_processor_that_fails_on_rank_1_fails_its_request_everywhere():
    def processor(tokens, logits):
        if RANK == 1 and len(tokens) > 5:
            raise KeyError("only here")

    with load(draft_len=3) as llm:
        bad, good = llm.generate(["a", "b"], [params(logits_processor=processor), SEEDED])
        assert bad.outputs[0].finish_reason == "error"
        assert bad.outputs[0].error.startswith("on rank 1, logits_processor failed: KeyError")
        assert visible([good]) == visible(run_alone("b", SEEDED))
        assert_same_everywhere(bad.outputs)
        assert is_idle(llm)


def own_loop(communicator, seed, drafts, agrees_first):
    """`TableEngine` asserts that nothing but the request's own tokens stays cached."""
    engine = TableEngine(torch.randn(4, 4, generator=torch.Generator().manual_seed(0)))
    sampler = TorchSampler(TorchSampler.Args(max_seq_len=99, random_seed=seed), communicator)
    request = LlmRequest(0, [0], params(60, temperature=2))
    scheduled = ScheduledRequests(generation_requests=[request])
    while not request.is_finished:
        request.py_draft_tokens = drafts
        if agrees_first:
            sampler.agree_on_drafts(scheduled)
        logits = engine.forward([request.feed()])
        sampler.update_requests(sampler.sample_async(scheduled, {"logits": logits}))
        engine.truncate(0, len(request.tokens) - 1)
    return request.tokens, sampler.rank_mismatches


def check_an_mpi4py_communicator_guards_someones_own_loop():
    expected, _ = own_loop(None, 0, [1, 2, 3], True)
    loop = partial(own_loop, WORLD)
    assert loop(0, [1, 2, 3], False) == (expected, 0)
    assert loop(RANK, [1, 2, 3], False) == (expected, 1)
    assert loop(0, [1, 0] if RANK else [1, 2, 3], True)[0] == expected
    tokens, count = loop(0, [1, 0] if RANK else [1, 2, 3], False)
    assert count > 1
    assert_same_everywhere(tokens)


def check_other_prompts_of_one_length_in_someones_own_loop_are_an_error():
    sampler = TorchSampler(TorchSampler.Args(max_seq_len=99), WORLD)
    scheduled = ScheduledRequests(context_requests=[LlmRequest(0, [RANK, 1], params())])
    with pytest.raises(RankError, match="prompt"):
        sampler.update_requests(sampler.sample_async(scheduled, {"logits": torch.zeros(1, 4)}))


class SplitEngine(TableEngine):
    """Says nothing of being split, and needs passes of one shape on every rank."""

    def forward(self, feeds):
        assert_same_everywhere([len(f.missing(self.num_cached(f.request_id))) for f in feeds])
        return super().forward(feeds)


def check_someones_split_draft_needs_no_switch():
    """Rank 1's draft ends early, and is sure of other tokens."""
    table = counting_table(16)
    for has_budget in (False, True):
        sampler, target = TorchSampler(TorchSampler.Args(max_seq_len=99), WORLD), TableEngine(table)
        own = table.index_fill(1, torch.tensor([15]), 99) if RANK else table
        drafter = ModelDrafter(
            SplitEngine(own.where(torch.arange(16)[:, None] % 3 == 0, table)), sampler, 4
        )
        budget = DraftBudget(target, drafter, sampler, clock=None) if has_budget else None
        requests = [LlmRequest(i, [i], params(12, stop_token_ids=[15])) for i in range(2)]
        outputs = run(PyExecutor(target, sampler, drafter, budget=budget), requests)
        assert outputs == [list(range(1, 13)), list(range(2, 14))]
        assert sampler.rank_mismatches and requests[0].speculation.accepted


def check_a_step_shares_its_plan_once_and_compares_twice():
    with mock.patch.dict(os.environ, SPECSTEP_RANK_ROUTE="messages"), load(random_seed=0) as llm:
        llm.engine.executor.budget.draft_cost = PassCost(1e-12, free_rows=10)
        group = llm.engine.group
        group.broadcast, group.all_gather = (
            mock.Mock(wraps=call) for call in (group.broadcast, group.all_gather)
        )
        [result] = llm.generate("a", params(40, temperature=1.5, seed=3))
        steps = llm.engine.stats().steps
        assert result.speculation.drafted > steps
        # The engine's own gather admits and aborts requests.
        assert (group.broadcast.call_count, group.all_gather.call_count) == (steps - 1, 3 * steps)


main(globals())
