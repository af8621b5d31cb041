"""Parses an answer with transformers, by the response template that a model ships."""

from collections.abc import Mapping
from typing import Any

from specstep.chat import calls
from specstep.chat.formats import ReasoningFormat
from specstep.chat.markers import Markers
from specstep.chat.options import ChatOptions
from specstep.chat.reply import Reply

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALLS_FIELD = "tool_calls"


def shipped_reasoning(template: Mapping[str, Any]) -> ReasoningFormat | None:
    """Returns a response template's markers for reasoning, if they are plain strings."""
    for name in _REASONING_FIELDS:
        match template:
            case {"fields": dict(fields)} if isinstance(field := fields.get(name), dict):
                start, end = field.get("open"), field.get("close")
                if isinstance(start, str) and isinstance(end, str):
                    return ReasoningFormat("shipped", start.strip(), end.strip())
    return None


class ShippedParser:
    """`Parser`, over transformers' `ResponseParser`. What that fails on is text.

    Args:
        reply: Gets what is found.
        markers: For the signs in the text.
        options: The request's.
        tokenizer: It has the response template.
        prompt: The prompt's text, which may have begun the answer.
    """

    def __init__(
        self, reply: Reply, markers: Markers, options: ChatOptions, tokenizer: Any, prompt: str
    ) -> None:
        self.is_reasoning = False
        self._reply, self._markers, self._options = reply, markers, options
        self._tokenizer = tokenizer
        self._unread = ""  # The text that no event has accounted for.
        self._start(prompt)

    def feed(self, text: str) -> None:
        """See `Parser.feed`."""
        text = self._markers.unmark(text)
        self._unread += text
        try:
            self._handle(self._parser.feed(text))
        except Exception:  # A template's parsers and transforms raise what they like.
            self._give_up()
            self._start("")

    def close(self, is_cut: bool) -> None:
        """See `Parser.close`."""
        if is_cut and self._field == _CALLS_FIELD:  # It would take half a call for a whole one.
            self._give_up()
            return
        try:
            self._handle(self._parser.finalize()[1])
        except Exception:
            self._give_up()

    def _start(self, prompt: str) -> None:
        self._parser = self._tokenizer.get_response_parser(prefix=prompt, tools=self._options.tools)
        self._field: str | None = None
        for event in self._parser.initial_events:
            self._follow(event)

    def _follow(self, event: dict[str, Any]) -> None:
        self._field = None if event["type"] == "region_close" else event["field"]
        self.is_reasoning = self._field in _REASONING_FIELDS

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            self._follow(event)
            if event["field"] == _CALLS_FIELD:
                if event["type"] == "region_close":
                    self._add_calls(event["value"])
            elif event["type"] == "region_chunk":
                (self._reply.think if self.is_reasoning else self._reply.say)(event["text"])
                self._unread = self._unread.partition(event["text"])[2]
            elif event["type"] == "region_close" and event["field"] in _REASONING_FIELDS:
                self._reply.think("")
                self._unread = ""

    def _add_calls(self, value: Any) -> None:
        functions = []
        for call in value if isinstance(value, list) else [value]:
            call = call.get("function", call)
            name, arguments = call.get("name"), call.get("arguments", {})
            functions.append(calls.from_parts(name, arguments, self._options.functions))
        if not all(functions):
            self._give_up()
            return
        for function in filter(None, functions):
            self._reply.call(function)
        self._unread = ""

    def _give_up(self) -> None:
        self._reply.say(self._unread)
        self._unread = ""
