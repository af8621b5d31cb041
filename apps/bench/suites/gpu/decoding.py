"""The figures of one batch size and prompt length, with each kind of draft."""

import math
import statistics
from functools import cache, partial
from typing import Any

from specstep.apps.bench.figures import Row
from specstep.apps.bench.suites.gpu.timing import Case, Step, generating, pass_ms, time_steps
from specstep.models.native_engine import NativeEngine

DRAFT_LEN = 4
ACCEPTANCE_RATES = (0.6, 0.7, 0.8)
_USUAL_RATE = 0.7


class Decoding:
    """Times plain decoding, and then any drafts against it.

    Attributes:
        plain: Its figures.
    """

    def __init__(self, target: NativeEngine, case: Case, rated_gb_per_s: float) -> None:
        self._target, self._case = target, case
        with generating(target, case) as (executor, requests):
            num_bytes, steps = _bytes_read(target), time_steps(executor, requests)
            self.plain = {"step_ms": _median_ms(steps), "pass_ms": pass_ms(target, requests, 1)}
            self.plain["has_graphs"] = bool(
                executor.graphs and not executor.graphs.captures.has_failed
            )
        self._speed = _speed(steps)
        self.plain["tokens_per_s"] = 1e3 * case.batch / self.plain["step_ms"]
        self.plain["bandwidth_share"] = num_bytes / self.plain["step_ms"] / 1e6 / rated_gb_per_s

    def project(self, step_ms: float, rate: float = _USUAL_RATE, depth: int = DRAFT_LEN) -> float:
        """Gives the speed-up if each draft were accepted with the same, independent chance."""
        return sum(rate**kept for kept in range(depth + 1)) * self.plain["step_ms"] / step_ms

    def fixed(self, draft: NativeEngine) -> Row:
        """Times a draft model with `DRAFT_LEN` drafts."""
        with generating(self._target, self._case, draft, DRAFT_LEN) as (executor, requests):
            steps, draft_ms = time_steps(executor, requests), pass_ms(draft, requests, 1)
            verify_ms = pass_ms(self._target, requests, 1 + DRAFT_LEN)
        return {
            "step_ms": (step_ms := _median_ms(steps)),
            "draft_pass_ms": draft_ms,
            "verify_pass_ms": verify_ms,
            "step_over_passes": step_ms / (DRAFT_LEN * draft_ms + verify_ms),
            "projected_speedup": self.project(step_ms),
            **self._measured(steps),
        }

    def auto(self, draft: Any, draft_pass_ms: float | None = None) -> Row:
        """Times a draft under `auto`. Given its pass, it sets the steps beside their passes too."""
        with generating(self._target, self._case, draft) as (executor, requests):
            steps = time_steps(executor, requests)
            figures = {"drafts": statistics.mean(step.num_drafts for step in steps)}
            if draft_pass_ms:
                verify_ms = cache(partial(pass_ms, self._target, requests))
                depths = [math.floor(step.num_drafts + 0.5) for step in steps]
                passes = sum(depth * draft_pass_ms + verify_ms(1 + depth) for depth in depths)
                figures["step_over_passes"] = sum(step.ms for step in steps) / passes
        return figures | self._measured(steps)

    def head(self, head: Any) -> Row:
        """Times a head that is never right at several lengths, and projects the best of them."""
        times = {}
        for depth in (1, 2, DRAFT_LEN):
            with generating(self._target, self._case, head, depth) as running:
                times[depth] = _median_ms(time_steps(*running))
        projected = {depth: self.project(ms, depth=depth) for depth, ms in times.items()}
        return {
            "step_ms": times[DRAFT_LEN],
            "projected_speedup": projected[DRAFT_LEN],
            "best_draft_len": max(projected, key=projected.__getitem__),
            "best_projected_speedup": max(projected.values()),
        }

    def _measured(self, steps: list[Step]) -> Row:
        tokens = statistics.mean(step.num_tokens for step in steps)
        return {"tokens_a_step": tokens, "measured_speedup": _speed(steps) / self._speed}


def _median_ms(steps: list[Step]) -> float:
    return statistics.median(step.ms for step in steps)


def _speed(steps: list[Step]) -> float:
    return sum(step.num_tokens for step in steps) / sum(step.ms for step in steps)


def _bytes_read(engine: NativeEngine) -> int:
    """Counts what a decoding pass must read: the weights but for the embedding, and the cache."""
    weights = engine.decoder.weights
    unread = weights.embedding.weight if weights.embedding is not weights.head else None
    return engine.weight_bytes - (unread.nbytes if unread else 0) + engine.cache_bytes_in_use
