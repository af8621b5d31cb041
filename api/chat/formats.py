"""How each family of models writes its tool calls and its reasoning."""

import dataclasses
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from specstep.core.validation import check_choice

CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls read `marker opening call separator call ... closing`, and each `head arguments tail`.

    Attributes:
        name: The value of `tool_call_parser`.
        end: The marker within `closing`, if it has one.
        head: `NAME` stands for the function's name.
        is_bare: Whether an answer may also begin with a call that has no marker.
    """

    name: str
    marker: str
    end: str = ""
    opening: str = ""
    head: str = '{"name": "NAME", "arguments": '
    tail: str = "}"
    separator: str = ", "
    closing: str = ""
    is_bare: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        """All the names that a vocabulary may have a token for."""
        return tuple(filter(None, (self.marker, self.end, CALL_ID, ARGS)))

    def write(self, functions: Iterable[dict[str, Any]]) -> str:
        """Spells calls, each a `name` with its `arguments`, as the model would."""
        calls = (
            self.head.replace("NAME", function["name"])
            + json.dumps(function["arguments"], ensure_ascii=False)
            + self.tail
            for function in functions
        )
        marker = "" if self.is_bare else self.marker
        return marker + self.opening + self.separator.join(calls) + self.closing


HERMES = CallFormat(
    name="hermes",
    marker="<tool_call>",
    end="</tool_call>",
    opening="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
SMOLLM2 = CallFormat(
    name="smollm2", marker="<tool_call>", end="</tool_call>", opening="[", closing="]</tool_call>"
)
LLAMA3 = CallFormat(
    name="llama3_json",
    marker="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    separator="; ",
    is_bare=True,
)
MISTRAL = CallFormat(name="mistral", marker="[TOOL_CALLS]", opening="[", closing="]")
# Since version 11 of Mistral's tokenizers, each call has a marker and its name is outside the JSON.
MISTRAL_NAMED = CallFormat(
    name="mistral", marker="[TOOL_CALLS]", head=f"NAME{ARGS}", tail="", separator="[TOOL_CALLS]"
)
CALL_FORMATS = {each.name: each for each in (HERMES, LLAMA3, MISTRAL, SMOLLM2)}


@dataclass(frozen=True)
class ReasoningFormat:
    """The markers around the reasoning with which an answer begins."""

    name: str
    start: str
    end: str


REASONING_FORMATS = {
    "think": ReasoningFormat("think", "<think>", "</think>"),
    "mistral": ReasoningFormat("mistral", "[THINK]", "[/THINK]"),
}


@dataclass(frozen=True)
class Parsers:
    """`LLM`'s `tool_call_parser` and `reasoning_parser`."""

    calls: str = "auto"
    reasoning: str = "auto"

    def __post_init__(self) -> None:
        check_choice("tool_call_parser", self.calls, ("auto", *CALL_FORMATS))
        check_choice("reasoning_parser", self.reasoning, ("auto", "none", *REASONING_FORMATS))

    def call_format(self, template: str, added_tokens: Iterable[str]) -> CallFormat | None:
        """Returns the format that is named, or else the one that a chat template writes."""
        name = _written_in(template) if self.calls == "auto" else self.calls
        if name == MISTRAL.name and (ARGS in template or ARGS in added_tokens):
            return MISTRAL_NAMED
        if name == MISTRAL.name and f"{MISTRAL.marker} [" in template:
            return dataclasses.replace(MISTRAL, opening=" [")
        return CALL_FORMATS.get(name or "")

    def reasoning_format(self, template: str) -> ReasoningFormat | None:
        """Returns the format that is named, or else the one that a chat template writes."""
        if self.reasoning != "auto":
            return REASONING_FORMATS.get(self.reasoning)
        known = REASONING_FORMATS.values()
        return next(
            (each for each in known if each.start in template or each.end in template), None
        )


def lists_tools(template: str) -> bool:
    """Says whether a chat template reads the variable `tools`."""
    return bool(re.search(r"\b(if|in|not|and|or)\s+tools\b|(\{\{-?|[=(])\s*tools\b", template))


def _written_in(template: str) -> str | None:
    if MISTRAL.marker in template:
        return MISTRAL.name
    if HERMES.marker in template:
        # GLM's tags hold another syntax, and Apriel only mentions them.
        return None if "<arg_key>" in template or "<tool_calls>[" in template else HERMES.name
    if "ipython" in template and re.search(r'"parameters\\?"', template):
        return LLAMA3.name
    if lists_tools(template):
        return None
    # We list the tools ourselves, and so choose the form that the model is asked for.
    is_smollm2 = "SmolLM" in template and "<think>" not in template
    return SMOLLM2.name if is_smollm2 else HERMES.name
