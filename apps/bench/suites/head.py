"""What an EAGLE-3 head adds to a step, on random weights in proportion to the target."""

import tempfile
from dataclasses import replace
from pathlib import Path

from specstep.apps.bench.checkpoints import write_random_head
from specstep.apps.bench.config import PLAIN
from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.run import Run
from specstep.apps.bench.suites.workloads import QUESTIONS
from specstep.models.loaded_model import open_model

_DRAFT_LEN = 4


def measure(run: Run) -> None:
    """A random head's drafts are refused, so the speeds' ratio is that of the steps' times."""
    llm, case = run.config.llm, f"a random head, {_DRAFT_LEN} drafts"
    target = open_model(llm["model"], revision=llm["revision"])
    works = [
        Work([run.encode(ask)], run.config.max_tokens // 4 + 2, ignore_eos=True)
        for ask in QUESTIONS
    ]
    with tempfile.TemporaryDirectory() as folder:
        write_random_head(target.config, Path(folder))
        for precision in run.selection.precisions:
            shared = {"draft_revision": None, "draft_layers": None}
            plain = run.own(precision, draft=None, **shared)
            head = run.own(precision, draft=folder, draft_len=_DRAFT_LEN, **shared)
            turns = [
                {PLAIN: (plain, replace(work, speculates=False)), "with the head": (head, work)}
                for work in works * run.config.turns
            ]
            run.take_turns("head", precision, case, turns)
