"""Prepares a JSON schema for llguidance."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

MAX_SCHEMA_DEPTH = 100

# Unbounded whitespace would let a model pad its JSON until it runs out of tokens.
_DEFAULTS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}
# llguidance reads a bound as a float and then as an int64. This is the last that survives both.
_LARGEST_NUMBER = 2**63 - 1024
_INT64_MAX = 2**63 - 1  # It survives too, since the conversion saturates.
_LARGEST_COUNT = 2**31 - 1
_NOTES = ("default", "examples")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
# Any string meets these, which pydantic and Zod write, but llguidance would refuse them.
_IDLE = {
    "format": ("path", "file-path", "directory-path", "binary", "password"),
    "propertyNames": ({"type": "string"}, {}, True),
}


def schema_text(schema: Mapping[str, Any] | str) -> str:
    """Returns the schema as JSON text, or raises `ValueError` with the cause."""
    try:
        data = json.loads(schema.lstrip("\ufeff")) if isinstance(schema, str) else dict(schema)
        if not isinstance(data, dict):
            raise ValueError("it must be a JSON object")
        if is_nested_deeper(data, MAX_SCHEMA_DEPTH):
            raise RecursionError
        data["x-guidance"] = _DEFAULTS | data.get("x-guidance", {})
        return json.dumps(_narrow(data), allow_nan=False)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} levels deep") from None
    except TypeError as error:
        raise ValueError(str(error)) from None


def is_nested_deeper(value: Any, limit: int) -> bool:
    """Says whether JSON data has more than `limit` levels of objects and arrays."""
    containers = (dict, list, tuple)
    level = [value] if isinstance(value, containers) else []
    for _ in range(limit):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        # By identity, since data made in Python may share its parts or contain itself.
        unique = {id(c): c for group in children for c in group if c and isinstance(c, containers)}
        level = list(unique.values())
    return bool(level)


def _narrow(schema: Any) -> Any:
    """Draws in the bounds that llguidance cannot hold, so that outputs still fit the schema."""
    if isinstance(schema, list | tuple):
        return [_narrow(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    narrowed = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, dict):
            narrowed[key] = {name: _narrow(each) for name, each in value.items()}
        elif value in _IDLE.get(key, ()):
            del narrowed[key]
        elif key in ("const", "enum"):
            _check_literals(value)
        elif not isinstance(value, int | float):
            narrowed[key] = value if key in _NOTES else _narrow(value)
        elif key in ("minimum", "exclusiveMinimum"):
            narrowed[key] = -_round_down(-value)
        elif key == "maximum" and schema.get("type") == "integer" and value >= _INT64_MAX:
            narrowed[key] = _INT64_MAX
        elif key in ("maximum", "exclusiveMaximum"):
            narrowed[key] = _round_down(value)
        elif key in ("maxLength", "maxItems"):
            narrowed[key] = min(value, _LARGEST_COUNT)
    return narrowed


def _round_down(bound: float) -> float:
    """Returns the largest number up to `bound` that llguidance holds, if it holds any."""
    if not bound >= -_LARGEST_NUMBER:
        raise ValueError(f"its bounds leave no number within ±{_LARGEST_NUMBER}")
    bound = min(bound, _LARGEST_NUMBER)
    return int(math.nextafter(bound, -math.inf)) if float(bound) > bound else bound


def _check_literals(value: Any) -> None:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            _check_literals(each)
    elif isinstance(value, int | float) and value != _INT64_MAX:
        is_held = abs(value) <= _LARGEST_NUMBER and float(value) == value
        if not is_held:
            raise ValueError(f"llguidance cannot write {reprlib.repr(value)} exactly; use a regex")
