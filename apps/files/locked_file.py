"""A file that one run holds alone, and that a crash or a full disk leaves whole."""

import io
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor


class LockedFile:
    """Opens or creates a file, without changing it. Every `OSError` names the file.

    Args:
        path: The file, or a link to it. A device or a pipe counts as empty, and is only written.

    Raises:
        ValueError: Another run holds it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._is_new = not path.exists()
        self._file = path.open("ab", buffering=0)
        self._real_path = path.resolve()
        self._is_regular = stat.S_ISREG(self._stat().st_mode)
        try:
            with self._naming_errors():
                if self._is_regular and not self._lock():
                    raise ValueError(f"{path} is being written by another run")
        except BaseException:
            self._file.close()
            raise

    @property
    def size(self) -> int:
        """The bytes that it holds."""
        return self._stat().st_size if self._is_regular else 0

    def read(self) -> bytes:
        """Returns its content."""
        return self.path.read_bytes() if self.size else b""

    def append(self, data: bytes) -> None:
        """Adds all of `data`, or none of it."""
        size = self.size
        with self._naming_errors():
            try:
                _write(self._file, data)
            except BaseException:
                with suppress(OSError):
                    self._file.truncate(size)
                raise

    def replace(self, content: bytes) -> None:
        """Changes the content in one move. To cut it short takes no room on the disk."""
        with self._naming_errors():
            if not self._is_regular:
                _write(self._file, content)
                return
            old = self.read()
            self._remove_copies(old)
            if old.startswith(content):
                self._file.truncate(len(content))
                os.fsync(self._file.fileno())
            else:
                self._swap_in(content)
        self._is_new = False

    def close(self) -> None:
        """Waits for the disk, and unlocks the file. A new one that was never used is removed."""
        with self._naming_errors(), self._file:
            if self._is_new and not self.size:
                self._real_path.unlink(missing_ok=True)
            elif self._is_regular:
                os.fsync(self._file.fileno())

    def _stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def _lock(self) -> bool:
        """Locks the file itself, so that no lock file is left and every link to it is covered."""
        is_held = lock_descriptor(self._file.fileno(), blocking=False)
        # The holder may have swapped in a new file, and then let go of the one that we opened.
        return is_held and os.path.samestat(self._stat(), self.path.stat())

    def _swap_in(self, content: bytes) -> None:
        """Writes a copy, which at no moment has more readers than the file."""
        scratch = self._real_path.with_name(f".{self._real_path.name}.partial")
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL
        new = io.FileIO(os.open(scratch, flags, 0o600), "a")
        try:
            lock_descriptor(new.fileno())
            self._copy_rights(scratch)
            _write(new, content)
            os.fsync(new.fileno())
            scratch.replace(self._real_path)
        except BaseException:
            new.close()
            scratch.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = new

    def _copy_rights(self, copy: Path) -> None:
        old = self._stat()
        # If the group cannot be kept, or the disk knows no modes, the copy stays the owner's alone.
        with suppress(OSError):
            os.chown(copy, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            shutil.copystat(self._real_path, copy)

    def _remove_copies(self, content: bytes) -> None:
        """Removes the hidden copies that killed runs left, if they hold nothing of their own."""
        name = re.escape(self._real_path.name)
        with suppress(OSError):
            for path in self._real_path.parent.iterdir():
                if re.fullmatch(rf"\.{name}(\.\d+)?\.partial", path.name):
                    path.unlink()
                elif re.fullmatch(rf"\.{name}\.\d+", path.name):
                    *lines, torn = path.read_bytes().split(b"\n")
                    if set(lines) <= set(content.split(b"\n")) and torn in content:
                        path.unlink()

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error


def _write(file: io.FileIO, data: bytes) -> None:
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[file.write(unwritten) :]
