"""Reads a file of prompts: JSON Lines, one JSON array, or one prompt a line."""

import hashlib
import json
import math
import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specstep.apps.files import input_format as formats
from specstep.apps.files.line_options import find_misspelling, is_option
from specstep.core.validation import check_choice

_OWN_FIELDS = {"id", "prompt", "messages"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UNICODE = "it is not valid UTF-8; name the file's encoding with --encoding"
_TOO_MUCH = "its JSON is nested too deeply or has too long a number"
# An array of objects or strings, or an object that is laid out over several lines.
_DOCUMENT_START = re.compile(r'\s*(\[\s*[{"\]]|\{[ \t]*\n\s*")')


@dataclass(frozen=True)
class InputLine:
    """One line that is not blank.

    Attributes:
        number: Its place in the file, from 1.
        key: Stands for its content, and so survives lines being added or moved around it.
        fields: What it holds; empty if it cannot be read.
        error: Why it cannot be used.
        is_text: Whether the whole line is the prompt.
    """

    number: int
    key: str
    fields: dict[str, Any]
    error: str | None = None
    is_text: bool = False

    @property
    def id(self) -> Any:
        """The line's own id, or else its number."""
        return self.fields.get("id", self.number)

    @property
    def options(self) -> dict[str, Any]:
        """The fields that ask something of the answer."""
        given = ((name, value) for name, value in self.fields.items() if value is not None)
        return {name: value for name, value in given if is_option(name, value)}

    @property
    def metadata(self) -> dict[str, Any]:
        """The fields that mean nothing here, and are copied to the result."""
        others = ((name, value) for name, value in self.fields.items() if name not in _OWN_FIELDS)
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
        input_format: `"jsonl"`, `"text"`, or `"auto"` to go by the suffix and the first lines.
        encoding: UTF-8, -16 and -32 are recognised without it.
        data: The file's content, if it has been read.

    Raises:
        ValueError: The file as a whole cannot be read as prompts.
    """
    check_choice("--input-format", input_format, ("auto", "jsonl", "text"))
    data = read_source(path) if data is None else data
    try:
        text = data.decode(encoding or json.detect_encoding(data), "surrogateescape")
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as text: {error}") from None
    # Files that were joined end to end have a byte-order mark on later lines too.
    lines = [line.lstrip("\ufeff") for line in re.split("\r\n|\r|\n", text)]
    is_json = formats.is_json(path, lines) if input_format == "auto" else input_format == "jsonl"
    if is_json:
        lines = _split_document(path, lines)
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise ValueError(f"{path} has no prompts")

    seen: Counter[str] = Counter()
    result = []
    for number, line in numbered:
        digest = hashlib.sha256(line.strip().encode(errors="backslashreplace")).hexdigest()[:16]
        seen[digest] += 1
        key = f"{digest}-{seen[digest]}"
        result.append(InputLine(number, key, *_parse(line, is_json), is_text=not is_json))
    return result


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


def _parse(line: str, is_json: bool) -> tuple[dict[str, Any], str | None]:
    if _UNDECODED.search(line):
        return {}, _NOT_UNICODE
    if not is_json:
        return {"prompt": line}, None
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
    return fields, find_misspelling(fields) or _check_source(fields)


def _parse_float(text: str) -> float | str:
    """Keeps a number too large for a float as text, since JSON could not hold its infinity."""
    return value if math.isfinite(value := float(text)) else text


def _check_source(fields: dict[str, Any]) -> str | None:
    if (fields.get("prompt") is None) != (fields.get("messages") is None):
        return None
    if {"custom_id", "body"} <= fields.keys():
        return "OpenAI's batch format is not supported; write the body's fields on the line itself"
    return 'it must have either "prompt" or "messages"'
