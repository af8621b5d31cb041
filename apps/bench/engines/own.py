"""specstep itself."""

import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy
from numpy.typing import NDArray

from specstep import LLM, Feed, LlmRequest, PyExecutor, SamplingParams, SpecstepError
from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.worker import Worker
from specstep.apps.bench.turns import medians, seconds
from specstep.models.engine import logits_of
from specstep.ops.cpu.machine import native_seconds

_PROBE_REQUEST = -1


@dataclass(frozen=True)
class OwnSpec:
    """An `LLM`. It serves plain decoding as well, so that the weights are loaded once.

    Attributes:
        arguments: `LLM`'s keyword arguments, as pairs.
        reuses_prefill: The target, and only the target, keeps the last work's prompts.
        threads: For each rank, in place of the run's.
    """

    arguments: tuple[tuple[str, Any], ...]
    reuses_prefill: bool = False
    threads: int | None = None

    def start(self, threads: int) -> Worker:
        """See `EngineSpec.start`."""
        return Worker("specstep", self.load, self.threads or threads)

    def load(self) -> "OwnEngine":
        """Loads it in this process."""
        caching: dict[str, Any] = {"enable_prefix_caching": True} if self.reuses_prefill else {}
        return OwnEngine(LLM(**dict(self.arguments) | caching), self.reuses_prefill)


class OwnEngine:
    """Times an `LLM` through its engine."""

    def __init__(self, llm: LLM, reuses_prefill: bool = False) -> None:
        self._engine, self._reuses_prefill = llm.engine, reuses_prefill
        self._last_prompts: list[list[int]] = []
        # Their sizes are read between steps, where a command would add to the time.
        self._models: list[Any] = llm.engine.call(attrgetter("engines"))

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        if self._reuses_prefill:
            self._engine.call(partial(forget_prefixes, work.prompts == self._last_prompts))
        self._last_prompts = work.prompts
        before, sizes = self._engine.stats(), [0]

        def steps() -> Iterator[list[LlmRequest]]:
            for requests in self.steps(work):
                sizes.append(self._size("cache_bytes_in_use"))
                yield requests

        timing = time_steps(work, steps(), lambda: self._engine.stats().guard_seconds)
        prefilled = self._engine.stats().prompt_tokens - before.prompt_tokens
        return replace(
            timing,
            cached_tokens=max(timing.prompt_tokens - prefilled, 0),
            cache_bytes=max(sizes),
            target_bytes=self._models[0].weight_bytes,
        )

    def steps(self, work: Work) -> Iterator[list[LlmRequest]]:
        """Runs the prompts together, and yields their requests whenever they give output."""
        params, create = sampling_params(work), self._engine.jobs.create
        jobs = [create(prompt, params, streams=work.streams) for prompt in work.prompts]
        requests = [job.requests[0] for job in jobs]
        for parts in self._engine.read(jobs):
            for part in parts:
                if error := part.outputs[0].error:
                    raise SpecstepError(error)
            yield requests

    def call(self, command: Callable[[PyExecutor], Any]) -> Any:
        """Runs a command on the executor, between steps."""
        return self._engine.call(command)

    def describe(self) -> dict[str, Any]:
        """Returns the kernels' name, and the weights' size for the target and for both models."""
        return {
            "kernels": getattr(self._models[0], "kernels", None),
            "target_bytes": self._models[0].weight_bytes,
            "weight_bytes": self._size("weight_bytes"),
        }

    def time_passes(self, context: list[int], rows: Sequence[int], turns: int) -> dict[int, float]:
        """Returns the median seconds of the target's pass after `context`, by its rows."""
        return self._engine.call(partial(_time_passes, context, rows, turns))

    def score(self, tokens: list[int]) -> NDArray[numpy.float32]:
        """Returns the target's `[len(tokens), vocab]` logits, in a form that a pipe can carry."""
        return self._engine.call(partial(_score, tokens))

    def _size(self, attribute: str) -> int:
        return sum(getattr(model, attribute, 0) for model in self._models)


def sampling_params(work: Work) -> SamplingParams:
    """Returns the options of each of the work's requests."""
    options = {name: getattr(work, name) for name in ("max_tokens", "temperature", "top_p")}
    options |= work.options | ({} if work.speculates else {"draft_len": 0})
    return SamplingParams(ignore_eos=work.ignore_eos, **options)


def time_steps(
    work: Work, steps: Iterator[list[LlmRequest]], guard_seconds: Callable[[], float] = float
) -> Timing:
    """Times a generator that does the work, and yields the same requests after each step."""

    def totals() -> dict[str, Any]:
        """Reads running totals, named for the fields that their differences give."""
        return {
            "decode_seconds": time.perf_counter(),
            "decode_tokens": sum(request.num_output_tokens for request in requests),
            "steps": sum(request.speculation.steps for request in requests),
            "native_seconds": native_seconds(),
            "guard_seconds": guard_seconds(),
        }

    start, first = time.perf_counter(), dict[str, Any]()
    for requests in steps:
        if not first and all(request.num_output_tokens for request in requests):
            first = totals()
    last = totals()
    return Timing(
        prompt_tokens=sum(map(len, work.prompts)),
        new_tokens=last["decode_tokens"],
        first_token_seconds=first["decode_seconds"] - start,
        drafted=sum(request.speculation.drafted for request in requests),
        accepted=sum(request.speculation.accepted for request in requests),
        checksum=zlib.crc32(repr([list(request.tokens) for request in requests]).encode()),
        **{name: last[name] - first[name] for name in last},
    )


def forget_prefixes(spares_target: bool, executor: PyExecutor) -> None:
    """Makes the next prompt run whole, and keeps old ones from adding to the peak memory."""
    for model in executor.engines[1 if spares_target else 0 :]:
        if hasattr(model, "forget_prefixes"):
            model.forget_prefixes()


def _time_passes(
    context: list[int], rows: Sequence[int], turns: int, executor: PyExecutor
) -> dict[int, float]:
    target = executor.engines[0]

    def time_pass(count: int) -> float:
        target.truncate(_PROBE_REQUEST, len(context))
        feed = Feed(_PROBE_REQUEST, context, len(context), context[-1:] * count, count)
        # Reading a value waits for a GPU.
        return seconds(lambda: logits_of(target.forward([feed]))[0, 0].item())

    target.forward([Feed(_PROBE_REQUEST, context, len(context))])
    times = medians({count: partial(time_pass, count) for count in rows}, turns)
    target.free(_PROBE_REQUEST)
    return times


def _score(tokens: list[int], executor: PyExecutor) -> NDArray[numpy.float32]:
    target = executor.engines[0]
    feed = Feed(_PROBE_REQUEST, tokens, len(tokens), num_logits=len(tokens))
    logits = logits_of(target.forward([feed])).float().cpu().numpy().copy()
    target.free(_PROBE_REQUEST)
    return logits
