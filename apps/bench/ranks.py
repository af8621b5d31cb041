"""Measures two ranks against one rank on the same cores."""

import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from rich.table import Table

from specstep.core.sampling_params import SamplingParams
from specstep.executor.admission import Prompt
from specstep.llm import LLM
from specstep.ranks.launch import launched_rank, launched_size

_DRAFT_LEN = 4
_CACHE_TOKENS = 4096
_THREADS_VARIABLE = "OMP_NUM_THREADS"
_GUARD_CALLS = ("agree_on_draws", "agree_on_drafts", "agree_on_outcomes")


def run_ranks_benchmark(
    model: str, draft: str | None, prompts: Sequence[Prompt], new_tokens: int
) -> dict[str, Any]:
    """Decodes each prompt greedily on one rank and on several, in turn, with equal threads in all.

    It starts a second rank, or uses `mpirun`'s. Then every rank calls it, and only rank 0's result
    has the figures. Both copies of the models are in memory at once.

    Returns:
        Plain data. Each of its `"modes"` has tokens a second after the first token, the median of
        the prompts' speed ratios, and the guard's share of the time, waits for a slower rank
        included.
    """
    size = max(launched_size(), 2)
    threads = max(torch.get_num_threads() // size, 1)
    options: dict[str, Any] = {"draft": draft, "kv_cache_tokens": _CACHE_TOKENS}
    modes = {"plain": 0} | ({f"{_DRAFT_LEN} drafts": _DRAFT_LEN} if draft else {})
    with ExitStack() as stack:
        stack.enter_context(_threads(threads))
        split = stack.enter_context(LLM(model, tensor_parallel_size=size, **options))
        if launched_rank():
            split.engine.follow()
            return {}
        with _threads(threads * size):
            alone = stack.enter_context(LLM(model, tensor_parallel_size=1, **options))
        guard_seconds = _time_guard(split)

        def measure(draft_len: int) -> dict[str, Any]:
            params = SamplingParams(
                max_tokens=max(new_tokens, 2), ignore_eos=True, draft_len=draft_len
            )
            ones, manys = [], []
            for prompt in prompts:
                with _threads(threads * size):
                    ones.append(_decode(alone, prompt, params, lambda: 0.0))
                manys.append(_decode(split, prompt, params, guard_seconds))
            return _compare(ones, manys)

        whole, share = (_weight_bytes(llm) for llm in (alone, split))
        return {
            "ranks": size,
            "threads_per_rank": threads,
            "weight_share": share / whole if whole else None,  # Rank 0's, which is the largest.
            "modes": {name: measure(draft_len) for name, draft_len in modes.items()},
        }


def render(result: dict[str, Any]) -> Table:
    """Lays out `run_ranks_benchmark`'s result."""
    size, threads, share = result["ranks"], result["threads_per_rank"], result["weight_share"]
    table = Table(
        title=f"{size} ranks of {threads} thread(s) against 1 rank of {size * threads}",
        caption=share and f"A rank holds {share:.3f} of the target's weights",
    )
    table.add_column("Mode")
    for heading in ("1 rank, tokens/s", f"{size} ranks, tokens/s", "Ratio", "Guard", "Same tokens"):
        table.add_column(heading, justify="right")
    for name, mode in result["modes"].items():
        table.add_row(
            name,
            f"{mode['one_rank_tokens_per_second']:.2f}",
            f"{mode['ranks_tokens_per_second']:.2f}",
            f"{mode['ratio']:.2f}",
            f"{mode['guard_share']:.2%}",
            "yes" if mode["same_tokens"] else "no",
        )
    return table


@dataclass(frozen=True)
class _Run:
    """One prompt's tokens after the first, and what they took."""

    tokens: list[int]
    seconds: float
    guard_seconds: float


def _decode(
    llm: LLM, prompt: Prompt, params: SamplingParams, guard_seconds: Callable[[], float]
) -> _Run:
    parts = llm.stream(prompt, params)
    next(parts)
    start, guard_start = time.perf_counter(), guard_seconds()
    tokens = [token for part in parts for token in part.outputs[0].token_ids]
    return _Run(tokens, time.perf_counter() - start, guard_seconds() - guard_start)


def _compare(ones: list[_Run], manys: list[_Run]) -> dict[str, Any]:
    def speed(runs: list[_Run]) -> float:
        return sum(len(run.tokens) for run in runs) / sum(run.seconds for run in runs)

    pairs = list(zip(ones, manys, strict=True))
    return {
        "one_rank_tokens_per_second": speed(ones),
        "ranks_tokens_per_second": speed(manys),
        "ratio": statistics.median(one.seconds / many.seconds for one, many in pairs),
        "guard_share": sum(run.guard_seconds for run in manys) / sum(run.seconds for run in manys),
        "same_tokens": all(one.tokens == many.tokens for one, many in pairs),
    }


def _time_guard(llm: LLM) -> Callable[[], float]:
    """Times the guard's calls from now on, and returns a function that reads the total."""
    guard, total = llm.engine.executor.sampler.guard, 0.0

    def timed(call: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            nonlocal total
            start = time.perf_counter()
            result = call(*arguments)
            total += time.perf_counter() - start
            return result

        return run

    for name in _GUARD_CALLS:
        setattr(guard, name, timed(getattr(guard, name)))
    return lambda: total


def _weight_bytes(llm: LLM) -> int:
    return getattr(llm.engine.executor.engine, "weight_bytes", 0)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Sets the threads of this process, and of the ranks that it starts."""
    before, variable = torch.get_num_threads(), os.environ.get(_THREADS_VARIABLE)
    torch.set_num_threads(count)
    os.environ[_THREADS_VARIABLE] = str(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        del os.environ[_THREADS_VARIABLE]
        if variable is not None:
            os.environ[_THREADS_VARIABLE] = variable
