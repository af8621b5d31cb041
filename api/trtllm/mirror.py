"""Describes a TensorRT-LLM request by one of ours, its *mirror*."""

import importlib
import math
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.request import LlmRequest
from specstep.core.sampling_params import SamplingParams

BEAM = 0


def library(module: str) -> Any:
    """Imports one of TensorRT-LLM's modules."""
    try:
        return importlib.import_module(f"tensorrt_llm.{module}")
    except ImportError as error:
        raise SpecstepError(f"this needs tensorrt_llm, which did not import: {error}") from error


def catch_up(mirror: LlmRequest | None, request: Any) -> LlmRequest:
    """Returns `mirror` with the request's new tokens, or a new one if it describes another.

    Raises:
        ValueError: One of the request's options has a bad value.
    """
    tokens = request.get_tokens(BEAM)
    if mirror is None or mirror.is_finished or tokens[: len(mirror.tokens)] != mirror.tokens:
        mirror = LlmRequest(
            request.py_request_id,
            tokens[: request.py_orig_prompt_len],
            _sampling_params(request),
            eos_token_ids=_end_ids(request.py_end_id),
        )
        mirror.bad_word_ids = tuple(tuple(word) for word in request.py_bad_words or () if word)
        ignored = request.sampling_config.prompt_ignore_length or 0
        mirror.first_counted = min(max(ignored, 0), mirror.prompt_len)
    mirror.tokens += tokens[len(mirror.tokens) :]
    return mirror


@dataclass(frozen=True)
class _BanRepeats:
    """Bans each token that would repeat a run of `size` tokens of the prompt or the output."""

    size: int
    stateless: ClassVar[bool] = True

    def __call__(self, tokens: list[int], logits: Tensor) -> None:
        num_runs = len(tokens) - self.size + 1
        start = tokens[num_runs:]
        ends = [
            tokens[i + len(start)] for i in range(num_runs) if tokens[i : i + len(start)] == start
        ]
        logits[[token for token in ends if token < len(logits)]] = -math.inf


@dataclass(frozen=True)
class _BanEarly:
    """Bans a token until there are `length` tokens in all."""

    token: int
    length: int
    stateless: ClassVar[bool] = True

    def __call__(self, tokens: list[int], logits: Tensor) -> None:
        if len(tokens) < self.length:
            logits[self.token] = -math.inf


def _end_ids(end_id: int | None) -> tuple[int, ...]:
    return () if end_id is None or end_id < 0 else (end_id,)


def _sampling_params(request: Any) -> SamplingParams:
    config, max_tokens = request.sampling_config, request.py_max_new_tokens
    min_tokens = min(config.min_tokens or 0, max_tokens)
    bans: list[Any] = []
    if size := request.py_no_repeat_ngram_size:
        bans.append(_BanRepeats(size))
    if min_tokens and not _end_ids(request.py_end_id):  # `ignore_eos` does not lift this ban.
        length = request.py_orig_prompt_len + min_tokens
        bans += [_BanEarly(token, length) for token in _end_ids(request.py_original_end_id)]
    is_greedy = (config.temperature, config.top_k, config.top_p) == (None, None, None)
    bias = [] if request.py_embedding_bias is None else request.py_embedding_bias.flatten().tolist()
    mode = request.py_logprobs_mode
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        seed=config.seed,
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        min_p=None if is_greedy else config.min_p,
        repetition_penalty=config.repetition_penalty,
        presence_penalty=config.presence_penalty,
        frequency_penalty=config.frequency_penalty,
        logit_bias={token: value for token, value in enumerate(bias) if value},
        logits_processor=bans,
        logprobs=(request.py_num_logprobs or 0) if request.py_return_log_probs else None,
        logprobs_mode=getattr(mode, "value", mode),  # It is a member of an enum, or its value.
    )
