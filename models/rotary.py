"""Rotary position embeddings, with the scalings that do not depend on a sequence's length."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from specstep.core.validation import bad_value, check_float

_POSITIONS_AT_ONCE = 4096


@dataclass(frozen=True)
class Rotary:
    """How far each pair of a head's channels turns from one position to the next.

    Attributes:
        frequencies: `[head_dim / 2]` float32, in radians.
        gain: Multiplies the cosines and sines.
    """

    frequencies: Tensor
    gain: float = 1.0

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], head_dim: int) -> Self:
        """Reads transformers' `rope_parameters`, whose `rope_type` is one of `SCALINGS`."""
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies = 1 / _positive(parameters, "rope_theta") ** exponents
        return cls(*SCALINGS[parameters["rope_type"]](frequencies, parameters))

    def table(self, num_positions: int) -> Tensor:
        """Returns `[num_positions, head_dim]` float32: the cosines, then the sines."""
        table = torch.empty(num_positions, 2 * len(self.frequencies), dtype=torch.float32)
        positions = torch.arange(num_positions, dtype=torch.float32)
        for rows, chunk in zip(
            table.split(_POSITIONS_AT_ONCE), positions.split(_POSITIONS_AT_ONCE), strict=True
        ):
            # The angles are rounded as they were in training. Taking their cosines in float64
            # keeps the maths library's own rounding out of the result.
            angles = torch.outer(chunk, self.frequencies).double()
            rows.copy_(torch.cat((angles.cos(), angles.sin()), dim=1) * self.gain)
        return table


def context_limits(trained: int, parameters: Mapping[str, Any]) -> tuple[int, int]:
    """Returns a model's context by default, and the longest that may be asked for.

    Args:
        trained: Its `max_position_embeddings`.
        parameters: Its `rope_parameters`.
    """
    kind, factor = parameters.get("rope_type"), parameters.get("factor")
    if kind == "yarn" and factor:
        original = parameters.get("original_max_position_embeddings") or trained
        limit = max(trained, int(original * factor))
        return limit, limit
    if kind == "linear" and factor:
        # Some of these configs give the length before it was stretched, and some the one after.
        return trained, max(trained, int(trained * factor))
    return trained, trained


def _positive(parameters: Mapping[str, Any], key: str, default: float | None = None) -> float:
    value = parameters.get(key)
    return check_float(key, default if value is None else value, 1e-9)


def _blend(frequencies: Tensor, factor: float, slowed: Tensor) -> Tensor:
    """Divides each frequency by `factor`, to the degree `slowed`, which is cut to 0 to 1."""
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1))


def _linear(frequencies: Tensor, parameters: Mapping[str, Any]) -> tuple[Tensor, float]:
    return frequencies / _positive(parameters, "factor"), 1.0


def _llama3(frequencies: Tensor, parameters: Mapping[str, Any]) -> tuple[Tensor, float]:
    """Slows the channels that made few turns over the original context."""
    turns = frequencies * _positive(parameters, "original_max_position_embeddings") / math.tau
    few, many = _positive(parameters, "low_freq_factor"), _positive(parameters, "high_freq_factor")
    slowed = (many - turns) / max(many - few, 1e-9)
    return _blend(frequencies, _positive(parameters, "factor"), slowed), 1.0


def _yarn(frequencies: Tensor, parameters: Mapping[str, Any]) -> tuple[Tensor, float]:
    """The same with a ramp over the channels' numbers, and sharper scores (Peng et al. 2023)."""
    context = _positive(parameters, "original_max_position_embeddings")
    factor = _positive(parameters, "factor", parameters["max_position_embeddings"] / context)
    pairs, theta = len(frequencies), check_float("rope_theta", parameters["rope_theta"], 2)

    def channel_with(turns: float) -> float:
        return pairs * math.log(context / (turns * math.tau), theta)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first = channel_with(_positive(parameters, "beta_fast", 32))
    last = channel_with(_positive(parameters, "beta_slow", 1))
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = (torch.arange(pairs, dtype=torch.float32) - first) / (last - first or 1e-3)

    gain = sharpening(1)
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        gain = sharpening(_positive(parameters, "mscale"))
        gain /= sharpening(_positive(parameters, "mscale_all_dim"))
    return _blend(frequencies, factor, slowed), _positive(parameters, "attention_factor", gain)


def _longrope(frequencies: Tensor, parameters: Mapping[str, Any]) -> tuple[Tensor, float]:
    """Divides each frequency by a factor of its own, if short and long sequences share them."""
    factors = parameters.get("short_factor")
    if not isinstance(factors, list) or len(factors) != len(frequencies):
        raise bad_value("the rotary factors", factors, f"{len(frequencies)} numbers")
    divisors = torch.tensor([check_float("a rotary factor", factor, 1e-9) for factor in factors])
    context = max(_positive(parameters, "original_max_position_embeddings"), 2)
    stretch = _positive(parameters, "factor", parameters["max_position_embeddings"] / context)
    gain = math.sqrt(1 + math.log(max(stretch, 1), context))
    return frequencies / divisors, _positive(parameters, "attention_factor", gain)


SCALINGS: dict[str, Callable[[Tensor, Mapping[str, Any]], tuple[Tensor, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
