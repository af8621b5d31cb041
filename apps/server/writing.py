"""Writes answers as JSON, long ones a little at a time.

An encoder holds the interpreter's lock until it is done, and every other client waits. So what has
an item for each token comes as an iterator, and is made and encoded in batches.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pydantic_core

DONE = b"data: [DONE]\n\n"

_BATCH_ITEMS = 64


def to_json(value: Any, *, is_long: bool) -> bytes:
    """Encodes a whole response."""
    return b"".join(_pieces(value)) if is_long else _encode(value)


def to_events(values: Iterable[Any], *, is_long: bool = False) -> bytes:
    """Encodes a stream's next events."""
    events = ((b"data: ", to_json(value, is_long=is_long), b"\n\n") for value in values)
    return b"".join([piece for event in events for piece in event])


def to_named_events(values: Iterable[dict[str, Any]]) -> bytes:
    """Encodes events that are named by their `type`."""
    template = b"event: %s\ndata: %s\n\n"
    return b"".join([template % (value["type"].encode(), _encode(value)) for value in values])


def _encode(value: Any) -> bytes:
    # In ASCII, since some clients also split a stream's lines at U+2028 and U+0085.
    return pydantic_core.to_json(value, ensure_ascii=True)


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        members = ([_encode(name), b":", *_pieces(item)] for name, item in value.items())
        return _enclosed(b"{", members, b"}")
    if isinstance(value, list):
        return _enclosed(b"[", map(_pieces, value), b"]")
    if isinstance(value, Iterator):
        batches = iter(lambda: list(islice(value, _BATCH_ITEMS)), [])
        return _enclosed(b"[", ([_encode(batch)[1:-1]] for batch in batches), b"]")
    return iter((_encode(value),))


def _enclosed(opening: bytes, items: Iterable[Iterable[bytes]], closing: bytes) -> Iterator[bytes]:
    yield opening
    for place, item in enumerate(items):
        if place:
            yield b","
        yield from item
    yield closing
