"""The traffic suite's speed-ups, how sure they are, and where they end."""

import math
import statistics
from collections.abc import Iterator, Sequence

from specstep.apps.bench.config import PLAIN
from specstep.apps.bench.figures import Record, Row, Tables, Totals, group, ratio
from specstep.apps.bench.suites.decode import SPECULATIVE

SPEED_UPS = "Your traffic: new tokens over the whole time, and the speed-up's 95% interval"
LIMITS = "Where drafting stops paying"
PAYS, UNCLEAR, DOES_NOT_PAY = "pays", "unclear", "does not pay"

# `auto` ends up near 1 rather than below it, so a gain that is no larger counts as none,
# provided that the interval rules out one that would matter.
_NO_GAIN, _REAL_GAIN = 1.02, 1.1


def summarize(records: list[Record]) -> Tables:
    """Sets each draft beside plain decoding of the same lines."""
    timings = [record for record in records if "engine" in record]
    parts = group(timings, "precision", "case").values()
    rows = [row for part in parts for row in _compare(part)]
    rows.sort(key=lambda row: row["concurrency"])
    drafts = group((row for row in rows if row["verdict"]), "precision", "draft")
    return {SPEED_UPS: rows, LIMITS: list(map(_limit, drafts.values()))}


def spread(ratios: Sequence[float]) -> float | None:
    """Returns the factor either way that holds the true ratio 19 times in 20, by Student's t."""
    if (freedom := len(ratios) - 1) < 3:
        return None
    quantile = 1.96 + 2.4 / freedom + 3.8 / freedom**2  # Within 1% from 3 degrees of freedom.
    return math.exp(quantile * statistics.stdev(map(math.log, ratios)) / math.sqrt(len(ratios)))


def _compare(records: list[Record]) -> Iterator[Row]:
    engines = group(records, "engine")
    plain = {record["turn"]: record for record in engines.get(PLAIN, ())}
    for name, own in engines.items():
        totals = Totals.of(own)
        row = {"precision": own[0]["precision"], "concurrency": int(own[0]["case"].split()[0])}
        row["draft"] = "none" if name == PLAIN else name.removeprefix(SPECULATIVE)
        row["tokens/s"] = totals.throughput
        row |= dict.fromkeys(("speed-up", "low", "high", "verdict"))
        if name != PLAIN:
            row |= _speed_up([(r, plain[r["turn"]]) for r in own if r["turn"] in plain])
        row["seconds a line"] = ratio(totals["line_seconds"], totals["answered"])
        row["mean batch"] = ratio(totals["steps"], totals["passes"])
        row |= {"acceptance": totals.acceptance, "tokens a step": totals.tokens_a_step}
        yield row | ({"failed lines": totals["failed"]} if totals["failed"] else {})


def _speed_up(turns: list[tuple[Record, Record]]) -> Row:
    def gain(pairs: list[tuple[Record, Record]]) -> float | None:
        ours, plain = (Totals.of(pair[side] for pair in pairs).throughput for side in (0, 1))
        return ratio(ours, plain)

    overall, factor = gain(turns), spread([each for turn in turns if (each := gain([turn]))])
    if overall is None or factor is None:
        return {"speed-up": overall, "verdict": UNCLEAR}
    low, high = overall / factor, overall * factor
    if overall <= _NO_GAIN:
        verdict = DOES_NOT_PAY if high < _REAL_GAIN else UNCLEAR
    else:
        verdict = PAYS if low > 1 else UNCLEAR
    return {"speed-up": overall, "low": low, "high": high, "verdict": verdict}


def _limit(rows: list[Row]) -> Row:
    """Takes one draft's rows, by rising concurrency."""
    paying = max((row["concurrency"] for row in rows if row["verdict"] == PAYS), default=None)
    beyond = [row for row in rows if row["concurrency"] > (paying or 0)]
    stop = next((row["concurrency"] for row in beyond if row["verdict"] == DOES_NOT_PAY), None)
    limit = {name: rows[0][name] for name in ("precision", "draft")}
    limit |= {"pays up to": paying, "stops paying at": stop}
    if any(row["verdict"] == UNCLEAR and row["concurrency"] < (stop or math.inf) for row in beyond):
        return limit | {"next": "add --turns to settle what is unclear"}
    return limit | ({} if stop else {"next": "try a higher --concurrency"})
