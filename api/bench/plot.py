"""Draws the decode suite's speeds."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from specstep.bench.figures import Row, Tables, group
from specstep.bench.suites.decode import PLAIN, SPECULATIVE
from specstep.bench.suites.decode_tables import LIMITS, SPEEDS

_PRECISIONS = {"stored": "Weights as stored", "int8": "8-bit weights"}


def draw(tables: Tables, title: str, path: Path) -> None:
    """Writes a panel of bars for each precision and mode, in the format of the path's suffix."""
    panels = group(tables[SPEEDS], "precision", "mode")
    limits = {row["precision"]: row["limit, tokens/s"] for row in tables[LIMITS]}
    precisions, modes = (list(group(tables[SPEEDS], label)) for label in ("precision", "mode"))
    height = 1 + len(precisions) * (0.8 + 0.32 * max(map(len, panels.values())))
    figure = Figure(figsize=(1 + 5.5 * len(modes), height), layout="constrained")
    grid = figure.subplots(len(precisions), len(modes), sharex=True, squeeze=False)
    for (precision, mode), rows in panels.items():
        axes = grid[precisions.index(precision), modes.index(mode)]
        axes.set_title(f"{_PRECISIONS[precision]}, {mode}", loc="left", fontsize=10)
        _draw_panel(axes, rows, limits.get(precision))
    figure.suptitle(title, parse_math=False)
    note = " (dotted: the memory bandwidth's limit on plain decoding)" if limits else ""
    figure.supxlabel(f"Decode tokens a second{note}", fontsize=10)
    figure.savefig(path, dpi=150)


def _draw_panel(axes: Any, rows: list[Row], limit: float | None) -> None:
    rows = sorted(rows, key=lambda row: row["overall"] or 0)
    most = max(row["prompts"] for row in rows)
    speeds, places = [row["overall"] or 0 for row in rows], range(len(rows))
    bars = axes.barh(places, speeds, color=[_colour(row["engine"]) for row in rows])
    axes.set_yticks(places, [_label(row, most) for row in rows], parse_math=False, fontsize=9)
    axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    if limit:
        axes.axvline(limit, color="grey", linestyle=":", linewidth=1, zorder=0)


def _label(row: Row, most_prompts: int) -> str:
    name = row["engine"]
    if name.startswith(SPECULATIVE):
        name = SPECULATIVE + Path(name.removeprefix(SPECULATIVE)).name
    return name if row["prompts"] == most_prompts else f"{name} ({row['prompts']} prompts)"


def _colour(engine: str) -> str:
    if engine.startswith(SPECULATIVE):
        return "#1f6feb"
    return "#9cc2ff" if engine == PLAIN else "#a8a8a8"
