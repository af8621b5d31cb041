"""Prometheus metrics, under vLLM's names where it has them."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specstep.executor.engine import Engine
from specstep.executor.job import Job
from specstep.executor.length_policy import SKIP_REASONS
from specstep.executor.stats import ExecutorStats

_PREFIX = "specstep:"
_SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5))


class Metrics(Collector):
    """Counts what clients see, and reads the engine's own totals when it is scraped."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._responses = self._counter("http_requests", "Requests with a body.", "status")
        self._ends = self._counter("request_success", "Choices that ended.", "finished_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.").labels(model)
        self.output_tokens = self._counter("generation_tokens", "Tokens generated.").labels(model)
        self.first_token = self._histogram("time_to_first_token", "From a request's arrival.")
        self.between_tokens = self._histogram("inter_token_latency", "Steps, over their tokens.")
        self.latency = self._histogram("e2e_request_latency", "From arrival to the last token.")
        self.queue_time = self._histogram("request_queue_time", "Until a choice's first step.")

    def count_response(self, status: int) -> None:
        """Counts a request with a body. 499 stands for a client that left."""
        self._responses.labels(self._model, status).inc()

    def count_end(self, reason: str) -> None:
        """Counts a choice that has ended."""
        self._ends.labels(self._model, reason).inc()

    def render(self) -> bytes:
        """Returns the page that Prometheus reads."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Reads the engine, without waiting for its step to end."""
        stats = self._engine.stats()
        drafted, accepted, usage = stats.drafted, stats.accepted, stats.cache_usage
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, meaning, value in (
            (gauge, "num_requests_running", "Choices in the batch.", stats.running),
            (gauge, "num_requests_waiting", "Choices in the queue.", stats.waiting),
            (gauge, "kv_cache_usage_perc", "The share of the cache held, from 0 to 1.", usage),
            (counter, "num_preemptions", "Choices that made way.", stats.preemptions),
            (counter, "engine_steps", "Passes of the target.", stats.steps),
            (counter, "target_seconds", "Its passes, verified.", stats.seconds["target"]),
            (counter, "draft_seconds", "Time spent drafting.", stats.seconds["draft"]),
            (counter, "prefix_cache_queries", "Tokens of prompts begun.", stats.prefix_queries),
            (counter, "prefix_cache_hits", "Those that were cached.", stats.prefix_hits),
            (counter, "rank_mismatches", "Times that ranks disagreed.", stats.rank_mismatches),
            (counter, "spec_decode_num_drafts", "Drafts checked.", stats.drafts),
            (counter, "spec_decode_num_draft_tokens", "Their tokens.", sum(drafted.values())),
            (counter, "spec_decode_num_accepted_tokens", "Those kept.", sum(accepted.values())),
        ):
            family = kind(_PREFIX + name, meaning, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        yield from self._breakdowns(stats)

    def _breakdowns(self, stats: ExecutorStats) -> Iterator[Metric]:
        for word, by_position, by_source in (
            ("draft", stats.drafted, stats.drafted_by_source),
            ("accepted", stats.accepted, stats.accepted_by_source),
        ):
            name = f"spec_decode_num_{word}_tokens"
            counts: dict[Any, int] = {place: by_position[place] for place in sorted(stats.drafted)}
            yield self._by("position", f"{name}_per_pos", "By position in the draft.", counts)
            counts = {source: by_source[source] for source in sorted(stats.drafted_by_source)}
            yield self._by("source", f"{name}_per_source", "By what drafted them.", counts)
        if stats.auto_speed_up is not None:
            name, meaning = "spec_decode_auto_speedup", "Expected of the latest steps' drafts."
            gain = GaugeMetricFamily(_PREFIX + name, meaning, labels=["model_name"])
            gain.add_metric([self._model], stats.auto_speed_up)
            yield gain
            counts = {reason: stats.auto_skips[reason] for reason in SKIP_REASONS}
            yield self._by("reason", "spec_decode_auto_skips", "Steps without drafts.", counts)

    def _by(self, label: str, name: str, meaning: str, counts: Mapping[Any, int]) -> Metric:
        family = CounterMetricFamily(_PREFIX + name, meaning, labels=["model_name", label])
        for value, count in counts.items():
            family.add_metric([self._model, str(value)], count)
        return family

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, ["model_name", *labels], registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name, registry = f"{_PREFIX}{name}_seconds", self._registry
        family = Histogram(name, meaning, ["model_name"], registry=registry, buckets=_SECONDS)
        return family.labels(self._model)


class JobTimer:
    """Records one job's progress as the engine makes it, however fast its client reads."""

    def __init__(self, metrics: Metrics, job: Job, arrival: float) -> None:
        self._metrics, self._arrival, self._queued = metrics, arrival, time.monotonic()
        # For each unfinished sample, its number of tokens and when it got the last.
        self._progress = dict.fromkeys(job.requests, (0, arrival))

    def update(self, job: Job) -> None:
        """Records what the job has gained since the last call."""
        metrics, now = self._metrics, time.monotonic()
        for request, (before, then) in list(self._progress.items()):
            gained = request.num_output_tokens - before
            if not before and (gained or request.finish_reason):
                metrics.queue_time.observe((request.started_at or now) - self._queued)
            if gained:
                self._progress[request] = (before + gained, now)
                metrics.output_tokens.inc(gained)
                if before:
                    for _ in range(gained):
                        metrics.between_tokens.observe((now - then) / gained)
                else:
                    metrics.first_token.observe(now - then)
                    if request is job.requests[0]:
                        metrics.prompt_tokens.inc(len(job.submission.token_ids))
            if request.finish_reason:
                del self._progress[request]
                metrics.count_end(request.finish_reason)
                metrics.latency.observe(now - self._arrival)
