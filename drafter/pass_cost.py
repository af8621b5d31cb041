"""Estimates how long a model's pass takes, by its number of rows."""

import math
from bisect import bisect
from collections import deque
from statistics import median_low

_BUCKETS_PER_DOUBLING = 2
_SAMPLES_KEPT = 9
_STALE_AFTER = 500
_DRIFT_RATE = 0.2
_MAX_DRIFT_STEP = 0.2


class PassCost:
    """A roofline curve, bent to fit the passes that have been timed.

    Timings are noisy, and drift with the context's length and the machine's load. So each range
    of row counts keeps a median, and one shared factor follows the drift: a range that has not
    run lately then stays comparable with those that have.

    Args:
        seconds: A guess at a pass of one row.
        free_rows: A guess at how many rows it takes for arithmetic to cost as much as reading
            the weights.
    """

    def __init__(self, seconds: float, free_rows: float) -> None:
        self._seconds, self._free_rows = seconds, free_rows
        self._samples: dict[int, deque[float]] = {}
        self._last_timed: dict[int, int] = {}
        self._num_timings = 0
        self._drift = 0.0
        self._buckets: list[int] = []
        self._log_errors: list[float] = []

    def __call__(self, rows: int) -> float:
        """Returns the seconds that a pass of this many rows is expected to take."""
        if rows <= 0:
            return 0.0
        return self._roofline(rows) * math.exp(self._drift + self._log_error(_place(rows)))

    def has_timed(self, rows: int) -> bool:
        """Says whether passes of about this many rows have been timed lately."""
        return round(_place(rows)) in self._buckets

    def record(self, rows: int, seconds: float) -> None:
        """Takes in the time of one pass."""
        bucket, seconds = round(_place(rows)), max(seconds, 1e-9)
        if bucket in self._buckets:
            error = math.log(seconds / self(rows))
            self._drift += _DRIFT_RATE * max(-_MAX_DRIFT_STEP, min(error, _MAX_DRIFT_STEP))
        samples = self._samples.setdefault(bucket, deque(maxlen=_SAMPLES_KEPT))
        samples.append(math.log(seconds / self._roofline(rows)) - self._drift)
        self._num_timings += 1
        self._last_timed[bucket] = self._num_timings

        # Forgetting a range that once looked slow lets it be tried again.
        for stale in [
            b for b, t in self._last_timed.items() if t < self._num_timings - _STALE_AFTER
        ]:
            del self._samples[stale], self._last_timed[stale]
        # One timing is not trusted: the first pass of a size pays for warming up.
        self._buckets = sorted(b for b, kept in self._samples.items() if len(kept) > 1)
        self._log_errors = [median_low(self._samples[b]) for b in self._buckets]

    def _roofline(self, rows: int) -> float:
        return self._seconds * (1 + (rows / self._free_rows) ** 3) ** (1 / 3)

    def _log_error(self, place: float) -> float:
        buckets, errors = self._buckets, self._log_errors
        if not buckets:
            return 0.0
        above = bisect(buckets, place)
        if above in (0, len(buckets)):
            return errors[0 if above == 0 else -1]
        share = (place - buckets[above - 1]) / (buckets[above] - buckets[above - 1])
        return errors[above - 1] + share * (errors[above] - errors[above - 1])


def _place(rows: int) -> float:
    return _BUCKETS_PER_DOUBLING * math.log2(rows)
