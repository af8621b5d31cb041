"""Reads EAGLE-3 and EAGLE-1 heads in each publisher's layout, and MiMo's MTP layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specstep.core.feed import FINAL_NORM
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.models.architecture import Architecture
from specstep.models.decoder_weights import EMBEDDING, HEAD, LayerWeights, WeightPacker
from specstep.models.heads.eagle import EagleNetwork, EagleParts, Entry
from specstep.models.heads.host import Host
from specstep.models.heads.shifted import ShiftedEngine
from specstep.models.weights import DecoderSource
from specstep.ops.reference import rms_norm

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Settings that change what a head computes, each with the only value that is supported.
_FIXED = {"logit_scale": 1, "parallel_draft_step": 1, "use_mtp_layernorm": False}


def listed_layers(config: Mapping[str, Any], key: str) -> list[int] | None:
    """Reads a config's list of the target's layers, if it has one."""
    listed = config.get(key)
    if listed is not None and not isinstance(listed, list):
        raise bad_value(key, listed, "a list of layers")
    return [check_int(f"each of {key}", layer) for layer in listed] if listed else None


def eagle3_layers(config: Mapping[str, Any], depth: int) -> list[int]:
    """Finds the boundaries that a head reads in a target of `depth` layers.

    Trainers gather the states as the target runs, so in rising order however they are listed.
    """
    if boundaries := listed_layers(config, _LAYER_IDS):
        return sorted(boundaries)
    if outputs := sorted(listed_layers(_nested(config), _LAYER_IDS) or ()):
        # Some of these lists hold boundaries, which their first or their last entry gives away.
        return outputs if outputs[0] == 2 or depth in outputs else [layer + 1 for layer in outputs]
    if outputs := sorted(listed_layers(config, "target_layer_ids") or ()):
        return [layer + 1 for layer in outputs]
    if depth < 3:
        raise ValueError(f"its default layers need a target of 3 layers or more, not {depth}")
    return sorted([2, depth // 2, depth - 3])


def load_eagle3(
    host: Host,
    config: Mapping[str, Any],
    model: Architecture,
    source: DecoderSource,
    layers: Sequence[int] | None,
) -> ShiftedEngine:
    """Builds an EAGLE-3 or 3.1 head, which reads `layers` if they are given."""
    packer, width, has = host.packer(source, model), model.hidden_size, source.stored_name
    options = _options(config, use_input_layernorm_in_first_layer=True)
    if _flag(options, "use_aux_hidden_state", True):
        layers = layers or eagle3_layers(config, host.num_layers)
        read = _fusion(host, options, source, packer, width, layers)
        _require_width(host, width, *(n for n in (EMBEDDING, HEAD) if not has(f"{n}.weight")))
    else:
        host.check_layers(layers := layers or [FINAL_NORM], 1)
        _require_width(host, width, "states")
        _skip(source, "fc.weight")
        read = _unchanged

    # speculators always saves this key. A config without it was written for vLLM, and its default.
    adds_to_normed = _flag(options, "norm_before_residual", "speculators_model_type" in config)
    # In DeepSpec's heads every layer reads the embeddings, and not just the first.
    count = len(model.windows) if has("layers.1.hidden_norm.weight") else 1
    joining, entries = zip(
        *(_joining_layer(packer, index, width, adds_to_normed) for index in range(count)),
        strict=True,
    )
    has_norm, rows = _flag(options, "use_last_layernorm", True), config.get("draft_vocab_size")
    if rows is not None:
        check_int("draft_vocab_size", rows, 1, model.vocab_rows)
    parts = EagleParts(
        read=read,
        embed=host.embedding(source, model),
        enter=entries[0],
        later_entries=entries[1:],
        layers=[*joining, *_later_layers(packer, model, count)],
        final_norm=packer.norm("norm", width) if has_norm else None,
        output_layer=host.output_layer(source, packer, model, rows),
        passes_on_normed=_flag(options, "norm_output", False),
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
    packer, width = host.packer(source, model), model.hidden_size
    options = _options(config, use_last_layernorm=False)
    host.check_layers(layers := layers or [FINAL_NORM], 1)
    _require_width(host, width, "states")
    has_bias = _flag(options, "bias", True) and bool(source.stored_name("fc.bias"))
    fc = packer.linear(["fc"], (width, 2 * width), has_bias)

    def enter(embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = fc.apply(torch.cat((embeddings, states), dim=1))
        return x, x

    has_norm = _flag(options, "use_input_layernorm_in_first_layer", False)
    # The authors' loader passes over these two where the config does not call for them.
    _skip(source, "fc.bias", "layers.0.input_layernorm.weight")
    parts = EagleParts(
        read=_unchanged,
        embed=host.embedding(source, model),
        enter=enter,
        layers=[packer.layer("layers.0", has_norm=has_norm), *_later_layers(packer, model, 1)],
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


def _nested(config: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = config.get("eagle_config")
    if not isinstance(nested, dict | None):
        raise bad_value("eagle_config", nested, "an object")
    return nested or {}


def _options(config: Mapping[str, Any], **fixed: bool) -> dict[str, Any]:
    """Gathers the settings that are not null, and refuses any that differ from those fixed."""
    pairs = (*config.items(), *_nested(config).items())
    options = {key: value for key, value in pairs if value is not None}
    for key, value in (_FIXED | fixed).items():
        if options.get(key, value) != value:
            raise bad_value(key, options[key], f"{value}, the only value that is supported")
    return options


def _flag(options: Mapping[str, Any], key: str, default: bool) -> bool:
    check_choice(key, value := options.get(key, default), (False, True))
    return value


def _skip(source: DecoderSource, *names: str) -> None:
    source.unused -= {source.stored_name(name) for name in names}


def _unchanged(taps: Tensor) -> Tensor:
    return taps


def _require_width(host: Host, width: int, *shared: str) -> None:
    if shared and width != host.hidden_size:
        raise ValueError(
            f"it takes the target's {shared[0]}, so its hidden_size must be {host.hidden_size}, "
            f"not {width}"
        )


def _fusion(
    host: Host,
    options: Mapping[str, Any],
    source: DecoderSource,
    packer: WeightPacker,
    width: int,
    layers: Sequence[int],
) -> Callable[[Tensor], Tensor]:
    """Packs `fc`, and the norms before it, as a `ShiftedNetwork.read`."""
    size, shape = host.hidden_size, source.shape("fc.weight")
    count = max(shape[1] // size, 1) if len(shape) == 2 else len(layers)
    fc = packer.linear(["fc"], (width, count * size), bool(source.stored_name("fc.bias")))
    host.check_layers(layers, count)
    joint_norm, tap_norms = None, []
    if _flag(options, "norm_before_fc", bool(source.stored_name("input_norm.weight"))):
        joint_norm = packer.norm("input_norm", count * size)
    if _flag(options, "fc_norm", bool(source.stored_name("fc_norm.0.weight"))):
        tap_norms = [packer.norm(f"fc_norm.{tap}", size) for tap in range(count)]

    def read(taps: Tensor) -> Tensor:
        if not tap_norms:
            return fc.apply(taps, joint_norm)
        each = rms_norm(taps, joint_norm).chunk(count, dim=1)
        return fc.apply(torch.cat(list(map(rms_norm, each, tap_norms)), dim=1))

    return read


def _joining_layer(
    packer: WeightPacker, index: int, width: int, adds_to_normed: bool
) -> tuple[LayerWeights, Entry]:
    """Packs a layer whose attention reads the normed embedding, and then the normed state."""
    layer = packer.layer(f"layers.{index}", inputs=2 * width)
    token_norm, state_norm = layer.attention_norm, packer.norm(f"layers.{index}.hidden_norm", width)

    def enter(embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = rms_norm(states, state_norm)
        joined = torch.cat((rms_norm(embeddings, token_norm), normed), dim=1)
        return joined, normed if adds_to_normed else states

    return replace(layer, attention_norm=None), enter


def _later_layers(packer: WeightPacker, model: Architecture, first: int) -> list[LayerWeights]:
    return [packer.layer(f"layers.{index}") for index in range(first, len(model.windows))]


def _engine(
    host: Host, model: Architecture, parts: EagleParts, packer: WeightPacker, layers: Sequence[int]
) -> ShiftedEngine:
    return ShiftedEngine(
        host, layers, EagleNetwork(host, model, parts, packer.dtype, packer.nbytes)
    )
