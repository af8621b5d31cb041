"""Reads a file of prompts: JSON Lines or one array, an OpenAI batch, a table, or plain lines."""

import hashlib
import json
import math
import re
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specstep.apps.files import input_format as formats
from specstep.apps.files.line_options import find_misspelling, is_option, look_alikes, warn_of_data
from specstep.apps.files.table import Row, read_cells, read_table
from specstep.core.validation import check_choice

_OWN_FIELDS = {"id", "prompt", "messages"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UNICODE = "it is not valid UTF-8; name the file's encoding, as in --encoding cp1252"
# Far below Python's limit, so that what has been read can also be written.
_MAX_DEPTH = 100
_TOO_MUCH = "its JSON is nested too deeply or has too long a number"
# An array of objects or strings, or an object that is laid out over several lines.
_DOCUMENT_START = re.compile(r'\s*(\[\s*[{"\]]|\{[ \t]*\n\s*")')


@dataclass(frozen=True)
class InputLine:
    """One line, or one row of a table, that is not blank.

    Attributes:
        number: Its place in the file, from 1.
        key: Stands for its content, and so survives lines being added or moved around it.
        fields: What it holds; empty if it cannot be read.
        error: Why it cannot be used.
        is_text: Whether the prompt is a whole line or cell, and so may have stray spaces.
        is_batch: Whether the file is in OpenAI's batch format.
        cells: In a table, the text under each column's name.
    """

    number: int
    key: str
    fields: dict[str, Any]
    error: str | None = None
    is_text: bool = False
    is_batch: bool = False
    cells: dict[str, str] | None = None

    @property
    def id(self) -> Any:
        """The line's own id, or else its number. In a batch file, that of its result."""
        if self.is_batch:
            return f"batch_req_{self.key}"
        return self.fields.get("id", self.number)

    @property
    def options(self) -> dict[str, Any]:
        """The fields that ask something of the answer."""
        given = ((name, value) for name, value in self.fields.items() if value is not None)
        return {name: value for name, value in given if is_option(name, value)}

    @property
    def metadata(self) -> dict[str, Any]:
        """What is copied to the result: the fields that mean nothing here, or the other columns."""
        if self.cells is not None:
            return {name: text for name, text in self.cells.items() if name not in ("id", "prompt")}
        own = formats.BATCH_FIELDS if self.is_batch else _OWN_FIELDS
        others = ((name, value) for name, value in self.fields.items() if name not in own)
        return {name: value for name, value in others if not is_option(name, value)}

    @property
    def message(self) -> Any:
        """The prompt as a user's message, to which the spaces around a line do not belong."""
        return self.fields["prompt"].strip() if self.is_text else self.fields.get("prompt")


def read_source(path: Path) -> bytes:
    """Reads a file, or standard input for `-`."""
    return sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()


def read_input(
    path: Path, input_format: str = "auto", encoding: str | None = None, data: bytes | None = None
) -> list[InputLine]:
    """Reads every line. A bad one comes back with its error, and spoils no other.

    Args:
        path: The file, or `-` for standard input.
        input_format: One of `FORMATS`; `"auto"` goes by the suffix and the first lines.
        encoding: UTF-8, -16 and -32 are recognised without it.
        data: The file's content, if it has been read.

    Raises:
        ValueError: The file as a whole cannot be read as prompts.
    """
    check_choice("--input-format", input_format, formats.FORMATS)
    data = read_source(path) if data is None else data
    try:
        text = data.decode(encoding or json.detect_encoding(data), "surrogateescape")
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as text: {error}") from None
    # Files that were joined end to end have a byte-order mark on later lines too.
    lines = [line.lstrip("\ufeff") for line in re.split("\r\n|\r|\n", text)]
    kind = formats.guess_format(path, lines) if input_format == "auto" else input_format
    if kind in ("csv", "tsv"):
        result = list(map(_from_row, read_table(path, lines, is_tsv=kind == "tsv")))
    elif kind == "text":
        result = [_from_text(number, line) for number, line in _numbered(lines)]
    else:
        numbered = _numbered(_split_document(path, lines))
        result = _from_json(numbered, is_batch=kind == "batch")
    if not result:
        raise ValueError(f"{path} has no prompts")
    seen: Counter[str] = Counter()
    for place, line in enumerate(result):
        seen[line.key] += 1
        result[place] = replace(line, key=f"{line.key}-{seen[line.key]}")
    return result


def content_of(key: str) -> str:
    """Returns the part of a key that lines share if they differ at most in the spaces around."""
    return key.rpartition("-")[0]


def _digest(text: str) -> str:
    return hashlib.sha256(text.strip().encode(errors="backslashreplace")).hexdigest()[:16]


def _numbered(lines: list[str]) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(lines, 1) if line.strip()]


