"""TensorRT-LLM's configuration objects, as other spellings of `LLM`'s arguments."""

import dataclasses
import os
import reprlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.tree import check_tree_size
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.drafter.pattern_pool import PoolRule
from specstep.settings import Settings

_RELAXED = "it would keep drafts that the target did not choose, and change the text"
# Fields of the heads' configs, each with the only value that can be followed, and the reason.
_FIXED: dict[str, tuple[Any, str]] = {
    "greedy_sampling": (True, _RELAXED),
    "posterior_threshold": (None, _RELAXED),
    "use_relaxed_acceptance_for_thinking": (False, _RELAXED),
    "eagle_choices": (None, "a tree follows the draft's confidence; set max_total_draft_tokens"),
    "eagle3_model_arch": ("llama3", "a head must have Llama's or Qwen's layers"),
    "use_mtp_vanilla": (False, "one MTP layer gives all the drafts of a step"),
    "sa_config": (None, 'n-grams join a head only under draft_len="auto"'),
}


@dataclass(frozen=True, kw_only=True)
class DraftTargetDecodingConfig:
    """Drafts with a second model: `LLM(draft=speculative_model, draft_len=max_draft_len)`.

    Attributes:
        max_draft_len: The drafts a step; unset chooses them for speed.
        speculative_model: The draft's hub name or folder.
        speculative_model_dir: An older name for it.
    """

    max_draft_len: int | None = None
    speculative_model: str | os.PathLike[str] | None = None
    speculative_model_dir: str | os.PathLike[str] | None = None
    decoding_type: ClassVar[str] = "Draft_Target"

    def __post_init__(self) -> None:
        _draft_settings(self)


@dataclass(frozen=True, kw_only=True)
class NGramDecodingConfig:
    """Drafts by copying: `LLM(draft="ngram", draft_len=max_draft_len)`.

    With no other field set, it copies from the longest match in the request's own text.

    Attributes:
        max_draft_len: The drafts a step; unset chooses them for speed.
        max_matching_ngram_size: The most tokens to match; 2 if only a field below asks for a table.
        is_keep_all: False keeps only a pattern's first occurrence.
        is_use_oldest: False copies from a pattern's latest occurrence, rather than its first.
        is_public_pool: True copies from other requests of the same `cache_salt` too.
    """

    max_draft_len: int | None = None
    max_matching_ngram_size: int | None = None
    is_keep_all: bool | None = None
    is_use_oldest: bool | None = None
    is_public_pool: bool | None = None
    decoding_type: ClassVar[str] = "NGram"

    def __post_init__(self) -> None:
        _draft_settings(self)


@dataclass(frozen=True, kw_only=True)
class _HeadDecodingConfig:
    max_draft_len: int | None = None
    max_total_draft_tokens: int | None = None
    use_dynamic_tree: bool | None = False
    dynamic_tree_max_topK: int | None = None
    speculative_model: str | os.PathLike[str] | None = None
    speculative_model_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        _draft_settings(self)


@dataclass(frozen=True, kw_only=True)
class EagleDecodingConfig(_HeadDecodingConfig):
    """Drafts with a head: `LLM(draft=speculative_model, draft_len=max_draft_len)`.

    `eagle_choices`, `greedy_sampling`, `posterior_threshold` and `eagle3_model_arch` are refused
    unless they have their defaults. `eagle3_one_model`, `num_eagle_layers` and
    `max_non_leaves_per_layer` arrange TensorRT-LLM's own engine, and have no effect.

    Attributes:
        max_draft_len: The drafts a step, or a tree's depth; unset chooses them for speed.
        max_total_draft_tokens: As for `LLM`.
        use_dynamic_tree: Makes that `dynamic_tree_max_topK * max_draft_len`, where it is unset.
        speculative_model: The head's hub name or folder. `speculative_model_dir` is an older name.
        eagle3_layers_to_capture: Sets `draft_layers`, but names the layers whose outputs are read,
            so each number is one less. -1 is the state after the final norm.
    """

    eagle3_layers_to_capture: Collection[int] | None = None
    eagle_choices: list[list[int]] | str | None = None
    greedy_sampling: bool | None = True
    posterior_threshold: float | None = None
    eagle3_model_arch: str = "llama3"
    eagle3_one_model: bool | None = True
    num_eagle_layers: int | None = None
    max_non_leaves_per_layer: int | None = None
    decoding_type: ClassVar[str] = "Eagle"


