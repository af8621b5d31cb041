"""A child process that is frozen while it is idle, and always ended."""

import contextlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from specstep.core.errors import SpecstepError

# A child that kept a launcher's variables would take itself for one of its ranks.
_LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
_LOG_LINES = 3


class Child:
    """Starts a command, with its output in a temporary log.

    It has a process group of its own. So Ctrl-C reaches only the parent, which then closes it, and
    the system hangs up on a frozen child whose parent has been killed.
    """

    def __init__(
        self, name: str, command: Sequence[str], threads: int, pass_fds: Sequence[int] = ()
    ) -> None:
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_PREFIXES)}
        self._name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  It lives until `close`.
        self._process = psutil.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=environment | {"OMP_NUM_THREADS": str(threads)},
            pass_fds=pass_fds,
            process_group=0,
        )

    @property
    def has_ended(self) -> bool:
        """Whether the process has exited."""
        return self._process.poll() is not None

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Lets it run, and then freezes it, so that no spinning thread slows another engine."""
        self._signal("resume")
        try:
            yield
        finally:
            self._signal("suspend")

    def peak_bytes(self) -> int:
        """Sums the peak resident memory of it and its own children; off Linux, the present one."""
        total = 0
        for process in self._family():
            with contextlib.suppress(OSError, psutil.Error):
                status = Path(f"/proc/{process.pid}/status")
                peak = status.exists() and re.search(r"VmHWM:\s*(\d+)", status.read_text())
                total += 1024 * int(peak[1]) if peak else process.memory_info().rss
        return total

    def failure(self, what: str) -> SpecstepError:
        """Returns an error that quotes the end of the log."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()[-_LOG_LINES:]
        cause = " | ".join(lines) or "it wrote nothing, so it may have run out of memory"
        return SpecstepError(f"{self._name} {what}: {cause}")

    def close(self) -> None:
        """Ends it and its own children."""
        self._signal("kill")
        self._process.wait()
        self._log.close()

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def _signal(self, action: str) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()
