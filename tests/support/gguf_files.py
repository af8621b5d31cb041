"""Writes a checkpoint as GGUF with the `gguf` package, in the steps of llama.cpp's converter."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from support.formats import random_stored

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}


def write_gguf(model, path, kind="F32", *, twin=None, edit=None, **options):
    """Converts a folder, and returns `path`.

    Args:
        model: A folder with one safetensors file, and perhaps a byte-level tokenizer.
        path: The file to write.
        kind: The matrices' type, or a function from a matrix's name to it. The package cannot
            round to K types, so those matrices are random.
        twin: A folder to write the same model to, with the weights that `gguf` dequantises.
        edit: Called with the writer before it writes.
        **options: For the writer.
    """
    config = json.loads(Path(model, "config.json").read_text())
    arch = _ARCHITECTURES[config["model_type"]]
    out = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[arch], **options)
    _add_config(out, config)
    if Path(model, "tokenizer.json").exists():
        _add_tokenizer(out, Path(model), config)

    stored, values = {}, {}
    for seed, (name, tensor) in enumerate(load_file(Path(model, "model.safetensors")).items()):
        is_matrix = tensor.dim() == 2 and not name.endswith(".gate.weight")
        own = (kind(name) if callable(kind) else kind) if is_matrix else "F32"
        code = gguf.GGMLQuantizationType[own]
        if own.endswith("_K"):
            data = random_stored(own, *tensor.shape, seed).blocks.numpy()
        else:
            data = gguf.quantize(tensor.float().numpy(), code)
        values[name] = torch.tensor(gguf.dequantize(data, code))
        if arch == gguf.MODEL_ARCH.LLAMA and re.search(r"[qk]_proj", name):
            halves = data.reshape(-1, 2, config["head_dim"] // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        stored[name] = data, code
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    for name, (data, code) in _with_stacked_experts(stored).items():
        out.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=code)
    if edit:
        edit(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    if twin:
        shutil.copytree(model, twin)
        save_file(values, Path(twin, "model.safetensors"), {"format": "pt"})
    return path


def _add_config(out, config):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_key_length(config["head_dim"])
    out.add_value_length(config["head_dim"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(rope.get("rope_theta", config.get("rope_theta", 10000.0)))
    if rope.get("rope_type") in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope.get("rope_type") == "yarn":
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if count := config.get("num_local_experts") or config.get("num_experts"):
        out.add_expert_count(count)
        out.add_expert_used_count(config["num_experts_per_tok"])
    if "moe_intermediate_size" in config:
        out.add_expert_feed_forward_length(config["moe_intermediate_size"])


def _add_tokenizer(out, model, config):
    content = json.loads((model / "tokenizer.json").read_text())
    names = {index: token for token, index in content["model"]["vocab"].items()}
    kinds = dict.fromkeys(names, gguf.TokenType.NORMAL)
    for token in content["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        names[token["id"]], kinds[token["id"]] = token["content"], kind
    rows = range(config["vocab_size"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list([names.get(index, f"[PAD{index}]") for index in rows])
    out.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in rows])
    gguf.SpecialVocab(model, load_merges=True, n_vocab=len(rows)).add_to_gguf(out, quiet=True)


def _with_stacked_experts(stored):
    stacks = {}
    for name in [name for name in stored if ".experts." in name]:
        start, index, end = re.fullmatch(r"(.*experts)\.(\d+)(.*)", name).groups()
        start = re.sub(r"model\.(.*)block_sparse_moe", r"\1feed_forward", start)
        stacks.setdefault(start + end, {})[int(index)] = stored.pop(name)
    for name, experts in stacks.items():
        stored[name] = np.stack([experts[i][0] for i in sorted(experts)]), experts[0][1]
    return stored
