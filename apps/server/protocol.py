"""The bodies of requests: OpenAI's fields, ours, and those that are refused by name."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, create_model, model_validator

from specstep.apps.server import limits
from specstep.apps.server.conversation import ChatFields, TextPart
from specstep.apps.server.fields import (
    ANY,
    UNSET,
    JsonObject,
    List,
    RequestBody,
    Schema,
    ShortText,
    ShortTexts,
    TokenId,
)
from specstep.core.option import Option
from specstep.core.sampling_params import offered_in
from specstep.from_json import OTHER_NAMES

# Labels, and hints for a cache, which changes no answer.
HINTS: dict[str, Any] = {
    **dict.fromkeys(("user", "metadata", "safety_identifier", "prompt_cache_key"), ANY),
    **dict.fromkeys(("prompt_cache_retention", "prompt_cache_options", "cache_prompt"), ANY),
    "store": (False,),
    "service_tier": ("auto", "default"),
}


class Prediction(JsonObject):
    """Text that the output is expected to resemble."""

    type: Literal["content"]
    content: str | List[TextPart]


class NamedSchema(JsonObject):
    """A JSON schema, which is always enforced."""

    harmless: ClassVar = {"name": ANY, "description": ANY, "strict": ANY}

    definition: Schema | None = Field(None, alias="schema")


class ResponseFormat(JsonObject):
    """Text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Guide(JsonObject):
    """A form that the output must have. Exactly one field is set."""

    definition: Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None


class StreamOptions(JsonObject):
    """When a stream reports its usage: in a last chunk, or also in every other."""

    harmless: ClassVar = {"include_obfuscation": (False, True)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


# Where the protocol has another form or default than the library, or the server a tighter limit.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "n": {"le": limits.MAX_SAMPLES},
    "temperature": {"default": 1.0, "description": "0 is greedy. The model may have a default."},
    "seed": {"ge": None, "le": None, "description": "Fixes the text; -1 is random, like `null`."},
    "stop": {"kind": ShortText | Annotated[ShortTexts, Field(max_length=limits.MAX_STOP_STRINGS)]},
    "stop_token_ids": {"max_length": limits.MAX_STOP_TOKEN_IDS},
    "repetition_penalty": {"gt": 0},
    "presence_penalty": {"ge": -limits.MAX_PENALTY, "le": limits.MAX_PENALTY},
    "frequency_penalty": {"ge": -limits.MAX_PENALTY, "le": limits.MAX_PENALTY},
    "logit_bias": {"kind": dict[str, Any]},
    "bad_words": {"max_length": limits.MAX_BAD_WORDS},
    "logprobs": {"le": limits.MAX_TOP_LOGPROBS},
    "prompt_logprobs": {"le": limits.MAX_TOP_LOGPROBS},
    "prediction": {"kind": Prediction},
    "guided_decoding": {"kind": Guide},
}


def _field(name: str, option: Option) -> tuple[Any, Any]:
    kind = {Sequence[int]: List[TokenId], Sequence[str]: ShortTexts}.get(option.kind, option.kind)
    declared = {"default": option.default, "ge": option.low, "le": option.high, "kind": kind}
    arguments: dict[str, Any] = declared | {"description": option.help} | _PARTICULAR.get(name, {})
    return arguments.pop("kind") | None, Field(**arguments)


_FIELDS: Any = {name: _field(name, option) for name, option in offered_in("server").items()}
_SamplingFields: Any = create_model("SamplingFields", __base__=RequestBody, **_FIELDS)
# The other protocols have one choice, no logprobs, and names of their own for the rest of these.
_CHAT_ONLY = ("n", "logprobs", "prompt_logprobs", "logprobs_mode", "max_tokens", "stop")
_SHARED = {name: field for name, field in _FIELDS.items() if name not in _CHAT_ONLY}
_SharedFields: Any = create_model("SharedFields", __base__=RequestBody, **_SHARED)


class GenerationBody(_SamplingFields):
    """The fields that both routes take."""

    harmless: ClassVar = HINTS | {
        # vLLM's defaults.
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "spaces_between_special_tokens": (True,),
        "priority": (0,),
        "return_tokens_as_token_ids": (False,),
        # llama-server's samplers, switched off.
        **dict.fromkeys(("typical_p", "repeat_penalty"), (1,)),
        **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"), (0,)),
        **dict.fromkeys(("n_probs", "min_keep"), (0,)),
        "id_slot": (UNSET,),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = Field(None, description="Only 1 or `n`, which choose nothing.")
    response_format: ResponseFormat | None = None
    structured_outputs: Guide | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    cache_salt: ShortText | None = None
    return_token_ids: bool = False

    @property
    def num_choices(self) -> int:
        """The number of sequences to generate."""
        return self.n

    @property
    def options(self) -> dict[str, Any]:
        """The fields that ask something of the sampler, as JSON and without the nulls."""
        values = ((name, getattr(self, name, None)) for name in (*_FIELDS, *OTHER_NAMES))
        return {
            name: value.model_dump(by_alias=True) if isinstance(value, BaseModel) else value
            for name, value in values
            if value is not None
        }

    def fill(self, defaults: Mapping[str, Any]) -> None:
        """Gives the options that the request leaves unset the model's own values."""
        for name in defaults.keys() - self.model_fields_set:
            if name != "max_tokens":
                setattr(self, name, defaults[name])
            elif isinstance(self, ChatBody):  # A completion's is 16, as in vLLM.
                self.max_tokens = max(defaults[name], self.min_tokens)


class CompletionBody(GenerationBody):
    """The body of `/v1/completions`."""

    harmless: ClassVar = GenerationBody.harmless | {"suffix": ("",), "add_special_tokens": (True,)}

    prompt: str | List[str] | List[TokenId] | List[List[TokenId]]
    max_tokens: int | None = Field(16, ge=0, description="`null` runs to the context limit.")
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        """Each prompt, as text or as token ids."""
        return as_prompts(self.prompt)

    @property
    def num_choices(self) -> int:
        """The number of sequences to generate."""
        return self.n * len(self.prompts)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_null_max_tokens(cls, data: Any, validate: Any) -> Self:
        body = validate(data)
        if data.get("max_tokens", 0) is None:
            body.max_tokens = None
        return body


class ChatBody(ChatFields, GenerationBody):
    """The body of `/v1/chat/completions`."""

    harmless: ClassVar = GenerationBody.harmless | {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "include_reasoning": (True,),
        "echo": (False,),
        "add_special_tokens": (False,),
    }

    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    thinking_token_budget: int | None = Field(None, ge=0, description="Limits the reasoning.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_TOP_LOGPROBS)


class TranslatedBody(_SharedFields):
    """A body of another protocol, which is answered as the chat that it stands for."""

    stream: bool = False
    cache_salt: ShortText | None = None
    chat_template_kwargs: Schema | None = None

    def as_chat(self) -> ChatBody:
        """Returns the chat, or raises `ApiError`."""
        names = set(TranslatedBody.model_fields)
        shared = self.model_dump(include=names, by_alias=True, exclude_unset=True)
        return ChatBody.read(shared | self._chat_fields())

    def _chat_fields(self) -> dict[str, Any]:
        raise NotImplementedError


Body = ChatBody | CompletionBody


def as_prompts(prompt: Any) -> list[Any]:
    """Returns the value of `prompt`, checked or not, as a list of prompts."""
    is_several = isinstance(prompt, list) and (not prompt or isinstance(prompt[0], str | list))
    return prompt if is_several else [prompt]
