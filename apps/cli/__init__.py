"""The `specstep` command. Its modules import torch only once a command runs."""

import os
import sys
import warnings
from typing import Any

import typer

from specstep.apps.cli.bench import bench
from specstep.apps.cli.check import check
from specstep.apps.cli.generate import generate
from specstep.apps.cli.options import expand_groups
from specstep.apps.cli.serve import serve
from specstep.apps.terminal import say
from specstep.ranks.launch import end_unstarted_job, leaves_error_to_rank_0

DEBUG_VARIABLE = "SPECSTEP_DEBUG"

app = typer.Typer(
    help="Speculative decoding: a small model drafts, a large one checks, the output is exact.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, serve, bench, check):
    app.command()(expand_groups(command))


def main() -> None:
    """Runs the command line. An error is one line, or a traceback under `SPECSTEP_DEBUG=1`."""
    warnings.showwarning = _show_warning
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="specstep", standalone_mode=False)
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        if os.environ.get(DEBUG_VARIABLE):
            raise
        if not leaves_error_to_rank_0():
            say(f"error: {_describe(error)}", every_rank=True)
        status = getattr(error, "exit_code", 1)
        end_unstarted_job(status)
    sys.exit(status)


def _describe(error: Exception) -> str:
    if hasattr(error, "format_message"):  # A usage error.
        return str(error.format_message())
    from specstep.core.errors import SpecstepError

    if isinstance(error, SpecstepError | ValueError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error} (set {DEBUG_VARIABLE}=1 for the traceback)"


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"warning: {message}")
