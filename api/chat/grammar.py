"""Writes the grammar of a whole answer: its reasoning, and then its calls or its form."""

import json
import re
from typing import Any

from specstep.chat.formats import CallFormat, ReasoningFormat
from specstep.chat.markers import Markers
from specstep.chat.options import NO_PARAMETERS, ChatOptions, Function
from specstep.core.errors import RequestError
from specstep.core.sampling_params import GuidedDecodingParams
from specstep.sampler.forms import MAX_GRAMMAR_CHARACTERS, ComposedForm, lark_of
from specstep.sampler.json_schema import schema_text

_TEXT = "/(?s:.*)/"
_NOT_A_BARE_CALL = r"/[ \t\r\n]*([^{ \t\r\n](?s:.*))?/"


def compose(
    guide: GuidedDecodingParams | None,
    options: ChatOptions,
    markers: Markers,
    call_format: CallFormat | None,
    reasoning: ReasoningFormat | None,
    is_reasoning: bool,
    vocab_size: int,
) -> GuidedDecodingParams | None:
    """Returns the form that an answer must have, if any. The arguments are as for `Parser`.

    Only a budget for the reasoning needs `vocab_size`, the tokenizer's number of ids.

    Raises:
        RequestError: A schema or the budget cannot be used.
    """
    rules, kinds = _Rules(markers, call_format, vocab_size), []
    budget, thought = options.reasoning_budget, ""
    if reasoning:
        opening = "" if is_reasoning else reasoning.start
        if budget is None:
            thought = rules.text_until("thought", reasoning.end, opening)
        else:
            thought = rules.tokens_until(budget, reasoning.end, opening)
            if not (options.is_strict or guide):
                unreasoned = f" | {rules.any_token(but=opening)}*" if opening else ""
                lark = f"{thought} {rules.any_token()}*{unreasoned}"
                return ComposedForm(kind="budget for reasoning", lark=lark)
    if not (options.is_strict or (guide and (call_format or reasoning))):
        return guide
    answers = []
    if call_format:
        rules.add_calls(call_format, options)
        answers.append("calls")
        kinds.append("tools' parameters")
    if guide and not options.is_required:
        kind, rules.bodies["form"] = lark_of(guide)
        answers.append("form")
        kinds.append(kind)
    elif call_format and not options.is_required:
        answers = rules.text_or_calls(call_format)
    start = f"({' | '.join(answers)})"
    if thought:
        start = rf"({thought} /\n{{1,2}}/?){'' if is_reasoning else '?'} {start}"
    lines = (f"{name}: {body}" for name, body in rules.bodies.items())
    return ComposedForm(kind=" or ".join(kinds), lark="\n".join([start, *lines]))


class _Rules:
    """Rules in llguidance's Lark."""

    def __init__(self, markers: Markers, call_format: CallFormat | None, vocab_size: int) -> None:
        self.bodies: dict[str, str] = {}
        self._ids, self._vocab_size = markers.ids, vocab_size
        names = map(re.escape, call_format.markers if call_format else ())
        # The lexer never backs up, so what JSON could also spell is cut where JSON's lexemes end.
        self._lexeme = re.compile("|".join([*names, r'"[^"]*"', r"\s+", r"[\w.:-]+", "."]))

    def add_calls(self, form: CallFormat, options: ChatOptions) -> None:
        """Adds `calls`, and `unmarked` for all of it that follows the marker."""
        if len(json.dumps(options.tools, default=repr)) > 4 * MAX_GRAMMAR_CHARACTERS:
            raise RequestError("the tools are too large to hold calls to their parameters")
        names = [options.named] if options.named else list(options.functions)
        calls = []
        for place, name in enumerate(names):
            function = options.functions[name]
            is_held = options.is_required or function.get("strict")
            rule = f"arguments_{place}" if is_held else "any_arguments"
            self.bodies[rule] = "%json " + _parameters(function if is_held else None)
            calls.append(f"{self._spell(form.head.replace('NAME', name))} {rule}")
        self.bodies["call"] = f"({' | '.join(calls)}) {self._spell(form.tail)}"
        others = f"({self._spell(form.separator)} call)*" if options.is_parallel else ""
        parts = (self._spell(form.opening), "call", others, self._spell(form.closing))
        self.bodies["unmarked"] = " ".join(parts)
        marker = self._spell(form.marker)
        if form.is_bare:
            marker = f"{marker}?" if form.marker in self._ids else ""
        self.bodies["calls"] = f"{marker} unmarked"

    def text_or_calls(self, form: CallFormat) -> list[str]:
        """Returns the choices for an answer that is free until it begins a call."""
        if form.is_bare:
            return [_NOT_A_BARE_CALL, "calls"]
        return [_TEXT, f"{self.text_until('lead', form.marker)} unmarked"]

    def text_until(self, name: str, end: str, start: str = "") -> str:
        """Returns what matches any text from a marker, if one is given, up to and with another."""
        first = self._literal(start) if start else ""
        if end in self._ids:
            return f"{first} {_TEXT} {self._literal(end)}"
        # One lexeme with its start, or free text beside it would run on past that.
        within, before = ("", first) if start in self._ids else (first, "")
        self.bodies[f"{name}[lazy]"] = f"{within} {_TEXT} {self._literal(end)}"
        return f"{before} {name}"

    def tokens_until(self, most: int, end: str, start: str) -> str:
        """Like `text_until`, for so many tokens at most."""
        if any(marker and marker not in self._ids for marker in (start, end)):
            raise RequestError(
                "a budget for reasoning cannot be enforced, since this model's markers for it are "
                "not single tokens; leave it out, and limit the whole answer with max_tokens"
            )
        within = f"{self.any_token(but=end)}{{0,{most}}}" if most else ""
        return f"{self._literal(start) if start else ''} {within} {self._literal(end)}"

    def any_token(self, but: str = "") -> str:
        """Returns what matches one token. llguidance's own wildcard would also match its EOS."""
        gap = self._ids.get(but, self._vocab_size)
        spans = ((0, gap - 1), (gap + 1, self._vocab_size - 1))
        return f"<[{','.join(f'{first}-{last}' for first, last in spans if first <= last)}]>"

    def _spell(self, text: str) -> str:
        return " ".join(map(self._literal, self._lexeme.findall(text)))

    def _literal(self, text: str) -> str:
        return (
            f"<[{self._ids[text]}]>" if text in self._ids else json.dumps(text, ensure_ascii=False)
        )


def _with_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Spells out `nullable`, which transformers writes for `X | None` and llguidance ignores."""
    if schema.get("nullable") is True:
        if isinstance(schema.get("type"), str):
            schema["type"] = [schema["type"]]
        for key, null in (("type", "null"), ("enum", None), ("anyOf", {"type": "null"})):
            if isinstance(schema.get(key), list) and null not in schema[key]:
                schema[key].append(null)
    return schema


def _parameters(function: Function | None) -> str:
    schema = {} if function is None else function.get("parameters") or NO_PARAMETERS
    try:
        text = schema_text({"type": "object", **schema, "nullable": False})
        return json.dumps(json.loads(text, object_hook=_with_null))
    except ValueError as error:
        assert function
        raise RequestError(
            f"the parameters of {function['name']!r} cannot be used: {error}"
        ) from None
