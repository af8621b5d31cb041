"""Reads a body's JSON, once a quick count has shown that parsing it will be short.

A parser holds the interpreter's lock until it is done, and every other client waits. Its time goes
with the number of objects that it makes, so these are counted first, in NumPy.
"""

from typing import Any

import numpy as np
import pydantic_core

from specstep.apps.server.errors import ApiError
from specstep.apps.server.limits import MAX_JSON_DEPTH, MAX_NAME_CHARACTERS, Bounds

_QUOTE, _COMMA, _COLON = b'",:'
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},:'))
# For each byte, the change in depth, as an int8.
_DEPTH_STEPS = bytes((byte in b"[{") + 255 * (byte in b"]}") for byte in range(256))


def read_object(body: bytes, bounds: Bounds) -> dict[str, Any]:
    """Returns the JSON object in a body, or raises an `ApiError`."""
    body = body.removeprefix(b"\xef\xbb\xbf")
    _check_size(_Outline(body), bounds)
    try:
        data = pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body must be a JSON object")
    return data


class _Outline:
    """The punctuation of a JSON text, less what is inside its strings."""

    def __init__(self, body: bytes) -> None:
        self._body = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        text = self._body.translate(None, _NOT_MARKS)
        marks = np.frombuffer(text, np.uint8)
        self._is_quote = marks == _QUOTE
        is_outside = ~np.logical_xor.accumulate(self._is_quote)
        steps = np.frombuffer(text.translate(_DEPTH_STEPS), np.int8) * is_outside
        # It may wrap around, but only after it has passed any depth that is allowed.
        self._depths = np.cumsum(steps, dtype=np.int16)
        self._is_colon = (marks == _COLON) & is_outside
        num_containers = np.count_nonzero(steps > 0)
        self.depth = self._depths.max(initial=0)
        self.num_compounds = num_containers + np.count_nonzero(self._is_quote) // 2
        self.num_values = num_containers + np.count_nonzero((marks == _COMMA) & is_outside)

    def largest_field(self) -> str | None:
        """Returns the name of the top-level field with the most punctuation, if there is one."""
        starts = np.flatnonzero(self._is_colon & (self._depths == 1))
        if not len(starts):
            return None
        start = starts[np.diff(starts, append=len(self._depths)).argmax()]
        num_quotes = np.count_nonzero(self._is_quote[:start])
        if num_quotes < 2:
            return None
        quotes = np.flatnonzero(np.frombuffer(self._body, np.uint8) == _QUOTE)
        name = self._body[quotes[num_quotes - 2] + 1 : quotes[num_quotes - 1]]
        return name[:MAX_NAME_CHARACTERS].decode(errors="replace")


def _check_size(outline: _Outline, bounds: Bounds) -> None:
    if outline.depth > MAX_JSON_DEPTH:
        raise ApiError(400, f"the body is nested more than {MAX_JSON_DEPTH} levels deep")
    for count, limit, what in (
        (outline.num_compounds, bounds.max_compounds, "strings, arrays and objects"),
        (outline.num_values, bounds.max_values, "values"),
    ):
        if count > limit:
            field = outline.largest_field()
            message = f"the body has more than {limit} {what}"
            if field:
                message += f", the most in {field!r}"
            if rule := bounds.rules.get(field or ""):
                message += f": {rule}"
            raise ApiError(400, message, param=field)
