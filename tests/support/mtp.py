"""Tiny random models with an MTP module, stored as their families publish them."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, modeling_layers

from support.families import CONFIGS, save_model, tiny_model
from support.heads import Head, _shifted_reference, randomised, write_head

WIDTH, DEPTH = 32, 2
_ROUTED = CONFIGS["llama"] | {
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 4}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
# The last layer is recurrent, so that an MTP block like it would be the wrong kind.
_HYBRID = CONFIGS["qwen3_next"] | {"layer_types": ["full_attention", "linear_attention"]}
_HYBRID = {key: value for key, value in _HYBRID.items() if key != "mlp_only_layers"}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_EXPERTS |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
SHAPES = {
    "deepseek_v3": _ROUTED | _LATENT,
    "glm4_moe": _ROUTED | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    "qwen3_next": _HYBRID | _EXPERTS,
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS,
}


def _one_by_one(tensors):
    """Stores each expert's three matrices under its own number."""
    apart = {}
    for name, tensor in tensors.items():
        if tensor.dim() < 3:
            apart[name] = tensor
            continue
        experts, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                apart[f"{experts}.{index}.{part}.weight"] = matrix
    return apart


def _saved(folder, family):
    model = tiny_model(family, **SHAPES[family]).requires_grad_(False)
    save_model(model, folder)
    config = json.loads((folder / "config.json").read_text())
    return model, config, load_file(folder / "model.safetensors")


def _last_states(model):
    return lambda tokens: model.model(torch.tensor([tokens]), use_cache=False)[0][0]


def after_the_layers(folder, family):
    """DeepSeek-V3 or GLM-4.5. The reference is transformers' `MtpModel`, which reads the files."""
    model, config, tensors = _saved(folder, family)
    block = randomised(copy.deepcopy(model.model.layers[-1]))
    own = _one_by_one(block.state_dict())
    own["mlp.gate.e_score_correction_bias"] = 0.1 * torch.randn(4)
    own |= {
        f"{name}.weight": 1 + 0.2 * torch.randn(WIDTH)
        for name in ("enorm", "hnorm", "shared_head.norm")
    }
    own["eh_proj.weight"] = torch.randn(WIDTH, 2 * WIDTH) / 8
    own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    own["shared_head.head.weight"] = tensors["lm_head.weight"]
    tensors |= {f"model.layers.{DEPTH}.{name}": tensor for name, tensor in own.items()}
    write_head(folder, config | {"num_nextn_predict_layers": 1}, tensors)
    if not hasattr(modeling_layers, "MtpModel"):
        return Head(folder, "mtp", lambda *_: pytest.skip("this transformers has no MtpModel"))

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    # Its class names the layer only at the published depths.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{DEPTH}.*"]
    oracle = modeling_layers.MtpModel.from_pretrained(model).requires_grad_(False).eval()

    def step(tokens, before):
        positions = torch.arange(1, len(tokens) + 1)[None]
        z = oracle.forward_layer(0, before[None], positions, None, input_ids=tokens[None])[0]
        return oracle.shared_head(z), z

    return Head(folder, "mtp", _shifted_reference(_last_states(model), step))


def qwen(folder, family):
    """Qwen3-Next, or Qwen3.5 as the text part of a multimodal model."""
    model, config, tensors = _saved(folder, family)
    block = randomised(copy.deepcopy(model.model.layers[0]))
    scales = {name: 0.2 * torch.randn(WIDTH) for name in ("embedding", "hidden", "last")}
    fc = torch.randn(WIDTH, 2 * WIDTH) / 8

    def norm(x, name):
        return nn.functional.rms_norm(x, [WIDTH], 1 + scales[name], model.config.rms_norm_eps)

    def step(tokens, before):
        embeddings = norm(model.model.embed_tokens(tokens), "embedding")
        x = (torch.cat((embeddings, norm(before, "hidden")), dim=1) @ fc.T)[None]
        rotary = model.model.rotary_emb(x, torch.arange(1, len(tokens) + 1)[None])
        mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)[None, None]
        z = norm(block(x, position_embeddings=rotary, attention_mask=mask)[0], "last")
        return model.lm_head(z), z

    own = _one_by_one(block.state_dict()) if family == "qwen3_next" else block.state_dict()
    own = {f"layers.0.{name}": tensor for name, tensor in own.items()}
    own |= {f"pre_fc_norm_{name}.weight": scales[name] for name in ("embedding", "hidden")}
    own |= {"fc.weight": fc, "norm.weight": scales["last"]}
    if family != "qwen3_next":
        text = config | {"mtp_num_hidden_layers": 1}
        config = {"model_type": family.removesuffix("_text"), "text_config": text}
        config |= {"vision_config": {}, "tie_word_embeddings": text["tie_word_embeddings"]}
        tensors = {
            name.replace("language_model.", "").replace("model.", "model.language_model."): tensor
            for name, tensor in tensors.items()
        }
        tensors["model.visual.pos_embed.weight"] = torch.zeros(2, 2)
    write_head(folder, config, tensors | {f"mtp.{name}": tensor for name, tensor in own.items()})
    return Head(folder, "mtp", _shifted_reference(_last_states(model), step))


def mtp_model(folder, family):
    torch.manual_seed(0)
    return (qwen if family.startswith("qwen") else after_the_layers)(folder, family)
