"""Lays tables out for a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from specstep.apps.bench.figures import Row, Tables
from specstep.apps.terminal import printable

# Wide enough that no figure is ever cut short.
_WIDTH = 240


def to_text(tables: Tables) -> str:
    """Returns the tables that have rows as plain lines, with a blank one after each."""
    console = Console(width=_WIDTH, color_system=None)
    with console.capture() as capture:
        for title, rows in tables.items():
            if rows:
                console.print(_table(title, rows), "")
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def _table(title: str, rows: list[Row]) -> Table:
    """Makes a column of each key. Names come from the user, so nothing is read as markup."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    result = Table(title=_cell(title), title_justify="left", box=None, min_width=len(title))
    for name in names:
        is_text = any(isinstance(row.get(name), str) for row in rows)
        result.add_column(_cell(name), justify="left" if is_text else "right")
    for row in rows:
        result.add_row(*(_cell(row.get(name)) for name in names))
    return result


def _cell(value: Any) -> Text:
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        value = f"{value:.2g}"
    elif isinstance(value, float):
        value = f"{value:.{3 if abs(value) < 2 else 2 if abs(value) < 100 else 0}f}"
    return Text("-" if value is None else printable(str(value)))
