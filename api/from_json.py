"""Reads the values whose JSON form differs from the library's, for every front end."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from specstep.core.sampling_params import GuidedDecodingParams
from specstep.core.validation import bad_value

GUIDE_NAMES = (
    *("guided_decoding", "structured_outputs", "response_format"),
    *("guided_json", "guided_regex", "guided_choice"),
)
_MAX_ID_DIGITS = 9
_GUIDE_FIELDS = {field.name for field in dataclasses.fields(GuidedDecodingParams)}


def read_bias(bias: Mapping[str, float]) -> dict[int, float]:
    """Turns the keys of `logit_bias` into token ids, or raises `ValueError`."""
    for key in bias:
        if not (key.isdecimal() and len(key) <= _MAX_ID_DIGITS):
            raise bad_value("each key of logit_bias", key, "a token id")
    return {int(key): value for key, value in bias.items()}


def read_guide(name: str, value: Any) -> GuidedDecodingParams | None:
    """Reads the form that one of `GUIDE_NAMES` asks for, if any, or raises `ValueError`."""
    if name in ("guided_json", "guided_regex", "guided_choice"):
        value = {name.removeprefix("guided_"): value}
    if not isinstance(value, dict):
        raise bad_value(name, value, "a JSON object")
    if name != "response_format":
        if unknown := value.keys() - _GUIDE_FIELDS:
            raise ValueError(f"guided_decoding has no field {min(unknown)!r}")
        return GuidedDecodingParams(**value)
    match value:
        case {"type": "text", **rest} if not any(rest.values()):
            return None
        case {"type": "json_object", **rest} if not any(rest.values()):
            return GuidedDecodingParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return GuidedDecodingParams(json=schema)
    raise bad_value(name, value, "of type text, json_object, or json_schema with its schema")


def only_guide(guides: Mapping[str, GuidedDecodingParams | None]) -> GuidedDecodingParams | None:
    """Returns the one form that some fields ask for, or raises `ValueError` if there are more."""
    names = [name for name, guide in guides.items() if guide]
    if len(names) > 1:
        raise ValueError(f"set only one of {' and '.join(names)}")
    return guides[names[0]] if names else None


def read_content(content: Any, separator: str = "\n") -> str:
    """Returns a string as it is, and joins a list of text parts. All else raises `ValueError`."""
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        return separator.join(part["text"] for part in content)
    wanted = 'a string or a list of parts such as {"type": "text", "text": "Hello"}'
    raise bad_value("a message's content", content, wanted)


def read_conversation(conversation: Any) -> list[dict[str, Any]]:
    """Returns the messages, each with one string as its content, or raises `ValueError`."""
    is_list = isinstance(conversation, list | tuple)
    if not (is_list and conversation and all(map(_is_message, conversation))):
        wanted = 'a list of messages, each with a "role" and a "content"'
        raise bad_value("a conversation", conversation, wanted)
    return [{**message, "content": read_content(message["content"])} for message in conversation]


def _is_message(message: Any) -> bool:
    has_content = isinstance(message, Mapping) and "content" in message
    return has_content and isinstance(message.get("role"), str)


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)
