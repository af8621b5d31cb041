"""specstep itself."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
from numpy.typing import NDArray
from torch import Tensor

from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.worker import Worker
from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.core.sampling_params import SamplingParams
from specstep.llm import LLM
from specstep.models.native_engine import NativeEngine
from specstep.models.paged_cache import PagedCache
from specstep.ops.cpu.machine import native_seconds

_PROBE_REQUEST = -1


@dataclass(frozen=True)
class OwnSpec:
    """An `LLM`. It serves plain decoding as well, so that the weights are loaded once.

    Attributes:
        arguments: `LLM`'s keyword arguments, as pairs.
        misleads: Makes the draft model never right, at its usual cost, and stops n-gram copies.
        reuses_prefill: The target, and only the target, keeps the last work's prompts.
    """

    arguments: tuple[tuple[str, Any], ...]
    misleads: bool = False
    reuses_prefill: bool = False

    def start(self, threads: int) -> Worker:
        """See `EngineSpec.start`."""
        return Worker("specstep", self.load, threads)

    def load(self) -> "OwnEngine":
        """Loads it in this process."""
        arguments = dict(self.arguments)
        if self.reuses_prefill:
            arguments["enable_prefix_caching"] = True
        llm = LLM(**arguments)
        drafter: Any = llm.engine.executor.drafter
        model = getattr(drafter, "model", drafter)
        if self.reuses_prefill and hasattr(model, "draft_engine"):
            model.draft_engine = _Unshared(model.draft_engine)
        if self.misleads:
            model.draft_engine = _Misleading(model.draft_engine)
            drafter._may_copy = lambda request: False
        return OwnEngine(llm, self.reuses_prefill)


class OwnEngine:
    """Times an `LLM` as it streams."""

    def __init__(self, llm: LLM, reuses_prefill: bool = False) -> None:
        self._llm, self._reuses_prefill = llm, reuses_prefill
        self._last_prompts: list[list[int]] = []
        executor = llm.engine.executor
        model = getattr(executor.drafter, "model", executor.drafter)
        self._target: Any = executor.engine
        self._engines = [self._target, getattr(model, "draft_engine", None)]
        self._num_prefilled = 0
        self._schedule = executor.scheduler.schedule
        executor.scheduler.schedule = self._schedule_and_count  # type: ignore[method-assign]

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        params = SamplingParams(
            max_tokens=work.max_tokens,
            temperature=work.temperature,
            top_p=work.top_p,
            ignore_eos=work.ignore_eos,
            prediction=work.prediction,
            draft_len=None if work.speculates else 0,
        )
        if self._reuses_prefill and work.prompts != self._last_prompts:
            self._empty_target_cache()
        self._last_prompts = work.prompts
        prompt_tokens, self._num_prefilled = sum(map(len, work.prompts)), 0
        start, first, cache_bytes = time.perf_counter(), None, 0
        for requests in self.steps(work.prompts, params):
            cache_bytes = max(cache_bytes, self._total("cache_bytes_in_use"))
            if first is None and all(request.num_output_tokens for request in requests):
                first = _Totals.of(requests)
        assert first is not None
        last = _Totals.of(requests)
        return Timing(
            prompt_tokens=prompt_tokens,
            cached_tokens=max(prompt_tokens - self._num_prefilled, 0),
            new_tokens=last.tokens,
            first_token_seconds=first.clock - start,
            decode_tokens=last.tokens - first.tokens,
            decode_seconds=last.clock - first.clock,
            steps=last.steps - first.steps,
            drafted=sum(request.speculation.drafted for request in requests),
            accepted=sum(request.speculation.accepted for request in requests),
            native_seconds=last.native_seconds - first.native_seconds,
            cache_bytes=cache_bytes,
        )

    def steps(self, prompts: list[list[int]], params: SamplingParams) -> Iterator[list[LlmRequest]]:
        """Streams prompts together, and yields their requests after each step that adds tokens."""
        driver, builder = self._llm.engine, self._llm.engine.jobs
        jobs = [builder.create(prompt, params, streams=True) for prompt in prompts]
        requests = [job.requests[0] for job in jobs]
        driver.submit(jobs)
        while not all(job.is_finished for job in jobs):
            driver.run_until(lambda: any(job.has_parts() for job in jobs))
            for part in (part for job in jobs for part in driver.take_parts(job)):
                if error := part.outputs[0].error:
                    raise SpecstepError(error)
            yield requests

    def describe(self) -> dict[str, Any]:
        """Returns the kernels' name, and the weights' size for the target and for both models."""
        return {
            "kernels": getattr(self._target, "kernels", None),
            "target_bytes": self._target.weight_bytes,
            "weight_bytes": self._total("weight_bytes"),
        }

    def time_passes(
        self, context: list[int], rows: Sequence[int], repeats: int
    ) -> dict[str, float]:
        """Returns the median seconds of the target's pass after `context`, by its rows."""
        target, seconds = self._target, {count: list[float]() for count in rows}
        target.forward([Feed(_PROBE_REQUEST, context, len(context))])
        for count in [*rows] * repeats:
            target.truncate(_PROBE_REQUEST, len(context))
            feed = Feed(_PROBE_REQUEST, context, len(context), context[-1:] * count, count)
            start = time.perf_counter()
            target.forward([feed])[0, 0].item()  # Reading a value waits for a GPU.
            seconds[count].append(time.perf_counter() - start)
        target.free(_PROBE_REQUEST)
        return {str(count): statistics.median(times) for count, times in seconds.items()}

    def score(self, tokens: list[int]) -> NDArray[numpy.float32]:
        """Returns the target's `[len(tokens), vocab]` logits, in a form that a pipe can carry."""
        feed = Feed(_PROBE_REQUEST, tokens, len(tokens), num_logits=len(tokens))
        logits = self._target.forward([feed]).float().cpu().numpy().copy()
        self._target.free(_PROBE_REQUEST)
        return logits

    def _empty_target_cache(self) -> None:
        """Makes a new prompt run whole, and keeps old ones from adding to the peak memory."""
        if isinstance(target := self._target, NativeEngine):
            target.cache = PagedCache(target.cache.pool.num_pages, target.cache.page_size)

    def _schedule_and_count(self) -> ScheduledRequests:
        scheduled = self._schedule()
        self._num_prefilled += sum(len(r.context_chunk or ()) for r in scheduled.context_requests)
        return scheduled

    def _total(self, attribute: str) -> int:
        return sum(getattr(engine, attribute, 0) for engine in self._engines)


@dataclass(frozen=True)
class _Totals:
    clock: float
    native_seconds: float
    tokens: int
    steps: int

    @classmethod
    def of(cls, requests: list[LlmRequest]) -> "_Totals":
        tokens = sum(request.num_output_tokens for request in requests)
        steps = sum(request.speculation.steps for request in requests)
        return cls(time.perf_counter(), native_seconds(), tokens, steps)


class _Wrapper:
    """A draft engine that passes on whatever it does not define."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class _Unshared(_Wrapper):
    """Leaves nothing for a later request to find, so that each has its whole prompt read."""

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        return self._engine.forward([replace(feed, cache_salt=None) for feed in feeds])


class _Misleading(_Wrapper):
    """As sure and as costly as before, but about other tokens."""

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        logits = self._engine.forward(feeds)
        return logits.roll(logits.shape[-1] // 2, dims=-1)
