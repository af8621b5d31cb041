"""A file of results that survives being killed."""

import codecs
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from specstep.apps.files.input_file import InputLine, content_of
from specstep.apps.files.locked_file import LockedFile
from specstep.apps.terminal import json_line

FORMAT_VERSION = 1
_RECORD_START = b'{"version": 1, "id":'
_LOST_BLOCK = bytes(64)
# No record has these: control characters, and the stand-ins for bytes that are not UTF-8.
_BINARY = re.compile("[\x00-\x08\x0e-\x1f\udc80-\udcff]")


class OutputFile:
    """JSON Lines, one whole record at a time. It is locked while it is open.

    Nothing that is in the file changes before `start`, so a run that fails to load loses nothing.

    Args:
        path: The file.
        lines: The input.
        resume: Keeps the results that the file has; failed lines run again.
        overwrite: Replaces them.

    Attributes:
        done: After `start`, the keys of the lines that have a result already.
    """

    def __init__(
        self, path: Path, lines: Sequence[InputLine], *, resume: bool, overwrite: bool
    ) -> None:
        self._path = path
        self._lines = {line.key: line for line in lines}
        self._unanswered = Counter(map(content_of, self._lines))
        self.done: set[str] = set()
        self._file = LockedFile(path)
        self._kept: dict[str, bytes] = {}
        try:
            if resume:
                self._read_results()
            elif self._file.size and not overwrite:
                raise ValueError(f"{path} exists; add --resume to go on with it, or --overwrite")
        except BaseException:
            self._file.close()
            raise

    def start(self, find_change: Callable[[InputLine, Any], str | None]) -> int:
        """Leaves only the results to keep, under their lines' present numbers.

        Args:
            find_change: Given a line and its result's settings, says how this run's differ.

        Returns:
            How many of those results have no record of their settings.

        Raises:
            ValueError: A result was made with other settings. The file is unchanged.
        """
        settings = {key: json.loads(text).get("settings") for key, text in self._kept.items()}
        lines, texts = self._match(settings, find_change), []
        for key, text in self._kept.items():
            record, line = json.loads(text), lines[key]
            if (record.get("line"), key) != (line.number, line.key):
                moved = {"id": line.id, "line": line.number, "key": line.key}
                text = json_line(record | moved)[:-1].encode()
            texts.append(text + b"\n")
        self._file.replace(b"".join(texts))
        self._kept.clear()
        self.done = {line.key for line in lines.values()}
        return list(settings.values()).count(None)

    def append(self, key: str, record: dict[str, Any]) -> None:
        """Adds a result, with the format's version and its input line's key."""
        self._file.append(json_line({"version": FORMAT_VERSION, **record, "key": key}).encode())

    def close(self) -> None:
        """Closes and unlocks the file."""
        self._file.close()

    def _match(
        self, settings: dict[str, Any], find_change: Callable[[InputLine, Any], str | None]
    ) -> dict[str, InputLine]:
        """Finds each result's line, by the result's key.

        Lines that differ only in their indent are told apart by their order, which an edit may
        have changed. So a result that does not fit its key's line may take another of them.
        """

        def change(key: str, line: InputLine) -> str | None:
            return None if settings[key] is None else find_change(line, settings[key])

        matched, free = {}, defaultdict[str, list[InputLine]](list)
        for key, line in self._lines.items():
            if key in settings and not change(key, line):
                matched[key] = line
            else:
                free[content_of(key)].append(line)
        for key in [key for key in settings if key not in matched]:
            alike = free[content_of(key)]
            fitting = next((line for line in alike if not change(key, line)), None)
            if fitting is None:
                line = self._lines.get(key, alike[0])
                raise ValueError(
                    f"cannot resume {self._path}: input line {line.number} was answered with other "
                    f"settings: {change(key, line)}. Go back to them, or name another --output"
                )
            alike.remove(fitting)
            matched[key] = fitting
        return matched

    def _read_results(self) -> None:
        strays, has_records = [], False
        pieces = _split(self._file.read().removeprefix(codecs.BOM_UTF8))
        for is_stray, group in groupby(pieces, lambda piece: piece[2] is None):
            if is_stray:
                strays.append([(number, text) for number, text, _ in group])
                continue
            has_records = True
            for number, text, record in group:
                self._keep(number, text, record)
        for stretch in strays:
            if not _is_damage([text for _, text in stretch], has_records):
                raise self._refusal(stretch[0][0], "is not a result that specstep wrote")

    def _keep(self, number: int, text: bytes, record: Any) -> None:
        if (version := record["version"]) != FORMAT_VERSION:
            raise self._refusal(number, f"has version {version!r}, which needs a newer specstep")
        if record.get("error") is not None:
            return
        key = record["key"]
        self._unanswered[content_of(key)] -= key not in self._kept
        if self._unanswered[content_of(key)] < 0:
            name = f", with custom_id {record['custom_id']!r}" if "custom_id" in record else ""
            raise self._refusal(
                number,
                f"answers a line that the input no longer has (line {record.get('line')} at the "
                f"time{name}); restore that line, or delete this result",
            )
        self._kept[key] = text

    def _refusal(self, number: int, cause: str) -> ValueError:
        return ValueError(f"cannot resume {self._path}: its line {number} {cause}")


def _split(content: bytes) -> Iterator[tuple[int, bytes, dict[str, Any] | None]]:
    """Yields each line's number, text and record. A block of NULs also parts lines."""
    for number, line in enumerate(content.splitlines(), 1):
        for text in filter(bytes.strip, re.split(b"(\0+)", line)):
            record = _parse(text)
            is_record = isinstance(record, dict) and isinstance(record.get("key"), str)
            yield number, text, record if is_record and "version" in record else None


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.decode())
    except (ValueError, RecursionError):
        return None


def _is_binary(text: bytes) -> bool:
    return bool(_BINARY.search(text.decode(errors="surrogateescape")))


def _is_damage(texts: list[bytes], has_records: bool) -> bool:
    """Tells what a crash leaves between records from lines that someone may want to keep."""
    if has_records and any(map(_is_binary, texts)):
        return True
    for before, text in zip([b"", *texts], texts, strict=False):
        is_start = _RECORD_START.startswith(text[: len(_RECORD_START)]) and _parse(text) is None
        is_end = before.startswith(b"\0") and re.search(rb'-\d+"\}$', text)
        is_middle = before.startswith(_LOST_BLOCK) and not _is_binary(text[3:-3])  # Cut anywhere.
        if not (is_start or is_end or is_middle or text.startswith(b"\0")):
            return False
    return True
