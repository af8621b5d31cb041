"""Describes a TensorRT-LLM request by one of ours, its *mirror*."""

import importlib
from typing import Any

from specstep.core.errors import SpecstepError
from specstep.core.request import LlmRequest
from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import bad_value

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
        ValueError: The request has an option that specstep cannot follow.
    """
    tokens = request.get_tokens(BEAM)
    if mirror is None or mirror.is_finished or not _is_start_of(mirror, request, tokens):
        end_id = request.py_end_id
        mirror = LlmRequest(
            request.py_request_id,
            tokens[: request.py_orig_prompt_len],
            _sampling_params(request),
            eos_token_ids=() if end_id is None or end_id < 0 else (end_id,),
        )
    mirror.tokens += tokens[len(mirror.tokens) :]
    return mirror


def _is_start_of(mirror: LlmRequest, request: Any, tokens: list[int]) -> bool:
    is_same = mirror.request_id == request.py_request_id
    return is_same and tokens[: len(mirror.tokens)] == mirror.tokens


def _option(config: Any, *names: str) -> Any:
    """Reads a field under any of its names. Older versions hold each value in a list of one."""
    value = next((getattr(config, name) for name in names if hasattr(config, name)), None)
    return value[0] if isinstance(value, list) else value


def _sampling_params(request: Any) -> SamplingParams:
    config, max_tokens = request.sampling_config, request.py_max_new_tokens
    if (beam_width := _option(config, "beam_width")) not in (None, 1):
        raise bad_value("beam_width", beam_width, "1")
    bias = getattr(request, "_py_embedding_bias_1d", None)
    wants_logprobs = getattr(request, "py_return_log_probs", False)
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min(_option(config, "min_length", "min_tokens") or 0, max_tokens),
        seed=_option(config, "random_seed", "seed"),
        temperature=_option(config, "temperature"),
        top_k=_option(config, "top_k"),
        top_p=_option(config, "top_p"),
        min_p=_option(config, "min_p") or None,
        repetition_penalty=_option(config, "repetition_penalty"),
        presence_penalty=_option(config, "presence_penalty"),
        frequency_penalty=_option(config, "frequency_penalty"),
        logit_bias=None if bias is None else {i: b for i, b in enumerate(bias.tolist()) if b},
        logprobs=getattr(request, "py_num_logprobs", 0) if wants_logprobs else None,
    )
