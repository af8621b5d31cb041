"""Keeps a Python engine in a process of its own, so that its memory is its own too."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.process import Child
from specstep.core.errors import SpecstepError

_LAST_WORDS_SECONDS = 5


class Piped(Child):
    """A child that answers pickled messages, on a pipe whose number is its last argument.

    Attributes:
        welcome: Its answer to `greeting`.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        threads: int,
        greeting: Any,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            pipe = theirs.fileno()
            super().__init__(name, [*command, str(pipe)], threads, [pipe], environment)
        try:
            self.welcome = self.exchange(greeting)
        except BaseException:
            self.close()
            raise

    def exchange(self, message: Any) -> Any:
        """Wakes the child until it has answered. An answer that is an error is raised."""
        with self.awake():
            try:
                self._connection.send(message)
                answer = self._connection.recv()
            except (EOFError, OSError):
                # Its pipe may close before it has written why.
                with suppress(psutil.TimeoutExpired):
                    self.process.wait(_LAST_WORDS_SECONDS)
                raise self.failure("has ended") from None
        if isinstance(answer, SpecstepError):
            raise answer
        return answer

    def close(self) -> None:
        """See `Engine.close`."""
        super().close()
        self._connection.close()


class Worker(Piped):
    """An `Engine` that hands each call to the object that `load` returns in a child process."""

    def __init__(self, name: str, load: Callable[[], Any], threads: int) -> None:
        super().__init__(name, [sys.executable, "-P", "-m", __name__], threads, (load, threads))

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        timing = self.call(_run, work)
        return dataclasses.replace(timing, peak_bytes=self.peak_bytes(), base_bytes=self.welcome)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(loaded object, *arguments)`, run in the child."""
        return self.exchange((function, arguments))


def _run(engine: Any, work: Work) -> Timing:
    return engine.run(work)


def _serve(connection: Connection) -> None:
    import torch

    base_bytes = psutil.Process().memory_info().rss
    load, threads = connection.recv()
    torch.set_num_threads(threads)
    try:
        engine = load()
        connection.send(base_bytes)
        while True:
            function, arguments = connection.recv()
            connection.send(function(engine, *arguments))
    except (SpecstepError, ValueError, OSError) as error:
        connection.send(SpecstepError(str(error)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
