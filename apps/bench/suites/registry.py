"""Every suite by name: how it is measured, and how it is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from rich.console import RenderableType

from specstep.apps.bench import pairs, peers, ranks, sampler, server
from specstep.apps.bench.figures import Tables
from specstep.apps.bench.prompts import shortest
from specstep.apps.bench.report import table
from specstep.apps.bench.results import Record, Results
from specstep.apps.bench.run import Run
from specstep.apps.bench.suites import decode, decode_tables, divergence, rules, scaling, workloads


@dataclass(frozen=True)
class Suite:
    """A kind of measurement.

    Attributes:
        measure: Adds the missing records to a run's results.
        summarize: Makes plain data of the suite's records.
        render: Lays that data out.
        needs: The least that it must be given.
    """

    measure: Callable[[Run], None]
    summarize: Callable[[list[Record]], Any]
    render: Callable[[Any], list[RenderableType]]
    needs: Literal["nothing", "a model", "a draft model"]


def _tables(tables: Tables) -> list[RenderableType]:
    return [table(title, rows) for title, rows in tables.items() if rows]


def _standalone(name: str, benchmark: Callable[[Run], Any], render: Any, needs: Any) -> Suite:
    """Wraps a benchmark that loads its own models, and is saved as one record."""

    def measure(run: Run) -> None:
        run.close()
        run.say(f"Running {name}")
        run.results.once({"suite": name}, partial(benchmark, run))

    return Suite(measure, lambda records: records[0]["value"], lambda data: [render(data)], needs)


def _sampler(run: Run) -> Any:
    return sampler.run_sampler_benchmark(run.config.quick)


def _ranks(run: Run) -> Any:
    config = run.config
    prompts = [run.encode(prompt) for prompt in shortest(run.prompts, 1 if config.quick else 3)]
    draft = next(iter(config.drafts), None)
    return ranks.run_ranks_benchmark(config.llm["model"], draft, prompts, config.max_tokens)


def _pairs(run: Run) -> Any:
    config = run.config
    return pairs.run_pairs_benchmark(
        target=config.llm["model"], draft=config.drafts[0], max_tokens=config.max_tokens // 2 + 1
    )


def _server(run: Run) -> Any:
    config = run.config
    size: dict[str, Any] = {"rounds": 1, "load_requests": 200} if config.quick else {}
    return server.run_server_benchmark(
        config.llm["model"], config.drafts[0], max_tokens=config.max_tokens // 2 + 1, **size
    )


def _comparison(measure: Callable[[Run], None], figure: str, needs: Any = "a model") -> Suite:
    return Suite(measure, partial(workloads.compare, figure), _tables, needs)


# In this order, suites that use the same engine follow each other.
SUITES = {
    "decode": Suite(decode.measure, decode_tables.summarize, _tables, "a model"),
    "prediction": _comparison(workloads.prediction, "decode_speed"),
    "rules": Suite(rules.measure, rules.summarize, _tables, "a draft model"),
    "divergence": Suite(divergence.measure, divergence.summarize, _tables, "a model"),
    "prefill": _comparison(workloads.prefill, "prefill_speed"),
    "batch": _comparison(workloads.batch, "throughput"),
    "worst-case": _comparison(workloads.worst_case, "decode_speed", "a draft model"),
    "prefix": Suite(workloads.prefix, workloads.summarize_prefix, _tables, "a model"),
    "scaling": Suite(scaling.measure, scaling.summarize, _tables, "nothing"),
    "sampler": _standalone("sampler", _sampler, sampler.render, "nothing"),
    "ranks": _standalone("ranks", _ranks, ranks.render, "a model"),
    "pairs": _standalone("pairs", _pairs, pairs.render, "a draft model"),
    "server": _standalone("server", _server, server.render, "a draft model"),
}


def summarize(results: Results) -> list[RenderableType]:
    """Sets the results' summary from all their records, and returns it laid out."""
    shown = []
    if records := results.select(suite="tuning"):
        results.summary["tuning"] = peers.summarize(records)
        shown += _tables(results.summary["tuning"])
    for name, suite in SUITES.items():
        if records := results.select(suite=name):
            results.summary[name] = suite.summarize(records)
            shown += suite.render(results.summary[name])
    return shown
