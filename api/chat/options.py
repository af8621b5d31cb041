"""What a chat asks for beside its messages."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from specstep.core.validation import bad_value, check_choice

Tool: TypeAlias = Mapping[str, Any] | Callable[..., Any]
ToolChoice: TypeAlias = str | Mapping[str, Any]
Function: TypeAlias = dict[str, Any]

NAME = re.compile(r"[\w.:-]{1,128}")
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_MODES = ("auto", "none", "required")


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """`LLM.chat`'s arguments, checked.

    Attributes:
        functions: The description of each function that may be called, by name.
        is_required: Whether the answer must be a call.
        named: The only function that it may call, once.
        is_parallel: Whether it may make several calls.
        variables: For the chat template.
        continues: Whether the answer goes on from the last message.
        prompts: Whether the template opens a turn for the answer.
        reasoning_budget: The most tokens between the markers of its reasoning.
    """

    functions: Mapping[str, Function]
    is_required: bool
    named: str | None
    is_parallel: bool
    variables: Mapping[str, Any]
    continues: bool
    prompts: bool
    reasoning_budget: int | None = None

    @classmethod
    def read(
        cls,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
    ) -> "ChatOptions":
        """Checks the arguments, or raises `ValueError`."""
        functions = _read_tools(() if tools is None else tools)
        choice = "auto" if tool_choice is None else tool_choice
        named = None if choice in _MODES else _read_named(choice, functions)
        if choice == "required" and not functions:
            raise ValueError('tool_choice is "required", but there are no tools')
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not (isinstance(variables, Mapping) and all(type(key) is str for key in variables)):
            raise bad_value("chat_template_kwargs", variables, "a mapping from names to values")
        check_choice("parallel_tool_calls", parallel_tool_calls, (False, True))
        check_choice("continue_final_message", continue_final_message, (False, True))
        if continue_final_message and add_generation_prompt:
            raise ValueError("set only one of continue_final_message and add_generation_prompt")
        return cls(
            # A model that is shown tools tries to call them, whatever the choice.
            functions={} if choice == "none" else functions,
            is_required=choice == "required" or named is not None,
            named=named,
            is_parallel=parallel_tool_calls and named is None,
            variables=variables,
            continues=continue_final_message,
            prompts=not continue_final_message and add_generation_prompt is not False,
        )

    @property
    def tools(self) -> list[dict[str, Any]]:
        """The functions as templates take them. Some fail without a description or parameters."""
        defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [
            {"type": "function", "function": function | defaults | function}
            for function in self.functions.values()
        ]

    @property
    def is_strict(self) -> bool:
        """Whether any function's calls must be held to its schema."""
        return self.is_required or any(each.get("strict") for each in self.functions.values())


def _read_tools(tools: Any) -> dict[str, Function]:
    if not isinstance(tools, list | tuple):
        raise bad_value("tools", tools, "a list")
    functions: dict[str, Function] = {}
    for place, tool in enumerate(tools):
        function = _read_tool(f"tools[{place}]", tool)
        if functions.setdefault(function["name"], function) is not function:
            raise ValueError(f"tools has two functions named {function['name']!r}")
    return functions


def _read_tool(label: str, tool: Any) -> Function:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            signature, tool = inspect.signature(tool), get_json_schema(tool)
        except Exception as error:  # Its own exceptions have no common base.
            raise ValueError(f"{label} needs type hints and a docstring: {error}") from None
        # A Python function takes no other arguments.
        if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
            tool["function"]["parameters"]["additionalProperties"] = False
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    if not (is_function and isinstance(given := tool.get("function", tool), Mapping)):
        raise bad_value(label, tool, 'a function, or {"type": "function", "function": {...}}')
    function = {key: value for key, value in given.items() if key != "type" and value is not None}
    name, parameters = function.get("name"), function.get("parameters", {})
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise bad_value(f"the name of {label}", name, "1 to 128 letters, digits or any of _.:-")
    if not (isinstance(parameters, Mapping) and parameters.get("type", "object") == "object"):
        raise bad_value(f"the parameters of {label}", parameters, "the JSON schema of an object")
    if unknown := function.keys() - {"name", "description", "parameters", "strict", "return"}:
        raise ValueError(f"{label} has no field {min(map(repr, unknown))}")
    return function


def _read_named(choice: Any, functions: Mapping[str, Function]) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            if name not in functions:
                raise bad_value("the function of tool_choice", name, "one of the tools")
            return name
    wanted = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    raise bad_value("tool_choice", choice, wanted)
