"""Ranks on CUDA, which share one GPU or have one each."""

import asyncio

import torch

from specstep.ranks.distributed import DistributedColumns
from support.pairs import engines, visible
from support.rank_checks import (
    PROMPTS,
    RANK,
    SIZE,
    assert_same_everywhere,
    load,
    main,
    params,
    run_alone,
)


def check_ranks_agree_with_each_other_and_with_one_rank():
    seeded, own_gpus = params(temperature=1, seed=3, logprobs=2), torch.cuda.device_count() >= SIZE
    expected = visible(run_alone(PROMPTS, seeded, device="cuda"))
    with load(draft_len=3, device="cuda", strict_ranks=True) as llm:
        assert engines(llm)[0].device.index == (RANK if own_gpus else 0)
        assert isinstance(llm.engine.group.carry_columns, DistributedColumns) == own_gpus
        assert visible(llm.generate(PROMPTS, seeded)) == expected
        assert visible([asyncio.run(llm.generate_async(PROMPTS[0], seeded))]) == expected[:1]
        assert_same_everywhere(visible(llm.generate(PROMPTS, params(100, temperature=1))))
        graphs = llm.engine.executor.graphs
        assert bool(graphs and graphs.steps and not graphs.captures.has_failed) == own_gpus


main(globals())
