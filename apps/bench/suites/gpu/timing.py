"""Times an executor's steps, and their passes alone."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from specstep import LlmRequest, SamplingParams
from specstep.apps.bench.turns import seconds
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.drafter import ModelDrafter
from specstep.executor import DraftBudget, PyExecutor
from specstep.models.batching import Span, flatten_spans
from specstep.models.native_engine import NativeEngine
from specstep.sampler import TorchSampler

# Random logits are flat. This temperature makes them about as peaked as a real model's.
PARAMS = SamplingParams(temperature=0.2, top_p=0.9, ignore_eos=True)
WARM_UP, WARM_UP_OF_AUTO, REPEATS = 5, 40, 30


class Case(NamedTuple):
    """A batch size and a prompt length."""

    batch: int
    prompt_len: int


class Step(NamedTuple):
    """One step's wall time, and its means over the requests."""

    ms: float
    num_drafts: float
    num_tokens: float


@contextmanager
def generating(
    target: NativeEngine, case: Case, draft: Any = None, draft_len: int | None = None
) -> Iterator[tuple[PyExecutor, list[LlmRequest]]]:
    """Gives an executor whose requests have all just had their first token.

    Without a `draft_len`, a draft runs under `auto`.
    """
    args = TorchSampler.Args(
        max_seq_len=target.max_seq_len, max_num_sequences=case.batch, verification="auto"
    )
    sampler = TorchSampler(args, target.decoder.communicator)
    drafter = ModelDrafter(draft, sampler, draft_len or MAX_DRAFT_LEN) if draft else None
    budget = DraftBudget(target, drafter, sampler) if drafter and not draft_len else None
    executor = PyExecutor(
        target, sampler, drafter, budget=budget, max_num_tokens=case.batch * case.prompt_len
    )
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(target.vocab_size, tuple(case), generator=generator).tolist()
    requests = [LlmRequest(index, prompt, PARAMS) for index, prompt in enumerate(prompts)]
    for request in requests:
        executor.add_request(request)
    executor.step()
    yield executor, requests
    for request in requests:
        if request.is_finished:
            raise RuntimeError(f"a timed request ended early: {request.error}")
        executor.abort(request.request_id)


def time_steps(executor: PyExecutor, requests: list[LlmRequest]) -> list[Step]:
    """Times steps after a warm-up. One that captures a graph is left out, and so is the next."""
    assert executor.graphs
    for _ in range(WARM_UP_OF_AUTO if executor.budget else WARM_UP):
        executor.step()
    steps: list[Step] = []
    known = [0, len(executor.graphs.steps)]
    while len(steps) < REPEATS:
        before = statistics.mean(len(request.tokens) for request in requests)
        ms = 1e3 * seconds(executor.step)
        known.append(len(executor.graphs.steps))
        if known[-1] == known[-3]:
            drafts = statistics.mean(len(request.last.draft.tokens) for request in requests)
            after = statistics.mean(len(request.tokens) for request in requests)
            steps.append(Step(ms, drafts, after - before))
    return steps


def pass_ms(engine: NativeEngine, requests: list[LlmRequest], rows: int) -> float:
    """Returns the device time of the requests' last `rows` cached positions, as one bare graph."""
    spans, recorder = [], engine.recorder
    assert recorder
    for request in requests:
        cached = min(engine.num_cached(request.request_id), len(request.tokens) - 1)
        pages = engine.cache.sequences[request.request_id].pages
        spans.append(Span(cached - rows, request.tokens[cached - rows : cached], None, rows, pages))
    inputs = flatten_spans(spans, engine.vocab_size, engine.device)

    def run() -> None:
        engine.decoder.forward(*inputs)

    run()
    replay, marks = recorder.record(run), []
    for _ in range(REPEATS + 1):
        replay()
        marks.append(recorder.mark())
    marks[-1].synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
