"""A `specstep serve` of our own on loopback, and a small client for it."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any, Self

import psutil

from specstep.apps.server import KEY_VARIABLE
from specstep.core.errors import SpecstepError

HOST = "127.0.0.1"

_START_SECONDS = 600
_REPLY_SECONDS = 120
_BUSY_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


class ServerProcess:
    """Starts the server on a free port. Entering it waits until it serves, and leaving ends it.

    Args:
        flags: Those of `specstep serve`.
        command: What stands for `specstep`.
        environment: Variables to add.

    Attributes:
        headers: Sent with each request.
    """

    def __init__(
        self,
        *flags: object,
        command: Sequence[str] = (sys.executable, "-m", "specstep"),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        variables = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
        variables |= environment or {}
        key = variables.get(KEY_VARIABLE)
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.port = 0
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115  It lives as long as the process.
        self.process = psutil.Popen(
            [*command, "serve", "--port", "0", *map(str, flags)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=variables,
        )

    def __enter__(self) -> Self:
        deadline = time.monotonic() + _START_SECONDS
        try:
            while not (found := re.search(rf"Serving .* at http://{HOST}:(\d+)", self.log)):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise SpecstepError(f"the server did not start: {self.log[-1000:]}")
                time.sleep(0.1)
        except BaseException:
            self.close()
            raise
        self.port = int(found[1])
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Kills the process and its children."""
        if self.process.poll() is None:
            for process in (*self.process.children(recursive=True), self.process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self) -> str:
        """All that the server has written."""
        return Path(self._log.name).read_text(errors="replace")

    @contextlib.contextmanager
    def send(self, path: str, body: Any = None) -> Iterator[HTTPConnection]:
        """Sends a GET, or a POST of JSON or bytes, and hangs up on leaving."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with contextlib.closing(HTTPConnection(HOST, self.port, _REPLY_SECONDS)) as connection:
            connection.request("GET" if body is None else "POST", path, data, self.headers)
            yield connection

    def call(self, path: str, body: Any = None) -> tuple[int, Any]:
        """Returns the status and the JSON: for a stream, a list of its events."""
        with self.send(path, body) as connection:
            response = connection.getresponse()
            is_stream = "event-stream" in response.headers["content-type"]
            return response.status, list(events(response)) if is_stream else json.load(response)

    def metrics(self) -> dict[str, float]:
        """Returns the metrics by name, without the prefix, summed over their labels."""
        with self.send("/metrics") as connection:
            page = connection.getresponse().read().decode()
        totals: dict[str, float] = {}
        for name, value in re.findall(r"^specstep:(\w+).* (\S+)$", page, re.MULTILINE):
            totals[name] = totals.get(name, 0) + float(value)
        return totals

    def becomes_idle(self, seconds: float = 10) -> bool:
        """Waits until no request holds a place or a page, and says whether that came about."""
        deadline = time.monotonic() + seconds
        while any(map(self.metrics().get, _BUSY_GAUGES)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True


def events(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    """Yields the JSON of each event of a stream."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))
