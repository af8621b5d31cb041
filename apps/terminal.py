"""Writes to the terminal so that nothing in a prompt, a path or a model's output can drive it."""

import json
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any

from specstep.ranks.launch import launched_rank

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# What `json.dumps` leaves raw, and a terminal acts on or a reader of lines splits at.
_RAW_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out control characters, all but newline and tab."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def json_line(value: Any) -> str:
    """Returns one line of JSON, with its newline."""
    text = json.dumps(value, ensure_ascii=False)
    return _RAW_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def write(text: str) -> None:
    """Writes text that is already safe to stdout, on rank 0."""
    if launched_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def say(message: str, *, every_rank: bool = False) -> None:
    """Writes a message as one line to stderr, on rank 0 unless every rank should."""
    if every_rank or launched_rank() == 0:
        print(printable(" ".join(message.splitlines())), file=sys.stderr, flush=True)


@contextmanager
def telling(name: str) -> Iterator[None]:
    """Says, after the block, what a logger was told within it at the level `INFO` and above."""
    logger, handler = logging.getLogger(name), BufferingHandler(sys.maxsize)
    level, logger.propagate = logger.level, False
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True
    for record in handler.buffer:
        say(record.getMessage())
