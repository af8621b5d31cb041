"""Turns timings into figures, in one way for every engine."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]
Row: TypeAlias = dict[str, Any]
Tables: TypeAlias = dict[str, list[Row]]


def ratio(top: float | None, bottom: float | None) -> float | None:
    """Divides, or returns `None` if either side is unknown."""
    return top / bottom if top is not None and bottom else None


def group(records: Iterable[Record], *labels: str) -> dict[Any, list[Record]]:
    """Groups records by a label's value, or by a tuple of several labels' values."""
    groups = defaultdict(list)
    for record in records:
        key = tuple(record[label] for label in labels)
        groups[key if len(key) > 1 else key[0]].append(record)
    return dict(groups)


def tabulate(title: str, figures: Row) -> Tables:
    """Lays out nested figures: the single ones as a row, and each list or group as a table."""
    tables: Tables = {title: [{}]}
    for name, value in figures.items():
        if isinstance(value, dict):
            tables |= tabulate(f"{title}, {name}", value)
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            tables[f"{title}, {name}"] = [*map(_flatten, value)]
        else:
            tables[title][0][name] = value
    return {name: rows for name, rows in tables.items() if rows[0]}


def _flatten(row: Row) -> Row:
    flat = {name: value for name, value in row.items() if not isinstance(value, dict)}
    groups = ((name, value) for name, value in row.items() if name not in flat)
    return flat | {f"{name} {key}": each for name, value in groups for key, each in value.items()}


class Totals:
    """Several timings as one. Speeds are all tokens over all time, not means of speeds."""

    def __init__(self, timings: Iterable[Record]) -> None:
        self._timings = list(timings)

    @classmethod
    def of(cls, records: Iterable[Record]) -> "Totals":
        """Takes the timings of saved records."""
        return cls(record["value"] for record in records)

    def __getitem__(self, name: str) -> float:
        return sum(timing.get(name, 0) for timing in self._timings)

    def most(self, name: str) -> float:
        """Returns a field's highest value."""
        return max(timing.get(name, 0) for timing in self._timings)

    @property
    def decode_speed(self) -> float | None:
        """Tokens a second after the first token."""
        return ratio(self["decode_tokens"] or None, self["decode_seconds"])

    @property
    def prefill_speed(self) -> float | None:
        """Prompt tokens a second, those from a cache left out."""
        return ratio(self["prompt_tokens"] - self["cached_tokens"], self["first_token_seconds"])

    @property
    def throughput(self) -> float | None:
        """New tokens a second, the prompts' time included."""
        return ratio(self["new_tokens"], self["first_token_seconds"] + self["decode_seconds"])

    @property
    def first_token_seconds(self) -> float | None:
        """The mean time to the first token."""
        return ratio(self["first_token_seconds"], len(self._timings))

    @property
    def acceptance(self) -> float | None:
        """The share of drafts that were kept."""
        return ratio(self["accepted"], self["drafted"])

    @property
    def tokens_a_step(self) -> float | None:
        """Tokens for each pass of the target, after the first."""
        return ratio(self["decode_tokens"], self["steps"])
