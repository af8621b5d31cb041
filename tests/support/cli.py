"""Runs the command line in this process."""

import contextlib
import io
import json
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest

from specstep.apps.cli import main


def specstep(*arguments):
    """Returns the exit status, stdout, stderr, and stderr's lines other than progress."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.argv", ["specstep", *map(str, arguments)]),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    lines = err.getvalue().splitlines()
    messages = [line for line in lines if not line.startswith(("Loading", "Generating"))]
    status = ended.value.code or 0
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue(), messages=messages)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