def _from_text(number: int, text: str) -> InputLine:
    if _UNDECODED.search(text):
        return InputLine(number, _digest(text), {}, _NOT_UNICODE, is_text=True)
    return InputLine(number, _digest(text), {"prompt": text}, is_text=True)


def _from_row(row: Row) -> InputLine:
    """The key survives saving the table again, with other delimiters, quotes or column order."""
    cells, fields, error = row.cells, {}, row.error
    filled = json.dumps({name: text for name, text in cells.items() if text}, sort_keys=True)
    if any(map(_UNDECODED.search, [*cells, *cells.values()])):
        cells, error = {}, _NOT_UNICODE
    try:
        fields = {} if error else read_cells(cells)
    except ValueError as cause:
        error = str(cause)
    if own_id := cells.get("id", "").strip():
        fields["id"] = own_id
    return InputLine(row.number, _digest(filled), fields, error, is_text=True, cells=cells)


def _from_json(numbered: list[tuple[int, str]], is_batch: bool) -> list[InputLine]:
    """A file is a batch file if more of its lines are in that format than have a prompt."""
    lines = [InputLine(number, _digest(text), *_parse(text)) for number, text in numbered]
    votes = sum(formats.is_batch_line(e.fields) - formats.has_prompt(e.fields) for e in lines)
    if is_batch or votes > 0:
        first_lines: dict[str, int] = {}
        return [_as_batch_line(line, first_lines) for line in lines]
    warn_of_data(look_alikes({name for line in lines for name in line.fields}))
    return [replace(line, error=line.error or _check_fields(line.fields)) for line in lines]


def _as_batch_line(line: InputLine, first_lines: dict[str, int]) -> InputLine:
    if line.error:
        return replace(line, is_batch=True)
    fields, error = line.fields, None
    custom_id = fields.get("custom_id")
    if not (isinstance(custom_id, str) and custom_id):
        error = 'it must have a "custom_id" that is a string'
    elif (first := first_lines.setdefault(custom_id, line.number)) != line.number:
        error = f"line {first} has the same custom_id"
    elif str(fields.get("method", "POST")).upper() != "POST":
        error = 'its "method" must be "POST"'
    elif not isinstance(fields.get("url"), str):
        error = 'it must have a "url", such as "/v1/chat/completions"'
    elif not isinstance(fields.get("body"), dict):
        error = 'it must have a "body" that is a JSON object'
    elif line.options:
        error = f'{min(line.options)!r} belongs in its "body"'
    # Not of the text, so that it survives another program's way of writing the same JSON.
    key = _digest(json.dumps(sorted(fields.items())))
    return InputLine(line.number, key, fields, error, is_batch=True)


def _split_document(path: Path, lines: list[str]) -> list[str]:
    """Writes a file that is one JSON array, or one object, as a line for each item."""
    text = "\n".join(lines)
    try:
        document = json.loads(text, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        read, unread = text[: error.pos].strip(), text[error.pos :].lstrip()
        is_first_of_many = error.msg == "Extra data" and "\n" not in read and unread[0] in '{["'
        if is_first_of_many or not _DOCUMENT_START.match(text):
            return lines
        number, cause = formats.describe_json_error(error)
        raise ValueError(f"{path} is not valid JSON: line {number}: {cause}") from None
    except (ValueError, RecursionError):
        if _DOCUMENT_START.match(text):
            raise ValueError(f"{path} cannot be read: {_TOO_MUCH}") from None
        return lines
    items = document if isinstance(document, list) else [document]
    return [json.dumps(item, ensure_ascii=False) for item in items]


def _parse(line: str) -> tuple[dict[str, Any], str | None]:
    if _UNDECODED.search(line):
        return {}, _NOT_UNICODE
    try:
        fields = json.loads(line.strip(), parse_constant=lambda _: None, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        return {}, f"it is not valid JSON: {formats.describe_json_error(error)[1]}"
    except (ValueError, RecursionError):
        return {}, _TOO_MUCH
    if isinstance(fields, str):
        return {"prompt": fields}, None
    if not isinstance(fields, dict):
        return {}, "it must be a JSON object"
    return ({}, _TOO_MUCH) if _is_too_deep(fields) else (fields, None)


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(_MAX_DEPTH):
        contents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in contents for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def _parse_float(text: str) -> float | str:
    """Keeps a number too large for a float as text, since JSON could not hold its infinity."""
    return value if math.isfinite(value := float(text)) else text


def _check_fields(fields: dict[str, Any]) -> str | None:
    if slip := find_misspelling(fields):
        return slip
    if (fields.get("prompt") is None) != (fields.get("messages") is None):
        return None
    if formats.is_batch_line(fields):
        return "it is in OpenAI's batch format, and most lines are not; give it a file of its own"
    return 'it must have either "prompt" or "messages"'
