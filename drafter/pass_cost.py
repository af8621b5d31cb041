"""Estimates how long a model's pass takes, by its number of rows."""

import math
from collections import deque
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from specstep.models.engine import DENSE, Sparsity

# The curve's logarithm is corrected at two knots for each doubling of the rows.
_KNOTS_PER_DOUBLING = 2
_KNOTS = np.arange(28)
# Standard deviations, as shares of a pass's time: of one timing, of the machine's speed from one
# pass to the next, and of the guess's error from one knot to the next.
_NOISE, _DRIFT, _BEND = 0.05, 0.025, 0.12
_BEND_COVARIANCE = _BEND**2 * np.minimum.outer(_KNOTS, _KNOTS)
# The share of a surprise's square that is put down to a jump in the machine's speed.
_JUMP = 0.3
# What is known fades over about this many timings, so rows that once looked slow are tried again.
_MEMORY = 500
# With cold caches, the first of several updates costs the most.
_USUAL, _MAX_WAITING = 0.2, 8


@dataclass(frozen=True, slots=True)
class Curve:
    """A roofline curve, with the logarithm of its error at each knot."""

    seconds: float
    free_rows: float
    log_errors: list[float]
    sparsity: Sparsity

    def __call__(self, rows: int) -> float:
        """Returns the seconds that a pass of this many rows is expected to take."""
        if rows <= 0:
            return 0.0
        knot, share = _place(rows)
        below, above = self.log_errors[knot : knot + 2]
        arithmetic, (in_experts, chance) = rows / self.free_rows, self.sparsity
        roofline = math.cbrt(1 + arithmetic**3)
        if in_experts:  # Only those that some row chooses are read, so early rows cost the most.
            woken = 1 - (1 - chance) ** rows
            roofline += in_experts * (math.cbrt(woken**3 + (chance * arithmetic) ** 3) - roofline)
        return self.seconds * roofline * math.exp(below + share * (above - below))


class PassCost:
    """Keeps a `curve`, which a Kalman filter bends to fit the passes that have been timed.

    The policy times only the passes that it chooses, so a number of rows that wrongly looks dear
    is seldom put right. A surprise is therefore first blamed on the machine's load, which moves
    the whole curve, and a slow one counts for less than a fast one.

    Args:
        seconds: A guess at the time to read all the weights, which a dense model's one row takes.
        free_rows: A guess at how many rows it takes for arithmetic to cost as much as reading
            the weights.
        sparsity: The model's.
    """

    def __init__(self, seconds: float, free_rows: float, sparsity: Sparsity = DENSE) -> None:
        self.curve = Curve(seconds, free_rows, [0.0] * len(_KNOTS), sparsity)
        self._covariance = _BEND_COVARIANCE + 100  # The guess's level says next to nothing.
        self._timed_knots: deque[int] = deque(maxlen=_MEMORY)
        self._waiting: list[tuple[int, float]] = []

    @classmethod
    def of(cls, engine: Any) -> Self | None:
        """Guesses a pass's time from the weights that it reads, if the engine tells their size."""
        if not hasattr(engine, "weight_bytes"):
            return None
        on_gpu = str(getattr(engine, "device", "cpu")).startswith("cuda")
        bytes_per_second, free_rows = (2e12, 128) if on_gpu else (2e10, 10)
        if not on_gpu and getattr(engine, "bits_per_weight", 16) < 7.5:
            free_rows = 4  # There is less to read, and the arithmetic stays.
        sparsity = getattr(engine, "sparsity", DENSE)
        return cls(engine.weight_bytes / bytes_per_second, free_rows, sparsity)

    def has_timed(self, rows: int) -> bool:
        """Says whether passes of about this many rows have been timed lately.

        One is not enough: the first pass of a size pays for warming up.
        """
        return self._timed_knots.count(round(sum(_place(rows)))) > 1

    def record(self, rows: int, seconds: float) -> None:
        """Takes in the time of one pass. Those that are no surprise wait to go in together."""
        self._waiting.append((rows, seconds))
        is_usual = self.has_timed(rows) and abs(seconds / self.curve(rows) - 1) < _USUAL
        self._timed_knots.append(round(sum(_place(rows))))
        if not is_usual or len(self._waiting) == _MAX_WAITING:
            while self._waiting:
                self._update(*self._waiting.pop(0))

    def _update(self, rows: int, seconds: float) -> None:
        knot, share = _place(rows)
        weights = np.zeros(len(_KNOTS))
        weights[knot : knot + 2] = 1 - share, share
        surprise = math.log(max(seconds, 1e-9) / self.curve(rows))

        errors, covariance = np.array(self.curve.log_errors), self._covariance
        errors += (errors @ weights - errors) / _MEMORY
        covariance += (_BEND_COVARIANCE - covariance) / _MEMORY + (_DRIFT**2 + _JUMP * surprise**2)
        spread = covariance @ weights
        gain = spread / (spread @ weights + _NOISE**2 + max(surprise, 0) ** 2)
        covariance -= gain[:, None] * spread
        self.curve = replace(self.curve, log_errors=(errors + gain * surprise).tolist())


@cache
def _place(rows: int) -> tuple[int, float]:
    """Returns the knot at or below `rows`, and the share of the way to the next."""
    place = min(_KNOTS_PER_DOUBLING * math.log2(rows), len(_KNOTS) - 1)
    knot = min(int(place), len(_KNOTS) - 2)
    return knot, place - knot
