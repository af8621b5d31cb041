"""The body of `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from specstep.apps.server import limits
from specstep.apps.server.conversation import ClientTool, Effort, Function, Name, Turns, texts_of
from specstep.apps.server.fields import ANY, JsonObject, List, ShortText
from specstep.apps.server.protocol import HINTS, NamedSchema, TranslatedBody

_MAX_METADATA = 16
_LABELS = dict.fromkeys(("id", "status"), ANY)


class InputText(JsonObject):
    """One part of a message. Only text is supported."""

    harmless: ClassVar = dict.fromkeys(
        ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint"), ANY
    )

    type: Literal["input_text", "output_text"]
    text: str


class MessageItem(JsonObject):
    """One turn of a conversation."""

    harmless: ClassVar = _LABELS | {"phase": ANY}

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | List[InputText]


class CallItem(JsonObject):
    """A call in an earlier answer."""

    harmless: ClassVar = _LABELS | {"parsed_arguments": ANY}

    type: Literal["function_call"]
    call_id: str
    name: Name
    arguments: str


class ResultItem(JsonObject):
    """A call's result."""

    harmless: ClassVar = _LABELS | {"name": ANY}

    type: Literal["function_call_output"]
    call_id: str
    output: str | List[InputText]


class ReasoningText(JsonObject):
    """A part of reasoning, or of its summary."""

    type: Literal["reasoning_text", "summary_text"]
    text: str


class ReasoningItem(JsonObject):
    """The reasoning of an earlier answer."""

    harmless: ClassVar = _LABELS | {"encrypted_content": ("",)}

    type: Literal["reasoning"]
    content: List[ReasoningText] = Field(default_factory=list)
    summary: List[ReasoningText] = Field(default_factory=list)


def _type_of(item: Any) -> str:
    return str(item.get("type") or "message") if isinstance(item, dict) else "message"


Item = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_type_of),
]


class FunctionTool(ClientTool, Function):
    """Only functions are supported."""

    harmless: ClassVar = {"allowed_callers": (["direct"],), "defer_loading": (False,)}

    type: Literal["function"]


class FunctionChoice(JsonObject):
    """The function that the model must call."""

    type: Literal["function"]
    name: Name


class TextFormat(NamedSchema):
    """Text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]


class TextConfig(JsonObject):
    """The form of the text."""

    harmless: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text", schema=None)


class Reasoning(JsonObject):
    """Sets the template's `reasoning_effort` or `enable_thinking`. Reasoning is given in full."""

    harmless: ClassVar = dict.fromkeys(("summary", "generate_summary", "context"), ("auto",))

    effort: Effort | None = None


class ResponsesBody(TranslatedBody):
    """The body of `/v1/responses`. Nothing is stored, so `input` is the whole conversation."""

    harmless: ClassVar[dict[str, Any]] = HINTS | {
        "client_metadata": ANY,
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_obfuscation": True}),
    }

    input: str | Annotated[List[Item], Field(min_length=1, max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: List[FunctionTool] = Field(default_factory=list, max_length=limits.MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: Reasoning = Reasoning()
    metadata: dict[ShortText, ShortText] = Field(default_factory=dict, max_length=_MAX_METADATA)

    def _chat_fields(self) -> dict[str, Any]:
        choice: Any = self.tool_choice
        if isinstance(choice, FunctionChoice):
            choice = {"type": "function", "function": {"name": choice.name}}
        form = self.text.format
        schema = None if form.definition is None else {"schema": form.definition}
        functions = (tool.model_dump(exclude={"type"}) for tool in self.tools)
        return {
            "messages": self._conversation(),
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": form.type, "json_schema": schema},
            "reasoning_effort": self.reasoning.effort,
        }

    def _conversation(self) -> list[dict[str, Any]]:
        turns = Turns()
        if self.instructions:
            turns.say("system", [self.instructions])
        for item in [self.input] if isinstance(self.input, str) else self.input:
            match item:
                case str():
                    turns.say("user", [item])
                case MessageItem():
                    turns.say(item.role, texts_of(item.content))
                case ReasoningItem():
                    turns.think(texts_of(item.content or item.summary))
                case CallItem():
                    turns.call(item.call_id, item.name, item.arguments)
                case ResultItem():
                    turns.answer(item.call_id, texts_of(item.output))
        return turns.messages()
