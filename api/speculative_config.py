"""TensorRT-LLM's speculative configs, as other spellings of `LLM`'s arguments."""

import dataclasses
import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from specstep.core.arguments import OtherArguments
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.tree import check_tree_size
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.drafter.pattern_pool import PoolRule
from specstep.settings import Settings

_RELAXED = "it would keep drafts that the target did not choose, and change the text"
_FIELDS = OtherArguments(
    tuning="""
        allow_advanced_sampling begin_thinking_phase_token draft_len_schedule eagle3_one_model
        end_thinking_phase_token max_concurrency max_non_leaves_per_layer mtp_eagle_one_model
        num_eagle_layers relaxed_delta relaxed_topk
    """.split(),  # noqa: SIM905
    refused={
        "greedy_sampling": ((True,), _RELAXED),
        "posterior_threshold": ((), _RELAXED),
        "use_relaxed_acceptance_for_thinking": ((False,), _RELAXED),
        "eagle_choices": ((), "a tree follows the draft's confidence; set max_total_draft_tokens"),
        "eagle3_model_arch": (("llama3",), "a head must have Llama's or Qwen's layers"),
        "use_mtp_vanilla": ((False,), "one MTP layer gives all the drafts of a step"),
        "prompt_lookup_num_tokens": ((), "it is now called max_draft_len"),
        "pytorch_weights_path": ((), "it is now called speculative_model"),
        "sa_config": ((), 'n-grams join a head only under draft_len="auto"'),
    },
)


@_FIELDS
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


@_FIELDS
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


@_FIELDS
@dataclass(frozen=True, kw_only=True)
class EagleDecodingConfig(_HeadDecodingConfig):
    """Drafts with a head: `LLM(draft=speculative_model, draft_len=max_draft_len)`.

    Attributes:
        max_draft_len: The drafts a step, or a tree's depth; unset chooses them for speed.
        max_total_draft_tokens: As for `LLM`.
        use_dynamic_tree: Makes that `dynamic_tree_max_topK * max_draft_len`, where it is unset.
        speculative_model: The head's hub name or folder. `speculative_model_dir` is an older name.
        eagle3_layers_to_capture: Sets `draft_layers`, but names the layers whose outputs are read,
            so each number is one less. -1 is the state after the final norm.
    """

    eagle3_layers_to_capture: Collection[int] | None = None
    decoding_type: ClassVar[str] = "Eagle"


@_FIELDS
@dataclass(frozen=True, kw_only=True)
class MTPDecodingConfig(_HeadDecodingConfig):
    """Drafts with the target's own MTP layer: `LLM(draft="mtp", draft_len=max_draft_len)`.

    Attributes:
        max_draft_len: The drafts a step, or a tree's depth; unset chooses them for speed.
        num_nextn_predict_layers: An older name for it.
        max_total_draft_tokens: As for `LLM`.
        use_dynamic_tree: Makes that `dynamic_tree_max_topK * max_draft_len`, where it is unset.
        speculative_model: If given, it must be the target.
    """

    num_nextn_predict_layers: int | None = None
    decoding_type: ClassVar[str] = "MTP"


@_FIELDS
@dataclass(frozen=True, kw_only=True)
class AutoDecodingConfig:
    """Copies from the text so far where that pays: `LLM(draft="ngram")`."""

    max_draft_len: int | None = None
    decoding_type: ClassVar[str] = "AUTO"

    def __post_init__(self) -> None:
        _draft_settings(self)


def apply_speculative_config(settings: Settings, config: Any) -> Settings:
    """Folds in a config, ours or TensorRT-LLM's, which is known by its attributes alone."""
    if config is None:
        return settings
    if settings.draft is not None or settings.draft_len != "auto":
        raise ValueError("give either speculative_config or draft and draft_len, not both")
    changes = _draft_settings(config)
    for name in ("draft_layers", "max_total_draft_tokens"):
        if name in changes and getattr(settings, name) is not None:
            raise ValueError(f"speculative_config sets {name}; give it in one place, not both")
    if config.decoding_type == MTPDecodingConfig.decoding_type:
        _check_own_layers(config, settings.model)
    _FIELDS.check_attributes(config)
    return dataclasses.replace(settings, **changes)


def _draft_settings(config: Any) -> dict[str, Any]:
    kind = getattr(config, "decoding_type", None)
    if kind not in ("Draft_Target", "NGram", "Eagle", "Eagle3", "MTP", "AUTO"):
        wanted = "a DraftTarget, NGram, Eagle, Eagle3, MTP or Auto DecodingConfig"
        raise bad_value("speculative_config", kind or config, wanted)
    name = "max_draft_len"
    if config.max_draft_len is None and kind == "MTP":
        name = "num_nextn_predict_layers"
    if (length := getattr(config, name, None)) is not None:
        length = check_int(name, length, 0, MAX_DRAFT_LEN)
    changes: dict[str, Any] = {"draft_len": "auto" if length is None else length}
    if kind in ("NGram", "AUTO"):
        return changes | {"draft": "ngram", "pool_rule": _pool_rule(config)}
    if kind != "Draft_Target":
        changes |= _head_settings(config, length)
    return changes | {"draft": "mtp" if kind == "MTP" else _draft_model(config)}


def _head_settings(config: Any, length: int | None) -> dict[str, Any]:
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
