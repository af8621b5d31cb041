"""Reads DFlash and DSpark heads in the layouts of z-lab and SpecForge, speculators and DeepSpec."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from specstep.core.validation import bad_value, check_choice, check_float, check_int
from specstep.models import refusals
from specstep.models.architecture import Architecture
from specstep.models.decoder_weights import WeightPacker
from specstep.models.heads.block import BlockEngine
from specstep.models.heads.block_network import BlockNetwork, BlockParts, MarkovBias
from specstep.models.heads.eagle_layouts import listed_layers
from specstep.models.heads.host import Host, read_piece
from specstep.models.weights import DecoderSource
from specstep.ops.backend import RmsNorm

_MAX_BLOCK_SIZE = 1024
_MARKOV = "markov_head"
# The settings of variants that compute something else, and the values at which they do not.
_ONLY = {
    "attention_mode": ("gqa", "mha"),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla", "gated"),
    "input_embedding_scale": (1,),
    "attention_value_scale": (1,),
    "is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "use_swa": (False,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "shift_label": (False,),
    "pure_draft_prefix_len": (0,),
    "draft_residual": ({}, {"kind": "standard"}),
    "llama_4_scaling_beta": (0,),
    "swa_window_size": (),
    "context_window": (),
    "conv_kernel_size": (),
    "selector_rank": (),
    "spec_config": (),
}


def load_block(
    host: Host,
    config: Mapping[str, Any],
    model: Architecture,
    source: DecoderSource,
    layers: Sequence[int] | None,
) -> BlockEngine:
    """Builds a DFlash or DSpark head, which reads `layers` if they are given."""
    settings = _settings(config)
    model, is_causal = _attention(settings, model)
    packer, width = host.packer(source, model), model.hidden_size
    count = source.shape("fc.weight")[-1] // host.hidden_size
    layers = layers or _block_layers(settings, host.num_layers, len(model.windows))
    host.check_layers(layers, count)
    is_dspark = refusals.head_kind(config) == "dspark" or "projector_type" in settings
    first_slot = 0 if _flag(settings, "sample_from_anchor", is_dspark) else 1
    size = settings.get("block_size", 8 if "speculators_model_type" in settings else 16)
    size = check_int("block_size", size, first_slot + 1, _MAX_BLOCK_SIZE)
    mask = check_int("mask_token_id", settings.get("mask_token_id"), 0, model.vocab_rows - 1)
    cap = check_float("final_logit_softcapping", settings.get("final_logit_softcapping", 0), 0)
    # It guesses which drafts will be kept, as the budget does from their probabilities.
    source.unused -= {name for name in source.unused if name.startswith("confidence_head.")}

    final_norm = packer.norm("norm", width)
    parts = BlockParts(
        fc=packer.linear(["fc"], (width, count * host.hidden_size)),
        context_norm=packer.norm("hidden_norm", width),
        embed=host.embedding(source, model),
        masks=host.embedding_row(source, model, mask).expand(size - 1, -1),
        first_slot=first_slot,
        is_causal=is_causal,
        final_norm=final_norm,
        output_layer=host.output_layer(source, packer, model, settings.get("draft_vocab_size")),
        logit_scale=check_float("output_multiplier", settings.get("output_multiplier", 1), 1e-9),
        logit_cap=cap,
        markov=_markov(host, settings, model, source, packer, final_norm),
        layers=[packer.layer(f"layers.{index}") for index in range(len(model.windows))],
    )
    return BlockEngine(host, layers, BlockNetwork(host, model, parts, packer.dtype, packer.nbytes))


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers the settings that are given, at whichever level, and refuses those of variants."""
    settings: dict[str, Any] = {}
    for key in ("transformer_layer_config", "rope_parameters", None, "dflash_config"):
        part = (config.get(key) or settings.get(key) or {}) if key else config
        if not isinstance(part, Mapping):
            raise bad_value(str(key), part, "an object")
        settings |= {name: value for name, value in part.items() if value is not None}
    for key, allowed in _ONLY.items():
        if key in settings and settings[key] not in allowed:
            raise ValueError(f"a head with {key}={settings[key]!r} is not supported")
    return settings


def _flag(settings: Mapping[str, Any], key: str, default: bool) -> bool:
    check_choice(key, settings.get(key, default), (True, False))
    return settings.get(key, default)


def _block_layers(settings: Mapping[str, Any], depth: int, num_own: int) -> list[int]:
    """Finds the boundaries that a head of `num_own` layers reads in a target of `depth`."""
    if "speculators_model_type" in settings:
        return listed_layers(settings, "aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]
    outputs = listed_layers(settings, "target_layer_ids")
    if outputs is None and num_own > 1:
        outputs = [round(1 + index * (depth - 4) / (num_own - 1)) for index in range(num_own)]
    return [layer + 1 for layer in outputs or [depth // 2]]


def _attention(settings: Mapping[str, Any], model: Architecture) -> tuple[Architecture, list[bool]]:
    """Restates each layer's window as `AttentionSpec` counts it, and says which are causal."""
    if "sliding_attention" in settings.get("layer_types", ()):
        check_int("sliding_window", settings.get("sliding_window"), 2)
    if "speculators_model_type" in settings:
        is_blind = not _flag(settings, "sliding_window_non_causal", False)
        is_causal = [is_blind and window is not None for window in model.windows]
        own_position = 0
    else:
        key = "is_causal" if "is_causal" in settings else "causal"
        is_causal = [_flag(settings, key, window is not None) for window in model.windows]
        own_position = 1
    # A causal spec's window counts the row's own position, and any other does not.
    windows = tuple(
        window and window - own_position + causal
        for window, causal in zip(model.windows, is_causal, strict=True)
    )
    return replace(model, windows=windows), is_causal


def _markov(
    host: Host,
    settings: Mapping[str, Any],
    model: Architecture,
    source: DecoderSource,
    packer: WeightPacker,
    final_norm: RmsNorm,
) -> MarkovBias | None:
    into, out_of = f"{_MARKOV}.markov_w1.weight", f"{_MARKOV}.markov_w2"
    stored_rank = source.shape(into)[-1] if source.stored_name(into) else 0
    if not (rank := check_int("markov_rank", settings.get("markov_rank", stored_rank))):
        return None
    embed = host.look_up(*read_piece(source, into.removesuffix(".weight"), model.vocab_rows, rank))
    gate = None
    if settings.get("markov_head_type") == "gated":
        gate = packer.linear([f"{_MARKOV}.gate_proj"], (rank, model.hidden_size + rank), True)
    rows, low_rank = settings.get("draft_vocab_size"), replace(model, hidden_size=rank)
    project = host.output_layer(source, packer, low_rank, rows, out_of)
    return MarkovBias(embed, project, gate, final_norm)
