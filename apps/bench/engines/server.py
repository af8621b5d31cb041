"""A `specstep serve` of our own on loopback."""

import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.process import HOST, Child
from specstep.apps.bench.turns import seconds
from specstep.apps.server import KEY_VARIABLE
from specstep.core.errors import SpecstepError

_REPLY_SECONDS = 120
_BUSY_GAUGES = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


@dataclass(frozen=True)
class ServerSpec:
    """A server with these flags."""

    flags: tuple[object, ...]

    def start(self, threads: int) -> "ServerProcess":
        """See `EngineSpec.start`."""
        # The other engines get no top-k or penalty from the model's own defaults.
        return ServerProcess((*self.flags, "--generation-config", "openai"), threads)


class ServerProcess(Child):
    """An `Engine`: a server on a free port. Making one waits until it serves.

    Args:
        flags: Those of `specstep serve`.
        threads: For its kernels.
        command: What stands for `specstep`.
        environment: Variables to add.

    Attributes:
        headers: Sent with each request.
    """

    def __init__(
        self,
        flags: Iterable[object],
        threads: int,
        command: Sequence[str] = (sys.executable, "-m", "specstep"),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        variables = {KEY_VARIABLE: None, **(environment or {})}
        command = [*command, "serve", "--port", "0", *map(str, flags)]
        super().__init__("the server", command, threads, environment=variables)
        found = self.wait_for(lambda: re.search(rf"Serving .* at http://{HOST}:(\d+)", self.log))
        self.port, key = int(found[1]), variables[KEY_VARIABLE]
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        # A connection for each request, so that any number run at once and none goes stale.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        url = f"http://{HOST}:{self.port}"
        self._client = httpx.Client(base_url=url, limits=limits, trust_env=False)

    def run(self, work: Work) -> Timing:
        """Streams each prompt to a client of its own. All the time counts as the first token's."""
        body = {"max_tokens": work.max_tokens, "temperature": work.temperature, "stream": True}
        body |= {"top_p": work.top_p, "ignore_eos": True} | work.options

        def ask(prompt: list[int]) -> None:
            status, chunks = self.call("/v1/completions", body | {"prompt": prompt})
            if status != 200 or "error" in chunks[-1]:
                raise SpecstepError(f"the server answered {status}: {chunks}")

        with self.awake(), ThreadPoolExecutor(len(work.prompts)) as clients:
            spent = seconds(lambda: list(clients.map(ask, work.prompts)))
        return Timing(
            prompt_tokens=sum(map(len, work.prompts)),
            new_tokens=len(work.prompts) * work.max_tokens,
            first_token_seconds=spent,
        )

    def stream(
        self, path: str, body: Any = None, patience: float = _REPLY_SECONDS
    ) -> AbstractContextManager[httpx.Response]:
        """Sends a GET, or a POST of JSON or bytes, and hangs up on leaving."""
        return self._client.stream(
            "GET" if body is None else "POST",
            path,
            content=json.dumps(body) if isinstance(body, dict) else body,
            headers=self.headers,
            timeout=httpx.Timeout(_REPLY_SECONDS, read=patience),
        )

    def call(self, path: str, body: Any = None) -> tuple[int, Any]:
        """Returns the status and the JSON: for a stream, a list of its events."""
        with self.stream(path, body) as response:
            if "event-stream" in response.headers["content-type"]:
                return response.status_code, list(events(response.read().splitlines()))
            return response.status_code, json.loads(response.read())

    def metrics(self) -> dict[str, float]:
        """Returns the metrics by name, without the prefix, summed over their labels."""
        totals: dict[str, float] = defaultdict(float)
        with self.stream("/metrics") as response:
            for family in text_string_to_metric_families(response.read().decode()):
                for sample in family.samples:
                    totals[sample.name.removeprefix("specstep:")] += sample.value
        return dict(totals)

    def becomes_idle(self, patience: float = 10) -> bool:
        """Waits until no request holds a place or a page, and says whether that came about."""
        deadline = time.monotonic() + patience
        while any(map(self.metrics().get, _BUSY_GAUGES)):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True


def events(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Yields the JSON of each event of a stream."""
    return (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))
