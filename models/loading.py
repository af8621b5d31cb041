"""Builds an engine from a checkpoint."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from specstep.core.errors import ModelLoadError
from specstep.models import refusals
from specstep.models.architecture import Architecture, NotNativeError, is_native_class
from specstep.models.changes import ChangedWeights
from specstep.models.checkpoint import Checkpoint
from specstep.models.decoder import Decoder
from specstep.models.decoder_weights import EMBEDDING, HEAD, WeightPacker
from specstep.models.engine import ModelEngine
from specstep.models.loaded_model import LoadedModel
from specstep.models.memory import (
    SMALLER_WEIGHTS,
    DoesNotFitError,
    allocate_pages,
    cache_dtype,
    check_weights_fit,
    choose_max_seq_len,
    count_pages,
    explain_full_memory,
    return_freed_memory,
)
from specstep.models.mixture import StoredExperts
from specstep.models.native_engine import NativeEngine
from specstep.models.options import EngineOptions
from specstep.models.weights import DecoderSource, RandomWeights, WeightSource, is_same
from specstep.ops.formats import Matrix
from specstep.ops.select import select_backend

__all__ = ["EngineOptions", "load_checkpoint", "random_engine"]

_DEFAULT_OPTIONS = EngineOptions()


@torch.inference_mode(False)  # Later calls write to its cache, in any mode.
def load_checkpoint(
    checkpoint: Checkpoint, options: EngineOptions = _DEFAULT_OPTIONS
) -> ModelEngine:
    """Loads a model: on the native decoder where that covers it, else through transformers.

    Raises:
        ModelLoadError: The model cannot be read, or does not fit the options or the memory.
    """
    stored_format = checkpoint.stored_format
    if stored_format and options.quantization:
        raise checkpoint.files.error(
            f"its weights are stored quantised ({stored_format}), so they cannot be rounded to "
            f"{options.quantization}; leave that option out, or use the original model"
        )
    checkpoint.changes.warn_of_memory(checkpoint.name, stored_format)
    return_freed_memory()
    if model := _native_architecture(checkpoint, options):
        engine: Any = _load_native(checkpoint, model, options)
    else:
        from specstep.models.transformers_engine import load_transformers_engine

        engine = load_transformers_engine(checkpoint, options)
    engine.stored_format = stored_format
    return_freed_memory()
    return engine


def _load_native(
    checkpoint: Checkpoint, model: Architecture, options: EngineOptions
) -> NativeEngine:
    if isinstance(checkpoint.weights, ChangedWeights):
        checkpoint.weights.check_adapter()
    source = DecoderSource(checkpoint.weights, checkpoint.files)
    names, is_quantised = vocabulary_names(source, model), bool(checkpoint.stored_format)
    try:
        check_weights_fit(model, _usual_matrix(source, model, names[0], is_quantised), options)
        engine = _build(model, source, options, checkpoint.vocab_size, names, is_quantised)
    except DoesNotFitError as error:
        raise checkpoint.files.error(str(error)) from error
    checkpoint.check_unused(source.unused)
    engine.weight_table.passes_over = partial(refusals.is_passed_over, config=checkpoint.config)
    if model.tied:
        engine.weight_table.untied = checkpoint.changes.untied(f"{n}.weight" for n in names)
    return engine


def _usual_matrix(
    source: DecoderSource, model: Architecture, embedding: str, is_quantised: bool
) -> Matrix:
    """Reads one that is stored as most are. Quantisers may spare the embedding, or attention."""
    if not is_quantised:
        return source.read_matrix(f"{embedding}.weight", (model.vocab_rows, model.hidden_size))
    if mixture := model.mixture:
        experts = StoredExperts(source, f"model.layers.{min(mixture.layers)}", mixture)
        (_, gate), *_ = next(iter(experts))
        return gate
    shape = model.num_heads * model.head_dim, model.hidden_size
    return source.read_matrix("model.layers.0.self_attn.q_proj.weight", shape)


def random_engine(
    config: Mapping[str, Any],
    options: EngineOptions = _DEFAULT_OPTIONS,
    *,
    dtype: torch.dtype = torch.bfloat16,
    seed: int = 0,
    weights: WeightSource | None = None,
) -> NativeEngine:
    """Builds a native model from the content of a `config.json`, with weights drawn on the device.

    It runs at a real model's speed and needs no files. `weights` draws them in another way.
    """
    try:
        model = Architecture.from_config(config)
    except NotNativeError as error:
        raise ModelLoadError(f"the native decoder does not support {error}") from None
    names = (EMBEDDING, EMBEDDING if model.tied else HEAD)
    source = weights or RandomWeights(options.device, dtype, seed)
    return _build(model, source, options, model.vocab_rows, names)


def _native_architecture(checkpoint: Checkpoint, options: EngineOptions) -> Architecture | None:
    """Reads the config, or returns `None` if the model is to run through transformers."""
    if options.backend == "transformers":
        return None
    try:
        if isinstance(checkpoint, LoadedModel):
            raise NotNativeError("a model object")
        is_trusted = checkpoint.trust_remote_code and "auto_map" in checkpoint.config
        if is_trusted or not is_native_class(checkpoint.own_class):
            raise NotNativeError("a model that brings its own code")
        return Architecture.from_config(checkpoint.config)
    except NotNativeError as error:
        if options.backend == "native":
            raise checkpoint.files.error(f"the native decoder does not support {error}") from None
        return None
    except ValueError as error:
        raise checkpoint.files.error(f"in {checkpoint.files.config_name}, {error}") from None


def vocabulary_names(source: DecoderSource, model: Architecture) -> tuple[str, str]:
    """Names the embedding and the output layer. A tied matrix is stored under either or both."""
    stored = [name for name in (EMBEDDING, HEAD) if source.stored_name(f"{name}.weight")]
    if model.tied and stored:
        shape = (model.vocab_rows, model.hidden_size)
        matrices = (source.read_matrix(f"{name}.weight", shape) for name in stored)
        if len(stored) == 1 or is_same(*matrices):
            return stored[0], stored[0]
    return EMBEDDING, HEAD


def _build(
    model: Architecture,
    source: WeightSource,
    options: EngineOptions,
    vocab_size: int,
    names: tuple[str, str],
    is_quantised: bool = False,
) -> NativeEngine:
    max_seq_len = choose_max_seq_len(model.context_limits, options)
    backend = select_backend(options.device)
    packer = WeightPacker(source, model, backend, options)
    with explain_full_memory(options.device, "the weights", SMALLER_WEIGHTS):
        weights = packer.decoder(vocab_size, *names)
        dtype = cache_dtype(packer.dtype, options, is_quantised)

    kv_width = weights.heads.kv_width
    token_bytes = 2 * len(weights.layers) * kv_width * dtype.itemsize
    num_pages = count_pages(token_bytes, max_seq_len, options)
    max_seq_len = min(max_seq_len, num_pages * options.page_size)
    with explain_full_memory(options.device, "the KV cache", "lower kv_cache_tokens"):
        caches = allocate_pages(model, kv_width, num_pages, dtype, options)
        decoder = Decoder(model, weights, caches, backend, options.communicator, max_seq_len)
    engine = NativeEngine(decoder, packer.nbytes, packer.table, options)
    all_bytes = packer.nbytes * options.communicator.size
    engine.bits_per_weight = 8 * all_bytes / model.num_matrix_weights
    return engine
