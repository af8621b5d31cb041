"""Tests of samples against distributions, with false-alarm rates that hold at any sample size."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from specstep.core.validation import bad_value, check_float

Outcome = TypeVar("Outcome", bound=Hashable)

_MISS_RATE = 0.05


@dataclass(frozen=True)
class Fit:
    """How well samples fit.

    Attributes:
        passed: Whether chance explains the gap.
        gap: The largest difference between a frequency and its probability.
        smallest_bias: A true difference this large fails 19 times in 20.
    """

    passed: bool
    gap: float
    smallest_bias: float


def check_false_alarm_rate(rate: float) -> None:
    """Checks that a rate is above 0 and below 1."""
    if not 0 < check_float("false_alarm_rate", rate) < 1:
        raise bad_value("false_alarm_rate", rate, "above 0 and below 1")


def fit_frequencies(
    counts: Counter[Outcome], probs: Mapping[Outcome, float], draws: int, false_alarm_rate: float
) -> Fit:
    """Tests each event's frequency by the Chernoff bound. The events may overlap.

    Args:
        counts: In how many draws each event happened. One that `probs` lacks is impossible.
        probs: Each event's probability.
        draws: The number of independent draws.
        false_alarm_rate: Shared between the events.
    """
    rate = false_alarm_rate / (2 * len(probs))
    pairs = [(counts[event] / draws, probs.get(event, 0.0)) for event in {*counts, *probs}]
    passed = all(draws * _divergence(seen, prob) <= -math.log(rate) for seen, prob in pairs)
    gap = max(abs(seen - prob) for seen, prob in pairs)
    return Fit(passed, gap, _margin(draws, rate) + _margin(draws, _MISS_RATE))


def fit_uniform(values: Sequence[float], false_alarm_rate: float) -> Fit:
    """Tests that values are uniform on [0, 1), by the Dvoretzky-Kiefer-Wolfowitz inequality."""
    count = len(values)
    gap = max(
        max(value - rank / count, (rank + 1) / count - value)
        for rank, value in enumerate(sorted(values))
    )
    allowed = _margin(count, false_alarm_rate / 2)
    return Fit(gap <= allowed, gap, allowed + _margin(count, _MISS_RATE))


def _margin(draws: int, rate: float) -> float:
    """Returns how far above its probability a frequency gets at most `rate` of the time."""
    return math.sqrt(-math.log(rate) / (2 * draws))


def _divergence(seen: float, prob: float) -> float:
    """Returns the KL divergence between two coins."""
    return sum(
        a * math.log(a / b) if b > 0 else math.inf
        for a, b in ((seen, prob), (1 - seen, 1 - prob))
        if a > 0
    )
