"""A request's options. The flags, the server's fields and a prompt file's keys follow from them."""

import inspect
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from specstep.core.arguments import OtherArguments
from specstep.core.option import FrontEnd, Option, declared_options, option
from specstep.core.processors import LogitsProcessors, check_processors
from specstep.core.validation import (
    bad_value,
    check_choice,
    check_float,
    check_int,
    check_strings,
    check_text,
    check_token_ids,
)

MAX_DRAFT_LEN = 64
MAX_SAMPLES = 4096


@dataclass(frozen=True, kw_only=True)
class GuidedDecodingParams:
    """A form that the output must have. Set exactly one field.

    Attributes:
        json: A JSON schema, as a mapping or as text.
        json_object: Any JSON object.
        regex: A pattern that the whole output matches.
        choice: The output is one of these strings.
    """

    json: Mapping[str, Any] | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_choice("json_object", self.json_object, (False, True))
        forms = (self.json, self.json_object or None, self.regex, self.choice)
        if sum(form is not None for form in forms) != 1:
            raise ValueError(
                "guided_decoding needs exactly one of json, json_object, regex, choice"
            )
        if not isinstance(self.json, Mapping | str | None):
            raise bad_value("json", self.json, "a JSON schema")
        if self.regex is not None:
            check_text("regex", self.regex)
        if self.choice is not None:
            if isinstance(self.choice, str) or not self.choice:
                raise bad_value("choice", self.choice, "a list of at least one string")
            object.__setattr__(self, "choice", check_strings("choice", self.choice))


def _check_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise bad_value(name, value, "a mapping from token id to bias")
    checked = {}
    for token, bias in zip(check_token_ids(name, value.keys()), value.values(), strict=True):
        is_usual = type(bias) in (float, int) and -1e38 < bias < 1e38
        is_valid = is_usual or bias == -math.inf
        checked[token] = float(bias) if is_valid else check_float(f"{name}[{token}]", bias)
    return checked


def _check_prediction(name: str, value: Any) -> str | tuple[int, ...]:
    return check_text(name, value) if isinstance(value, str) else check_token_ids(name, value)


def _check_guide(name: str, value: Any) -> GuidedDecodingParams:
    if not isinstance(value, GuidedDecodingParams):
        raise bad_value(name, value, "a GuidedDecodingParams")
    return value


def _check_logprobs(name: str, value: Any, low: int) -> int | None:
    if isinstance(value, bool):  # As in TensorRT-LLM.
        return 1 if value else None
    return check_int(name, value, low)


_NO_BEAMS = "there is no beam search"
_NO_DECAY = "top_p is the same at every token"
_OTHER_OPTIONS = OtherArguments(
    tuning=("pad_id", "detokenize", "return_perf_metrics"),
    refused={
        "use_beam_search": ((False,), _NO_BEAMS),
        "length_penalty": ((0,), _NO_BEAMS),
        "early_stopping": ((1,), _NO_BEAMS),
        "beam_search_diversity_rate": ((0,), _NO_BEAMS),
        "best_of": ((lambda given: given.get("n", 1),), "all n samples are returned"),
        "top_p_decay": ((1,), _NO_DECAY),
        "top_p_min": ((), _NO_DECAY),
        "top_p_reset_ids": ((), _NO_DECAY),
        "bad": (([],), "use bad_words"),
        "bad_token_ids": (([],), "give them -inf in logit_bias"),
        "embedding_bias": ((), "use logit_bias"),
        "no_repeat_ngram_size": ((0,), "use transformers' processor as logits_processor"),
        "add_special_tokens": ((True,), "encode the prompt yourself, and pass its token ids"),
        "spaces_between_special_tokens": ((True,), "decode the token ids yourself"),
        "exclude_input_from_output": ((True,), "the prompt is in the result's prompt_token_ids"),
        "return_context_logits": ((False,), "use prompt_logprobs"),
        "additional_model_outputs": (([],), "only the logits can be returned"),
    },
    level=logging.INFO,  # A script may make options for each prompt.
)


