"""Makes a call of what a model wrote for it, if that parses."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from specstep.chat.options import Function
from specstep.core.outputs import FunctionCall
from specstep.sampler.json_schema import MAX_SCHEMA_DEPTH, is_nested_deeper

_KEYS = ("arguments", "parameters")
_MEMBER = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def read_arguments(text: str) -> dict[str, Any] | None:
    """Returns the JSON object in a text, if it is one that can be written again."""
    try:
        value = _DECODER.decode(text)
        if isinstance(value, dict) and not is_nested_deeper(value, MAX_SCHEMA_DEPTH):
            json.dumps(value, ensure_ascii=False).encode()  # An escape may be half a character.
            return value
    except (ValueError, RecursionError):
        pass
    return None


def from_parts(name: Any, arguments: Any, functions: Mapping[str, Function]) -> FunctionCall | None:
    """Takes a name, and arguments as an object or as its text."""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    is_known = isinstance(name, str) and name in functions
    is_whole = is_known and read_arguments(arguments) is not None
    return FunctionCall(name, arguments) if is_whole else None


def from_json(text: str, functions: Mapping[str, Function]) -> FunctionCall | None:
    """Takes an object with a name and arguments, which keep the model's own spelling."""
    call = read_arguments(text) or {}
    key = next((key for key in _KEYS if key in call), None)
    if key is None:  # With other members, it is data that happens to have a name.
        return from_parts(call["name"], {}, functions) if call.keys() == {"name"} else None
    arguments = call[key]
    # The first such member is the call's own, unless the model has nested another before it.
    if isinstance(arguments, dict) and (member := _MEMBER.search(text)):
        with contextlib.suppress(ValueError):
            value, end = _DECODER.raw_decode(text, member.end())
            if value == arguments:
                arguments = text[member.end() : end]
    return from_parts(call.get("name"), arguments, functions)


def from_tags(text: str, functions: Mapping[str, Function]) -> FunctionCall | None:
    """Takes `name><parameter=key>value</parameter>...`, as in Qwen3-Coder's `<function=` tags."""
    name, _, body = text.partition(">")
    properties = functions.get(name, {}).get("parameters", {}).get("properties")
    schemas = properties if isinstance(properties, Mapping) else {}
    arguments, place, body = {}, 0, body.strip()
    while parameter := _PARAMETER.match(body, place):
        (key, value), place = parameter.groups(), parameter.end()
        arguments[key] = value if _takes_text(schemas.get(key)) else _typed(value)
    return from_parts(name, arguments, functions) if place == len(body) else None


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return True
    kinds, choices = schema.get("type"), schema.get("anyOf")
    if isinstance(choices, list):
        return any(map(_takes_text, choices))
    return "string" in (kinds if isinstance(kinds, list) else [kinds])


def _typed(text: str) -> Any:
    # The template writes a plain value as Python does.
    constants = {"True": True, "False": False, "None": None}
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return constants.get(text.strip(), text)
