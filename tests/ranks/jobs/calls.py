"""The ways of starting and calling an `LLM` under mpirun."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from specstep import LLM, ModelLoadError, RankError, RequestError, SamplingParams, startup
from specstep.ops import native
from specstep.ranks import placement
from support.pairs import engines, is_idle, visible
from support.rank_checks import (
    PROMPTS,
    RANK,
    WORLD,
    assert_same_everywhere,
    folder,
    load,
    main,
    params,
    run_alone,
)
from support.updates import stored

CLIENTS = [*PROMPTS, "a"]
GREEDY = params(40, logprobs=0)
SOLO = visible(run_alone(CLIENTS, GREEDY))


def check_chat_stream_and_lambdas_work_on_every_rank():
    options = params(logits_processor=lambda tokens, logits: logits.roll(len(tokens)))
    with load() as llm:
        assert visible(llm.generate("a", options)) == visible(run_alone("a", options))
        assert_same_everywhere(llm.chat([{"role": "user", "content": "Hi"}], params()))
        parts = list(llm.stream("a", GREEDY))
        assert [token for part in parts for token in part.outputs[0].token_ids] == SOLO[1][0]
        assert_same_everywhere(parts)


def check_weights_change_on_all_ranks_or_on_none():
    new, norm = stored(folder("draft")), "model.norm.weight"
    with load() as llm:
        with pytest.raises(ValueError, match="must have the shape"):
            llm.update_weights(new | {norm: new[norm][RANK:]})
        with pytest.raises(ValueError, match=f"differ in the target's tensor {norm}"):
            llm.update_weights(new | {norm: new[norm] + RANK})
        assert visible(llm.generate("a", GREEDY)) == SOLO[1:2]
        llm.sleep(), llm.update_weights(iter(new.items())), llm.wake_up()
        assert visible(llm.generate("a", GREEDY)) == visible(run_alone("a", GREEDY, target="draft"))


def check_a_bad_request_fails_alone():
    with load() as llm:
        with pytest.raises(RequestError, match="out of range"):
            llm.generate([[9999]])
        assert visible(llm.generate(CLIENTS, GREEDY)) == SOLO


def check_clients_may_join_in_another_order_on_each_rank():
    delays = [0.02 * (3 - index if RANK else index) for index in range(4)]

    async def join_async(prompt, delay):
        await asyncio.sleep(delay)
        return await llm.generate_async(prompt, GREEDY)

    async def all_async():
        return await asyncio.gather(*map(join_async, CLIENTS, delays))

    def join(prompt, delay):
        time.sleep(delay)
        return llm.generate(prompt, GREEDY)[0]

    with load(draft_len=3) as llm, ThreadPoolExecutor(4) as pool:
        assert visible(asyncio.run(all_async())) == SOLO
        assert visible(pool.map(join, CLIENTS, delays)) == SOLO


def check_calls_that_differ_in_one_option_are_not_swapped():
    def forcing(token):
        return params(logits_processor=lambda _, logits: logits.index_fill(0, token, 99))

    async def call(place, delay):
        await asyncio.sleep(delay)
        options, salt = calls[place]
        return (await llm.generate_async("a" * 40, options, cache_salt=salt)).outputs[0].token_ids

    async def both():
        return await asyncio.gather(call(0, 0.1 * RANK), call(1, 0.1 * (1 - RANK)))

    with load(draft_len=3, strict_ranks=True) as llm:
        calls = [(forcing(torch.tensor(token)), None) for token in (65, 66)]
        assert [set(tokens) for tokens in asyncio.run(both())] == [{65}, {66}]
        calls = [(GREEDY, "one"), (GREEDY, "two")]
        for _ in range(2):
            assert asyncio.run(both()) == [visible(run_alone("a" * 40, GREEDY))[0][0]] * 2


def check_processors_may_hold_their_rank_within_one_call():
    def forcing(token, rank=RANK):
        return params(
            logits_processor=lambda _, logits, rank=rank: logits[token].fill_(99) and None
        )

    with load(strict_ranks=True) as llm:
        results = llm.generate(["a", "a"], [forcing(65), forcing(66)])
    assert [set(result.outputs[0].token_ids) for result in results] == [{65}, {66}]


def check_a_request_at_the_limit_runs_beside_one_with_room():
    prompts, options = [[1] * 30, [2] * 5], SamplingParams(ignore_eos=True)
    with load(draft_len=4, max_seq_len=32) as llm:
        results = llm.generate(prompts, options)
    assert visible(results) == visible(run_alone(prompts, options, max_seq_len=32))


def check_streams_closed_at_different_moments_free_every_page():
    with load(draft_len=2) as llm:
        for round_ in range(6):
            for index, _ in enumerate(llm.stream("a", params(100))):
                if index == round_ + RANK:
                    break
        assert visible(llm.generate(CLIENTS, GREEDY)) == SOLO
        assert is_idle(llm)


def check_followers_run_and_abort_what_rank_0_gets():
    async def serve():
        for delay in (0, 0.001, 0.005, 0.02):  # While queued, in the prompt, and in the output.
            task = asyncio.create_task(llm.generate_async("long " * 20, params(1000)))
            await asyncio.sleep(delay)
            task.cancel()
        return await asyncio.gather(*(llm.generate_async(prompt, GREEDY) for prompt in CLIENTS))

    with load(draft_len=3, max_num_tokens=8) as llm:
        if RANK:
            llm.engine.follow()
        else:
            assert visible(asyncio.run(serve())) == SOLO
        assert llm.engine.executor.stats.steps
        assert is_idle(llm)


def check_a_command_runs_on_every_rank_between_the_same_steps():
    def steps_everywhere(executor):
        return WORLD.allgather(executor.stats.steps)

    with load(draft_len=2) as llm:
        stream = llm.stream("a", GREEDY)
        tokens = next(stream).outputs[0].token_ids
        time.sleep(0.02 * RANK)
        assert llm.engine.call(steps_everywhere) == [1, 1]
        with pytest.raises(ZeroDivisionError):
            llm.engine.call(lambda executor: 1 / 0)
        assert tokens + [t for part in stream for t in part.outputs[0].token_ids] == SOLO[1][0]
        with pytest.raises(RankError, match="a command failed on some ranks"):
            llm.engine.call(lambda executor: 1 / RANK)
    with load(None) as llm, pytest.raises(RankError, match="different commands"):
        llm.engine.call(repr if RANK else steps_everywhere)


def check_a_follower_may_take_longer_than_the_time_out_over_many_jobs():
    with mock.patch.dict(os.environ, SPECSTEP_RANK_TIMEOUT="2"), load(None) as llm:
        if RANK:
            build = llm.engine.jobs.build
            llm.engine.jobs.build = lambda *a, **k: time.sleep(0.6) or build(*a, **k)
            llm.engine.follow()
        else:
            assert visible(llm.generate(CLIENTS, GREEDY)) == SOLO


def check_two_llms_run_side_by_side():
    with load() as first, load("ngram") as second, ThreadPoolExecutor(2) as pool:
        for results in pool.map(lambda llm: llm.generate(CLIENTS, GREEDY), (first, second)):
            assert visible(results) == SOLO


def check_a_long_pause_is_no_time_out_and_costs_no_processor():
    with mock.patch.dict(os.environ, SPECSTEP_RANK_TIMEOUT="2"), load(None) as llm:
        start = time.process_time()
        time.sleep(3 * (RANK == 0))
        llm.generate("a", params(1))
        assert time.process_time() - start < 1


def check_a_pass_waits_for_a_late_rank_and_hears_of_a_failed_one():
    with load(None) as llm:
        decoder, faults = engines(llm)[0].decoder, [lambda: time.sleep(0.05)]
        replay = decoder._run_all

        def after_a_fault(*arguments):
            if RANK == 1 and faults:
                faults.pop()()
            return replay(*arguments)

        decoder._run_all = after_a_fault
        assert visible(llm.generate("a", GREEDY)) == SOLO[1:2]
        faults.append(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError if RANK else RankError, match="division by zero"):
            llm.generate("a", GREEDY)


def check_different_calls_are_an_error():
    with load(None) as llm, pytest.raises(RankError, match="different prompts"):
        llm.generate(f"rank {RANK}", params())
    with load(None) as llm:
        if RANK == 0:
            with pytest.raises(RankError, match="rank 1 has shut down while rank 0 waits"):
                llm.generate("a", params())


def check_ranks_that_differ_are_refused():
    for name, options in {
        "the model": {"target": "draft" if RANK else "target"},
        "the draft": {"draft": "stranger" if RANK else "draft"},
        "draft_len": {"draft_len": 2 + RANK},
    }.items():
        with pytest.raises(RankError, match=f"the ranks differ in {name}: rank 0 has"):
            load(**options)
    version = mock.patch.object(startup, "__version__", str(RANK))
    with version, pytest.raises(RankError, match="version: rank 0 has '0' and rank 1 has '1'"):
        load()
    with pytest.raises(ValueError, match="mpirun has 2 ranks"):
        load(tensor_parallel_size=3)


def check_a_load_error_on_one_rank_reaches_all():
    with pytest.raises(ModelLoadError if RANK else RankError, match="there is no such folder"):
        LLM(folder("missing" if RANK else "target"), device="cpu")


def check_ranks_settle_on_the_slower_kernels():
    forced = {native.PATH_VARIABLE: "portable"} if RANK else {}
    with mock.patch.dict(os.environ, forced), load(strict_ranks=True) as llm:
        assert "portable" in engines(llm)[0].kernels
        assert_same_everywhere(visible(llm.generate("a", GREEDY)))
    assert native.PATH_VARIABLE not in os.environ


def check_ranks_divide_the_cores_that_they_share():
    eight_cores = mock.patch.object(placement.psutil, "cpu_count", return_value=8)
    for cpus, threads in ((range(8), 4), (range(3 * RANK, 3 * RANK + 3), 3)):
        binding = mock.patch.object(placement, "_allowed_cpus", return_value=set(cpus))
        with eight_cores, binding, mock.patch.dict(os.environ, OMP_NUM_THREADS=""), load(None):
            assert torch.get_num_threads() == threads
        assert torch.get_num_threads() == 1


main(globals())
