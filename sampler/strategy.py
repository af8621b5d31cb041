"""A request's temperature and cuts: as a public value, and as the kernels take them."""

import math
from typing import Any, TypeAlias

from specstep.core.request import LlmRequest
from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import bad_value
from specstep.ops.sampling.interface import Filters

Strategy: TypeAlias = tuple[Any, ...]

NO_FILTERS = Filters()
FIRST_TOKEN_ONLY = Filters(top_k=1)
_GREEDY = ("greedy", None)
_FIELDS = {
    "temperature": ("temperature",),
    "top_k": ("top_k", "temperature"),
    "top_p": ("top_p", "temperature"),
    "top_k_top_p": ("top_k", "top_p", "temperature"),
    "min_p": ("min_p", "top_k", "top_p", "temperature"),
}


def request_strategy(request: LlmRequest) -> Strategy:
    """Returns a request's filters as a hashable value for `sample`.

    Returns:
        `("greedy", None)`, `("temperature", t)`, `("top_k", k, t)`, `("top_p", p, t)`,
        `("top_k_top_p", k, p, t)` or `("min_p", min_p, k, p, t)`.
    """
    params = request.sampling_params
    if params.is_greedy:
        return _GREEDY
    top_k, top_p = max(params.top_k or 0, 0), params.top_p or 1.0
    temperature = params.temperature or 1.0
    if params.min_p:
        return ("min_p", params.min_p, top_k, top_p, temperature)
    if top_p < 1:
        return (
            ("top_k_top_p", top_k, top_p, temperature) if top_k else ("top_p", top_p, temperature)
        )
    return ("top_k", top_k, temperature) if top_k else ("temperature", temperature)


def strategy_params(strategy: Strategy) -> SamplingParams:
    """Checks a strategy and turns it back into options."""
    match strategy:
        case ("greedy", None):
            return SamplingParams()
        case (str(kind), *values) if 0 < len(values) <= len(_FIELDS.get(kind, ())):
            return SamplingParams(**dict(zip(_FIELDS[kind], values, strict=False)))
    raise bad_value("strategy", strategy, "a value from request_strategy")


def safe_factor(value: float) -> float:
    """Keeps a factor away from 0 and infinity in float32, which would turn logits into NaN."""
    return min(max(value, 1e-30), 1e30)


def filters_of(params: SamplingParams) -> Filters:
    """Returns the filters that give the distribution of a request's tokens, greedy or not."""
    if params.is_greedy:
        return FIRST_TOKEN_ONLY
    return Filters(
        scale=safe_factor(1 / (params.temperature or 1.0)),
        log_min_p=math.log(params.min_p) if params.min_p else -math.inf,
        top_p=safe_factor(params.top_p or 1.0),
        top_k=min(max(params.top_k or 0, 0), 2**31 - 1),
    )
