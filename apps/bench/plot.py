"""Draws the decode suite's speeds."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from specstep.apps.bench.config import PLAIN
from specstep.apps.bench.figures import Row, Tables, group
from specstep.apps.bench.suites.decode import SPECULATIVE
from specstep.apps.bench.suites.decode_tables import LIMITS, SPEEDS, SUBSETS

_PRECISIONS = {"stored": "Weights as stored", "int8": "8-bit weights", "int4": "4-bit weights"}


def draw(tables: Tables, title: str, path: Path) -> None:
    """Writes a panel of bars for each precision and mode, in the format of the path's suffix."""
    subsets = group(tables[SUBSETS], "precision", "mode")
    panels = {
        key: _blocks(rows, subsets.get(key, []))
        for key, rows in group(tables[SPEEDS], "precision", "mode").items()
    }
    limits = {row["precision"]: row["limit, tokens/s"] for row in tables[LIMITS]}
    precisions, modes = (list(group(tables[SPEEDS], label)) for label in ("precision", "mode"))
    lines = max(sum(1 + len(block) for block in blocks) for blocks in panels.values())
    # Two modes get a column each. With one, an even number of precisions goes in pairs.
    columns = len(modes) if len(precisions) % 2 else 2
    rows = len(precisions) * len(modes) // columns
    size = 1 + 5.5 * columns, 1 + rows * (0.8 + 0.3 * lines)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, squeeze=False).reshape(-1, len(modes))
    for (precision, mode), blocks in panels.items():
        axes = grid[precisions.index(precision), modes.index(mode)]
        heading = f"{_PRECISIONS.get(precision, precision)}, {mode}"
        axes.set_title(heading, loc="left", fontsize=10, parse_math=False)
        _draw_panel(axes, blocks, limits.get(precision))
    figure.suptitle(title, parse_math=False)
    note = " (dotted: the memory bandwidth's limit on plain decoding)" if limits else ""
    figure.supxlabel(f"Decode tokens a second{note}", fontsize=10)
    figure.savefig(path, dpi=150)


def _blocks(rows: list[Row], subsets: list[Row]) -> list[list[Row]]:
    """Groups the bars so that those of a block come from the same prompts.

    Each block has the engines that ran just those, and the fastest one there to compare them with.
    """
    counts = {row["engine"]: row["prompts"] for row in rows}
    blocks = []
    for block in group(subsets, "prompts of").values() or [rows]:
        fastest, *rest = sorted(block, key=lambda row: -(row["overall"] or 0))
        blocks.append([fastest, *(row for row in rest if row["prompts"] == counts[row["engine"]])])
    return blocks


def _draw_panel(axes: Any, blocks: list[list[Row]], limit: float | None) -> None:
    labels, top = dict[int, str](), 0
    for block in blocks:
        count = block[0]["prompts"]
        heading = f" On {count} prompt{'s' * (count > 1)}"
        axes.text(0, top + 0.1, heading, va="center", fontsize=9, style="italic")
        places = range(top + 1, top + 1 + len(block))
        speeds, engines = [row["overall"] or 0 for row in block], [row["engine"] for row in block]
        bars = axes.barh(places, speeds, color=[*map(_colour, engines)])
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=9)
        labels |= dict(zip(places, map(_label, engines), strict=True))
        top = places.stop
    axes.set_yticks([*labels], labels.values(), parse_math=False, fontsize=9)
    axes.set_ylim(top - 0.3, -0.5)
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    if limit:
        axes.axvline(limit, color="grey", linestyle=":", linewidth=1, zorder=0)


def _label(engine: str) -> str:
    if engine.startswith(SPECULATIVE):
        return SPECULATIVE + Path(engine.removeprefix(SPECULATIVE)).name
    return engine


def _colour(engine: str) -> str:
    if engine.startswith(SPECULATIVE):
        return "#1f6feb"
    return "#9cc2ff" if engine == PLAIN else "#a8a8a8"
