"""Tells what kind of file the prompts came in, and refuses the kinds that are not read."""

import csv
import json
import re
from itertools import islice
from pathlib import Path
from typing import Any

from specstep.apps.files.table import DELIMITERS, SEPARATOR_LINE

FORMATS = ("auto", "jsonl", "batch", "csv", "tsv", "text")
"""The values of `--input-format`."""

BATCH_FIELDS = {"custom_id", "method", "url", "body"}
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_HEADER_LINES = 5
_COLUMN_NAME = re.compile(r"[\w#%/-]*( [\w#%/()-]+){0,2}|unnamed: \d+")
_USUAL_COLUMNS = {
    *("id", "idx", "index", "input", "instruction", "message", "messages", "prompt", "prompts"),
    *("query", "question", "text", "content", "context", "label", "sentence", "title", "body"),
    *("answer", "output", "response", "category", "task", "source", "description"),
}


def guess_format(path: Path, lines: list[str]) -> str:
    """Tells JSON, a table and text apart. A file that is none of them raises `ValueError`."""
    first_lines = list(islice(filter(None, map(str.strip, lines)), _HEADER_LINES))
    has_object = any(re.match(r'\[?\s*\{\s*("|$)', line) for line in first_lines[:2])
    if has_object or _is_array(first_lines) or path.suffix.lower() in _JSON_SUFFIXES:
        return "jsonl"
    kind = _TABLE_SUFFIXES.get(path.suffix.lower())
    if any("\0" in line for line in (first_lines[:1] if kind else lines)):
        raise ValueError(f"{path} is binary, not text; unpack it, or save it as CSV or JSON Lines")
    is_table = SEPARATOR_LINE.fullmatch(lines[0]) or _has_header(first_lines)
    return kind or ("csv" if is_table else "text")


def has_prompt(fields: dict[str, Any]) -> bool:
    """Says whether a line of JSON has a prompt of its own."""
    return "prompt" in fields or "messages" in fields


def is_batch_line(fields: dict[str, Any]) -> bool:
    """Says whether a line of JSON is meant to be in OpenAI's batch format."""
    return not has_prompt(fields) and len(BATCH_FIELDS & fields.keys()) > 1


def describe_json_error(error: json.JSONDecodeError) -> tuple[int, str]:
    """Returns the line of a fault, from 1, and its cause and column."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].strip()
    cause = error.msg.removesuffix(" at")
    if before.endswith(",") and after[:1] in ("]", "}"):
        error, cause = json.JSONDecodeError("", error.doc, len(before) - 1), "a trailing comma"
    elif cause == "Extra data":
        cause = "a trailing comma" if after == "," else "more follows the first value"
    return error.lineno, f"{cause} at column {error.colno}"


def _is_array(lines: list[str]) -> bool:
    """Tells an array of strings from prompts that merely start with a bracket."""
    opens_array = re.match(r'\[\s*"', "\n".join(lines))
    return bool(opens_array) and (lines[0][-1] in "[," or (lines[0][-1] == "]" and len(lines) == 1))


def _has_header(lines: list[str]) -> bool:
    """Looks for a row of column names, perhaps under a title."""
    if lines and lines[0].strip('"').lower() == "prompt":
        return True
    for delimiter in DELIMITERS:
        rows = [next(csv.reader([line[:1000].lower()], delimiter=delimiter)) for line in lines]
        for place, cells in enumerate(rows[:-1]):
            names = [cell.strip() for cell in cells]
            names_prompt = place == 0 and "prompt" in names
            if len(names) < 2 or not (names_prompt or all(map(_COLUMN_NAME.fullmatch, names))):
                continue
            # A sentence has a space after each comma, and so may a table that was typed.
            is_spaced = any(cell.startswith(" ") for cell in cells)
            has_words = any(" " in name for name in names)
            below = rows[place + 1 :]
            has_columns = any(len(row) > 1 for row in below) or lines[place + 1].startswith('"')
            words = re.split("[_,]", ",".join(names))
            if _USUAL_COLUMNS.intersection(words) and has_columns and not (is_spaced and has_words):
                return True
    return False
