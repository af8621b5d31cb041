"""A user's own lines, with their options, plainly and with each draft, at each concurrency."""

import dataclasses
import hashlib
import math
import sys
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

from specstep.apps.bench.config import PLAIN, Traffic
from specstep.apps.bench.engines.traffic import LinesWork, TrafficEngine, TrafficSpec
from specstep.apps.bench.results import first_change
from specstep.apps.bench.run import Run
from specstep.apps.bench.suites.decode import SPECULATIVE
from specstep.apps.files.input_file import InputLine

PARTS = 4
# A file of no more lines runs whole in every turn.
_LEAST_LINES = 8
_SHOWN_ERRORS = 5


def measure(run: Run) -> None:
    """Has plain decoding and the drafts take turns, each turn on its own part of the lines."""
    traffic = run.selection.traffic
    assert traffic is not None
    _check_settings(run, traffic)
    for precision in run.selection.precisions:
        specs = _specs(run, traffic, precision)
        lines = _usable_lines(run, traffic, specs[PLAIN])
        for concurrency in traffic.concurrencies:
            turns = []
            for turn in range(traffic.turns):
                part = lines_of_turn(lines, turn, concurrency)
                work = LinesWork([], sys.maxsize, lines=part, concurrency=concurrency)
                plain = dataclasses.replace(work, speculates=False)
                turns.append({n: (s, plain if n == PLAIN else work) for n, s in specs.items()})
            run.take_turns("traffic", precision, f"{concurrency} at once", turns, rehearses=True)


def lines_of_turn(lines: Sequence[InputLine], turn: int, concurrency: int) -> list[InputLine]:
    """Takes every fourth line, and more until they could fill the concurrency twice."""
    count = max(math.ceil(len(lines) / PARTS), min(len(lines), _LEAST_LINES))
    count = max(count, 2 * concurrency * (concurrency > 1))
    places = sorted(range(len(lines)), key=lambda place: (place - turn) % PARTS)[:count]
    return list(islice(cycle(lines[place] for place in sorted(places)), count))


def _check_settings(run: Run, traffic: Traffic) -> None:
    """They are the suite's own, so that it can join a file that other suites have begun."""
    keys = " ".join(line.key for line in traffic.lines).encode()
    now = traffic.flags | {"chat": traffic.chat, "enable_prefix_caching": traffic.caches_prefixes}
    now["the digest of the lines"] = hashlib.sha256(keys).hexdigest()[:16]
    saved = run.results.once({"suite": "traffic", "kind": "settings"}, lambda: now)
    if change := first_change(saved, now):
        raise ValueError(f"the traffic in the results is from other settings: {change}")


def _specs(run: Run, traffic: Traffic, precision: str) -> dict[str, TrafficSpec]:
    def spec(**changes: Any) -> TrafficSpec:
        own = run.own(precision, enable_prefix_caching=traffic.caches_prefixes, **changes)
        return TrafficSpec(own.arguments, flags=traffic.flags, chat=traffic.chat)

    drafts = run.config.drafts
    # A head works in every step, even for requests without drafts, so plain decoding avoids it.
    idle = next((draft for draft in drafts if draft == "ngram" or run.is_whole_model(draft)), None)
    none = dict.fromkeys(("draft", "draft_layers", "max_total_draft_tokens"))
    plain = spec(draft=idle) if idle else spec(**none)
    return {PLAIN: plain} | {SPECULATIVE + draft: spec(draft=draft) for draft in drafts}


def _usable_lines(run: Run, traffic: Traffic, spec: TrafficSpec) -> list[InputLine]:
    labels = {"suite": "traffic", "kind": "checking the lines"}
    errors = run.ask(labels, spec, TrafficEngine.find_errors, traffic.lines)
    for error in islice(errors.values(), _SHOWN_ERRORS):
        run.say(f"warning: {error}")
    if len(errors) == len(traffic.lines):
        raise ValueError("none of the lines can run")
    if errors:
        run.say(f"warning: {len(errors)} of {len(traffic.lines)} lines are left out")
    return [line for line in traffic.lines if line.key not in errors]
