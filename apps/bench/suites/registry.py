"""Every suite by name: how it is measured, and how it is summarised."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from specstep.apps.bench import peers
from specstep.apps.bench.figures import Record, Tables
from specstep.apps.bench.results import Results
from specstep.apps.bench.run import Run
from specstep.apps.bench.suites import (
    busy,
    comparison,
    decode,
    decode_tables,
    divergence,
    head,
    loop,
    pairs,
    ranks,
    rollouts,
    rules,
    sampler,
    scaling,
    traffic,
    traffic_tables,
    trees,
    workloads,
)
from specstep.apps.bench.suites.gpu import suite as gpu


@dataclass(frozen=True)
class Suite:
    """A kind of measurement.

    Attributes:
        measure: Adds the missing records to a run's results, or returns all its figures as one.
        needs: The least that it must be given.
        summarize: Makes tables of the suite's records.
    """

    measure: Callable[[Run], Any]
    needs: Literal["nothing", "a GPU", "a model", "a draft model"]
    summarize: Callable[[list[Record]], Tables] = comparison.summarize


def _by(figure: str) -> Callable[[list[Record]], Tables]:
    return partial(comparison.summarize, figure=figure)


def _measure_server(run: Run) -> None:
    from specstep.apps.bench.suites import server  # It needs the `serve` extra.

    server.measure(run)


# In this order, suites that use the same engine follow each other.
SUITES = {
    "decode": Suite(decode.measure, "a model", decode_tables.summarize),
    "traffic": Suite(traffic.measure, "a model", traffic_tables.summarize),
    "prediction": Suite(workloads.prediction, "a model"),
    "rules": Suite(rules.measure, "a draft model", rules.summarize),
    "divergence": Suite(divergence.measure, "a model", divergence.summarize),
    "prefill": Suite(workloads.prefill, "a model", _by("prefill_speed")),
    "batch": Suite(workloads.batch, "a model", _by("throughput")),
    "worst-case": Suite(workloads.worst_case, "a draft model"),
    "busy": Suite(busy.measure, "a model"),
    "prefix": Suite(workloads.prefix, "a model", workloads.summarize_prefix),
    "trees": Suite(trees.measure, "a draft model", trees.summarize),
    "loop": Suite(loop.measure, "a draft model"),
    "head": Suite(head.measure, "a model"),
    "ranks": Suite(ranks.measure, "a model"),
    "rollouts": Suite(rollouts.measure, "a model"),
    "pairs": Suite(pairs.measure, "a draft model"),
    "server": Suite(_measure_server, "a draft model"),
    "scaling": Suite(scaling.measure, "nothing", scaling.summarize),
    "sampler": Suite(lambda run: sampler.measure(run.config.quick), "nothing"),
    "machine": Suite(lambda _: decode_tables.rates([decode.read_machine()]), "nothing"),
    "gpu": Suite(lambda _: gpu.measure(), "a GPU"),
}


def measure(name: str, run: Run) -> None:
    """Takes what the results lack of a suite. A record with no other label is the whole of it."""
    suite, labels = SUITES[name], {"suite": name}
    if any(record.keys() == {"suite", "value"} for record in run.results.select(**labels)):
        return
    run.say(f"Running {name}")
    if "model" not in suite.needs:
        run.close()
    if figures := suite.measure(run):
        run.results.add(labels, figures)


def summarize(results: Results) -> None:
    """Sets the results' summary from all their records."""
    summaries = {"tuning": peers.summarize} | {name: s.summarize for name, s in SUITES.items()}
    for name, tables in summaries.items():
        if records := results.select(suite=name):
            results.summary[name] = tables(records)
