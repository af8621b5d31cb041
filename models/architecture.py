"""Reads a `config.json` of a native family into the options of the one decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from specstep.core.validation import bad_value, check_choice, check_float, check_int
from specstep.models import refusals
from specstep.models.mixture import Mixture
from specstep.models.rotary import SCALINGS, Rotary, context_limits


class NotNativeError(Exception):
    """The model may be sound, but it uses something that the native decoder lacks."""


# What each family assumes where its config is silent, and what it fixes whatever the config says.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = {"attention_bias": False, "mlp_bias": False, "_qkv_bias": True}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "qwen2": _QWEN,
    "mimo": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mixtral": {
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": {
        **_QWEN,
        "num_key_value_heads": 4,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "decoder_sparse_step": 1,
    },
}
_FIXED: dict[str, dict[str, Any]] = {
    "llama": {"sliding_window": None, "layer_types": None},
    "mistral": {"attention_bias": False, "mlp_bias": False},
    "qwen2": _QWEN2,
    "mimo": _QWEN2,
    "qwen3": {"mlp_bias": False, "_qk_norm": True},
    "mixtral": {
        "attention_bias": False,
        "mlp_bias": False,
        "layer_types": None,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": None,
    },
    "qwen3_moe": {"mlp_bias": False, "_qk_norm": True, "layer_types": None, "max_window_layers": 0},
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
# transformers acts on these in every family.
_FOREIGN_KEYS = ("per_layer_config", "configuration_files")
_ORIGINAL_LIMIT = "original_max_position_embeddings"
_MAX_SIZE = 2**31 - 1
_MAX_COUNT = 4096  # For what is allocated before any tensor's shape can confirm it.


def is_native_class(name: str | None) -> bool:
    """Says whether a config names no class of its own, or transformers' for a native family."""
    stems = (family.replace("_", "") for family in _DEFAULTS)
    return name is None or name.lower().removesuffix("forcausallm") in stems


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The shape of a model of a native family.

    Attributes:
        vocab_rows: The rows of the stored embedding, padding included.
        context_limits: The longest sequence by default, and on request.
        windows: For each layer, how many positions it looks back over; `None` for all.
        tied: The output layer is the embedding.
        mixture: The experts, if any layer has them.
    """

    vocab_rows: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    context_limits: tuple[int, int]
    norm_eps: float
    rotary: Rotary
    windows: tuple[int | None, ...]
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    mixture: Mixture | None

    @property
    def num_matrix_weights(self) -> int:
        """The numbers in all matrices, which are nearly the whole model."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        rows = len(self.windows) * (attention + 3 * self.mlp_size)
        if mixture := self.mixture:
            experts = mixture.count * (3 * mixture.size + 1)
            rows += len(mixture.layers) * (experts - 3 * self.mlp_size)
        return (rows + self.vocab_rows * (1 if self.tied else 2)) * self.hidden_size

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Reads a config.

        Raises:
            NotNativeError: The native decoder does not cover this model.
            ValueError: A value is missing or makes no sense.
        """
        if config.get("model_type") in tuple(_DEFAULTS) and (reason := refusals.for_config(config)):
            raise ValueError(reason)
        return cls.of_layers(config)

    @classmethod
    def of_layers(cls, config: Mapping[str, Any]) -> Self:
        """The same for a config that need not be a whole model's."""
        family = config.get("model_type")
        if not isinstance(family, str) or family not in _DEFAULTS:
            raise NotNativeError(f"the model type {family!r}")
        config = {**_DEFAULTS[family], **config, **_FIXED[family]}
        if key := next(filter(config.get, _FOREIGN_KEYS), None):
            raise NotNativeError(f"the setting {key}")
        if config.get("hidden_act", "silu") not in ("silu", "swish"):
            raise NotNativeError(f"the activation {config['hidden_act']!r}")

        hidden_size = _size(config, "hidden_size")
        num_heads = _size(config, "num_attention_heads", limit=_MAX_COUNT)
        num_kv_heads = _size(config, "num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise bad_value("num_key_value_heads", num_kv_heads, f"a divisor of {num_heads}")
        head_dim = _size(config, "head_dim", hidden_size // num_heads, _MAX_COUNT)
        if head_dim % 2:
            raise bad_value("head_dim", head_dim, "even")
        trained = _size(config, "max_position_embeddings")
        rope = _rope_parameters(config)
        rotary = Rotary.from_parameters(rope, head_dim)
        windows = _windows(config)
        return cls(
            vocab_rows=_size(config, "vocab_size"),
            hidden_size=hidden_size,
            mlp_size=_size(config, "intermediate_size"),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            context_limits=context_limits(trained, rope),
            norm_eps=check_float("rms_norm_eps", config.get("rms_norm_eps", 1e-6), 0),
            rotary=rotary,
            windows=windows,
            tied=_flag(config, "tie_word_embeddings"),
            qkv_bias="_qkv_bias" in _FIXED[family] or _flag(config, "attention_bias"),
            output_bias=_flag(config, "attention_bias"),
            mlp_bias=_flag(config, "mlp_bias"),
            qk_norm="_qk_norm" in _FIXED[family],
            mixture=Mixture.from_config(config, hidden_size, len(windows)),
        )


def _size(
    config: Mapping[str, Any], key: str, default: int | None = None, limit: int = _MAX_SIZE
) -> int:
    value = config.get(key)
    return check_int(key, default if value is None else value, 1, limit)


def _flag(config: Mapping[str, Any], key: str) -> bool:
    check_choice(key, config.get(key), (True, False, None))
    return bool(config.get(key))


def _rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the older `rope_theta` and `rope_scaling` with the newer `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise bad_value("rope_scaling or rope_parameters", given, "an object")
    limit = config["max_position_embeddings"]
    parameters = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "max_position_embeddings": limit,
        _ORIGINAL_LIMIT: limit,
        **given,
    }
    # This one value counts for more outside the rotary's own settings than among them.
    parameters[_ORIGINAL_LIMIT] = config.get(_ORIGINAL_LIMIT) or parameters[_ORIGINAL_LIMIT]
    if parameters["rope_type"] == "dynamic":
        # Dynamic scaling starts only beyond `max_position_embeddings`, where no sequence goes.
        parameters["rope_type"] = "default"
    # With two lists of factors, a position's angle depends on the sequence's length.
    short, long = parameters.get("short_factor"), parameters.get("long_factor")
    varies = parameters["rope_type"] == "longrope" and not (short and short == long)
    if parameters["rope_type"] not in tuple(SCALINGS) or varies:
        raise NotNativeError(f"the rotary scaling {parameters['rope_type']!r}")
    if parameters["partial_rotary_factor"] not in (None, 1):
        raise NotNativeError("a partial rotary embedding")
    if any(kind in given for kind in _LAYER_TYPES):
        raise NotNativeError("rotary embeddings that differ by layer")
    return parameters


def _windows(config: Mapping[str, Any]) -> tuple[int | None, ...]:
    num_layers = _size(config, "num_hidden_layers", limit=_MAX_COUNT)
    is_mistral = config["model_type"] in ("mistral", "mixtral")
    window = None
    if config["sliding_window"] is not None and (is_mistral or _flag(config, "use_sliding_window")):
        window = _size(config, "sliding_window")

    kinds = config.get("layer_types")
    if kinds is None:
        first = 0
        if window and not is_mistral:
            first = check_int("max_window_layers", config["max_window_layers"])
        return tuple(window if layer >= first else None for layer in range(num_layers))
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise bad_value("layer_types", kinds, f"a list of {num_layers} names")
    for kind in kinds:
        if kind not in _LAYER_TYPES:
            raise NotNativeError(f"the layer type {kind!r}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
