"""Any number of ranks gives the bits of one rank."""

import gc
import os
import warnings
import weakref
from unittest import mock

import torch

from specstep import Feed, load_engine
from specstep.drafter.pass_cost import PassCost
from specstep.ranks.distributed import DistributedColumns
from specstep.ranks.shared_memory import SharedColumns
from support.manual import run_examples
from support.pairs import engines, is_idle, visible
from support.rank_checks import (
    PROMPTS,
    RANK,
    SIZE,
    WORLD,
    assert_same_everywhere,
    folder,
    load,
    main,
    mismatches,
    params,
    run_alone,
)

MIXED = [
    params(temperature=0.9, top_p=0.95, seed=1, logprobs=3, prompt_logprobs=1),
    params(logprobs=2, repetition_penalty=1.2),
    params(temperature=1, seed=2, n=2, logprobs=0),
]


def check_seeded_output_is_one_ranks_in_any_set_up():
    expected = visible(run_alone(PROMPTS, MIXED, target="odd"))
    draft = folder("odd-draft")
    for options in (
        {"draft": "ngram"},
        {"draft": draft},
        {"draft": "stranger", "draft_len": 2, "max_batch_size": 1},
        {"draft": draft, "draft_len": 3, "max_total_draft_tokens": 9},
        {"draft": draft, "draft_len": 4, "max_num_tokens": 5},
    ):
        with load(target="odd", **options) as llm:
            assert visible(llm.generate(PROMPTS, MIXED)) == expected, options
            assert not mismatches(llm)
            assert is_idle(llm)


def check_ranks_run_the_same_side_drafts():
    options = params(60, temperature=1.5, seed=3, logprobs=1)
    expected, taken = visible(run_alone(PROMPTS, options)), []
    with load(max_batch_size=1, random_seed=0, strict_ranks=True) as llm:
        executor = llm.engine.executor
        # Only rank 0's estimates may count.
        executor.budget.draft_cost = PassCost(1e-12, free_rows=10)
        executor.budget.verify_cost = PassCost(1, free_rows=1 if RANK else 30)
        executor.stats.record = lambda s, _: taken.extend(
            r.last.num_side_drafts for r in s.all_requests()
        )
        assert visible(llm.generate(PROMPTS, options)) == expected
    assert any(taken)


def check_the_manuals_loop_splits_the_models_and_equals_one_rank():
    names = run_examples("docs/embedding.md", folder("target"), folder("draft"), slice(1))
    results = run_alone(["The capital of France", "Tides are"], names["params"])
    expected = [result.outputs[0].token_ids for result in results]
    assert [request.output_token_ids for request in names["requests"]] == expected
    assert names["target"].is_split and not names["sampler"].rank_mismatches
    part = load_engine(folder("target"), communicator=WORLD.Split(RANK // 2))
    feeds = [Feed(0, [5, 6], 2)]
    assert torch.equal(part.forward(feeds), names["target"].forward(feeds))
    links = weakref.ref(part.communicator), weakref.ref(names["target"].communicator)
    del names, part
    gc.collect()
    assert [link() for link in links] == [None, None]


def check_preemption_and_unequal_thread_counts_change_nothing():
    expected = visible(run_alone(PROMPTS, params(40, temperature=1, seed=3, logprobs=1)))
    with load(draft_len=3, kv_cache_tokens=112) as llm:
        torch.set_num_threads(1 + (RANK == 1))
        results = llm.generate(PROMPTS, params(40, temperature=1, seed=3, logprobs=1))
        torch.set_num_threads(1)
        assert llm.engine.executor.scheduler.num_preemptions
        assert visible(results) == expected


def check_every_route_carries_the_same_bits():
    # The long prompt's logits are too many for shared memory, and go by message.
    prompts, options = [*PROMPTS, "long " * 100], params(6, logprobs=2, prompt_logprobs=0)
    expected = visible(run_alone(prompts, options))
    routes = {"auto": SharedColumns, "gloo": DistributedColumns, "messages": object}
    for route, kind in routes.items():
        with mock.patch.dict(os.environ, SPECSTEP_RANK_ROUTE=route), load(draft_len=2) as llm:
            assert isinstance(llm.engine.group.carry_columns, kind)
            assert visible(llm.generate(prompts, options)) == expected, route
            wide = torch.full((300, 500 + RANK), float(RANK))
            whole = llm.engine.group.gather_columns(wide, [500 + r for r in range(SIZE)])
            assert whole[-1].tolist() == [r for r in range(SIZE) for _ in range(500 + r)]


def check_a_rank_holds_only_its_share_of_the_weights():
    with load(None, tensor_parallel_size=1) as alone, load(None) as split:
        assert engines(split)[0].weight_bytes < (1 / SIZE + 0.15) * engines(alone)[0].weight_bytes


def check_unseeded_requests_agree_under_each_rule():
    """Whatever the process-wide generator does. Two ranks run it for thousands of steps."""
    steps = 2000 if SIZE == 2 else 20
    torch.manual_seed(RANK)
    for rule in ("rejection", "block", "coupled"):
        with load("stranger", draft_len=1, verification=rule, strict_ranks=True) as llm:
            while llm.engine.executor.stats.steps < steps:
                torch.rand(RANK + 1)
                [result] = llm.generate("a", params(min(steps, 250), temperature=1.5))
                assert_same_everywhere((result.outputs[0].token_ids, result.speculation))


def check_the_guard_catches_a_generator_seeded_by_rank():
    options = params(temperature=1)
    with load(draft_len=3, random_seed=0, tensor_parallel_size=1) as alone:
        expected = visible(alone.generate(PROMPTS, options))
    with load(draft_len=3) as llm, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        llm.engine.executor.sampler.set_global_seed(RANK)
        results = llm.generate(PROMPTS, options)
        assert mismatches(llm) == 1
        assert len(caught) == (RANK == 0)
        assert visible(results) == expected


main(globals())
