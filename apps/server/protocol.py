"""The bodies of requests: OpenAI's fields, ours, and those that are refused by name."""

import functools
import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from specstep.apps.server import limits
from specstep.apps.server.errors import ApiError
from specstep.core.option import Option
from specstep.core.sampling_params import offered_in
from specstep.from_json import OTHER_NAMES

T = TypeVar("T")
# Without `fail_fast`, a long list of bad items would make an error object for each.
List = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(ge=0)]
ShortText = Annotated[str, Field(max_length=limits.MAX_STRING_CHARACTERS)]
ShortTexts = List[ShortText]
Schema = dict[str, Any]

_ANY = None
# llama-server's clients send it for a random seed, and for no limit on tokens.
_UNSET = -1


class _Object(BaseModel):
    """A JSON object in which `null` means unset, and no field is dropped in silence."""

    model_config = ConfigDict(strict=True, protected_namespaces=())

    # Fields that we do not have, and the values with which they ask for nothing.
    harmless: ClassVar[dict[str, tuple[Any, ...] | None]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = _field_names(cls)
        given = {name: value for name, value in data.items() if value is not None}
        for name in (name for name in given if name not in known):
            values = cls.harmless.get(name, ())
            if values is not _ANY and given[name] not in values:
                name = name[: limits.MAX_NAME_CHARACTERS]
                other = f" other than {' or '.join(map(json.dumps, values))}" if values else ""
                message = f"{name!r}{other} is not supported"
                raise ApiError(400, message, param=name, code="unsupported_parameter")
        return given


@functools.cache
def _field_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


class TextPart(_Object):
    """One part of a message. Only text is supported."""

    harmless = {"cache_control": _ANY, "prompt_cache_breakpoint": _ANY}

    type: Literal["text"]
    text: str


class Message(_Object):
    """One turn of a conversation."""

    harmless = {
        **dict.fromkeys(("annotations", "parsed", "cache_control"), _ANY),
        **dict.fromkeys(("refusal", "reasoning", "reasoning_content"), ("",)),
        "tool_calls": ([],),
    }

    role: Literal["system", "developer", "user", "assistant"]
    content: str | List[TextPart]
    name: str | None = None


class Prediction(_Object):
    """Text that the output is expected to resemble."""

    type: Literal["content"]
    content: str | List[TextPart]


class NamedSchema(_Object):
    """A JSON schema, which is always enforced."""

    harmless = {"name": _ANY, "description": _ANY, "strict": _ANY}

    definition: Schema | None = Field(None, alias="schema")


class ResponseFormat(_Object):
    """Text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Guide(_Object):
    """A form that the output must have. Exactly one field is set."""

    definition: Schema | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None


class StreamOptions(_Object):
    """When a stream reports its usage: in a last chunk, or also in every other."""

    harmless = {"include_obfuscation": (False, True)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


# Where the protocol has another form or default than the library, or the server a tighter limit.
_PARTICULAR: dict[str, dict[str, Any]] = {
    "n": {"le": limits.MAX_SAMPLES},
    "temperature": {"default": 1.0},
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
_SamplingFields: Any = create_model("SamplingFields", __base__=_Object, **_FIELDS)


class GenerationBody(_SamplingFields):
    """The fields that both routes take."""

    harmless: ClassVar = {
        # Labels, and hints for a cache, which changes no answer.
        **dict.fromkeys(("user", "metadata", "safety_identifier", "prompt_cache_key"), _ANY),
        **dict.fromkeys(("prompt_cache_retention", "prompt_cache_options", "cache_prompt"), _ANY),
        "store": (False,),
        "service_tier": ("auto", "default"),
        # vLLM's defaults.
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "priority": (0,),
        "return_tokens_as_token_ids": (False,),
        # llama-server's samplers, switched off.
        **dict.fromkeys(("typical_p", "repeat_penalty"), (1,)),
        **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"), (0,)),
        **dict.fromkeys(("n_probs", "min_keep"), (0,)),
        "id_slot": (_UNSET,),
    }

    model: str | None = None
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

    @classmethod
    def read(cls, data: dict[str, Any]) -> Self:
        """Checks a body's fields, or raises an `ApiError` that names the first one at fault."""
        unset = (name for name in ("seed", "max_tokens") if data.get(name) == _UNSET)
        data = data | dict.fromkeys(unset)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _describe(error) from None


class CompletionBody(GenerationBody):
    """The body of `/v1/completions`."""

    harmless = GenerationBody.harmless | {"suffix": ("",), "add_special_tokens": (True,)}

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


class ChatBody(GenerationBody):
    """The body of `/v1/chat/completions`."""

    harmless = GenerationBody.harmless | {
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": _ANY,
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "include_reasoning": (True,),
        "echo": (False,),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
        "chat_template_kwargs": ({},),
    }

    messages: List[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_TOP_LOGPROBS)
    reasoning_effort: str | None = Field(
        None, description='Only "none", and only for a model that does not reason.'
    )


Body = ChatBody | CompletionBody


def as_prompts(prompt: Any) -> list[Any]:
    """Returns the value of `prompt`, checked or not, as a list of prompts."""
    is_several = isinstance(prompt, list) and (not prompt or isinstance(prompt[0], str | list))
    return prompt if is_several else [prompt]


def _describe(error: ValidationError) -> ApiError:
    """Words the most specific fault: of a union's, that of the form which came closest."""
    faults = error.errors(include_url=False, include_input=False, include_context=False)
    faults = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(faults, key=lambda fault: (len(fault["loc"]), not fault["type"].endswith("_type")))
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in fault["loc"]
        if isinstance(step, int) or (step.isidentifier() and step != "str")  # Not a union's form.
    )
    path = "".join(steps).lstrip(".")
    return ApiError(400, f"{path}: {fault['msg']}", param=path)
