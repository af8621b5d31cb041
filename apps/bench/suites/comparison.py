"""The tables of every suite that has none of its own."""

import statistics
from collections.abc import Iterator

from specstep.apps.bench.figures import Record, Row, Tables, Totals, group, ratio, tabulate
from specstep.apps.bench.peers import NAMES


def summarize(records: list[Record], figure: str = "decode_speed") -> Tables:
    """Compares the engines that took turns, and lays out other records as they are.

    Args:
        records: Those of one suite.
        figure: The property of `Totals` to compare, unless a record names another.
    """
    tables: Tables = {}
    timings = [{"figure": figure} | record for record in records if "engine" in record]
    for (suite, name, _, _), part in group(timings, "suite", "figure", "precision", "case").items():
        tables.setdefault(f"{suite}: {name.replace('_', ' ')}", []).extend(_compare(part, name))
    for record in records:
        if "engine" not in record:
            title = ": ".join(value for name, value in record.items() if name != "value")
            tables |= tabulate(title, record["value"])
    return tables


def _compare(records: list[Record], figure: str) -> Iterator[Row]:
    """Sets each engine beside each peer's fastest form, or else beside the first engine."""

    def speed(timings: list[Record]) -> float | None:
        return getattr(Totals.of(timings), figure)

    engines = group(records, "engine")
    forms = [[name for name in engines if name.startswith(peer)] for peer in NAMES]
    fastest = [max(own, key=lambda name: speed(engines[name]) or 0) for own in forms if own]
    against, *others = fastest or [records[0]["engine"]]
    base = {record["turn"]: record for record in engines[against]}
    for name, own in engines.items():
        totals, pairs = Totals.of(own), [(r, base[r["turn"]]) for r in own if r["turn"] in base]
        row = {label: own[0][label] for label in ("precision", "case", "engine")}
        row |= {"tokens/s": speed(own), "against": against}
        row["ratio"] = ratio(speed(own), speed(engines[against]))
        if ratios := [each for a, b in pairs if (each := ratio(speed([a]), speed([b])))]:
            row["median of turns"] = statistics.median(ratios)
        for other in others:
            row |= {"also against": other, "that ratio": ratio(speed(own), speed(engines[other]))}
        if totals["decode_tokens"]:
            row |= {"acceptance": totals.acceptance, "tokens a step": totals.tokens_a_step}
        sums = [[record["value"].get("checksum") for record in pair] for pair in pairs]
        if name != against and sums and all(map(all, sums)):
            row["same tokens"] = all(ours == theirs for ours, theirs in sums)
        if totals["guard_seconds"]:
            row["guard's share"] = ratio(totals["guard_seconds"], totals["decode_seconds"])
            whole = Totals.of(engines[against]).most("target_bytes")
            row["a rank's share of weights"] = ratio(totals.most("target_bytes"), whole)
        yield row