@dataclass(frozen=True, kw_only=True)
class MTPDecodingConfig(_HeadDecodingConfig):
    """Drafts with the target's own MTP layer: `LLM(draft="mtp", draft_len=max_draft_len)`.

    `use_relaxed_acceptance_for_thinking` and `use_mtp_vanilla` are refused if they are set. The
    fields that tune relaxed acceptance, and `mtp_eagle_one_model`, have no effect.

    Attributes:
        max_draft_len: The drafts a step, or a tree's depth; unset chooses them for speed.
        num_nextn_predict_layers: An older name for it.
        max_total_draft_tokens: As for `LLM`.
        use_dynamic_tree: Makes that `dynamic_tree_max_topK * max_draft_len`, where it is unset.
        speculative_model: If given, it must be the target.
    """

    num_nextn_predict_layers: int | None = None
    use_relaxed_acceptance_for_thinking: bool = False
    relaxed_topk: int = 1
    relaxed_delta: float = 0.0
    begin_thinking_phase_token: int | None = None
    end_thinking_phase_token: int | None = None
    use_mtp_vanilla: bool = False
    mtp_eagle_one_model: bool = True
    decoding_type: ClassVar[str] = "MTP"


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig:
    """The KV cache's settings.

    Attributes:
        enable_block_reuse: False turns `enable_prefix_caching` off.
        max_tokens: Sets `kv_cache_tokens`.
        free_gpu_memory_fraction: The most of the device's free memory, a CPU's too, that the
            caches may take. With `max_tokens`, the lower limit holds.
    """

    enable_block_reuse: bool = True
    max_tokens: int | None = None
    free_gpu_memory_fraction: float | None = None


def apply_configs(settings: Settings, speculative_config: Any, kv_cache_config: Any) -> Settings:
    """Folds in configs, ours or TensorRT-LLM's, which are known by their attributes alone."""
    changes: dict[str, Any] = {}
    if speculative_config is not None:
        if settings.draft is not None or settings.draft_len != "auto":
            raise ValueError("give either speculative_config or draft and draft_len, not both")
        changes |= _draft_settings(speculative_config)
        for name in ("draft_layers", "max_total_draft_tokens"):
            if name in changes and getattr(settings, name) is not None:
                raise ValueError(f"speculative_config sets {name}; give it in one place, not both")
        if speculative_config.decoding_type == MTPDecodingConfig.decoding_type:
            _check_own_layers(speculative_config, settings.model)
    if kv_cache_config is not None:
        changes |= _cache_settings(kv_cache_config, settings)
    return dataclasses.replace(settings, **changes)


def _draft_settings(config: Any) -> dict[str, Any]:
    kind = getattr(config, "decoding_type", None)
    if kind not in ("Draft_Target", "NGram", "Eagle", "Eagle3", "MTP"):
        wanted = "a DraftTarget, NGram, Eagle, Eagle3 or MTP DecodingConfig"
        raise bad_value("speculative_config", kind or config, wanted)
    name = "max_draft_len"
    if config.max_draft_len is None and kind == "MTP":
        name = "num_nextn_predict_layers"
    if (length := getattr(config, name, None)) is not None:
        length = check_int(name, length, 0, MAX_DRAFT_LEN)
    changes: dict[str, Any] = {"draft_len": "auto" if length is None else length}
    if kind == "NGram":
        return changes | {"draft": "ngram", "pool_rule": _pool_rule(config)}
    if kind != "Draft_Target":
        changes |= _head_settings(config, length)
    return changes | {"draft": "mtp" if kind == "MTP" else _draft_model(config)}


