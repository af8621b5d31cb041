"""Captured steps on a CPU, through a recorder that has a graph's limits."""

import inspect
import time
from contextlib import contextmanager
from itertools import cycle

import pytest

from specstep.models import native_engine


class Mark:
    def __init__(self, recorder):
        self.recorder, self.time = recorder, recorder.clock()

    def query(self):
        return True

    def synchronize(self):
        self.recorder.log.append("wait")

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class CpuRecorder:
    """Its replays run the work again: all under the guard if `is_strict`, or else, since that is
    slow, the first of every third graph."""

    def __init__(self, is_strict=False, clock=time.perf_counter):
        self.is_strict, self.clock, self.log = is_strict, clock, []
        self._is_guarded = cycle([True, False, False])

    def record(self, run):
        runs = iter([run] * next(self._is_guarded))

        def replay():
            self.log.append("replay")
            next(runs, run if self.is_strict else inspect.unwrap(run))()

        return replay

    def mark(self):
        return Mark(self)


@contextmanager
def capturing(make_recorder=CpuRecorder):
    """Engines that are loaded within it have a recorder, as on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_engine, "recorder_for", lambda device: make_recorder())
        yield
