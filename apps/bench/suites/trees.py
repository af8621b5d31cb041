"""Trees of drafts against chains: of a fixed size, and under `auto`."""

from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from specstep import DraftBudget, PyExecutor
from specstep.apps.bench.config import MODES
from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.engines.own import OwnEngine
from specstep.apps.bench.figures import Record, Tables, group, ratio
from specstep.apps.bench.run import Run
from specstep.apps.bench.turns import in_turn
from specstep.executor.budget import AUTO_TREE_SIZE

DEPTH, SIZE = 4, 16

_CASES = {**MODES, "seeded": MODES["sampled"] | {"options": {"seed": 0}}}
_FIXED = {f"a chain of {DEPTH}": None, f"a tree of {SIZE}": SIZE}
_AUTO = ("auto, chains", "auto, trees")
_budgets: WeakKeyDictionary[PyExecutor, dict[str, DraftBudget]] = WeakKeyDictionary()


def measure(run: Run) -> None:
    """Has the shapes take turns on each prompt, in one process that loads the weights once."""
    modes = [*run.selection.modes, *["seeded"] * ("sampled" in run.selection.modes)]
    for precision in run.selection.precisions:
        spec = run.own(precision, draft_len="auto", max_total_draft_tokens=None)
        spec = replace(spec, reuses_prefill=run.config.reuses_prefill)
        for mode in modes:
            for turn, prompt in enumerate(run.prompts):
                work = Work([run.encode(prompt)], run.config.max_tokens, **_CASES[mode])
                labels = {"suite": "trees", "precision": precision, "case": mode, "turn": turn}
                run.ask(labels, spec, _take_turn, work, turn)


def summarize(records: list[Record]) -> Tables:
    """Sets each kind of tree beside its chain."""
    rows = []
    for (precision, case), turns in group(records, "precision", "case").items():
        for names in (_FIXED, _AUTO):
            figures = []
            for name in names:
                own = (turn["value"][name] for turn in turns)
                tokens, steps, seconds = map(sum, zip(*own, strict=True))
                figures.append((ratio(tokens, steps), ratio(tokens, seconds)))
                row = {"precision": precision, "case": case, "drafts": name}
                row |= dict(zip(("tokens a step", "tokens/s"), figures[-1], strict=True))
                gains = map(ratio, figures[-1], figures[0])
                rows.append(row | dict(zip(("step ratio", "speed ratio"), gains, strict=True)))
    return {"trees": rows}


def _take_turn(engine: OwnEngine, work: Work, turn: int) -> Record:
    """Returns each shape's tokens, steps and seconds of decoding."""
    figures = {}
    for name in in_turn([*_FIXED, *_AUTO], turn):
        engine.call(partial(_reshape, name))
        options = work.options | ({"draft_len": DEPTH} if name in _FIXED else {})
        timing = engine.run(replace(work, options=options))
        figures[name] = [timing.decode_tokens, timing.steps, timing.decode_seconds]
    return figures


def _reshape(name: str, executor: PyExecutor) -> None:
    """Gives each shape a budget of its own, which learns from that shape's steps alone."""
    budgets = _budgets.setdefault(executor, {})
    if name not in budgets:
        parts = executor.engine, executor.drafter, executor.sampler
        budgets[name] = DraftBudget(*parts, max_total_draft_tokens=_FIXED.get(name))
        if name in _AUTO:
            budgets[name].tree_size = AUTO_TREE_SIZE * _AUTO.index(name)
    executor.budget = budgets[name]
