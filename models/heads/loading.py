"""Builds the engine of a stored head, or of the target's own MTP layer."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from specstep.core.errors import ModelLoadError, SpecstepError
from specstep.core.feed import name_layers
from specstep.models import refusals
from specstep.models.architecture import Architecture
from specstep.models.checkpoint import Checkpoint
from specstep.models.heads.block_layouts import load_block
from specstep.models.heads.eagle_layouts import load_eagle, load_eagle3, load_mimo
from specstep.models.heads.engine import HeadEngine
from specstep.models.heads.host import Host, TargetWeights, UnpackedMatrix
from specstep.models.heads.mtp_tensors import MIMO, MtpTensors
from specstep.models.heads.stored import StoredHead
from specstep.models.loaded_model import LoadedModel
from specstep.models.loading import vocabulary_names
from specstep.models.memory import explain_full_memory
from specstep.models.native_engine import NativeEngine
from specstep.models.options import EngineOptions
from specstep.models.weights import DecoderSource

MTP = "mtp"

_LOADERS = {"eagle3": load_eagle3, "eagle": load_eagle, "dflash": load_block, "dspark": load_block}

logger = logging.getLogger("specstep.heads")


def check_fit(head: StoredHead | str, target: Checkpoint) -> None:
    """Refuses a head that was made for another target, before the target's weights are read."""
    if isinstance(head, str):
        if isinstance(target, LoadedModel):
            raise target.files.error(
                'draft="mtp" needs its name or folder: an object has no MTP layers'
            )
        MtpTensors(target)
        return
    config, own = head.config, head.layer_config
    width = config.get("target_hidden_size") or own.get("hidden_size")
    for what, value, allowed in (
        ("a hidden size", width, [target.text_setting("hidden_size")]),
        ("a depth", config.get("num_target_layers"), [target.text_setting("num_hidden_layers")]),
        ("a vocabulary", own.get("vocab_size"), [target.vocab_rows, target.vocab_size]),
    ):
        if None not in (value, allowed[0]) and value not in allowed:
            raise head.files.error(
                f"it is a head for {what} of {value!r}, but {target.name!r} has {allowed[0]}"
            )


@torch.inference_mode(False)  # Later calls write to its cache, in any mode.
def load_head(
    head: StoredHead | str, target: Any, options: EngineOptions, layers: Sequence[int] | None
) -> HeadEngine:
    """Loads a head beside a target from `load_engine`.

    Args:
        head: Its files, or `MTP`.
        target: The engine whose hidden states it reads.
        options: Its own.
        layers: Replace those that its config gives.

    Raises:
        ModelLoadError: It cannot be read, or does not suit the target or the memory.
    """
    files = (target.checkpoint if isinstance(head, str) else head).files
    try:
        host = Host(target, options, _target_weights(target))
        with explain_full_memory(options.device, "the head", "lower kv_cache_tokens"):
            engine = _load_mtp(host, layers) if isinstance(head, str) else _load(head, host, layers)
        if not host.shares_pages:
            target.check_hidden_layers(engine.hidden_layers)
    except (ValueError, SpecstepError) as error:
        raise error if isinstance(error, ModelLoadError) else files.error(str(error)) from None
    logger.info(
        "the head of %r reads draft_layers=%s", files.name, name_layers(engine.hidden_layers)
    )
    return engine


def _target_weights(target: Any) -> TargetWeights | None:
    if (checkpoint := getattr(target, "checkpoint", None)) is None:  # Its weights are random.
        return None
    if isinstance(target, NativeEngine):
        model = Architecture.from_config(checkpoint.config)
        source = DecoderSource(checkpoint.weights, checkpoint.files)
        shape = (model.vocab_rows, model.hidden_size)
        return TargetWeights(source, vocabulary_names(source, model), shape)
    if target.quantization or (matrix := target.output_matrix) is None:
        return None
    name = matrix.source.name.removesuffix(".weight") if matrix.source else ""
    return TargetWeights(UnpackedMatrix(matrix), ("", name), tuple(matrix.shape))


def _load(head: StoredHead, host: Host, layers: Sequence[int] | None) -> HeadEngine:
    source, model = DecoderSource(head.weights, head.files), head.architecture()
    width = head.config.get("target_hidden_size") or model.hidden_size
    if width != host.hidden_size:
        raise ValueError(f"it is a head for a hidden size of {width}, not {host.hidden_size}")
    engine = _LOADERS[head.kind](host, head.config, model, source, layers)
    unused = [name for name in source.unused if not name.startswith("verifier_")]
    if reason := refusals.for_unused(unused, {}):
        raise ValueError(reason)
    head.complete(host.weight_table)
    return engine


def _load_mtp(host: Host, layers: Sequence[int] | None) -> HeadEngine:
    checkpoint = host.target.checkpoint
    stored = MtpTensors(checkpoint)
    source = DecoderSource(stored.open_first(), checkpoint.files)
    host.weight_table.passes_over = partial(refusals.is_mtp_tensor, config=checkpoint.config)
    if stored.family == MIMO:
        engine = load_mimo(host, Architecture.from_config(checkpoint.config), source, layers)
    else:
        from specstep.models.heads.mtp_layouts import load_mtp_block

        engine = load_mtp_block(host, stored, source, layers)
    stored.check_all_used(source.unused)
    engine.is_stored_in_target = True
    if stored.num_modules > 1:
        logger.info(
            "%r has %d MTP modules; the first is used for every draft",
            checkpoint.name,
            stored.num_modules,
        )
    return engine
