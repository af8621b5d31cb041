"""The bodies of requests: OpenAI's fields, ours, and those that are refused by name."""

import functools
import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from specstep.apps.server import limits
from specstep.apps.server.errors import ApiError
from specstep.core.sampling_params import MAX_DRAFT_LEN

T = TypeVar("T")
# Without `fail_fast`, a long list of bad items would make an error object for each.
List = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[int, Field(ge=0)]
ShortText = Annotated[str, Field(max_length=limits.MAX_STRING_CHARACTERS)]
TopCount = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-limits.MAX_PENALTY, le=limits.MAX_PENALTY)]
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


class GenerationBody(_Object):
    """The fields that both routes take."""

    harmless = {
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
    n: int = Field(1, ge=1, le=limits.MAX_SAMPLES)
    best_of: int | None = Field(None, description="Only 1 or `n`, which choose nothing.")
    temperature: float = Field(1.0, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, description="-1 is random, like `null`.")
    stop: ShortText | Annotated[List[ShortText], Field(max_length=limits.MAX_STOP_STRINGS)] = []
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[str, Any] | None = Field(None, description="From token id to a number.")
    prediction: Prediction | None = None
    response_format: ResponseFormat | None = None

    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    stop_token_ids: List[TokenId] | None = Field(None, max_length=limits.MAX_STOP_TOKEN_IDS)
    allowed_token_ids: List[TokenId] | None = None
    bad_words: List[ShortText] | None = Field(None, max_length=limits.MAX_BAD_WORDS)
    prompt_logprobs: TopCount | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    draft_len: int | None = Field(None, ge=0, le=MAX_DRAFT_LEN)
    guided_decoding: Guide | None = None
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
    logprobs: TopCount | None = None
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
    top_logprobs: TopCount = 0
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
