"""Reads the MTP module of DeepSeek-V3, GLM-4.5, Qwen3-Next or Qwen3.5, as they are published."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModel

from specstep.core.feed import FINAL_NORM
from specstep.models.architecture import Architecture
from specstep.models.bridge.packing import pack_model
from specstep.models.bridge.reading import quiet_transformers
from specstep.models.checkpoint import Checkpoint
from specstep.models.decoder_weights import EMBEDDING, HEAD
from specstep.models.files import one_line
from specstep.models.heads.host import Host
from specstep.models.heads.mtp import MtpModule, MtpNetwork
from specstep.models.heads.mtp_tensors import MtpTensors
from specstep.models.heads.shifted import ShiftedEngine
from specstep.models.weights import DecoderSource, is_same


def load_mtp_block(
    host: Host, stored: MtpTensors, source: DecoderSource, layers: Sequence[int] | None
) -> ShiftedEngine:
    """Builds the first MTP module of the host's target, which reads `layers` if they are given."""
    checkpoint = host.target.checkpoint
    host.check_layers(layers := layers or [FINAL_NORM], 1)
    module = _empty_module(checkpoint.config, any(".experts." in name for name in source.unused))
    weights = {
        name: _read(source, stored.stored_name(name), tuple(tensor.shape))
        for name, tensor in module.state_dict().items()
    }
    module.load_state_dict(weights, assign=True)
    del weights
    table = host.weight_table
    nbytes = pack_model(module, host.backend, replace(host.options, progress=None), table)
    table.rename(stored.stored_name)

    shape = _vocabulary_shape(checkpoint.vocab_rows, host.hidden_size)
    own = DecoderSource(_own_vocabulary(source, stored, checkpoint), checkpoint.files)
    packer = host.packer(own, shape)
    embed, output_layer = host.embedding(own, shape), host.output_layer(own, packer, shape, None)
    copies = dict(zip((f"{EMBEDDING}.weight", f"{HEAD}.weight"), stored.copies, strict=True))
    table.rename(lambda name: copies.get(name, name))
    network = MtpNetwork(host, module, embed, output_layer, nbytes + packer.nbytes)
    return ShiftedEngine(host, layers, network)


def _empty_module(values: Mapping[str, Any], has_experts: bool) -> MtpModule:
    """Builds a module without weights. transformers' own class serves, whatever runs the target."""
    settings = {
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "first_k_dense_replace": 0 if has_experts else 1,
        "mlp_only_layers": [] if has_experts else [0],
        "decoder_sparse_step": 1,
    }
    try:
        with quiet_transformers():
            config: Any = CONFIG_MAPPING[values["model_type"]].from_dict(
                copy.deepcopy(dict(values))
            )
            config = config.get_text_config(decoder=True)
            config.update({key: value for key, value in settings.items() if hasattr(config, key)})
            with torch.device("meta"):
                decoder = AutoModel.from_config(config, trust_remote_code=False)
                module = MtpModule(decoder)
            # Only the plain loop over experts takes packed matrices.
            decoder.set_experts_implementation("eager")
            decoder.rotary_emb = type(decoder.rotary_emb)(config)
    except Exception as error:  # A config is checked by whatever code first uses it.
        raise ValueError(f"transformers cannot build its MTP layer: {one_line(error)}") from error
    del decoder.embed_tokens
    return module.eval()


def _read(source: DecoderSource, name: str, shape: tuple[int, ...]) -> Tensor:
    """Reads a tensor. Experts may be stored one by one, where transformers has them stacked."""
    if len(shape) < 3 or source.stored_name(name):
        return source.read(name, shape)
    experts, _, kind = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    part_shape = (shape[1] // len(parts), shape[2])
    matrices = [
        source.read(f"{experts}.{index}.{part}.weight", part_shape)
        for index in range(shape[0])
        for part in parts
    ]
    return torch.cat(matrices).view(shape)


def _own_vocabulary(
    source: DecoderSource, stored: MtpTensors, checkpoint: Checkpoint
) -> dict[str, Tensor]:
    """Returns the module's copies of the embedding and the output layer, where they differ."""
    own, weights = {}, checkpoint.weights
    shape = (checkpoint.vocab_rows, checkpoint.text_setting("hidden_size"))
    for role, copy_name in zip((EMBEDDING, HEAD), stored.copies, strict=True):
        if source.stored_name(copy_name):
            name, matrix = f"{role}.weight", source.read(copy_name, shape)
            if name not in weights or not is_same(matrix, weights[name]):
                own[name] = matrix
    return own


def _vocabulary_shape(rows: int, width: int) -> Architecture:
    """Describes the embedding and the output layer to a `Host`, which reads no more than that."""
    sizes = {"vocab_size": rows, "hidden_size": width, "intermediate_size": width, "head_dim": 2}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1}
    return Architecture.of_layers({"model_type": "llama", **sizes, **counts})
