"""The body of `/v1/messages`."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from specstep.apps.server import limits
from specstep.apps.server.conversation import ClientTool, Effort, Name, TextPart, Turns, texts_of
from specstep.apps.server.errors import ApiError
from specstep.apps.server.fields import ANY, JsonObject, List, Schema, ShortTexts
from specstep.apps.server.protocol import TranslatedBody

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# A signature of ours carries the reasoning that the client asked not to be shown.
SIGNED = "reasoning:"
# Claude Code's first system block. It changes between requests, so no prefix would be cached.
_BILLING_LABEL = re.compile(r"x-anthropic-billing-header:.*\n?")


class ThinkingBlock(JsonObject):
    """The reasoning of an earlier answer."""

    harmless: ClassVar = {"cache_control": ANY}

    type: Literal["thinking"]
    thinking: str
    signature: str = ""

    @property
    def text(self) -> str:
        """The reasoning, shown or not."""
        is_hidden = not self.thinking and self.signature.startswith(SIGNED)
        return self.signature.removeprefix(SIGNED) if is_hidden else self.thinking


class ToolUseBlock(JsonObject):
    """A call in an earlier answer."""

    harmless: ClassVar = {"cache_control": ANY, "caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: str
    name: Name
    input: Schema


class ToolResultBlock(JsonObject):
    """A call's result."""

    harmless: ClassVar = {"cache_control": ANY, "status": ("completed",)}

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[TextPart] = ""
    is_error: bool = False


class TextBlock(TextPart):
    """Text in a message."""

    harmless: ClassVar = TextPart.harmless | {"parsed_output": ANY}


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(JsonObject):
    """One message."""

    role: Literal["user", "assistant", "system"]
    content: str | List[Block]


class CustomTool(ClientTool):
    """A function that the model may call. With `strict`, calls always fit its schema."""

    harmless: ClassVar = {
        **dict.fromkeys(("cache_control", "eager_input_streaming"), ANY),
        "allowed_callers": (["direct"],),
        "defer_loading": (False,),
    }

    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None


class ToolChoice(JsonObject):
    """Whether the model may call tools, must call any, or must call the one that is named."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(JsonObject):
    """Turns the template's switch for reasoning, or leaves it to the model."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted", "updates", "titles"] = Field(
        "summarized", description="The first shows reasoning in full, and the others hide it."
    )


class OutputFormat(JsonObject):
    """A JSON schema that the text must fit."""

    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(JsonObject):
    """The text's form, and the level of any reasoning."""

    format: OutputFormat | None = None
    effort: Effort | None = None


class CountBody(TranslatedBody):
    """The body of `/v1/messages/count_tokens`."""

    harmless: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("metadata", "cache_control"), ANY),
        "service_tier": ("auto", "standard_only"),
        "speed": ("standard",),
        "context_management": (
            {},
            {"edits": []},
            {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        ),
    }

    messages: List[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    system: str | List[TextPart] = ""
    tools: List[CustomTool] = Field(default_factory=list, max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking.model_validate({"type": "adaptive"})
    output_config: OutputConfig = OutputConfig()

    def _chat_fields(self) -> dict[str, Any]:
        choice, form = self.tool_choice, self.output_config.format
        if (choice.type == "tool") != (choice.name is not None):
            message = 'tool_choice needs a name if its type is "tool", and only then'
            raise ApiError(400, message, param="tool_choice")
        named = {"type": "function", "function": {"name": choice.name}}
        return {
            "messages": self._conversation(),
            "continue_final_message": self.messages[-1].role == "assistant",
            "tools": [{"type": "function", "function": _function(tool)} for tool in self.tools],
            "tool_choice": _CHOICES.get(choice.type, named),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking_token_budget": self.thinking.budget_tokens,
            **self._effort(),
            "guided_json": form and form.definition,
        }

    def _effort(self) -> dict[str, Any]:
        kind, effort = self.thinking.type, self.output_config.effort
        if kind != "adaptive":
            return {"reasoning_effort": (effort or "medium") if kind == "enabled" else "none"}
        # The model is free not to reason, so one that cannot is not refused.
        level = {"reasoning_effort": effort} if effort else {}
        return {"chat_template_kwargs": level | (self.chat_template_kwargs or {})}

    def _conversation(self) -> list[dict[str, Any]]:
        turns = Turns()
        texts = texts_of(self.system)
        if system := [text for text in texts if text and not _BILLING_LABEL.fullmatch(text)]:
            turns.say("system", system)
        for place, turn in enumerate(self.messages):
            if isinstance(turn.content, str) or not turn.content:
                turns.say(turn.role, texts_of(turn.content))
                continue
            for block in turn.content:
                match turn.role, block:
                    case _, TextBlock():
                        turns.say(turn.role, [block.text])
                    case "assistant", ThinkingBlock():
                        turns.think([block.text])
                    case "assistant", ToolUseBlock():
                        turns.call(block.id, block.name, block.input)
                    case "user", ToolResultBlock():
                        # No template has a place for the flag.
                        label = ["Error:"] if block.is_error else []
                        turns.answer(block.tool_use_id, label + texts_of(block.content))
                    case _:
                        param = f"messages[{place}].content"
                        message = (
                            f"{param}: the role {turn.role!r} cannot have a {block.type} block"
                        )
                        raise ApiError(400, message, param=param)
        return turns.messages()


class MessagesBody(CountBody):
    """The body of `/v1/messages`. A last message of the assistant's is continued."""

    max_tokens: int = Field(ge=1)
    stop_sequences: ShortTexts | None = Field(None, max_length=limits.MAX_STOP_STRINGS)

    def _chat_fields(self) -> dict[str, Any]:
        return super()._chat_fields() | {"max_tokens": self.max_tokens, "stop": self.stop_sequences}


def _function(tool: CustomTool) -> dict[str, Any]:
    fields = tool.model_dump(include={"name", "description", "strict"})
    return fields | {"parameters": tool.input_schema}
