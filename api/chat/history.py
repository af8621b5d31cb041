"""Puts a conversation's tools, calls and results in the form that a chat template can show."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from specstep.chat.calls import read_arguments
from specstep.chat.formats import CallFormat
from specstep.chat.options import NAME
from specstep.core.outputs import ToolCall
from specstep.core.validation import bad_value

Message: TypeAlias = dict[str, Any]

_INSTRUCTION = """\
You can call the following functions:
<tools>{tools}</tools>

If a function would help, reply with calls in exactly this form, and with no other text:
{example}

Otherwise answer in plain words."""
# SmolLM2 copies any tags around a result into its answers, and without this it calls again.
_AFTER_RESULTS = "Use this to answer in plain words, unless you need another call."
_EXAMPLE = {"name": "function_name", "arguments": {"argument_name": "value"}}


def uses_tools(messages: list[Message]) -> bool:
    """Says whether a conversation has calls or results."""
    return any(_is_result(message) or "tool_calls" in message for message in messages)


def with_parsed_calls(messages: list[Message]) -> list[Message]:
    """Gives each call its arguments as an object, as templates want, or raises `ValueError`."""
    parsed = []
    for place, message in enumerate(messages):
        message = dict(message)
        label, calls = f"messages[{place}].tool_calls", message.pop("tool_calls", None) or []
        if not isinstance(calls, list | tuple):
            raise bad_value(label, calls, "a list")
        if calls:  # Some templates ask only whether it is there.
            message["tool_calls"] = [_read_call(label, call) for call in calls]
        parsed.append(message)
    return parsed


def with_ordered_results(messages: list[Message]) -> list[Message]:
    """Puts results in the order of their calls. Clients go by ids, which few templates show."""
    ordered: list[Message] = []
    for is_result, group in itertools.groupby(messages, _is_result):
        run = list(group)
        if is_result and ordered:
            calls = ordered[-1].get("tool_calls", ())
            ranks = {str(call.get("id")): rank for rank, call in enumerate(calls)}
            keys = [ranks.get(str(each.get("tool_call_id")), -1) for each in run]
            if -1 not in keys:
                run = [run[place] for place in sorted(range(len(run)), key=keys.__getitem__)]
        ordered += run
    return ordered


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins the system messages at the start, and makes each later one part of a user's turn."""
    turns: list[Message] = []
    follows_system = False
    for message in messages:
        is_system, last = message["role"] == "system", turns[-1]["role"] if turns else None
        if is_system and last not in (None, "system"):
            message = message | {"role": "user"}
        if (is_system or follows_system) and message["role"] == last:
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}\n\n{message['content']}"}
        else:
            turns.append(message)
        follows_system = is_system
    return turns


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Makes each call's id nine letters and digits, as Mistral's templates demand."""
    for message in messages:
        if _is_result(message):
            message["tool_call_id"] = _short(message.get("tool_call_id"))
        for call in message.get("tool_calls", ()):
            call["id"] = _short(call.get("id"))
    return messages


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Gives each call its own message, with its result after it, as Llama 3 needs."""
    result, place = [], 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        start = place
        while place < len(messages) and _is_result(messages[place]):
            place += 1
        pairs = itertools.zip_longest(message["tool_calls"], messages[start:place])
        for rank, (call, answer) in enumerate(pairs):
            if call:
                result.append(message | {"tool_calls": [call]} | ({"content": ""} if rank else {}))
            if answer:
                result.append(answer)
    return result


def with_calls_as_text(messages: list[Message], form: CallFormat) -> list[Message]:
    """Writes calls and results into the messages' content, for a template that knows neither."""
    return list(_as_text(messages, form))


def with_instruction(
    messages: list[Message], tools: list[dict[str, Any]], form: CallFormat, takes_system: bool
) -> list[Message]:
    """Lists the tools in the system message or else the first, for a template that would not."""
    listed = json.dumps(tools, ensure_ascii=False)
    text = _INSTRUCTION.format(tools=listed, example=form.write([_EXAMPLE]))
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    if not takes_system:
        return [messages[0] | {"content": f"{text}\n\n{messages[0]['content']}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _as_text(messages: list[Message], form: CallFormat) -> Iterator[Message]:
    names: dict[str, str] = {}
    for is_result, group in itertools.groupby(messages, _is_result):
        if is_result:
            results = (
                f"The function{names.get(str(each.get('tool_call_id')), '')} returned:\n"
                + each["content"]
                for each in group
            )
            yield {"role": "user", "content": "\n\n".join([*results, _AFTER_RESULTS])}
            continue
        for message in group:
            if calls := message.pop("tool_calls", None):
                names = {str(call.get("id")): f" {call['function']['name']}" for call in calls}
                parts = message["content"], form.write(call["function"] for call in calls)
                message["content"] = "\n".join(filter(None, parts))
            yield message


def _is_result(message: Message) -> bool:
    return message["role"] == "tool"


def _read_call(label: str, call: Any) -> dict[str, Any]:
    if isinstance(call, ToolCall):
        call = dataclasses.asdict(call)
    function = call.get("function") if isinstance(call, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (function and isinstance(name, str) and NAME.fullmatch(name)):
        raise bad_value(f"each of {label}", call, 'such as {"function": {"name": ..., ...}}')
    given = function.get("arguments") or {}
    arguments = read_arguments(given) if isinstance(given, str) else given
    if not isinstance(arguments, Mapping):
        raise bad_value(f"the arguments in {label}", given, "a JSON object")
    return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}


def _short(call_id: Any) -> str:
    is_short = isinstance(call_id, str) and re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
    return call_id if is_short else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
