"""An embedder's gloo groups, and torchrun, without MPI. Ranks are forks, which start at once."""

import json
import multiprocessing
import os
import signal
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.launcher import LaunchConfig, elastic_launch

from specstep import LLM, Drafter, Feed, LlmRequest, RankError, SamplingParams, load_engine
from specstep import ScheduledRequests as Scheduled
from specstep import TorchSampler as Sampler
from support.cli import specstep
from support.pairs import engines, visible

sys.modules["mpi4py"] = None
MODEL, STORE, SIZE = Path(sys.argv[1], "bare"), Path(sys.argv[2], "store"), 4
INPUT = STORE.with_name("prompts.jsonl")
PROMPTS = [[1, 2, 3], [4] * 40]
SEEDED = SamplingParams(max_tokens=12, temperature=1, seed=1, logprobs=2, ignore_eos=True)


def load(model=MODEL, **options):
    return LLM(model, device="cpu", kv_cache_tokens=512, **options)


def assert_usable(group):
    count = torch.ones(1)
    dist.all_reduce(count, group=group)
    assert count.item() == group.size()


class Saboteur(Drafter):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def prepare_draft_tokens(self, scheduled):
        if len(scheduled.generation_requests[0].tokens) > 4:
            self.act()


def check_the_world_and_its_pairs_have_one_ranks_bits(rank, pair):
    expected = visible(load().generate(PROMPTS, SEEDED))
    for group, prompts in ((dist.group.WORLD, slice(2)), (pair, slice(rank % 2, rank % 2 + 1))):
        calls = group._get_sequence_number_for_group()
        with load(draft=MODEL, communicator=group, strict_ranks=True) as llm:
            assert llm.engine.num_ranks == group.size()
            assert visible(llm.generate(PROMPTS[prompts], SEEDED)) == expected[prompts]
            assert group._get_sequence_number_for_group() == calls
            for _ in llm.stream(PROMPTS[0], SEEDED):
                assert_usable(group)
        assert_usable(group)


def check_a_replay_gathers_each_choice_of_a_mixture(rank, pair):
    model = MODEL.with_name("experts")
    expected = visible(load(model).generate(PROMPTS, SEEDED))
    llm = load(model, draft=model, draft_len=3, communicator=dist.group.WORLD)
    with llm, mock.patch("specstep.ops.cpu.CpuBackend.experts", side_effect=AssertionError):
        assert visible(llm.generate(PROMPTS, SEEDED)) == expected


def check_a_draft_is_whole_on_the_route_of_gpus(rank, pair):
    expected = visible(load().generate(PROMPTS, SEEDED))
    route = mock.patch.dict(os.environ, SPECSTEP_RANK_ROUTE="gloo")
    with route, load(draft=MODEL, draft_len=2, communicator=pair) as llm:
        assert [engine.is_split for engine in engines(llm)] == [True, False]
        assert visible(llm.generate(PROMPTS, SEEDED)) == expected
    assert_usable(pair)


def check_a_loops_engine_and_guard_take_a_group(rank, pair):
    feeds = [Feed(0, [5, 6], 2)]
    split = load_engine(MODEL, device="cpu", communicator=pair)
    assert split.is_split
    assert torch.equal(split.forward(feeds), load_engine(MODEL, device="cpu").forward(feeds))

    sampler = Sampler(Sampler.Args(max_seq_len=8), dist.group.WORLD)
    request = LlmRequest(0, [1], SamplingParams())
    with warnings.catch_warnings(action="ignore"):
        logits = torch.eye(SIZE)[None, 3 - rank]
        sampler.update_requests(sampler.sample_async(Scheduled([request]), logits))
    assert (request.output_token_ids, sampler.rank_mismatches) == ([3], 1)


def check_bad_groups_are_refused(rank, pair):
    alone = dist.new_group([0])
    if rank:
        with pytest.raises(ValueError, match="distributed group that this rank is in"):
            load(communicator=alone)
    else:
        assert load(communicator=alone).engine.num_ranks == 1
    with pytest.raises(ValueError, match="only one of communicator and tensor_parallel_size"):
        load(communicator=pair, tensor_parallel_size=2)


def check_a_failure_leaves_the_embedders_group_usable(rank, pair):
    llm = load(draft=Saboteur(lambda: 1 / (rank - 1)), draft_len=1, communicator=dist.group.WORLD)
    with pytest.raises(ZeroDivisionError if rank == 1 else RankError, match="division by zero"):
        llm.generate([1], SEEDED)
    assert_usable(dist.group.WORLD)


def check_a_rank_that_is_stopped_between_calls_is_noticed(rank, pair):
    pids = [None] * 2
    dist.all_gather_object(pids, os.getpid(), pair)
    with mock.patch.dict(os.environ, SPECSTEP_RANK_TIMEOUT="1"):
        sampler = Sampler(Sampler.Args(max_seq_len=8), pair)
    assert_usable(pair)
    if pair.rank() == 0:
        psutil.Process(pids[1]).suspend()
        with pytest.raises(RankError, match="rank 1 has not answered for 1 s"):
            sampler.ranks.all_gather(None)
        psutil.Process(pids[1]).resume()
    assert_usable(pair)


def check_a_killed_rank_raises_on_the_others(rank, pair):
    """Rank 3 dies in a step of all four, and so of a pair that is idle too."""
    idle = load(communicator=pair)
    saboteur = Saboteur(lambda: rank == 3 and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RankError, match="rank 3 has died"):
        load(draft=saboteur, draft_len=1, communicator=dist.group.WORLD).generate([1], SEEDED)
    if rank == 1:
        while not idle.engine.failure:
            time.sleep(0.05)
        with pytest.raises(RankError, match="rank 1 has died"):
            idle.generate([1], SEEDED)
    else:
        assert idle.generate([1], SEEDED)[0].outputs[0].finish_reason == "length"
        assert_usable(pair)


def run(rank):
    place = {"rank": rank, "world_size": SIZE, "timeout": timedelta(seconds=60)}
    dist.init_process_group("gloo", f"file://{STORE}", **place)
    pair = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][rank % 2]
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(rank, pair)


def under_torchrun():
    """Ranks join each other before the script has a group of its own, and after."""
    expected = load(tensor_parallel_size=1).generate(PROMPTS[0], SEEDED)
    flags = ("--input", INPUT, "--device", "cpu", "--tensor-parallel-size", 2)
    done = specstep("generate", "--model", MODEL, *flags)
    assert done.status == 0, done.err
    dist.init_process_group("gloo")
    if dist.get_rank():
        assert not done.out
    else:
        assert json.loads(done.out)["token_ids"] == expected[0].outputs[0].token_ids
    with load() as llm:
        assert llm.engine.num_ranks == 2
        assert visible(llm.generate(PROMPTS[0], SEEDED)) == visible(expected)
    assert load_engine(MODEL, device="cpu").is_split
    assert_usable(dist.group.WORLD)


ranks = [multiprocessing.get_context("fork").Process(target=run, args=(r,)) for r in range(SIZE)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
assert [process.exitcode for process in ranks] == [0, 0, 0, -signal.SIGKILL]

options = {"max_tokens": 12, "temperature": 1, "seed": 1, "ignore_eos": True}
INPUT.write_text(json.dumps({"prompt": PROMPTS[0], **options}))
place = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
job = LaunchConfig(1, 1, 2, run_id="test", max_restarts=0, start_method="fork", **place)
assert len(elastic_launch(job, under_torchrun)()) == 2