def _head_settings(config: Any, length: int | None) -> dict[str, Any]:
    for name, (allowed, reason) in _FIXED.items():
        if (value := getattr(config, name, None)) not in (None, allowed):
            raise ValueError(f"{name}={reprlib.repr(value)} is not supported: {reason}")
    changes: dict[str, Any] = {}
    size = getattr(config, "max_total_draft_tokens", None)
    is_tree = getattr(config, "use_dynamic_tree", None)
    check_choice("use_dynamic_tree", is_tree, (None, False, True))
    if is_tree and size is None:
        width = getattr(config, "dynamic_tree_max_topK", None)
        if width is None or length is None:
            raise ValueError(
                "use_dynamic_tree needs max_total_draft_tokens, "
                "or dynamic_tree_max_topK and max_draft_len"
            )
        size = check_int("dynamic_tree_max_topK", width, 1) * length
    if size not in (None, length):
        changes["max_total_draft_tokens"] = check_tree_size(size, length or 1)
    if (outputs := getattr(config, "eagle3_layers_to_capture", None)) is not None:
        if not (isinstance(outputs, set | frozenset | list | tuple) and outputs):
            raise bad_value("eagle3_layers_to_capture", outputs, "a set of layers")
        layers = {check_int("each of eagle3_layers_to_capture", layer, -1) + 1 for layer in outputs}
        changes["draft_layers"] = [*sorted(layers - {0}), *["norm"] * (0 in layers)]
    return changes


def _check_own_layers(config: Any, model: Any) -> None:
    own = os.fspath(model) if isinstance(model, os.PathLike) else model
    for name in _model_names(config):
        if str(name) != own:
            raise bad_value("speculative_model", name, "the target, which holds the MTP layers")


def _pool_rule(config: Any) -> PoolRule | None:
    size = getattr(config, "max_matching_ngram_size", None)
    switches = {
        n: getattr(config, n, None) for n in ("is_keep_all", "is_use_oldest", "is_public_pool")
    }
    for name, value in switches.items():
        check_choice(name, value, (None, False, True))
    keeps_all, oldest, is_public = switches.values()
    if size is None and not (oldest or is_public or keeps_all is False):
        return None
    size = 2 if size is None else check_int("max_matching_ngram_size", size, 1, MAX_DRAFT_LEN)
    return PoolRule(size, oldest is not False or keeps_all is False, bool(is_public))


def _model_names(config: Any) -> list[Any]:
    names = [getattr(config, name, None) for name in ("speculative_model", "speculative_model_dir")]
    return [name for name in names if name is not None]


def _draft_model(config: Any) -> Any:
    given = _model_names(config)
    if not given or given[0] != given[-1]:
        raise ValueError(f"{type(config).__name__} needs one speculative_model")
    return given[0]


def _cache_settings(config: Any, settings: Settings) -> dict[str, Any]:
    if not (hasattr(config, "enable_block_reuse") and hasattr(config, "max_tokens")):
        raise bad_value("kv_cache_config", config, "a KvCacheConfig")
    if config.max_tokens is not None and settings.kv_cache_tokens is not None:
        raise ValueError("give either kv_cache_config.max_tokens or kv_cache_tokens, not both")
    size = settings.kv_cache_tokens if config.max_tokens is None else config.max_tokens
    fraction = getattr(config, "free_gpu_memory_fraction", None)
    if fraction is not None and not (type(fraction) in (int, float) and 0 < fraction <= 1):
        raise bad_value("free_gpu_memory_fraction", fraction, "above 0 and at most 1")
    return {
        "cache_fraction": fraction,
        "enable_prefix_caching": settings.enable_prefix_caching and config.enable_block_reuse,
        "kv_cache_tokens": size,
    }
