"""TensorRT-LLM's configuration objects, as other spellings of `LLM`'s arguments."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, ClassVar

from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.drafter.pattern_pool import PoolRule
from specstep.settings import Settings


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
    if kv_cache_config is not None:
        changes |= _cache_settings(kv_cache_config, settings)
    return dataclasses.replace(settings, **changes)


def _draft_settings(config: Any) -> dict[str, Any]:
    kind = getattr(config, "decoding_type", None)
    if kind not in (DraftTargetDecodingConfig.decoding_type, NGramDecodingConfig.decoding_type):
        wanted = "a DraftTargetDecodingConfig or an NGramDecodingConfig"
        raise bad_value("speculative_config", kind or config, wanted)
    length, copies = config.max_draft_len, kind == NGramDecodingConfig.decoding_type
    return {
        "draft": "ngram" if copies else _draft_model(config),
        "pool_rule": _pool_rule(config) if copies else None,
        "draft_len": (
            "auto" if length is None else check_int("max_draft_len", length, 0, MAX_DRAFT_LEN)
        ),
    }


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


def _draft_model(config: Any) -> Any:
    names = [getattr(config, name, None) for name in ("speculative_model", "speculative_model_dir")]
    given = [name for name in names if name is not None]
    if not given or given[0] != given[-1]:
        raise ValueError("DraftTargetDecodingConfig needs one speculative_model")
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
