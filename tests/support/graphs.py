"""Captured steps on a CPU, through a recorder that has a graph's limits."""

import inspect
import time
from contextlib import contextmanager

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


def traits_of(run):
    """Names the choices of code that some work makes, whatever its sizes."""
    if not hasattr(run, "args"):
        return {run.__code__}
    step, stages = run.args
    _, (_, passes, num_side, reading, copies), needs = step.shape
    flags = [passes > 1, passes, reading, copies, *needs.edits, needs.is_coupled, needs.is_random]
    flags += [needs.table.has_cut, needs.table.is_greedy, needs.num_logprobs is not None]
    return {(stage, num_side > 0, i, bool(x)) for stage in stages for i, x in enumerate(flags)}


class CpuRecorder:
    """Its replays run the work again: all under the guard if `is_strict`, or else, since that is
    slow, the first of each graph that has a trait which no earlier one had."""

    def __init__(self, is_strict=False, clock=time.perf_counter):
        self.is_strict, self.clock, self.log = is_strict, clock, []
        self._seen = set()

    def record(self, run):
        traits = traits_of(inspect.unwrap(run))
        runs = iter([] if traits <= self._seen else [run])
        self._seen |= traits

        def replay():
            self.log.append("replay")
            next(runs, run if self.is_strict else inspect.unwrap(run))()

        return replay

    def mark(self):
        return Mark(self)

    def follow(self, mark):
        pass


@contextmanager
def capturing(make_recorder=CpuRecorder):
    """Engines that are loaded within it have a recorder, as on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_engine, "recorder_for", lambda device: make_recorder())
        yield
