"""Draws the traffic suite's speed-ups and speeds against the concurrency."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from specstep.apps.bench.figures import Row, Tables, group
from specstep.apps.bench.suites.traffic_tables import LIMITS, SPEED_UPS
from specstep.apps.terminal import printable

# The drafts' points are set this far apart, so that no interval hides another.
_APART = 1.04


def draw(tables: Tables, title: str, path: Path) -> None:
    """Writes two panels for each precision, in the format of the path's suffix."""
    precisions = group(tables[SPEED_UPS], "precision")
    stops = {(row["precision"], row["draft"]): row["stops paying at"] for row in tables[LIMITS]}
    figure = Figure(figsize=(11, 0.6 + 4 * len(precisions)), layout="constrained")
    grid = figure.subplots(len(precisions), 2, squeeze=False)
    for (gains, speeds), (precision, rows) in zip(grid, precisions.items(), strict=True):
        drafts = group(rows, "draft")
        names = [Path(draft).name for draft in drafts]
        names = names if len(set(names)) == len(names) else list(drafts)
        for place, (draft, own) in enumerate(drafts.items()):
            places, colour = [row["concurrency"] for row in own], f"C{place - 1}"
            stop, label = stops.get((precision, draft)), printable(names[place])
            if (precision, draft) in stops:
                label += f": no gain from {stop}" if stop else ""
                shift = _APART ** (place - len(drafts) / 2)
                _draw_gains(gains, own, stop, shift, color=colour)
            else:
                label, colour = "plain decoding", "grey"
            speeds.plot(places, [row["tokens/s"] for row in own], "o-", color=colour, label=label)
        gains.axhline(1, color="grey", linewidth=1, zorder=0)
        _dress(gains, rows, f"Speed-up over plain decoding, with its 95% interval ({precision})")
        _dress(speeds, rows, f"New tokens a second ({precision})")
        speeds.set_ylim(bottom=0)
        for text in speeds.legend(frameon=False, fontsize=9).get_texts():
            text.set_parse_math(False)
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=150)


def _draw_gains(axes: Any, rows: list[Row], stop: int | None, shift: float, **style: str) -> None:
    rows = [row for row in rows if row["speed-up"]]
    places, gains = ([row[name] for row in rows] for name in ("concurrency", "speed-up"))
    bars = [
        [abs((row[end] or row["speed-up"]) - row["speed-up"]) for row in rows]
        for end in ("low", "high")
    ]
    axes.errorbar([shift * place for place in places], gains, bars, fmt="o-", capsize=4, **style)
    if stop:
        axes.plot(
            shift * stop, gains[places.index(stop)], "o", markersize=14, fillstyle="none", **style
        )


def _dress(axes: Any, rows: list[Row], title: str) -> None:
    places = sorted({row["concurrency"] for row in rows})
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_xscale("log", base=2)
    axes.set_xticks(places, map(str, places))
    axes.minorticks_off()
    axes.set_xlabel("Lines under way at once")
    axes.spines[["top", "right"]].set_visible(False)
