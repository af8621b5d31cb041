"""A child process that is frozen while it is idle, and always ended."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from specstep.core.errors import SpecstepError

HOST = "127.0.0.1"

_START_SECONDS = 600
# A child that kept a launcher's variables would take itself for one of its ranks.
_LAUNCHER_PREFIXES = ("OMPI_", "PMI_", "PMIX_", "TORCHELASTIC_")
_LOG_LINES = 3


class Child:
    """Starts a command, with its output in a temporary log.

    It has a process group of its own. So Ctrl-C reaches only the parent, which then closes it, and
    the system hangs up on a frozen child whose parent has been killed. `None` in
    `environment` removes a variable.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        threads: int,
        pass_fds: Sequence[int] = (),
        environment: Mapping[str, str | None] | None = None,
    ) -> None:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_PREFIXES)}
        variables = {**inherited, "OMP_NUM_THREADS": str(threads), **(environment or {})}
        self._name = name
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115  It lives until `close`.
        self.process = psutil.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env={name: value for name, value in variables.items() if value is not None},
            pass_fds=pass_fds,
            process_group=0,
        )

    @property
    def log(self) -> str:
        """All that it has written."""
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, sign_of_life: Callable[[], Any]) -> Any:
        """Returns the first true result. If none comes, it ends the process and raises."""
        deadline = time.monotonic() + _START_SECONDS
        try:
            while not (result := sign_of_life()):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise self.failure("did not start")
                time.sleep(0.05)
        except BaseException:
            self.close()
            raise
        return result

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
        lines = self.log.strip().splitlines()[-_LOG_LINES:]
        cause = " | ".join(lines) or "it wrote nothing, so it may have run out of memory"
        return SpecstepError(f"{self._name} {what}: {cause}")

    def close(self) -> None:
        """Ends it and its own children."""
        self._signal("kill")
        self.process.wait()
        self._log.close()

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def _signal(self, action: str) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()
