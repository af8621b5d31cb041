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
_TEXT = {"type": "string"}
_CONSTANTS = {"True": True, "False": False, "None": None}  # The template writes Python's.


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
    if arguments is None or arguments == "":
        arguments = {}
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
    root = functions.get(name, {}).get("parameters", {})
    schemas = root["properties"] if isinstance(root.get("properties"), Mapping) else {}
    arguments, place, body = {}, 0, body.strip()
    while parameter := _PARAMETER.match(body, place):
        (key, value), place = parameter.groups(), parameter.end()
        if "<parameter=" in value and any(f"<parameter={other}>" in value for other in schemas):
            return None  # It was not closed, and has swallowed the next.
        arguments[key] = _typed(value, _kinds(schemas.get(key, _TEXT), root))
    return from_parts(name, arguments, functions) if place == len(body) else None


def _kinds(schema: Any, root: Mapping[str, Any]) -> list[Any]:
    """Returns the names of the types that a schema states, through its choices and references."""
    kinds: list[Any] = []
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(node := waiting.pop(), Mapping) or id(node) in seen:
            continue
        seen.add(id(node))
        kinds += _listed(node.get("type")) + (["null"] if node.get("nullable") else [])
        values = [node["const"]] if "const" in node else _listed(node.get("enum"))
        kinds += ["string" for value in values if isinstance(value, str)]
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(node.get(key))
        if isinstance(reference := node.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            waiting.append(target)
    return kinds


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _typed(text: str, kinds: list[Any]) -> Any:
    if "string" in kinds:
        return None if "null" in kinds and text in ("null", "None") else text
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError):
        return _CONSTANTS.get(text.strip(), text)
