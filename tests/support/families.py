"""Tiny random models of many families, built and saved by transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from support.checkpoints import EOS, START, VOCAB_SIZE, write_tokenizer

BYTE_TOKENS = [*(bytes([byte]) for byte in range(256)), EOS, START]

_SIZE = {"hidden_size": 32, "num_hidden_layers": 2}
_HEADS = _SIZE | {"num_attention_heads": 4, "max_position_embeddings": 512}
_DECODER = _HEADS | {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 8}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}

NATIVE = {
    "llama": _DECODER,
    "mistral": _DECODER | {"sliding_window": 8},
    "qwen2": _DECODER,
    "qwen3": _DECODER | {"head_dim": 16},
}
ATTENTION = {
    "gpt2": _HEADS,
    "gpt_neox": _HEADS | {"intermediate_size": 48},
    "opt": _HEADS | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "bloom": _SIZE | {"num_attention_heads": 4},
    "phi3": _DECODER,
    "gemma2": _DECODER | _WINDOWS | {"head_dim": 8},
    "gemma3_text": _DECODER | _WINDOWS | {"head_dim": 8},
    "llama4_text": _DECODER
    | {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 32}
    | {"attention_chunk_size": 12, "no_rope_layer_interval": 2, "floor_scale": 10},
    "mixtral": _DECODER | {"num_local_experts": 3},
    "gpt_oss": _DECODER
    | _WINDOWS
    | {"head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2},
}
RECURRENT = {
    "mamba": _SIZE | {"state_size": 8},
    "mamba2": _SIZE
    | {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 8, "chunk_size": 8},
    "nemotron_h": _DECODER
    | {
        "layers_block_type": ["linear_attention", "full_attention", "mlp"],
        "num_hidden_layers": 3,
        "head_dim": 8,
        "mamba_num_heads": 8,
        "mamba_head_dim": 8,
        "n_groups": 2,
        "ssm_state_size": 8,
        "chunk_size": 8,
    },
    "bamba": _DECODER | _MAMBA2 | {"attn_layer_indices": [1], "mamba_chunk_size": 8},
    "falcon_h1": _DECODER | _MAMBA2 | {"mamba_d_ssm": 64, "mamba_chunk_size": 8},
    "jamba": _DECODER | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2},
    "qwen3_next": _DECODER | _DELTA | {"mlp_only_layers": [0, 1]},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}
UNCACHED = {"rwkv": _SIZE}
CONFIGS = NATIVE | ATTENTION | RECURRENT | UNCACHED


# Older transformers cannot roll a recurrent state back, so those models run there without a cache.
ROLLS_BACK = hasattr(DynamicCache, "is_recording_past")


def needs_recurrent_rollback():
    if not ROLLS_BACK:
        pytest.skip("this transformers cannot roll a recurrent state back")


def tiny_model(family, *, seed=0, **overrides):
    """Builds a model whose logits depend strongly on tokens far back. It has no EOS."""
    if family == "nemotron_h":
        needs_recurrent_rollback()
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": None, "eos_token_id": None}
    values = tokens | {"pad_token_id": None} | CONFIGS.get(family, {}) | overrides
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **values)).eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith("A_log"):
                parameter.copy_(0.5 * noise - 2)  # A state that fades slowly.
            elif parameter.dim() > 1:
                parameter.copy_(noise * parameter.shape[-1] ** -0.5)
            else:
                parameter.copy_(0.1 * noise + name.endswith(("weight", ".D")))
    return model


def save_model(model, path, tokens=BYTE_TOKENS):
    """Saves a model with a byte-level tokenizer, and returns its folder."""
    model.save_pretrained(path)
    write_tokenizer(path, tokens, special=[token for token in (EOS, START) if token in tokens])
    return path


@torch.no_grad()
def cache_free_logits(model, tokens):
    """Returns the `[tokens, vocab]` logits of transformers' own pass over a whole sequence."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0].float()
