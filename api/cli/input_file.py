"""Reads a file of prompts: JSON Lines, or one prompt a line."""

import difflib
import hashlib
import json
import math
import re
import sys
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from specstep.cli.records import OPTION_NAMES
from specstep.core.validation import check_choice

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OWN_FIELDS = {"id", "prompt", "messages"}
# Usual columns of a data set, which only look like `min_tokens`.
_TOKEN_COUNTS = {"n_tokens", "num_tokens"}
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class InputLine:
    """One line that is not blank.

    Attributes:
        number: Its place in the file, from 1.
        key: Stands for its content, and so survives lines being added or moved around it.
        fields: What it holds; empty if it cannot be read.
        error: Why it cannot be used.
    """

    number: int
    key: str
    fields: dict[str, Any]
    error: str | None = None

    @property
    def id(self) -> Any:
        """The line's own id, or else its number."""
        return self.fields.get("id", self.number)

    @property
    def options(self) -> dict[str, Any]:
        """The fields that are sampling options."""
        return {name: value for name, value in self.fields.items() if name in OPTION_NAMES}

    @property
    def metadata(self) -> dict[str, Any]:
        """The fields that mean nothing here, and are copied to the result."""
        known = OPTION_NAMES | _OWN_FIELDS
        return {name: value for name, value in self.fields.items() if name not in known}


def read_input(
    path: Path, input_format: str = "auto", encoding: str | None = None
) -> list[InputLine]:
    """Reads every line. A bad one comes back with its error, and spoils no other.

    Args:
        path: The file, or `-` for standard input.
        input_format: `"jsonl"`, `"text"`, or `"auto"` to go by the suffix and the first lines.
        encoding: UTF-8, -16 and -32 are recognised without it.
    """
    check_choice("--input-format", input_format, ("auto", "jsonl", "text"))
    data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data), "surrogateescape")
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as text: {error}") from None
    # Files that were joined end to end have a byte-order mark on later lines too.
    lines = [line.lstrip("\ufeff").strip() for line in re.split("\r\n|\r|\n", text)]
    is_json = input_format == "jsonl"
    if input_format == "auto":
        first_lines = islice(filter(None, lines), 2)
        has_object = any(re.match(r'\[?\s*\{\s*("|$)', line) for line in first_lines)
        is_json = has_object or path.suffix.lower() in _JSON_SUFFIXES
    if is_json:
        lines = _as_document(text) or lines
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not numbered:
        raise ValueError(f"{path} has no prompts")

    seen: Counter[str] = Counter()
    result = []
    for number, line in numbered:
        digest = hashlib.sha256(line.encode(errors="backslashreplace")).hexdigest()[:16]
        seen[digest] += 1
        result.append(InputLine(number, f"{digest}-{seen[digest]}", *_parse(line, is_json)))
    return result


def _as_document(text: str) -> list[str]:
    """Writes a file that is one JSON array, or one object, as a line for each item."""
    try:
        document = json.loads(text.lstrip("\ufeff"), parse_float=_parse_float)
    except (ValueError, RecursionError):
        return []
    items = document if isinstance(document, list) else [document]
    return [json.dumps(item, ensure_ascii=False) for item in items]


def _parse(line: str, is_json: bool) -> tuple[dict[str, Any], str | None]:
    if _UNDECODED.search(line):
        return {}, "it is not valid UTF-8; name the file's encoding with --encoding"
    if not is_json:
        return {"prompt": line}, None
    try:
        fields = json.loads(line, parse_constant=lambda _: None, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        return {}, f"it is not valid JSON: {error.msg} at column {error.colno}"
    except (ValueError, RecursionError):
        return {}, "its JSON is nested too deeply or has too long a number"
    if isinstance(fields, str):
        return {"prompt": fields}, None
    if not isinstance(fields, dict):
        return {}, "it must be a JSON object"
    return fields, _check_names(fields)


def _parse_float(text: str) -> float | str:
    """Keeps a number too large for a float as text, since JSON could not hold its infinity."""
    return value if math.isfinite(value := float(text)) else text


def _check_names(fields: dict[str, Any]) -> str | None:
    sources = {"prompt", "messages"}
    absent = (OPTION_NAMES if sources & fields.keys() else OPTION_NAMES | sources) - fields.keys()
    for name in sorted(fields.keys() - OPTION_NAMES - sources - _TOKEN_COUNTS):
        # Any other field is the user's own, but a misspelt option must not be ignored in silence.
        if close := difflib.get_close_matches(name.strip().lower()[:100], absent, 1, 0.8):
            return f"the field {name!r} is not known; did you mean {close[0]!r}?"
    if (fields.get("prompt") is None) == (fields.get("messages") is None):
        return 'it must have either "prompt" or "messages"'
    return None
