"""Reads CSV and TSV as spreadsheets save them: a row of column names, and a prompt in each row."""

import csv
import json
import re
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from specstep.apps.files.line_options import HONOURED, warn_of_data
from specstep.core.sampling_params import OPTIONS

DELIMITERS = ",;\t|"
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)

# With one column nothing is delimited, and programs differ in which characters they then quote.
_NO_DELIMITER = "\x1f"
_HEADER_ROWS = 20
_TEXT_OPTIONS = ("stop", "prediction", "logprobs_mode", "cache_salt", "guided_regex")
_KINDS = {name: option.kind for name, option in OPTIONS.items()}
_KINDS |= dict.fromkeys(("max_completion_tokens", "top_logprobs"), int)


class Row(NamedTuple):
    """One row under the header.

    Attributes:
        number: As a spreadsheet shows it, from 1.
        cells: The text under each column's name.
        error: Why it cannot be split into them.
    """

    number: int
    cells: dict[str, str]
    error: str | None = None


def read_table(path: Path, lines: list[str], *, is_tsv: bool) -> list[Row]:
    """Returns the rows that are not empty, or raises `ValueError` if none names a prompt."""
    if not _has_text(lines):
        return []
    csv.field_size_limit(sys.maxsize)
    delimiters = "\t" + DELIMITERS if is_tsv else DELIMITERS
    if hint := SEPARATOR_LINE.fullmatch(lines[0].strip(" ")):
        lines, delimiters = lines[1:], hint[1]
    place, header, delimiter = _find_header(path, lines, delimiters)
    if len(header) == 1:
        delimiter = "\t" if is_tsv else _NO_DELIMITER
    names = _name_columns(path, header)
    warn_of_data(names)
    # In a table that was typed, a space may follow each comma, and a quote may follow that.
    is_spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    records = enumerate(_split(lines, delimiter, is_spaced), 1)
    if titles := sum(_has_text(cells) for _, cells in islice(records, place)):
        warnings.warn(f"{path}: rows above the column names are skipped: {titles}", stacklevel=2)
    _, header_cells = next(records)
    return [
        _row(number, names, cells)
        for number, cells in records
        if _has_text(cells) and cells != header_cells  # Files that were joined repeat it.
    ]


def read_cells(cells: dict[str, str]) -> dict[str, Any]:
    """Returns a row's prompt and options as a line of JSON has them, or raises `ValueError`."""
    fields: dict[str, Any] = {"prompt": cells["prompt"]}
    if not cells["prompt"].strip():
        raise ValueError("its prompt is empty")
    if "\0" in cells["prompt"]:
        raise ValueError("its prompt has a NUL character, as a damaged file does")
    given = ((name, text) for name, text in cells.items() if name in HONOURED and text.strip())
    return fields | {name: _read_option(name, text) for name, text in given}


def _find_header(path: Path, lines: list[str], delimiters: str) -> tuple[int, list[str], str]:
    """Returns the first row that names a prompt: its place from 0, its cells and its delimiter."""
    found = [
        (place, cells, delimiter)
        for delimiter in delimiters
        for place, cells in enumerate(islice(_split(lines, delimiter, False), _HEADER_ROWS))
        if cells and "prompt" in (_clean(cell).lower() for cell in cells)
    ]
    if not found:
        first = next(filter(str.strip, lines), "")
        raise ValueError(
            f'{path} is a table (CSV or TSV) with no "prompt" column: it starts with '
            f"{first[:80]!r}. Name that column, or pass --input-format text if each whole line "
            "is a prompt"
        )
    return min(found, key=lambda each: (each[0], -len(each[1])))


def _split(lines: list[str], delimiter: str, is_spaced: bool) -> Iterator[list[str] | None]:
    """Yields each record's cells, or `None` for a line with a stray quote, and goes on after it."""
    start = 0
    cells: list[str] | None
    while start < len(lines):
        rest = (lines[place] + "\n" for place in range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            cells, start = next(reader), start + reader.line_num
        except csv.Error:
            # Many programs quote nothing in TSV, so there such a quote is text.
            cells, start = lines[start].split("\t") if delimiter == "\t" else None, start + 1
        yield cells


def _has_text(cells: list[str] | None) -> bool:
    return cells is None or any(map(str.strip, cells))


def _clean(name: str) -> str:
    return name.strip().strip('"')


def _name_columns(path: Path, header: list[str]) -> list[str]:
    names, seen = [], Counter[str]()
    for name in map(_clean, header):
        name = name.lower() if name.lower() in ("prompt", "id") else name
        seen[name] += 1
        if seen[name] > 1 and name in ("prompt", *HONOURED):
            raise ValueError(f"{path} has two columns called {name!r}")
        names.append(f"{name} ({seen[name]})" if name and seen[name] > 1 else name)
    return names


def _row(number: int, names: list[str], cells: list[str] | None) -> Row:
    if cells is None:
        return Row(number, {}, "it has a quote that is not closed, or not doubled within a cell")
    padded = enumerate(zip(names, [*cells, *[""] * len(names)], strict=False), 1)
    named = {name or f"column {place}": text for place, (name, text) in padded if name or text}
    if not _has_text(cells[len(names) :]):
        return Row(number, named)
    cause = f"it has {len(cells)} cells under {len(names)} columns; put quotes around its text"
    return Row(number, named, cause)


def _read_option(name: str, cell: str) -> Any:
    text, kind = cell.strip(), _KINDS.get(name)
    if name in _TEXT_OPTIONS and not (name == "stop" and re.fullmatch(r'\[\s*".*"\s*\]', text)):
        return cell
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    # 1.000 and 1,000 may be one or a thousand, and 1.2E+15 has lost a seed's digits.
    if kind is int and (whole := re.fullmatch(r"([+-]?\d{1,30})([.,]00?)?", text)):
        return int(whole[1])
    if kind is bool and text in ("0", "1"):
        return text == "1"
    try:
        if kind is float:
            return float(text.replace(",", "."))
        if kind not in (int, bool):
            return json.loads(text)
    except (ValueError, RecursionError):
        pass
    forms: dict[Any, str] = {int: "plain digits", float: "a number", bool: "TRUE or FALSE"}
    raise ValueError(
        f"{name} is {text[:40]!r}, but it must be {forms.get(kind, 'JSON')}; "
        "rename the column if it is data"
    )
