"""The one way into an executor, for callers on any threads and event loops."""

import asyncio
import copy
import logging
import signal
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain, count, islice
from typing import Any, TypeAlias, TypeVar

from specstep.core.errors import SpecstepError
from specstep.core.outputs import RequestOutput
from specstep.core.sampling_params import SamplingParams
from specstep.executor.admission import JobBuilder
from specstep.executor.job import Job
from specstep.executor.py_executor import PyExecutor
from specstep.executor.stats import ExecutorStats
from specstep.models.checkpoint import Checkpoint
from specstep.models.native_engine import NativeEngine
from specstep.ops.native import release_threads

T = TypeVar("T")
Command: TypeAlias = Callable[[PyExecutor], T]

logger = logging.getLogger("specstep")

_THREAD_NAME = "specstep-engine"
_IDLE_SECONDS = 0.1
# Millions of parts at once would hold up an event loop, and the garbage collector everyone.
_PARTS_AT_ONCE = 32


class Engine:
    """Takes jobs and commands. Whoever waits for a result runs the steps, for everyone.

    There is no engine thread unless a caller cannot block: a second thread that runs kernels has
    a second OpenMP pool, and the two slow each other down. Arrivals, aborts and commands wait in
    an inbox and take effect between steps.

    Args:
        executor: Runs the steps. Other threads reach it through `call`.
        checkpoint: The target.
        shares_prefixes: Whether different prompts may share cached prefixes.

    Attributes:
        jobs: Makes the jobs that this engine takes.
        limits: How much a step may hold.
        vocab_size: The width of the target's logits.
        backend: What runs the target, `"native"` or `"transformers"`.
        kernels: The name of the target's kernels.
        verification: `LLM`'s argument.
        num_ranks: How many ranks run each step.
    """

    num_ranks = 1
    _defers_ctrl_c = True

    def __init__(self, executor: PyExecutor, checkpoint: Checkpoint, shares_prefixes: bool) -> None:
        self.executor, self.checkpoint = executor, checkpoint
        self.jobs = JobBuilder(checkpoint, executor, shares_prefixes)
        self.limits, self.vocab_size = executor.scheduler.limits, executor.engine.vocab_size
        self.backend = "native" if isinstance(executor.engine, NativeEngine) else "transformers"
        self.kernels: str | None = getattr(executor.engine, "kernels", None)
        self.verification = executor.sampler.args.verification
        self._changed = threading.Condition()
        self._arrivals: list[Job] = []
        self._aborts: list[Job] = []
        self._commands: deque[tuple[Command[Any], Future[Any]]] = deque()
        self._begun: dict[int, Job] = {}  # By request id; used by the stepping thread alone.
        self._is_closed = False
        self._stepper: threading.Thread | None = None
        self._commander: threading.Thread | None = None
        self._failure: SpecstepError | None = None
        self._server: threading.Thread | None = None
        self._background: threading.Thread | None = None
        self._background_jobs: set[Job] = set()

    @property
    def failure(self) -> SpecstepError | None:
        """Why no job can ever run again, as when a rank has been lost."""
        return self._failure

    def raise_failure(self) -> None:
        """Raises `failure`, if there is one."""
        if failure := self.failure:
            raise type(failure)(*failure.args)

    def stats(self) -> ExecutorStats:
        """Copies the executor's figures, without waiting for a step to end."""
        return copy.copy(self.executor.stats)

    def submit(self, jobs: Iterable[Job]) -> None:
        """Queues jobs, which all join the same step. During a pause it refuses them."""
        with self._changed:
            self._check_open()
            if self.executor.pause:
                raise SpecstepError(str(self.executor.pause))
            self._arrivals.extend(jobs)
            self._changed.notify_all()

    def abort(self, jobs: Iterable[Job]) -> None:
        """Ends jobs. Their caches are freed at once, or after the step that is running."""
        with self._changed:
            self._aborts.extend(job for job in jobs if not job.is_finished)
            if self._aborts and not self._stepper:
                self._read_inbox()
            self._changed.notify_all()

    def call(self, command: Command[T]) -> T:
        """Runs `command(executor)` between two steps, and returns or raises what it does.

        It runs on every rank in the same gap. Ranks with their own script each make this call.
        """
        result: Future[T] = Future()
        with self._changed:
            self._check_open()
            self._commands.append((command, result))
            self._commander = threading.current_thread()
            self._changed.notify_all()
        try:
            self.run_until(lambda: result.done())  # noqa: F821  The step's frames must not hold it.
            return result.result()
        finally:
            result.cancel()  # After a Ctrl-C, one that has not begun never runs.
            del result  # Its exception holds this frame, and so would hold the models.

    def read(self, jobs: Sequence[Job]) -> Generator[list[RequestOutput], None, None]:
        """Submits jobs, and yields their new parts whenever there are any. Closing it aborts."""
        try:
            self.submit(jobs)
            unfinished = len(jobs)
            while unfinished:
                self._refuse_own_pause(jobs)
                self.run_until(lambda: any(job.has_parts() for job in jobs))
                parts = list(chain.from_iterable(map(self.take_parts, jobs)))
                unfinished -= sum(part.finished for part in parts)
                yield parts
        finally:
            self.abort(jobs)

    async def read_async(
        self, jobs: Sequence[Job], *, is_eager: bool = True
    ) -> AsyncGenerator[list[RequestOutput], None]:
        """The form of `read` for an event loop. Unless `is_eager`, parts gather for some steps."""
        loop, has_parts = asyncio.get_running_loop(), asyncio.Event()
        published = count(1)

        def wake(job: Job) -> None:
            if is_eager or job.is_finished or next(published) % _PARTS_AT_ONCE == 0:
                with suppress(RuntimeError):  # The loop has closed, and nobody listens.
                    loop.call_soon_threadsafe(has_parts.set)

        for job in jobs:
            job.listeners.append(wake)
        try:
            self._submit_in_background(jobs)
            unfinished = len(jobs)
            while unfinished:
                await has_parts.wait()
                has_parts.clear()
                parts = [p for job in jobs for p in islice(self.take_parts(job), _PARTS_AT_ONCE)]
                unfinished -= sum(part.finished for part in parts)
                yield parts
                if any(job.has_parts() for job in jobs):
                    loop.call_soon(has_parts.set)
        finally:
            self.abort(jobs)

    def take_parts(self, job: Job) -> Iterator[RequestOutput]:
        """Yields a job's unread parts, or raises the `failure` that ended it."""
        if self.failure and any(request.error for request in job.requests):
            self.raise_failure()
        return job.take_parts()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Runs steps, or waits while another thread does, until `is_done()`."""
        self._refuse_reentry()
        while True:
            with self._changed:
                # During a pause nobody announces the program's end, which `_work` watches for.
                limit = _IDLE_SECONDS if self._background else None
                self._changed.wait_for(lambda: is_done() or self._can_step(), limit)
                if is_done():
                    return
            with _deferring_ctrl_c() if self._defers_ctrl_c else nullcontext():
                self._take_turn(is_done)

    def serve(self, should_end: Callable[[], bool], on_start: Callable[[], object]) -> None:
        """Runs every step on this thread, until `should_end()` or a `failure`.

        Args:
            should_end: Asked between steps, and ten times a second while there are none.
            on_start: Called once no other thread would run a step.
        """
        self._server = threading.current_thread()
        try:
            on_start()
            while not (should_end() or self.failure):
                with self._changed:
                    self._changed.wait_for(self._can_step, _IDLE_SECONDS)
                try:
                    self.run_until(lambda: should_end() or not self._can_step())
                except Exception:
                    self._recover()
        finally:
            with self._changed:
                self._server = None
                self._changed.notify_all()  # Those who still wait now run their own steps.
        if self.failure:
            self._end_all(str(self.failure))
        with self._changed:
            self.abort(list(self._background_jobs))  # Their callers cannot.

    def probe(self) -> None:
        """Generates one token, and raises if the step does."""
        list(self.read([self.jobs.create([0], SamplingParams(max_tokens=1), streams=False)]))

    def follow(self) -> None:
        """On ranks 1 and up, runs whatever rank 0 submits, until rank 0 shuts down.

        It is for programs in which only rank 0 gets requests. On rank 0 it returns at once.
        """

    def close(self) -> None:
        """Aborts every job and refuses new ones."""
        self._refuse_reentry()
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._stepper)
            self.abort([*self._arrivals, *self._begun.values()])
            self._end_all(None)

    def _check_open(self) -> None:
        self.raise_failure()
        if self._is_closed:
            raise SpecstepError("this LLM has been shut down")

    def _refuse_reentry(self) -> None:
        if self._stepper is threading.current_thread():
            raise SpecstepError("a command or a logits processor cannot wait for its own LLM")

    def _refuse_own_pause(self, jobs: Sequence[Job]) -> None:
        """Keeps the thread that has paused the engine, and would end that, from waiting for it."""
        is_mine = self.executor.pause and self._commander is threading.current_thread()
        if is_mine and not any(job.has_parts() for job in jobs):
            raise SpecstepError(str(self.executor.pause))

    def _submit_in_background(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self.submit(jobs)
            self._background_jobs.update(jobs)
            if not (self._background or self._server):
                release_threads()  # The caller has probably loaded the models, and so has a pool.
                self._background = threading.Thread(target=self._work, name=_THREAD_NAME)
                self._background.start()

    def _recover(self) -> None:
        """Finds out whether others can still run, after a step whose requests have failed."""
        if not self.failure:
            logger.exception("a step failed")
            try:
                self.probe()
            except Exception as error:
                cause = str(error) if isinstance(error, SpecstepError) else repr(error)
                self._failure = SpecstepError(cause)

    def _take_turn(self, is_done: Callable[[], bool]) -> None:
        """Runs one step, unless another thread has come first."""
        with self._changed:
            if is_done() or not self._can_step():
                return
            self._read_inbox()
            self._stepper = threading.current_thread()
        try:
            self._step()
        finally:
            with self._changed:
                self._stepper = None
                self._read_inbox()
                self._changed.notify_all()

    def _can_step(self) -> bool:
        is_mine = self._server in (None, threading.current_thread())
        has_work = bool(self._commands) if self.executor.pause else self._has_work()
        return is_mine and not (self._stepper or self._is_closed) and has_work

    def _has_work(self) -> bool:
        return bool(self._arrivals or self._begun or self._commands)

    def _read_inbox(self) -> None:
        arrivals, aborts = self._arrivals, self._aborts
        self._arrivals, self._aborts = [], []
        for job in arrivals:
            self._begin(job)
        self._abort_now(aborts)

    def _begin(self, job: Job) -> None:
        for request in job.requests:
            self.executor.scheduler.add(request)  # Its builder has checked it.
            self._begun[request.request_id] = job

    def _abort_now(self, jobs: list[Job]) -> None:
        for job in jobs:
            for request in job.requests:
                self.executor.abort(request.request_id)
        self._publish(jobs)

    def _step(self) -> None:
        if command := self._next_command():
            self._obey(command)
        elif self._begun and not self.executor.pause:
            self._step_executor()

    def _next_command(self) -> Command[Any] | None:
        """Returns the first command that is still wanted. It can then no longer be withdrawn."""
        while self._commands:
            command, result = self._commands[0]
            if result.running() or result.set_running_or_notify_cancel():
                return command
            self._commands.popleft()
        return None

    def _obey(self, command: Command[Any]) -> None:
        """Answers the caller of the next command. An interrupt is also this thread's own."""
        _, result = self._commands.popleft()
        try:
            result.set_result(command(self.executor))
        except BaseException as error:
            result.set_exception(error)
            del result
            if not isinstance(error, Exception):
                raise

    def _step_executor(self) -> None:
        try:
            requests = self.executor.step()
        except BaseException:
            self._publish(self._begun.values())
            raise
        for request in requests:
            if request.is_finished:
                request.drop_logits()  # An ended request is kept for as long as its call takes.
        self._publish(self._begun[request.request_id] for request in requests)

    def _end_all(self, cause: str | None) -> None:
        """Closes the inbox, and ends all that no step will now run."""
        with self._changed:
            self._is_closed = True
            for job in dict.fromkeys([*self._begun.values(), *self._arrivals]):
                self._end_job(job, cause)
            self._arrivals, self._aborts = [], []
            while self._next_command():
                error = self.failure or SpecstepError("this LLM has been shut down")
                self._commands.popleft()[1].set_exception(error)
            self._changed.notify_all()

    def _end_job(self, job: Job, cause: str | None) -> None:
        for request in job.requests:
            request.finish("abort" if cause is None else "error", cause)
        self._publish([job])

    def _publish(self, jobs: Iterable[Job]) -> None:
        for job in dict.fromkeys(jobs):
            job.publish()
            if job.is_finished:
                self._background_jobs.discard(job)
                for request in job.requests:
                    self._begun.pop(request.request_id, None)
                    request.drop_logits()

    def _work(self) -> None:
        def is_done() -> bool:
            return not (self._background_jobs and _has_callers())

        while True:
            try:
                self.run_until(is_done)
            except Exception:  # The requests of that step have ended with the error.
                logger.exception("a step failed")
            with self._changed:
                if is_done():
                    self._background = None
                    return


def _has_callers() -> bool:
    """Says whether the program goes on: it does while any of its own threads holds off the exit."""
    return threading.main_thread().is_alive() or any(
        thread.is_alive() and not thread.daemon and thread.name != _THREAD_NAME
        for thread in threading.enumerate()
    )


@contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Raises a first Ctrl-C after the block, since a step cut short can lose pages for good.

    A second one is raised at once. A handler of the program's own is left alone.
    """
    usual, was_pressed = signal.default_int_handler, False
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and signal.getsignal(signal.SIGINT) is usual):
        yield
        return

    def defer(*_: object) -> None:
        nonlocal was_pressed
        was_pressed = True
        signal.signal(signal.SIGINT, usual)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if was_pressed:
        raise KeyboardInterrupt
