"""What the scripts that run under mpirun share. One holds many checks, as starting is slow."""

import sys
import time
import traceback
from pathlib import Path

from mpi4py import MPI

from specstep import LLM, SamplingParams

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.Get_rank(), WORLD.Get_size()
PROMPTS = ["The tide comes in because the moon", "a", "one two three one two three one two"]


def folder(name):
    """A checkpoint in the folder that the script was given."""
    return Path(sys.argv[1], name)


def load(draft="draft", *, target="target", **options):
    draft = folder(draft) if draft in ("draft", "stranger", "target") else draft
    options = {"device": "cpu", "kv_cache_tokens": 4096} | options
    return LLM(folder(target), draft=draft, **options)


def params(max_tokens=24, **options):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **options)


def run_alone(prompts, sampling_params, **options):
    """Generates on this rank alone, without a draft."""
    with load(None, tensor_parallel_size=1, **options) as llm:
        return llm.generate(prompts, sampling_params)


def assert_same_everywhere(value):
    values = WORLD.allgather(value)
    assert values.count(value) == SIZE, values


def mismatches(llm):
    return llm.engine.executor.stats.rank_mismatches


def main(namespace):
    """Runs the script's `check_` functions, or those that its further arguments name."""
    names = sys.argv[2:] or [name for name in namespace if name.startswith("check_")]
    for name in names:
        start = time.perf_counter()
        try:
            namespace[name]()
        except BaseException:
            print(f"{name} failed on rank {RANK}:\n{traceback.format_exc()}", file=sys.stderr)
            raise
        if RANK == 0:
            print(f"{name}: {time.perf_counter() - start:.1f} s", flush=True)
    WORLD.Barrier()
    if RANK == 0:
        print(f"{len(names)} checks passed on {SIZE} ranks")
