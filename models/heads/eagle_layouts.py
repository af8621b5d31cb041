"""Reads EAGLE-3 and EAGLE-1 heads in each publisher's layout, and MiMo's MTP layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specstep.core.feed import FINAL_NORM
from specstep.core.validation import bad_value, check_int
from specstep.models.architecture import Architecture
from specstep.models.decoder_weights import WeightPacker
from specstep.models.heads.eagle import EagleNetwork, EagleParts
from specstep.models.heads.host import Host
from specstep.models.heads.shifted import ShiftedEngine
from specstep.models.weights import DecoderSource
from specstep.ops.reference import rms_norm

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def listed_layers(config: Mapping[str, Any], key: str) -> list[int] | None:
    """Reads a config's list of the target's layers, if it has one."""
    listed = config.get(key)
    if listed is not None and not isinstance(listed, list):
        raise bad_value(key, listed, "a list of layers")
    return [check_int(f"each of {key}", layer) for layer in listed] if listed else None


def eagle3_layers(config: Mapping[str, Any], depth: int) -> list[int]:
    """Finds the boundaries that a head reads in a target of `depth` layers."""
    nested = config.get("eagle_config") or {}
    if nested.get("use_aux_hidden_state") is False:
        return [FINAL_NORM]
    if boundaries := listed_layers(config, _LAYER_IDS):
        return boundaries
    if outputs := listed_layers(nested, _LAYER_IDS):
        # Some of these lists hold boundaries, which their first or their last entry gives away.
        return outputs if outputs[0] == 2 or depth in outputs else [layer + 1 for layer in outputs]
    if outputs := listed_layers(config, "target_layer_ids"):
        return [layer + 1 for layer in outputs]
    return [2, depth // 2, depth - 3]


def load_eagle3(
    host: Host,
    config: Mapping[str, Any],
    model: Architecture,
    source: DecoderSource,
    layers: Sequence[int] | None,
) -> ShiftedEngine:
    """Builds an EAGLE-3 or 3.1 head, which reads `layers` if they are given."""
    packer, width, has = host.packer(source, model), model.hidden_size, source.stored_name
    own_layers = eagle3_layers(config, host.num_layers)
    count = source.shape("fc.weight")[-1] // host.hidden_size if has("fc.weight") else 1
    host.check_layers(layers := layers or own_layers, count)
    fc = packer.linear(["fc"], (width, count * host.hidden_size)) if has("fc.weight") else None
    joint_norm = (
        packer.norm("input_norm", count * host.hidden_size) if has("input_norm.weight") else None
    )
    tap_norms = [
        packer.norm(f"fc_norm.{k}", host.hidden_size)
        for k in range(count)
        if has("fc_norm.0.weight")
    ]

    def read(taps: Tensor) -> Tensor:
        if tap_norms:
            taps = torch.cat(list(map(rms_norm, taps.chunk(count, dim=1), tap_norms)), dim=1)
        return fc.apply(taps, joint_norm) if fc else taps

    first = "midlayer" if has("midlayer.hidden_norm.weight") else "layers.0"
    layer, state_norm = (
        packer.layer(first, inputs=2 * width),
        packer.norm(f"{first}.hidden_norm", width),
    )
    token_norm, adds_to_normed = layer.attention_norm, bool(config.get("norm_before_residual"))

    def enter(embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = rms_norm(states, state_norm)
        joined = torch.cat((rms_norm(embeddings, token_norm), normed), dim=1)
        return joined, normed if adds_to_normed else states

    # In SpecForge's layout this key says whether there is a last norm at all.
    norm_output, is_specforge = config.get("norm_output"), first == "midlayer"
    final_norm = packer.norm("norm", width)
    parts = EagleParts(
        read=read,
        embed=host.embedding(source, model),
        enter=enter,
        layers=[replace(layer, attention_norm=None), *_later_layers(packer, model)],
        final_norm=None if is_specforge and norm_output is False else final_norm,
        output_layer=host.output_layer(source, packer, model, config.get("draft_vocab_size")),
        passes_on_normed=bool(norm_output) and not is_specforge,
    )
    return _engine(host, model, parts, packer, layers)


def load_eagle(
    host: Host,
    config: Mapping[str, Any],
    model: Architecture,
    source: DecoderSource,
    layers: Sequence[int] | None,
) -> ShiftedEngine:
    """Builds an EAGLE-1 or EAGLE-2 head."""
    packer, width, has = host.packer(source, model), model.hidden_size, source.stored_name
    host.check_layers(layers := layers or [FINAL_NORM], 1)
    fc = packer.linear(["fc"], (width, 2 * width), has_bias=bool(has("fc.bias")))

    def enter(embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = fc.apply(torch.cat((embeddings, states), dim=1))
        return x, x

    first = packer.layer("layers.0", has_norm=bool(has("layers.0.input_layernorm.weight")))
    parts = EagleParts(
        read=lambda taps: taps,
        embed=host.embedding(source, model),
        enter=enter,
        layers=[first, *_later_layers(packer, model)],
        final_norm=None,
        output_layer=host.output_layer(source, packer, model, None),
        passes_on_normed=False,
    )
    return _engine(host, model, parts, packer, layers)


def load_mimo(
    host: Host, model: Architecture, source: DecoderSource, layers: Sequence[int] | None
) -> ShiftedEngine:
    """Builds MiMo's first MTP layer, from the target's shape and the tensors under that layer."""
    model, prefix = replace(model, windows=(None,)), "model.mtp_layers.0"
    packer, width = host.packer(source, model), model.hidden_size
    host.check_layers(layers := layers or [FINAL_NORM], 1)
    token_norm, state_norm, final_norm = (
        packer.norm(f"{prefix}.{name}_layernorm", width) for name in ("token", "hidden", "final")
    )
    project = packer.linear([f"{prefix}.input_proj"], (width, 2 * width))

    def enter(embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = rms_norm(states, state_norm), rms_norm(embeddings, token_norm)
        x = project.apply(torch.cat(normed, dim=1))
        return x, x

    parts = EagleParts(
        read=lambda taps: taps,
        embed=host.embedding(source, model),
        enter=enter,
        layers=[packer.layer(prefix)],
        final_norm=final_norm,
        output_layer=host.output_layer(source, packer, model, None),
        passes_on_normed=True,
    )
    return _engine(host, model, parts, packer, layers)


def _later_layers(packer: WeightPacker, model: Architecture) -> list[Any]:
    return [packer.layer(f"layers.{index}") for index in range(1, len(model.windows))]


def _engine(
    host: Host, model: Architecture, parts: EagleParts, packer: WeightPacker, layers: Sequence[int]
) -> ShiftedEngine:
    return ShiftedEngine(
        host, layers, EagleNetwork(host, model, parts, packer.dtype, packer.nbytes)
    )
