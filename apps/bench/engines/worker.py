"""Keeps a Python engine in a process of its own, so that its memory is its own too."""

import dataclasses
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.process import Child
from specstep.core.errors import SpecstepError


class Worker(Child):
    """An `Engine` that hands each call to the object that `load` returns in a child process."""

    def __init__(self, name: str, load: Callable[[], Any], threads: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            super().__init__(name, command, threads, [theirs.fileno()])
        try:
            self._exchange((load, threads))
        except BaseException:
            self.close()
            raise

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        timing = self.call(_run, work)
        return dataclasses.replace(timing, peak_bytes=self.peak_bytes())

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `function(loaded object, *arguments)`, run in the child."""
        return self._exchange((function, arguments))

    def close(self) -> None:
        """See `Engine.close`."""
        super().close()
        self._connection.close()

    def _exchange(self, message: Any) -> Any:
        with self.awake():
            try:
                self._connection.send(message)
                answer = self._connection.recv()
            except (EOFError, OSError):
                raise self.failure("has ended") from None
        if isinstance(answer, SpecstepError):
            raise answer
        return answer


def _run(engine: Any, work: Work) -> Timing:
    return engine.run(work)


def _serve(connection: Connection) -> None:
    import torch

    load, threads = connection.recv()
    torch.set_num_threads(threads)
    try:
        engine = load()
        connection.send(None)
        while True:
            function, arguments = connection.recv()
            connection.send(function(engine, *arguments))
    except (SpecstepError, ValueError, OSError) as error:
        connection.send(SpecstepError(str(error)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
