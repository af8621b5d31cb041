"""Reads the values whose JSON form differs from the library's, for every front end."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from specstep.core.sampling_params import OPTIONS, GuidedDecodingParams
from specstep.core.validation import bad_value

GUIDE_NAMES = (
    *("guided_decoding", "structured_outputs", "response_format"),
    *("guided_json", "guided_regex", "guided_choice"),
)
OTHER_NAMES = (*GUIDE_NAMES, "max_completion_tokens", "top_logprobs")
_MAX_ID_DIGITS = 9
_GUIDE_FIELDS = {field.name for field in dataclasses.fields(GuidedDecodingParams)}


class FieldError(ValueError):
    """A `ValueError` that says which field is at fault."""

    def __init__(self, field: str, cause: object) -> None:
        super().__init__(str(cause))
        self.field = field


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns fields in our spelling or OpenAI's, none of them null, into `SamplingParams`' own."""
    options = {name: value for name, value in given.items() if name in OPTIONS}
    if "max_completion_tokens" in given:
        options["max_tokens"] = given["max_completion_tokens"]
    if isinstance(given.get("logprobs"), bool):
        options["logprobs"] = given.get("top_logprobs", 0) if given["logprobs"] else None
    if given.get("top_logprobs") and given.get("logprobs") is not True:
        raise FieldError("top_logprobs", "top_logprobs needs logprobs to be true")
    if isinstance(bias := given.get("logit_bias"), dict):
        for key in bias:
            if not (key.isdecimal() and len(key) <= _MAX_ID_DIGITS):
                raise FieldError(
                    "logit_bias", bad_value("each key of logit_bias", key, "a token id")
                )
        options["logit_bias"] = {int(key): value for key, value in bias.items()}
    if isinstance(given.get("prediction"), dict):
        options["prediction"] = read_content(given["prediction"].get("content"), "")
    if guides := {name: _read_guide(name, given[name]) for name in GUIDE_NAMES if name in given}:
        forms = [name for name, guide in guides.items() if guide]
        if len(forms) > 1:
            raise ValueError(f"set only one of {' and '.join(forms)}")
        options["guided_decoding"] = guides[forms[0]] if forms else None
    return options


def _read_guide(name: str, value: Any) -> GuidedDecodingParams | None:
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
    wanted = "of type text, json_object, or json_schema with its schema"
    raise FieldError(name, bad_value(name, value, wanted))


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
    return [{**message, "content": _content_of(message)} for message in conversation]


def _content_of(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    return "" if content is None and message.get("tool_calls") else read_content(content)


def _is_message(message: Any) -> bool:
    has_content = isinstance(message, Mapping) and bool({"content", "tool_calls"} & message.keys())
    return has_content and isinstance(message.get("role"), str)


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, Mapping) and part.get("type") == "text"
    return is_text and isinstance(part.get("text"), str)
