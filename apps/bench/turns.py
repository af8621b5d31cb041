"""Times work so that a drift in the machine's speed favours no side."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")


def in_turn(sides: Iterable[T], turn: int) -> list[T]:
    """Reverses the order on every other turn, which cancels a steady drift."""
    return list(sides)[:: -1 if turn % 2 else 1]


def seconds(work: Callable[[], object]) -> float:
    """Times one call."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(sides: Mapping[T, Callable[[], float]], turns: int) -> dict[T, float]:
    """Calls the sides in turn, and gives the median of the times that each returns."""
    times: dict[T, list[float]] = {name: [] for name in sides}
    for turn in range(turns):
        for name in in_turn(sides, turn):
            times[name].append(sides[name]())
    return {name: statistics.median(own) for name, own in times.items()}
