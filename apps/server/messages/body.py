"""The body of `/v1/messages`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from specstep.apps.server import limits
from specstep.apps.server.conversation import Effort, Name, TextPart, Turns, texts_of
from specstep.apps.server.errors import ApiError
from specstep.apps.server.fields import ANY, JsonObject, List, Schema, ShortTexts
from specstep.apps.server.protocol import TranslatedBody

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"enabled": "medium", "disabled": "none"}


class ThinkingBlock(JsonObject):
    """The reasoning of an earlier answer."""

    harmless: ClassVar = {"signature": ANY, "cache_control": ANY}

    type: Literal["thinking"]
    thinking: str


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


class CustomTool(JsonObject):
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
    """Turns the template's switch for reasoning. Only `max_tokens` limits its length."""

    harmless: ClassVar = {"budget_tokens": ANY, "display": ("summarized",)}

    type: Literal["enabled", "disabled", "adaptive"]


class OutputFormat(JsonObject):
    """A JSON schema that the text must fit."""

    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(JsonObject):
    """The text's form, and the level of the reasoning that `thinking` has enabled."""

    format: OutputFormat | None = None
    effort: Effort | None = None


class CountBody(TranslatedBody):
    """The body of `/v1/messages/count_tokens`."""

    harmless: ClassVar = {
        **dict.fromkeys(("metadata", "cache_control"), ANY),
        "service_tier": ("auto", "standard_only"),
        "speed": ("standard",),
    }

    messages: List[Turn] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    system: str | List[TextPart] = ""
    tools: List[CustomTool] = Field(default_factory=list, max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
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
            "reasoning_effort": self._effort(),
            "guided_json": form and form.definition,
        }

    def _effort(self) -> str | None:
        kind, effort = self.thinking.type, self.output_config.effort
        is_default = effort is None or (effort == "high" and kind != "enabled")
        return _EFFORTS.get(kind) if is_default or kind == "disabled" else effort

    def _conversation(self) -> list[dict[str, Any]]:
        turns = Turns()
        if self.system:
            turns.say("system", texts_of(self.system))
        for place, turn in enumerate(self.messages):
            if isinstance(turn.content, str) or not turn.content:
                turns.say(turn.role, texts_of(turn.content))
                continue
            for block in turn.content:
                match turn.role, block:
                    case _, TextBlock():
                        turns.say(turn.role, [block.text])
                    case "assistant", ThinkingBlock():
                        turns.think([block.thinking])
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
