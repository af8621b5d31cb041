"""The line that ends a run."""

import time

from specstep.core.outputs import RequestOutput
from specstep.core.results import SpeculationStats


class Summary:
    """Counts tokens and drafts from the moment it is made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._tokens = 0
        self._stats: dict[int, SpeculationStats] = {}
        self._first_part: tuple[float, int] | None = None

    def add(self, result: RequestOutput) -> None:
        """Counts a result, or one part of a stream."""
        self._tokens += sum(len(output.token_ids) for output in result.outputs)
        self._stats[result.request_id] = result.speculation
        if self._first_part is None and not result.finished:
            self._first_part = (time.perf_counter(), self._tokens)

    def __str__(self) -> str:
        start, skipped = self._first_part or (self._start, 0)
        speed = (self._tokens - skipped) / (time.perf_counter() - start)
        text = f"{self._tokens} tokens, {speed:.1f} tokens/s"
        if self._first_part:
            text += f" after the first in {start - self._start:.2f} s"
        stats = sum(self._stats.values(), SpeculationStats())
        if not stats.drafted:
            return f"{text}; no drafts"
        return (
            f"{text}; acceptance rate {stats.acceptance_rate:.0%} "
            f"({stats.accepted} of {stats.drafted} drafts accepted)"
        )
