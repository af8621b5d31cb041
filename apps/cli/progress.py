"""Progress bars, on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress, TaskID

from specstep.apps.terminal import say
from specstep.ranks.launch import launched_rank


@contextmanager
def progress_bars(verb: str) -> Iterator[Callable[[str, int, int], None]]:
    """Gives a function of a label, the work done and the total, which draws one bar a label.

    Where stderr is not a terminal, it writes a line as each quarter is reached.
    """
    console = Console(stderr=True)
    is_live = console.is_terminal and launched_rank() == 0
    bars = Progress(console=console, transient=True, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}
    quarters: dict[str, int] = {}

    def update(label: str, done: int, total: int) -> None:
        if is_live:
            if label not in tasks:
                tasks[label] = bars.add_task(f"{verb} {label}")
            bars.update(tasks[label], completed=done, total=total or None)
        elif (quarter := 4 * done // max(total, 1)) > quarters.get(label, -1):
            quarters[label] = quarter
            say(f"{verb} {label}: {100 * done // max(total, 1)}%")

    with bars if is_live else nullcontext():
        yield update
