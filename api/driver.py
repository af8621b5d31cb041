"""Shares one executor between callers on any threads."""

import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext

from specstep.core.errors import RankError, SpecstepError
from specstep.executor import PyExecutor
from specstep.job import Job
from specstep.ops.native import release_threads
from specstep.outputs import RequestOutput

logger = logging.getLogger("specstep")

_THREAD_NAME = "specstep-engine"


class Driver:
    """Whoever waits for a result runs the steps, one caller at a time, for everyone.

    There is no engine thread unless a caller cannot block: a second thread that runs kernels has
    a second OpenMP pool, and the two slow each other down. Arrivals and aborts wait in an inbox
    and take effect between steps.
    """

    _defers_ctrl_c = True

    def __init__(self, executor: PyExecutor) -> None:
        self.executor = executor
        self._changed = threading.Condition()
        self._arrivals: list[Job] = []
        self._aborts: list[Job] = []
        self._jobs: dict[int, Job] = {}  # By request id; used by the stepping thread alone.
        self._is_stepping = False
        self._is_closed = False
        self._background: threading.Thread | None = None
        self._background_jobs: set[Job] = set()

    @property
    def failure(self) -> RankError | None:
        """Why no job can ever run again, if a rank has been lost. A server should then exit."""
        return None

    def raise_failure(self) -> None:
        """Raises `failure`, if there is one."""
        if failure := self.failure:
            raise RankError(*failure.args)

    def follow(self) -> None:
        """On ranks 1 and up, runs whatever rank 0 submits, until rank 0 shuts down.

        It is for programs in which only rank 0 gets requests. On rank 0 it returns at once.
        """

    def take_parts(self, job: Job) -> Iterator[RequestOutput]:
        """Yields a job's unread parts, or raises the `failure` that ended it."""
        if any(request.error for request in job.requests):
            self.raise_failure()
        return job.take_parts()

    def submit(self, jobs: Iterable[Job]) -> None:
        """Queues jobs, which all join the same step."""
        with self._changed:
            if self._is_closed:
                raise SpecstepError("this LLM has been shut down")
            self._arrivals.extend(jobs)
            self._changed.notify_all()

    def submit_in_background(self, job: Job) -> None:
        """Queues a job for a caller that cannot block, and has a thread run steps for it."""
        with self._changed:
            self.submit([job])
            self._background_jobs.add(job)
            if self._background is None:
                release_threads()  # The caller has probably loaded the models, and so has a pool.
                self._background = threading.Thread(target=self._work, name=_THREAD_NAME)
                self._background.start()

    def abort(self, jobs: Iterable[Job]) -> None:
        """Ends jobs. Their caches are freed at once, or after the step that is running."""
        with self._changed:
            self._aborts.extend(job for job in jobs if not job.is_finished)
            if self._aborts and not self._is_stepping:
                self._read_inbox()
                self._changed.notify_all()

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Runs steps, or waits while another thread does, until `is_done()`."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: is_done() or self._can_step())
                if is_done():
                    return
            with _deferring_ctrl_c() if self._defers_ctrl_c else nullcontext():
                self._take_turn(is_done)

    def run_until_idle(self, gives_up: Callable[[], bool]) -> None:
        """Runs steps until no job is left or `gives_up()`, for a thread that runs them all."""
        self.run_until(lambda: gives_up() or not self._can_step())

    def close(self) -> None:
        """Aborts every job and refuses new ones."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._is_stepping)
            self.abort([*self._arrivals, *self._jobs.values()])

    def _take_turn(self, is_done: Callable[[], bool]) -> None:
        """Runs one step, unless another thread has come first."""
        with self._changed:
            if is_done() or not self._can_step():
                return
            self._read_inbox()
            self._is_stepping = True
        try:
            self._step()
        finally:
            with self._changed:
                self._is_stepping = False
                self._read_inbox()
                self._changed.notify_all()

    def _can_step(self) -> bool:
        return not (self._is_stepping or self._is_closed) and bool(self._arrivals or self._jobs)

    def _read_inbox(self) -> None:
        arrivals, aborts = self._arrivals, self._aborts
        self._arrivals, self._aborts = [], []
        for job in arrivals:
            self._begin(job)
        self._abort_now(aborts)

    def _begin(self, job: Job) -> None:
        for request in job.requests:
            self.executor.scheduler.add(request)  # Its builder has checked it.
            self._jobs[request.request_id] = job

    def _abort_now(self, jobs: list[Job]) -> None:
        for job in jobs:
            for request in job.requests:
                self.executor.abort(request.request_id)
        self._publish(jobs)

    def _step(self) -> None:
        try:
            requests = self.executor.step()
        except BaseException:
            self._publish(self._jobs.values())
            raise
        for request in requests:
            if request.is_finished:
                request.drop_logits()  # An ended request is kept for as long as its call takes.
        self._publish(self._jobs[request.request_id] for request in requests)

    def _publish(self, jobs: Iterable[Job]) -> None:
        for job in dict.fromkeys(jobs):
            job.publish()
            if job.is_finished:
                self._background_jobs.discard(job)
                for request in job.requests:
                    self._jobs.pop(request.request_id, None)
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
