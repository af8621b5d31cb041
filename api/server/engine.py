"""Runs the steps on the thread that loaded the models, for clients on an event loop."""

import asyncio
import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable

from specstep.core.errors import SpecstepError
from specstep.core.sampling_params import SamplingParams
from specstep.job import Job
from specstep.llm import LLM
from specstep.outputs import RequestOutput
from specstep.sampler.state import is_request_fault
from specstep.server.errors import ApiError
from specstep.server.metrics import JobTimer, Metrics
from specstep.server.order import Order

logger = logging.getLogger("specstep.server")

_IDLE_SECONDS = 0.1
_MIN_STEP_TIMEOUT = 30.0
# A job's parts are read this many at a time at most, and this often even if it does not stream:
# millions of them would hold up the event loop, and the garbage collector everyone.
_PARTS_AT_ONCE = 32


class Engine:
    """The meeting point of the stepping thread and the event loop.

    Attributes:
        failure: Why nothing can run any more, once that is so.
    """

    def __init__(self, llm: LLM, metrics: Metrics) -> None:
        self.failure: str | None = None
        self._llm, self._driver, self._metrics = llm, llm._driver, metrics
        self._has_work = threading.Event()
        self._wakers: set[Callable[[], None]] = set()
        self._step_timeout, self._last_seen = math.inf, time.monotonic()

    def check(self) -> None:
        """Raises the error that clients get from an engine that has died."""
        if self.failure:
            raise ApiError(503, f"the engine has died: {self.failure}", code="engine_dead")

    def check_health(self) -> None:
        """Raises a 503 if the engine has died, and for as long as it is stuck in a step."""
        self.check()
        if (seconds := time.monotonic() - self._last_seen) > self._step_timeout:
            message = f"the engine has been in one step for {seconds:.0f} s; see --step-timeout"
            raise ApiError(503, message, code="engine_stuck")

    def warm_up(self, step_timeout: float | None) -> None:
        """Runs a first step, and settles how long a step may take.

        By default that is what a full step would take if its tokens ran one by one, so that a
        large model on a slow machine is not taken for a stuck one.
        """
        self._probe()
        if step_timeout is None:
            start, limits = time.monotonic(), self._driver.executor.scheduler.limits
            self._probe()
            one_by_one = (time.monotonic() - start) * (
                limits.max_num_tokens + limits.max_batch_size
            )
            step_timeout = max(_MIN_STEP_TIMEOUT, one_by_one)
        self._step_timeout, self._last_seen = step_timeout, time.monotonic()

    def run(self, should_end: Callable[[], bool]) -> None:
        """Runs whatever is submitted, until `should_end()` or the engine dies."""

        def between_steps() -> bool:
            self._last_seen = time.monotonic()
            return should_end()

        try:
            while not between_steps():
                self._driver.raise_failure()
                if self._has_work.wait(_IDLE_SECONDS):
                    self._has_work.clear()
                    self._work(between_steps)
        except Exception as error:
            self.failure = str(error) if isinstance(error, SpecstepError) else repr(error)
            for wake in self._wakers.copy():
                wake()

    async def results(
        self, order: Order, arrival: float
    ) -> AsyncGenerator[list[RequestOutput], None]:
        """Submits an order and yields its unread parts. Closing the generator aborts it."""
        loop, has_news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody listens.
                loop.call_soon_threadsafe(has_news.set)

        for job in order.jobs:
            job.on_part = self._observer(job, arrival, wake, order.body.stream)
        self._wakers.add(wake)
        try:
            self._submit(order.jobs)
            unfinished = len(order.jobs)
            while unfinished:
                await has_news.wait()
                has_news.clear()
                unread = (itertools.islice(job.take_parts(), _PARTS_AT_ONCE) for job in order.jobs)
                parts = list(itertools.chain.from_iterable(unread))
                self._check_parts(parts)
                unfinished -= sum(part.finished for part in parts)
                yield parts
                if any(job.has_parts() for job in order.jobs):
                    wake()
        finally:
            self._wakers.discard(wake)
            self._driver.abort(order.jobs)
            self._has_work.set()

    def _probe(self) -> None:
        """Generates one token, and raises if the step does."""
        self._llm.generate([[0]], SamplingParams(max_tokens=1))

    def _work(self, should_end: Callable[[], bool]) -> None:
        try:
            self._driver.run_until_idle(should_end)
        except Exception:
            self._driver.raise_failure()
            # That step's requests have ended with the error. Others may still be able to run.
            logger.exception("a step failed")
            self._probe()
            self._has_work.set()

    def _submit(self, jobs: list[Job]) -> None:
        self.check()
        try:
            self._driver.submit(jobs)
        except SpecstepError as error:
            raise ApiError(503, str(error), code="engine_dead") from None
        self._has_work.set()

    def _observer(
        self, job: Job, arrival: float, wake: Callable[[], None], streams: bool
    ) -> Callable[[], None]:
        timer, counter = JobTimer(self._metrics, job, arrival), itertools.count(1)

        def on_part() -> None:
            timer.update()
            if job.is_finished:
                job.on_part = None  # Or the two would wait for the cycle collector.
            if streams or job.is_finished or next(counter) % _PARTS_AT_ONCE == 0:
                wake()

        return on_part

    def _check_parts(self, parts: list[RequestOutput]) -> None:
        self.check()
        for output in (output for part in parts for output in part.outputs):
            if output.error and is_request_fault(output.error):
                raise ApiError(400, output.error)
            if output.finish_reason in ("error", "abort"):
                raise ApiError(500, output.error or "the request was aborted")
