"""The file of results, which is saved after every measurement."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specstep.apps.bench.figures import Record
from specstep.apps.files.locked_file import LockedFile

VERSION = 1


class Results:
    """Measurements, each known by its labels. Their file is locked until `close`.

    Args:
        path: Where they are saved, if anywhere.
        settings: Plain data that a resumed file must have been written with.
        resume: Takes up an existing file.
        overwrite: Replaces one.

    Attributes:
        records: Each has its labels, `"suite"` among them, and a `"value"`.
        summary: The tables, as the file will hold them.

    Raises:
        ValueError: The file exists and can be neither resumed nor replaced.
    """

    def __init__(
        self, path: Path | None, settings: Any, *, resume: bool = False, overwrite: bool = False
    ) -> None:
        self._file: LockedFile | None = None
        self._settings = json.loads(json.dumps(settings))
        self.records: list[Record] = []
        self.summary: dict[str, Any] = {}
        if path is None:
            return
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"{path} cannot be written: it must be a file in an existing folder")
        self._file = LockedFile(path)
        try:
            if self._file.size and resume:
                self.records = self._read(path)
            elif self._file.size and not overwrite:
                raise ValueError(f"{path} exists; pass --resume to go on with it, or --overwrite")
        except BaseException:
            self.close()
            raise

    def select(self, **labels: Any) -> list[Record]:
        """Lists the records that have these labels."""
        return [record for record in self.records if labels.items() <= record.items()]

    def once(self, labels: Record, measure: Callable[[], Any]) -> Any:
        """Returns the value under these labels, which is measured and saved if it is missing."""
        found = self.select(**labels)
        return found[0]["value"] if found else self.add(labels, measure())

    def add(self, labels: Record, value: Any) -> Any:
        """Saves a value, and returns it as the file has it."""
        value = json.loads(json.dumps(value))
        self.records.append(labels | {"value": value})
        self.save()
        return value

    def save(self) -> None:
        """Replaces the file in one move, so that an interrupted run leaves a whole one."""
        content = {"version": VERSION, "settings": self._settings, "summary": self.summary}
        if self._file:
            text = json.dumps(content | {"records": self.records}, indent=1)
            self._file.replace(f"{text}\n".encode())

    def close(self) -> None:
        """Unlocks the file."""
        if self._file:
            self._file.close()

    def _read(self, path: Path) -> list[Record]:
        try:
            content = json.loads(path.read_bytes())
            if (version := content["version"]) == VERSION:
                records = [record | {"value": record["value"]} for record in content["records"]]
                change = first_change(dict(content["settings"]), self._settings)
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a file of benchmark results") from None
        if version != VERSION:
            raise ValueError(f"{path} has version {version!r}; this specstep reads {VERSION}")
        if change:
            raise ValueError(f"{path} is from other settings: {change}")
        return records


def first_change(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """Words the first difference between saved settings and present ones, if there is any."""
    for name in sorted(old.keys() | new.keys()):
        before, now = old.get(name), new.get(name)
        if before != now:
            if isinstance(before, dict) and isinstance(now, dict):
                return first_change(before, now)
            return f"{name} was {before!r} and is now {now!r}"
    return None
