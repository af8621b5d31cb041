"""The fields of a chat that make its prompt: messages, tools, and what the template is told."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from specstep.apps.server import limits
from specstep.apps.server.errors import ApiError
from specstep.apps.server.fields import ANY, JsonObject, List, Schema

Name = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=128)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class TextPart(JsonObject):
    """One part of a message. Only text is supported."""

    harmless: ClassVar = {"cache_control": ANY, "prompt_cache_breakpoint": ANY, "citations": ([],)}

    type: Literal["text"]
    text: str


class CalledFunction(JsonObject):
    """A function's name, and its arguments as the text of a JSON object."""

    harmless: ClassVar = {"parsed_arguments": ANY}

    name: Name
    arguments: str | Schema


class Call(JsonObject):
    """A call in an earlier answer."""

    harmless: ClassVar = {"index": ANY}

    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(JsonObject):
    """One turn of a conversation."""

    harmless: ClassVar = {
        **dict.fromkeys(("annotations", "parsed", "cache_control"), ANY),
        "refusal": ("",),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[TextPart] | None = None
    name: str | None = None
    tool_calls: List[Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="Another name for `reasoning_content`.")

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        has_answer = self.tool_calls or self.reasoning_content or self.reasoning
        if self.content is None and not has_answer:
            raise ValueError("it needs content")
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ValueError("a tool's message needs a tool_call_id, and no other may have one")
        if has_answer and self.role != "assistant":
            raise ValueError("only an assistant's message may have tool_calls or reasoning")
        return self

    def for_template(self) -> dict[str, Any]:
        """Returns the message as the library takes it."""
        message = {name: value for name, value in self.model_dump().items() if value}
        if reasoning := message.pop("reasoning", None):
            message.setdefault("reasoning_content", reasoning)
        role = "system" if self.role == "developer" else self.role
        return {"content": "", **message, "role": role}


class Function(JsonObject):
    """A function that the model may call. With `strict`, calls always fit its parameters."""

    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class ClientTool(JsonObject):
    """A tool that the client runs. Another kind is refused as such, not for its first odd field."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_kinds(cls, data: Any) -> Any:
        kinds = (None, *get_args(cls.model_fields["type"].annotation))
        if isinstance(data, dict) and (kind := data.get("type")) not in kinds:
            message = f"tools of type {kind!r:.100} are not supported; send only functions"
            raise ApiError(400, message, param="tools", code="unsupported_parameter")
        return data


class Tool(ClientTool):
    """Only functions are supported."""

    harmless: ClassVar = {"cache_control": ANY}

    type: Literal["function"]
    function: Function


class FunctionName(JsonObject):
    """The name of one of the tools."""

    name: Name


class NamedChoice(JsonObject):
    """The function that the model must call."""

    type: Literal["function"]
    function: FunctionName


class ChatFields(JsonObject):
    """What the chat template is given."""

    messages: List[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    tools: List[Tool] | None = Field(None, max_length=limits.MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Schema = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: Effort | None = Field(
        None, description="Sets the template's `reasoning_effort` or `enable_thinking`."
    )

    @property
    def conversation(self) -> list[dict[str, Any]]:
        """The messages as the library takes them."""
        return [message.for_template() for message in self.messages]


class Turns:
    """Gathers another protocol's blocks into a chat's messages. Neighbours of one role join."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def say(self, role: str, texts: list[str]) -> None:
        """Adds text."""
        parts = ({"type": "text", "text": text} for text in texts if text)
        self._turn("system" if role == "developer" else role)["content"].extend(parts)

    def think(self, texts: list[str]) -> None:
        """Adds the assistant's reasoning."""
        self._turn("assistant").setdefault("reasoning_content", []).extend(texts)

    def call(self, call_id: str, name: str, arguments: str | Schema) -> None:
        """Adds one of the assistant's calls."""
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def answer(self, call_id: str, texts: list[str]) -> None:
        """Adds a call's result."""
        self._messages.append(
            {"role": "tool", "tool_call_id": call_id, "content": "\n".join(texts)}
        )

    def messages(self) -> list[dict[str, Any]]:
        """Returns the messages, as JSON for `ChatFields`."""
        return [
            message | {"reasoning_content": "\n".join(message.get("reasoning_content", ())) or None}
            for message in self._messages
        ]

    def _turn(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def texts_of(content: str | list[Any]) -> list[str]:
    """Returns a string, or the text of each part, as a list."""
    return [content] if isinstance(content, str) else [part.text for part in content]
