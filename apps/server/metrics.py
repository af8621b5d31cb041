"""Prometheus metrics, under vLLM's names where it has them."""

import time
from collections.abc import Iterator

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

_PREFIX = "specstep:"
_SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5, 7.5))


class Metrics(Collector):
    """Counts what clients see, and reads the engine's own totals when it is scraped."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._responses = self._counter("http_requests", "Requests to generate.", "status")
        self._ends = self._counter("request_success", "Choices that ended.", "finished_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.").labels(model)
        self.output_tokens = self._counter("generation_tokens", "Tokens generated.").labels(model)
        self.first_token = self._histogram("time_to_first_token", "From a request's arrival.")
        self.between_tokens = self._histogram("inter_token_latency", "Steps, over their tokens.")
        self.latency = self._histogram("e2e_request_latency", "From arrival to the last token.")

    def count_response(self, status: int) -> None:
        """Counts a request to generate. 499 stands for a client that left."""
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
            (counter, "rank_mismatches", "Times that ranks disagreed.", stats.rank_mismatches),
            (counter, "spec_decode_num_drafts", "Drafts checked.", stats.drafts),
            (counter, "spec_decode_num_draft_tokens", "Their tokens.", sum(drafted.values())),
            (counter, "spec_decode_num_accepted_tokens", "Those kept.", sum(accepted.values())),
        ):
            family = kind(_PREFIX + name, meaning, labels=["model_name"])
            family.add_metric([self._model], value)
            yield family
        for word, counts in (("draft", drafted), ("accepted", accepted)):
            name = f"{_PREFIX}spec_decode_num_{word}_tokens_per_pos"
            family = counter(name, "By position in the draft.", labels=["model_name", "position"])
            for position in sorted(drafted):
                family.add_metric([self._model, str(position)], counts.get(position, 0))
            yield family

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(_PREFIX + name, meaning, ["model_name", *labels], registry=self._registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name, registry = f"{_PREFIX}{name}_seconds", self._registry
        family = Histogram(name, meaning, ["model_name"], registry=registry, buckets=_SECONDS)
        return family.labels(self._model)


class JobTimer:
    """Records one job's progress as the engine makes it, however fast its client reads."""

    def __init__(self, metrics: Metrics, job: Job, arrival: float) -> None:
        self._metrics, self._arrival = metrics, arrival
        # For each unfinished sample, its number of tokens and when it got the last.
        self._progress = dict.fromkeys(job.requests, (0, arrival))

    def update(self, job: Job) -> None:
        """Records what the job has gained since the last call."""
        metrics, now = self._metrics, time.monotonic()
        for request, (before, then) in list(self._progress.items()):
            if gained := request.num_output_tokens - before:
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
