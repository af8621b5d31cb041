"""Watches the engine for the server, and words its failures as HTTP errors."""

import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from specstep.apps.server.errors import ApiError
from specstep.core.errors import SpecstepError
from specstep.core.outputs import RequestOutput
from specstep.executor.engine import Engine
from specstep.executor.job import Job
from specstep.sampler.state import is_request_fault

_MIN_STEP_TIMEOUT = 30.0


class Supervisor:
    """Runs the engine, and knows whether it is alive and stepping."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._step_timeout, self._last_seen = math.inf, time.monotonic()

    def check(self) -> None:
        """Raises the error that clients get from an engine that has died."""
        if failure := self._engine.failure:
            raise ApiError(503, f"the engine has died: {failure}", code="engine_dead")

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
        self._engine.probe()
        if step_timeout is None:
            start, limits = time.monotonic(), self._engine.limits
            self._engine.probe()
            num_tokens = limits.max_num_tokens + limits.max_batch_size
            step_timeout = max(_MIN_STEP_TIMEOUT, (time.monotonic() - start) * num_tokens)
        self._step_timeout, self._last_seen = step_timeout, time.monotonic()

    def run(self, should_end: Callable[[], bool], on_start: Callable[[], None]) -> None:
        """See `Engine.serve`."""

        def between_steps() -> bool:
            self._last_seen = time.monotonic()
            return should_end()

        self._engine.serve(between_steps, on_start)

    async def results(
        self, jobs: list[Job], *, is_eager: bool
    ) -> AsyncGenerator[list[RequestOutput], None]:
        """See `Engine.read_async`. A job that fails raises `ApiError`."""
        try:
            async with aclosing(self._engine.read_async(jobs, is_eager=is_eager)) as steps:
                async for parts in steps:
                    self.check_parts(parts)
                    yield parts
        except SpecstepError as error:
            self.check()
            raise ApiError(503, str(error), code="engine_dead") from None

    def check_parts(self, parts: list[RequestOutput]) -> None:
        """Raises the `ApiError` for a choice that has failed."""
        self.check()
        for output in (output for part in parts for output in part.outputs):
            if output.error and is_request_fault(output.error):
                raise ApiError(400, output.error)
            if output.finish_reason in ("error", "abort"):
                raise ApiError(500, output.error or "the request was aborted")
