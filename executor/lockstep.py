"""The engine of an `LLM` on several ranks: requests arrive and are aborted in the same step."""

import pickle
import signal
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from specstep.core.errors import RankError, RequestError
from specstep.executor.engine import Command, Engine
from specstep.executor.identity import Identity, identify
from specstep.executor.job import Job
from specstep.executor.py_executor import PyExecutor
from specstep.models.checkpoint import Checkpoint
from specstep.ranks.group import SAME_CALLS, RankGroup, RankLeftError
from specstep.ranks.shipping import describe_unsendable, pack

_UNSENDABLE = "the logits_processor"
_RETRY_SECONDS = 0.005


class _Report(NamedTuple):
    """What a rank tells the others before each step.

    Attributes:
        offers: Its jobs that have not begun; `None` from a rank that follows.
        groups: The `Submission.group` of each.
        withdrawn: The places among `offers` of jobs that were aborted.
        aborts: The places, among the requests that have begun, of those to abort.
        is_stalled: Whether it expects no more jobs that could match the other ranks'.
        command: The name of its next command.
    """

    offers: list[Identity] | None
    groups: list[int]
    withdrawn: list[int]
    aborts: list[int]
    is_stalled: bool
    command: str | None = None


class LockstepEngine(Engine):
    """Begins a job once every rank has it, in rank 0's order.

    Ranks that run the same script each submit their own jobs. These are matched by content, so
    threads and event loops may submit them in any order. Ranks that `follow` are sent rank 0's.

    A step that raises on any rank ends the `LLM` on all, since their caches may then differ.

    Args:
        executor: This rank's share of the models.
        checkpoint: The target.
        shares_prefixes: See `Engine`.
        group: The ranks.
        has_followers: Whether the other ranks are known to follow.
    """

    _defers_ctrl_c = False  # A step may be waiting for a rank that never comes.

    def __init__(
        self,
        executor: PyExecutor,
        checkpoint: Checkpoint,
        shares_prefixes: bool,
        group: RankGroup,
        has_followers: bool,
    ) -> None:
        super().__init__(executor, checkpoint, shares_prefixes)
        self.group, self.num_ranks = group, group.size
        self._has_followers = has_followers
        self._is_follower = False
        self._offers: dict[Job, Identity] = {}
        self._aborted: set[Job] = set()
        self._stalled_since: float | None = None
        weakref.finalize(self, _leave, group)

    @property
    def failure(self) -> RankError | None:
        """See `Engine.failure`."""
        return self.group.failure

    def submit(self, jobs: Iterable[Job]) -> None:
        """See `Engine.submit`. A job that cannot be sent to followers raises `RequestError`."""
        jobs = list(jobs)
        for job in jobs:
            if self._has_followers and job.submission.params.logits_processor:
                pack(_UNSENDABLE, job.submission)
        super().submit(jobs)

    def follow(self) -> None:
        """See `Engine.follow`."""
        if self.group.rank == 0:
            return
        self._is_follower = True
        try:
            with _leaving_interrupts_to_rank_0():
                while True:
                    self._step()
        except RankLeftError:
            pass

    def close(self) -> None:
        """Aborts every job and leaves the group, without waiting for the other ranks to."""
        super().close()
        # Ranks that wait in the same script should know why this one leaves its `with` block.
        error = None if self._has_followers else sys.exception()
        self.group.close(error if isinstance(error, Exception) else None)

    def _has_work(self) -> bool:
        return super()._has_work() or bool(self._offers)

    def _read_inbox(self) -> None:
        """Leaves the inbox until the ranks next meet."""

    def _step(self) -> None:
        try:
            reports = self.group.all_gather(self._report())
            has_command = all(report.command or report.offers is None for report in reports)
            with self.group.promptly():
                has_changed = self._apply(reports) or has_command
                if self.executor.has_requests and not (has_command or self.executor.pause):
                    self._step_executor()
                elif not has_changed:
                    self._stall(reports)
                    return
            if has_command:
                self._obey_together(reports)
            self._stalled_since = None
        except BaseException as error:
            self.group.close(error)
            self._end_all(str(self.failure))
            if not (isinstance(error, RankLeftError) and self._is_background()):
                raise

    def _is_background(self) -> bool:
        return threading.current_thread() is self._background

    def _report(self) -> _Report:
        if self._is_follower:
            return _Report(None, [], [], [], is_stalled=True)
        with self._changed:
            arrivals, aborts = self._arrivals, self._aborts
            self._arrivals, self._aborts = [], []
        self._offer(arrivals)
        self._aborted = {job for job in (*self._aborted, *aborts) if not job.is_finished}
        withdrawn = _places(self._offers, self._aborted)
        aborted = _places(self._begun.values(), self._aborted)
        groups = [job.submission.group for job in self._offers]
        offers = list(self._offers.values())
        name = _name_of(command) if (command := self._next_command()) else None
        return _Report(offers, groups, withdrawn, aborted, self._is_stalled(), name)

    def _obey_together(self, reports: list[_Report]) -> None:
        """Runs the next command on every rank. One that fails must fail on all of them."""
        if len({report.command for report in reports if report.command}) > 1:
            raise RankError(f"the ranks were given different commands; {SAME_CALLS}")
        command: Any = None if self._is_follower else self._next_command()
        cause = None
        if any(report.offers is None for report in reports):
            command, cause = self._ship("the command", command)
        outcome: Future[Any] = Future()
        try:
            if cause:
                raise RequestError(cause)
            outcome.set_result(command(self.executor))
        except Exception as error:
            outcome.set_exception(error)
        failures = self.group.all_gather(outcome.exception() and repr(outcome.exception()))
        if any(failures) and not all(failures):
            raise RankError(f"a command failed on some ranks: {next(filter(None, failures))}")
        if not self._is_follower:
            self._obey(lambda _: outcome.result())  # noqa: F821
        del outcome  # Its exception holds this frame.

    def _offer(self, jobs: list[Job]) -> None:
        self._offers.update(zip(jobs, identify(job.submission for job in jobs), strict=True))

    def _is_stalled(self) -> bool:
        if self._stalled_since is None:
            return False
        current = threading.current_thread()
        is_only_caller = all(t.daemon or t is current for t in threading.enumerate())
        return is_only_caller or time.monotonic() - self._stalled_since > self.group.timeout

    def _stall(self, reports: list[_Report]) -> None:
        """Waits for other threads' jobs, since none that the ranks have now are the same."""
        if all(report.is_stalled for report in reports):
            raise RankError(
                f"the ranks were given different prompts or sampling parameters; {SAME_CALLS}"
            )
        if self._stalled_since is None:
            self._offer(list(self._offers))  # A processor's state may have moved on since.
            self._stalled_since = time.monotonic()
        time.sleep(_RETRY_SECONDS)

    def _apply(self, reports: list[_Report]) -> bool:
        """Begins and aborts jobs as every rank does, and says whether there were any."""
        if not any(report.offers or report.aborts for report in reports):
            return False
        running, offered = list(self._begun.values()), list(self._offers)
        aborts = [running[place] for report in reports for place in report.aborts]
        matches = list(_match([report.offers for report in reports]))
        if not matches and all(report.is_stalled for report in reports):
            matches = list(_match([_loosen(rank, each) for rank, each in enumerate(reports)]))
        rank = 0 if self._is_follower else self.group.rank
        jobs: list[Job | None] = [None] * len(matches)
        if not self._is_follower:
            jobs = [offered[places[rank]] for places in matches]
        if matches and any(report.offers is None for report in reports):
            self._has_followers = True
            # One by one, so that the time-out is not for compiling all their grammars together.
            jobs = [self._send_to_followers(job) for job in jobs]
        for job, places in zip(jobs, matches, strict=True):
            if job is not None:
                self._offers.pop(job, None)
                for request in job.requests:
                    request.group = reports[0].groups[places[0]]
                self._begin(job)
                if any(place in reports[r].withdrawn for r, place in places.items()):
                    aborts.append(job)
        self._abort_now(aborts)
        return bool(matches or aborts)

    def _send_to_followers(self, job: Job | None) -> Job | None:
        """Builds rank 0's job where it is missing. One that fails anywhere fails everywhere."""
        build = partial(self.jobs.build, streams=False)
        built, cause = self._ship(_UNSENDABLE, job and job.submission, build)
        if job and cause:
            self._end_job(job, cause)
        return None if cause else job or built

    def _ship(
        self, what: str, value: Any, build: Callable[[Any], Any] = lambda value: value
    ) -> tuple[Any, str | None]:
        """Replaces a follower's value with what it builds of rank 0's. Adds why any rank cannot."""
        data, failure = b"", None
        try:
            if self.group.rank == 0:
                data = pack(what, value)
        except RequestError as error:
            failure = str(error)
        data = self.group.broadcast(data)
        try:
            if data and self._is_follower:
                value = build(pickle.loads(data))
        except RequestError as error:
            failure = str(error)
        except Exception as error:  # Unpickling runs the user's imports.
            failure = describe_unsendable(what, error)
        return value, next(filter(None, self.group.all_gather(failure)), None)

    def _end_all(self, cause: str | None) -> None:
        with self._changed:
            self._arrivals += self._offers
            super()._end_all(cause)

    def _end_job(self, job: Job, cause: str | None) -> None:
        self._offers.pop(job, None)
        super()._end_job(job, cause)


