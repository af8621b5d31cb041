"""TensorRT-LLM's configuration objects, as other spellings of `LLM`'s arguments."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, ClassVar

from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.validation import bad_value, check_int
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

    The fields after the first have no effect: the drafter always copies from the longest match in
    the request's own text.
    """

    max_draft_len: int | None = None
    max_matching_ngram_size: int = 2
    is_keep_all: bool = True
    is_use_oldest: bool = True
    is_public_pool: bool = True
    decoding_type: ClassVar[str] = "NGram"

    def __post_init__(self) -> None:
        _draft_settings(self)


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig:
    """The KV cache's settings.

    Attributes:
        enable_block_reuse: False turns `enable_prefix_caching` off.
        max_tokens: Sets `kv_cache_tokens`.
        free_gpu_memory_fraction: Has no effect: only `max_tokens` sizes the cache.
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
    length = config.max_draft_len
    return {
        "draft": "ngram" if kind == NGramDecodingConfig.decoding_type else _draft_model(config),
        "draft_len": (
            "auto" if length is None else check_int("max_draft_len", length, 0, MAX_DRAFT_LEN)
        ),
    }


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
    return {
        "enable_prefix_caching": settings.enable_prefix_caching and config.enable_block_reuse,
        "kv_cache_tokens": size,
    }
