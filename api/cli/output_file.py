"""A file of results that survives being killed."""

import fcntl
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO

from specstep.cli.terminal import json_line

FORMAT_VERSION = 1
_RECORD_START = b'{"version":'


class OutputFile:
    """JSON Lines, one whole record at a time. It is locked while it is open.

    Nothing that is in the file changes before `start`, so a run that fails to load loses nothing.

    Args:
        path: The file.
        keys: The keys of the input's lines.
        resume: Keeps the results that the file has; failed lines run again.
        overwrite: Replaces them.

    Attributes:
        done: The keys of the lines that have a result already.
    """

    def __init__(self, path: Path, keys: Collection[str], *, resume: bool, overwrite: bool) -> None:
        self._path = path
        self._file = _open_locked(path)
        self._kept: dict[str, bytes] = {}
        try:
            self._is_used = path.is_file() and path.stat().st_size > 0
            if self._is_used and resume:
                self._read_results(keys)
            elif self._is_used and not overwrite:
                raise ValueError(f"{path} exists; add --resume to go on with it, or --overwrite")
        except BaseException:
            self._file.close()
            raise
        self.done = set(self._kept)

    def start(self) -> None:
        """Swaps in a file that has only the results to keep."""
        if not self._is_used:
            return
        path = self._path.resolve()
        scratch = path.with_name(f".{path.name}.{os.getpid()}")
        old, self._file = self._file, _open_locked(scratch)
        with old:
            self._file.writelines(self._kept.values())
            self._file.flush()
            os.fsync(self._file.fileno())
            shutil.copymode(path, scratch)
            scratch.replace(path)
        self._kept.clear()

    def append(self, key: str, record: dict[str, Any]) -> None:
        """Adds a result, with the format's version and its input line's key."""
        self._file.write(json_line({"version": FORMAT_VERSION, **record, "key": key}).encode())
        self._file.flush()

    def close(self) -> None:
        """Closes and unlocks the file."""
        self._file.close()

    def _read_results(self, keys: Collection[str]) -> None:
        lines = self._path.read_bytes().removeprefix(b"\xef\xbb\xbf").splitlines()
        for number, line in enumerate(lines, 1):
            where = f"cannot resume {self._path}: its line {number}"
            try:
                record = json.loads(line)
                version, key, has_failed = record["version"], record["key"], "error" in record
            except (ValueError, TypeError, KeyError):
                is_torn = number == len(lines) and _RECORD_START.startswith(line[:11])
                if is_torn or not line.strip():
                    continue
                raise ValueError(f"{where} is not a result that specstep wrote") from None
            if version != FORMAT_VERSION:
                raise ValueError(f"{where} has version {version!r}, which needs a newer specstep")
            if not has_failed:
                if key not in keys:
                    raise ValueError(f"{where} answers a line that the input no longer has")
                self._kept[key] = line + b"\n"


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("ab")
    try:
        if path.is_file():
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"{path} is being written by another run") from None
    return file
