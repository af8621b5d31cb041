"""How much of its idle speed specstep keeps beside one busy process."""

import sys
from contextlib import closing
from dataclasses import dataclass, replace

from specstep.apps.bench.engines.base import Engine, EngineSpec, Timing, Work
from specstep.apps.bench.engines.process import Child
from specstep.apps.bench.run import Arms, Run
from specstep.apps.bench.texts import QUESTIONS

# It ends by itself if the benchmark is killed.
_SPIN = "import os; parent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"


@dataclass(frozen=True)
class CrowdedSpec:
    """A second process of an engine, so that what `auto` learns there stays there."""

    spec: EngineSpec

    def start(self, threads: int) -> "Crowded":
        """See `EngineSpec.start`."""
        return Crowded(self.spec.start(threads))


class Crowded:
    """An `Engine` beside which one thread computes for as long as it works."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        with closing(Child("the busy process", [sys.executable, "-IS", "-c", _SPIN], 1)):
            return self._engine.run(work)

    def close(self) -> None:
        """See `Engine.close`."""
        self._engine.close()


def measure(run: Run) -> None:
    """Decodes the same short prompts greedily, alone and in company."""
    asks, config = QUESTIONS[: run.config.turns], run.config
    works = [Work([run.encode(ask)], config.max_tokens, ignore_eos=True) for ask in asks]
    for precision in run.selection.precisions:
        idle = run.own(precision)
        sides: dict[str, EngineSpec] = {"idle": idle, "beside a busy process": CrowdedSpec(idle)}
        for case in ("plain", "speculative")[: 1 + bool(config.drafts)]:
            own = [replace(work, speculates=case != "plain") for work in works]
            turns: list[Arms] = [{name: (sides[name], work) for name in sides} for work in own]
            run.take_turns("busy", precision, case, turns)