@_OTHER_OPTIONS
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is decoded. Every option means the same with speculation as without.

    With no temperature and no filter (`top_k`, `top_p`, `min_p`) decoding is greedy. With a
    filter, an unset temperature is 1. Without `max_tokens` the output runs to EOS or the context
    limit; 0, with `prompt_logprobs`, only scores the prompt. A bad value raises `ValueError`.

    A `logits_processor` is called once for each output token, in order, as `processor(token_ids,
    logits)`, with all the tokens so far and `[vocab]` logits. It changes them in place or returns
    new ones. One with the attribute `stateless = True` is also called on drafts, so that more are
    accepted. It may be one of transformers'.
    """

    max_tokens: int | None = option("The most tokens to generate.", low=0)
    temperature: float | None = option("Divides the logits; 0 is greedy.", low=0)
    top_k: int | None = option("Keeps this many of the likeliest tokens; 0 or -1, all.", low=-1)
    top_p: float | None = option("Keeps the likeliest tokens, up to this mass.", low=0, high=1)
    min_p: float | None = option("Drops tokens below this share of the likeliest.", low=0, high=1)
    seed: int | None = option("Gives the same text every time.", low=-(2**63), high=2**64 - 1)
    n: int = option("The number of samples for each prompt.", 1, low=1, high=MAX_SAMPLES)
    stop: Sequence[str] | str | None = option("Strings that end the output, and are left out.")
    stop_token_ids: Sequence[int] | None = option("Tokens that end it; in its ids, not its text.")
    include_stop_str_in_output: bool = option("Keeps the stop string or token in the text.", False)
    skip_special_tokens: bool = option("Leaves special tokens out of the text.", True)
    truncate_prompt_tokens: int | None = option(
        "Keeps only this many of the prompt's last tokens; -1, as many as fit.", low=-1
    )
    ignore_eos: bool = option("Goes on after the model's end-of-sequence tokens.", False)
    end_id: int | None = option(
        "Replaces the model's end-of-sequence tokens; -1 leaves none.", low=-1, offered_in=()
    )
    min_tokens: int = option("No stop token or string counts within this many tokens.", 0, low=0)
    repetition_penalty: float = option("Above 1, lowers tokens of the prompt and the output.", 1.0)
    presence_penalty: float = option("Subtracted once from each token of the output.", 0.0)
    frequency_penalty: float = option("Subtracted for each time a token is in the output.", 0.0)
    logit_bias: Mapping[int, float] | None = option(
        'Added to the logits, by token id; in JSON, such as {"13": -5}.', check=_check_bias
    )
    allowed_token_ids: Sequence[int] | None = option("The only tokens that may be generated.")
    bad_words: Sequence[str] | None = option("Strings whose last token never follows the others.")
    logits_processor: LogitsProcessors | None = option(
        "A function that edits the logits, or a list of them.",
        check=check_processors,
        offered_in=(),
    )
    logprobs: int | None = option(
        "Reports each token's logprob, and this many likeliest.", low=0, check=_check_logprobs
    )
    prompt_logprobs: int | None = option("Reports raw logprobs for the prompt likewise.", low=0)
    logprobs_mode: Literal["raw", "processed"] = option(
        "raw reports the model's own logprobs, processed those after all options.", "raw"
    )
    return_generation_logits: bool = option(
        "Returns the target's raw logits at each output token.", False, offered_in=()
    )
    draft_len: int | None = option(
        "Fixes this request's drafts a step; 0 turns speculation off for it.",
        low=0,
        high=MAX_DRAFT_LEN,
        offered_in=("server", "files"),  # The flag is `LLM`'s.
    )
    prediction: str | Sequence[int] | None = option(
        "What the output is expected to resemble, used as drafts.", check=_check_prediction
    )
    guided_decoding: GuidedDecodingParams | None = option(
        'A form that the output must have; in JSON, such as {"regex": "a+"}.', check=_check_guide
    )

    def __post_init__(self) -> None:
        for name, declared in OPTIONS.items():
            object.__setattr__(self, name, declared.checked(name, getattr(self, name)))
        if self.repetition_penalty <= 0:
            raise bad_value("repetition_penalty", self.repetition_penalty, "above 0")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise bad_value("min_tokens", self.min_tokens, f"at most max_tokens={self.max_tokens}")
        if self.allowed_token_ids == ():
            raise bad_value("allowed_token_ids", [], "a list of at least one token id")
        if self.truncate_prompt_tokens == 0:
            raise bad_value("truncate_prompt_tokens", 0, "at least 1, or -1")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise bad_value("max_tokens", 0, "at least 1, unless prompt_logprobs is set")

    @property
    def own_end_ids(self) -> tuple[int, ...]:
        """`end_id`, if it is a token."""
        return () if self.end_id is None or self.end_id < 0 else (self.end_id,)

    @property
    def is_greedy(self) -> bool:
        """Whether the options leave only the likeliest token."""
        unset = (self.temperature, self.top_k, self.top_p, self.min_p) == (None,) * 4
        return unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0


OPTIONS = declared_options(SamplingParams)
_ATTRIBUTES = "".join(f"\n    {name}: {declared.help}" for name, declared in OPTIONS.items())
SamplingParams.__doc__ = f"{inspect.getdoc(SamplingParams)}\n\nAttributes:{_ATTRIBUTES}"


def offered_in(front_end: FrontEnd) -> dict[str, Option]:
    """Returns the options that a front end takes, by name."""
    return {name: each for name, each in OPTIONS.items() if front_end in each.offered_in}
