"""Reads the sampling values that a model's authors recommend."""

from collections.abc import Mapping
from typing import Any

from specstep.core.sampling_params import SamplingParams

_LIMITS = {
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}
_FILTERS = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}


def default_sampling_params(config: Mapping[str, Any], **overrides: Any) -> SamplingParams:
    """Turns the content of a `generation_config.json` into options. Overrides come first."""
    names = _LIMITS if config.get("do_sample") is False else _LIMITS | _FILTERS
    values = {ours: config[key] for key, ours in names.items() if config.get(key) is not None}
    if config.get("do_sample"):
        values.setdefault("temperature", 1.0)
    return SamplingParams(**values | overrides)