def _name_of(command: Command[Any]) -> str:
    command = getattr(command, "func", command)
    return getattr(command, "__qualname__", type(command).__qualname__)


def _leave(group: RankGroup) -> None:
    """Closes the group of an `LLM` that was dropped, or is still open when Python exits."""
    is_exiting = not threading.main_thread().is_alive()
    group.close(getattr(sys, "last_value", None) if is_exiting else None)


def _loosen(rank: int, report: _Report) -> list[Hashable] | None:
    """Leaves out which processor a job has, since one may hold its rank or other local values.

    Jobs that only their processors tell apart then match nothing, unless one call ordered them.
    """
    if report.offers is None:
        return None
    processors, groups = defaultdict(set), defaultdict(set)
    for offer, group in zip(report.offers, report.groups, strict=True):
        processors[offer.options].add(offer.processor)
        groups[offer.options].add(group)
    return [
        key if 1 in (len(processors[key]), len(groups[key])) else rank for key, _ in report.offers
    ]


def _places(jobs: Iterable[Job], chosen: set[Job]) -> list[int]:
    return [place for place, job in enumerate(jobs) if job in chosen] if chosen else []


def _match(offers: Sequence[Sequence[Hashable] | None]) -> Iterator[dict[int, int]]:
    """Yields, for each job that all ranks with their own jobs offer, its place on each of them."""
    places: dict[int, defaultdict[Hashable, deque[int]]] = {}
    for rank, keys in enumerate(offers):
        if keys is not None:
            places[rank] = defaultdict(deque)
            for place, key in enumerate(keys):
                places[rank][key].append(place)
    for key in offers[0] or ():
        if all(by_key[key] for by_key in places.values()):
            yield {rank: by_key[key].popleft() for rank, by_key in places.items()}


@contextmanager
def _leaving_interrupts_to_rank_0() -> Iterator[None]:
    """Ignores the Ctrl-C that `mpirun` passes to every rank, so that rank 0 can end in order."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
