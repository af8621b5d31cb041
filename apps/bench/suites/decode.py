"""Plain decoding, speculation and the peers, taking turns prompt by prompt."""

import dataclasses
import os
import platform
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from specstep import __version__
from specstep.apps.bench import peers
from specstep.apps.bench.config import MODES, PLAIN, STORED
from specstep.apps.bench.engines.base import EngineSpec, Work
from specstep.apps.bench.engines.own import OwnEngine, OwnSpec
from specstep.apps.bench.prompts import Prompt, shortest
from specstep.apps.bench.run import Case, Run
from specstep.apps.bench.turns import in_turn
from specstep.ops.cpu.machine import measure_flops, measure_read_bandwidth

SPECULATIVE = "specstep + "
PASS_ROWS = (1, 4)

_TRANSFORMERS_PROMPTS = 3
_TRANSFORMERS_TOKENS = 64


@dataclasses.dataclass(frozen=True)
class _Contender:
    name: str
    spec: EngineSpec
    prompts: list[Prompt]
    speculates: bool = True
    max_tokens: int | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)


def measure(run: Run) -> None:
    """Takes one precision at a time, so that only its engines are in memory."""
    _save_machine(run)
    for precision in run.selection.precisions:
        contenders = [*_peers(run, precision), *_own(run, precision)]
        run.time(list(_cases(run, precision, contenders)))
        if "plain" in run.selection.engines:
            _inspect(run, precision)


def _save_machine(run: Run, **labels: str) -> None:
    run.results.once({"suite": "decode", "kind": "machine", **labels}, read_machine)


def read_machine() -> dict[str, Any]:
    """Measures the memory bandwidth and the arithmetic of the current threads."""
    return {
        "specstep": __version__,
        "torch": torch.__version__,
        "arch": platform.machine(),
        "cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "bytes_a_second": measure_read_bandwidth(),
        "flops": measure_flops(),
    }


def _own_spec(run: Run, precision: str, **changes: Any) -> OwnSpec:
    return dataclasses.replace(
        run.own(precision, **changes), reuses_prefill=run.config.reuses_prefill
    )


def _own(run: Run, precision: str) -> Iterator[_Contender]:
    if "plain" in run.selection.engines:
        yield _Contender(PLAIN, _own_spec(run, precision), run.prompts, speculates=False)
    for draft in run.config.drafts if "speculative" in run.selection.engines else ():
        yield _Contender(SPECULATIVE + draft, _own_spec(run, precision, draft=draft), run.prompts)


def _peers(run: Run, precision: str) -> Iterator[_Contender]:
    if precision == STORED and "transformers" in run.selection.engines:
        spec, prompts = peers.transformers_engine(run), shortest(run.prompts, _TRANSFORMERS_PROMPTS)
        tokens = min(run.config.max_tokens, _TRANSFORMERS_TOKENS)
        yield _Contender("transformers plain", spec, prompts, False, tokens)
        if spec.draft:
            yield _Contender("transformers assisted", spec, prompts, True, tokens)
    for name, server in peers.llama_engines(run, precision).items():
        server = dataclasses.replace(server, reuses_prefill=run.config.reuses_prefill)
        yield _Contender(name, server, run.prompts)
    for name, form in peers.openvino_engines(run, precision).items():
        yield _Contender(name, form.spec, run.prompts, options=form.options)


def _cases(run: Run, precision: str, contenders: list[_Contender]) -> Iterator[Case]:
    for turn, prompt in enumerate(run.prompts):
        tokens = run.encode(prompt)
        # A shared machine's limits move, so they are read again beside what they limit.
        reading = partial(_save_machine, run, precision=precision, prompt=prompt.key)
        for mode in run.selection.modes:
            for contender in (each for each in in_turn(contenders, turn) if prompt in each.prompts):
                labels = {"suite": "decode", "kind": "timing", "precision": precision, "mode": mode}
                labels |= {"task": prompt.task, "prompt": prompt.key, "engine": contender.name}
                work = Work(
                    prompts=[tokens],
                    max_tokens=contender.max_tokens or run.config.max_tokens,
                    speculates=contender.speculates,
                    options=contender.options,
                    **MODES[mode],
                )
                yield Case(
                    labels, contender.spec, work, reading if contender.name == PLAIN else None
                )


def _inspect(run: Run, precision: str) -> None:
    spec = _own_spec(run, precision)
    labels = {"suite": "decode", "precision": precision}
    run.ask(labels | {"kind": "weights"}, spec, OwnEngine.describe)
    context, turns = run.encode(shortest(run.prompts, 1)[0]), 9 if run.config.quick else 25
    run.ask(labels | {"kind": "passes"}, spec, OwnEngine.time_passes, context, PASS_ROWS, turns)
