"""A line on its way through the engine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from specstep.apps.files.input_file import InputLine
from specstep.core.outputs import RequestOutput
from specstep.executor.engine import Engine
from specstep.executor.job import Job


class RefusedBody(ValueError):
    """A batch line's body that the server would answer with an error.

    Attributes:
        status: The HTTP status.
        body: The server's JSON.
    """

    def __init__(self, message: str, status: int, body: dict[str, Any]) -> None:
        super().__init__(message)
        self.status, self.body = status, body


@dataclass(eq=False)
class Order:
    """What one line asks for.

    Attributes:
        jobs: One for each of its prompts. Only a batch line may have several.
        respond: For a batch line, words its results as the server does, or raises `RefusedBody`.
        results: One for each job, once all have ended.
    """

    jobs: list[Job]
    respond: Callable[[list[RequestOutput]], dict[str, Any]] | None = None
    results: list[RequestOutput] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        """Whether every job has ended."""
        return all(job.is_finished for job in self.jobs)

    @property
    def error(self) -> str | None:
        """The cause of the first sample that failed, if one did."""
        return next((one.error for each in self.results for one in each.outputs if one.error), None)


def as_finished(
    engine: Engine, lines: Iterable[InputLine], create: Callable[[InputLine], Order], window: int
) -> Iterator[tuple[InputLine, Order | ValueError]]:
    """Keeps `window` lines under way, and yields each with its results or why it cannot run."""
    unread, running = iter(lines), dict[Order, InputLine]()
    while True:
        jobs = []
        while len(running) < window and (line := next(unread, None)):
            try:
                order = create(line)
            except ValueError as error:
                yield line, error
            else:
                running[order] = line
                jobs += order.jobs
        if not running:
            return
        engine.submit(jobs)
        engine.run_until(lambda: any(order.is_finished for order in running))
        for order in [order for order in running if order.is_finished]:
            order.results = [next(engine.take_parts(job)) for job in order.jobs]
            yield running.pop(order), order
