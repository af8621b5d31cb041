"""A request's options."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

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


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How one request is decoded. Every option means the same with speculation as without.

    With no temperature and no filter (`top_k`, `top_p`, `min_p`) decoding is greedy. With a
    filter, an unset temperature is 1. A bad value raises `ValueError`.

    Attributes:
        max_tokens: The most tokens to generate; unset runs to EOS or the context limit. 0, with
            `prompt_logprobs`, only scores the prompt.
        temperature: Divides the logits; 0 is greedy.
        top_k: Keeps this many of the likeliest tokens; 0 and -1 keep all.
        top_p: Keeps the fewest likeliest tokens whose mass reaches this.
        min_p: Drops tokens less likely than this share of the likeliest.
        seed: Fixes this request's random numbers, whatever else runs.
        n: The number of samples.
        stop: Strings that end the output, and are left out of its text.
        stop_token_ids: Tokens that end the output; kept in its ids, left out of its text.
        ignore_eos: Goes on after the model's end-of-sequence tokens.
        min_tokens: No stop token or string ends the output within this many tokens.
        repetition_penalty: Above 1, lowers tokens of the prompt and the output.
        presence_penalty: Subtracted once from each token of the output.
        frequency_penalty: Subtracted for each time a token is in the output.
        logit_bias: Added to the logits, by token id.
        allowed_token_ids: The only tokens that may be generated.
        bad_words: Strings whose last token is never generated after their others.
        logits_processor: Called once for each output token, in order, as `processor(token_ids,
            logits)`, with all the tokens so far and `[vocab]` logits. It changes them in place or
            returns new ones. One with the attribute `stateless = True` is also called on drafts,
            so that more are accepted. It may be one of transformers', or a list of processors.
        logprobs: Reports each token's log-probability, and that of this many likeliest tokens.
        prompt_logprobs: The same for the prompt's tokens.
        logprobs_mode: `"raw"` reports the model's own values, `"processed"` those after all
            options. The prompt's are always raw.
        draft_len: Fixes this request's drafts a step; 0 turns speculation off for it.
        prediction: Text or token ids that the output is expected to resemble, used as drafts.
        guided_decoding: A form that the output must have.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    logits_processor: LogitsProcessors | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    draft_len: int | None = None
    prediction: str | Sequence[int] | None = None
    guided_decoding: GuidedDecodingParams | None = None

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            # None always means "not set", so that options can be passed on as they came.
            checked = getattr(SamplingParams, name) if value is None else check(name, value)
            object.__setattr__(self, name, checked)
        if self.repetition_penalty <= 0:
            raise bad_value("repetition_penalty", self.repetition_penalty, "above 0")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise bad_value("min_tokens", self.min_tokens, f"at most max_tokens={self.max_tokens}")
        if self.allowed_token_ids == ():
            raise bad_value("allowed_token_ids", [], "a list of at least one token id")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise bad_value("max_tokens", 0, "at least 1, unless prompt_logprobs is set")
        if not isinstance(self.guided_decoding, GuidedDecodingParams | None):
            raise bad_value("guided_decoding", self.guided_decoding, "a GuidedDecodingParams")

    @property
    def is_greedy(self) -> bool:
        """Whether the options leave only the likeliest token."""
        unset = (self.temperature, self.top_k, self.top_p, self.min_p) == (None,) * 4
        return unset or self.temperature == 0 or self.top_k == 1 or self.top_p == 0


def _check_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise bad_value(name, value, "a mapping from token id to bias")
    checked = {}
    for token, bias in zip(check_token_ids(name, value.keys()), value.values(), strict=True):
        is_usual = type(bias) in (float, int) and -1e38 < bias < 1e38
        is_valid = is_usual or bias == -math.inf
        checked[token] = float(bias) if is_valid else check_float(f"{name}[{token}]", bias)
    return checked


def _check_one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    check_choice(name, value, choices)
    return value


def _check_prediction(name: str, value: Any) -> str | tuple[int, ...]:
    return check_text(name, value) if isinstance(value, str) else check_token_ids(name, value)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "max_tokens": check_int,
    "temperature": partial(check_float, low=0),
    "top_k": partial(check_int, low=-1),
    "top_p": partial(check_float, low=0, high=1),
    "min_p": partial(check_float, low=0, high=1),
    "seed": partial(check_int, low=-(2**63), high=2**64 - 1),
    "n": partial(check_int, low=1, high=MAX_SAMPLES),
    "stop": check_strings,
    "stop_token_ids": check_token_ids,
    "ignore_eos": partial(_check_one_of, choices=(False, True)),
    "min_tokens": check_int,
    "repetition_penalty": check_float,
    "presence_penalty": check_float,
    "frequency_penalty": check_float,
    "logit_bias": _check_bias,
    "allowed_token_ids": check_token_ids,
    "bad_words": check_strings,
    "logits_processor": check_processors,
    "logprobs": check_int,
    "prompt_logprobs": check_int,
    "logprobs_mode": partial(_check_one_of, choices=("raw", "processed")),
    "draft_len": partial(check_int, high=MAX_DRAFT_LEN),
    "prediction": _check_prediction,
}
