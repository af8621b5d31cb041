"""Gets a transformers model that is ours to change, or says why there is none."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from specstep.models import refusals
from specstep.models.bridge.stored import apply_changes, build_around
from specstep.models.checkpoint import Checkpoint
from specstep.models.files import one_line
from specstep.models.loaded_model import LoadedModel
from specstep.models.rotary import context_limits
from specstep.models.weights import FLOAT_DTYPES
from specstep.ops.formats import Matrix

_LIMIT_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_NO_LIMIT = 2**20


def read_model(checkpoint: Checkpoint) -> Any:
    """Returns a causal model in evaluation mode. It shares only tensors with a user's own."""
    if reason := _refusal(checkpoint):
        raise checkpoint.files.error(reason)
    with quiet_transformers():
        is_loaded = isinstance(checkpoint, LoadedModel)
        model = _twin(checkpoint) if is_loaded else _from_files(checkpoint)
        if checkpoint.changes:
            apply_changes(model, checkpoint.changes)
        # Only the plain loop over experts takes packed matrices.
        model.set_experts_implementation("eager")
        if model.config._attn_implementation not in ("sdpa", "eager"):
            model.set_attn_implementation("eager")
    return model.eval()


def context_limit(config: Any) -> int:
    """Returns the longest sequence whose cached tokens stay valid."""
    return read_context_limits(config)[1]


def read_context_limits(config: Any) -> tuple[int, int]:
    """Returns the longest sequence by default, and on request."""
    config = config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _LIMIT_NAMES)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), _NO_LIMIT)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this, every earlier position turns by another angle.
        limit = min(limit, rope.get("original_max_position_embeddings", limit))
    return context_limits(limit, rope)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences progress bars, and advice that is about calling a model oneself."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _refusal(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    family, classes = config.get("model_type"), str(config.get("architectures"))
    if config.get("is_encoder_decoder"):
        return "it is an encoder-decoder model; only causal language models can run"
    if "ForMaskedLM" in classes:
        return "it is a masked language model; only causal language models can run"
    if isinstance(checkpoint, LoadedModel):
        return None
    if checkpoint.trust_remote_code and "auto_map" in config:
        return None
    is_known = isinstance(family, str) and family in CONFIG_MAPPING
    own_class = checkpoint.own_class
    # A model that transformers has since adopted can still ship the code, under the same name.
    built_in = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(family), "")
    is_other_class = own_class is not None and own_class.lower() != built_in.lower()
    if is_other_class or (not is_known and "auto_map" in config):
        return "it brings its own code, which runs only with trust_remote_code=True"
    if not is_known:
        return f"transformers does not know the model type {family!r}"
    if CONFIG_MAPPING[str(family)] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        if "text_config" in CONFIG_MAPPING[str(family)].sub_configs:
            return (
                f"it is a multimodal model ({family!r}), and transformers has no class that loads "
                "its language model alone; save that part as a text-only checkpoint"
            )
        return f"the model type {family!r} is not a causal language model"
    if not checkpoint.trust_remote_code and _names_hub_kernel(config):
        return "its config names a kernel on the hub, which runs only with trust_remote_code=True"
    return None


def _names_hub_kernel(value: Any, key: str = "") -> bool:
    if isinstance(value, dict):
        return any(_names_hub_kernel(item, f"{key}.{name}") for name, item in value.items())
    return "implementation" in key and "/" in str(value)


def _from_files(checkpoint: Checkpoint) -> Any:
    files, weights = checkpoint.files, checkpoint.base_weights
    is_foreign = bool(files.gguf or checkpoint.stored_format)
    if is_foreign:
        weights = dict(weights)  # Unpacks each matrix once.
    # The config's own dtype can be narrower than the weights', which would round them.
    dtype = max(weights.values(), key=lambda t: t.shape.numel(), default=torch.empty(0)).dtype
    options: dict[str, Any] = {
        "dtype": dtype if dtype in FLOAT_DTYPES else torch.float32,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,
    }
    has_hub_code = files.commit and checkpoint.trust_remote_code and "auto_map" in checkpoint.config
    try:
        if is_foreign:
            loaded: Any = build_around(checkpoint, weights, **options)
        else:
            with files.clean_folder() as folder:
                loaded = AutoModelForCausalLM.from_pretrained(
                    checkpoint.name if has_hub_code else folder,
                    revision=files.commit if has_hub_code else None,
                    trust_remote_code=checkpoint.trust_remote_code,
                    use_safetensors=True,
                    **options,
                )
    except Exception as error:  # A config is checked by whatever code first uses it.
        raise files.error(f"transformers cannot build it: {one_line(error)}") from error
    model, report = loaded
    if report["missing_keys"]:
        raise files.error(refusals.for_missing(min(report["missing_keys"]), weights))
    if report["mismatched_keys"]:
        name, stored, implied = min(report["mismatched_keys"])
        raise files.error(
            f"{name} has the shape {list(stored)}, but {files.config_name} implies {list(implied)}"
        )
    checkpoint.check_unused(report["unexpected_keys"])
    _restore_stored_types(model, weights)
    return model


def _restore_stored_types(model: Any, weights: Mapping[str, Matrix]) -> None:
    """Undoes the rounding of what a 16-bit checkpoint keeps in another type, such as decays."""
    loaded = {_ending(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}
    for name, stored in weights.items():
        if not isinstance(stored, Tensor):
            continue
        own = loaded.get(_ending(name), stored)
        is_narrowed = stored.dtype in FLOAT_DTYPES and own.dtype not in (
            stored.dtype,
            torch.float32,
        )
        if is_narrowed and torch.equal(own, stored.to(own.dtype)):
            own.data = stored


def _ending(name: str) -> str:
    """Drops the start of a tensor's name, up to any layer number, since loading may rename it."""
    parts = name.split(".")
    return ".".join(parts[next((i for i, part in enumerate(parts) if part.isdigit()), -2) :])


def _twin(checkpoint: Any) -> Any:
    """Copies the modules of a user's model, and shares its tensors."""
    model = checkpoint.model
    tensors = [*model.parameters(), *model.buffers()]
    if any(tensor.is_meta for tensor in tensors):
        raise checkpoint.files.error("some of its weights are not in memory (on the meta device)")
    for name, weight in model.named_parameters():
        is_plain = type(weight.data) is Tensor and weight.dtype in (*FLOAT_DTYPES, torch.float64)
        if name.endswith("weight") and not is_plain:
            kind = f"{name} is a {type(weight.data).__name__} of {weight.dtype}"
            raise checkpoint.files.error(refusals.quantised_object(kind))
    try:
        return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    except Exception as error:  # Users hang all sorts of things on their modules.
        raise checkpoint.files.error(f"its modules cannot be copied: {one_line(error)}") from error
