"""Tiny checkpoints in transformers' format, written without importing transformers."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
"""What the family `qwen3_moe` has unless it is told otherwise."""

# In a tiny checkpoint, the token ids 0 to 255 are those bytes, and these two follow.
EOS, EOS_ID = "<|end|>", 256
START, START_ID = "<|start|>", 257
VOCAB_SIZE = 258
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message['role'] }}\n"
    "{{ message['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
LOG_ZERO = -60.0

_BYTES = [bytes([byte]) for byte in range(256)]
_TINY = {
    "vocab_size": VOCAB_SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": EOS_ID,
}


def tiny_checkpoint(path, family="llama", *, seed=0, dtype=torch.float32, **config):
    """Writes a random model with a byte-level tokenizer and a chat template; returns its folder.

    `config` overrides entries of config.json; `hidden_size` is 16 a head unless it is given. A
    `vocab_size` above 258 pads the output layer. A smaller one gives the tokens "a", "b", ... and
    no EOS unless `eos_token_id` names one.
    """
    is_small = config.get("vocab_size", VOCAB_SIZE) < VOCAB_SIZE
    config = _config(family, dtype, ({"eos_token_id": None} if is_small else {}) | config)
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in _shapes(config).items():
        noise = torch.randn(shape, generator=generator)
        if len(shape) == 2:
            tensors[name] = noise * shape[1] ** -0.5
        else:
            tensors[name] = 0.1 * noise + name.endswith("norm.weight")
    tensors["model.norm.weight"] *= 3  # The logits' spread: a few tokens take most of the mass.
    path = _write_model(path, config, {name: value.to(dtype) for name, value in tensors.items()})
    if is_small:
        write_tokenizer(path, _letters(config["vocab_size"]))
    else:
        write_tokenizer(path, [*_BYTES, EOS, START], special=(EOS, START), eos_token=EOS)
    return path


def perturbed_checkpoint(source, path, noise, *, seed=1):
    """Copies a checkpoint, adding `noise` times each matrix's spread; returns the folder.

    The copy has a tiny checkpoint's likeliest token about 70% of the time at 0.05, and 50% at 0.1.
    """
    path = Path(shutil.copytree(source, path, dirs_exist_ok=True))
    generator = torch.Generator().manual_seed(seed)
    tensors = load_file(Path(source, "model.safetensors"))
    for name, value in sorted(tensors.items()):
        if value.dim() == 2:
            change = torch.randn(value.shape, generator=generator) * noise * value.float().std()
            tensors[name] = (value + change).to(value.dtype)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path


def table_checkpoint(path, logits_table, *, tokens=None, eos_token_id=None, **config):
    """Writes a model whose logits after token `i` are `logits_table[i]`; returns its folder.

    Args:
        path: The folder to write.
        logits_table: `[vocab, vocab]`, or `[vocab]` for constant logits. -inf becomes -60.
        tokens: Each token's text or bytes; "a", "b", ... by default. With fewer than the table
            has columns, the rest of the output layer is padding.
        eos_token_id: One id, several, or none.
        **config: Overrides entries of config.json.
    """
    table = torch.as_tensor(logits_table, dtype=torch.float32)
    vocab = table.shape[-1]
    table = table.masked_fill(table == -torch.inf, LOG_ZERO).expand(vocab, vocab)
    # A power of 4, so that the norm's square root is exact and the logits are the table's own.
    hidden = next(4**power for power in range(2, 12) if 4**power >= vocab)
    shape = {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "head_dim": 16,
        "rms_norm_eps": 1e-20,
        "eos_token_id": eos_token_id,
    }
    config = _config("llama", torch.float32, shape | config)
    tensors = {name: torch.zeros(shape) for name, shape in _shapes(config).items()}
    tensors["model.embed_tokens.weight"] = torch.eye(vocab, hidden)
    tensors["model.norm.weight"] += hidden**-0.5
    tensors["lm_head.weight"][:, :vocab] = table.T
    path = _write_model(path, config, tensors)
    write_tokenizer(path, tokens or _letters(vocab))
    return path


def write_tokenizer(path, tokens, *, special=(), eos_token=None):
    """Writes a byte-level tokenizer without merges, whose ids are the places in `tokens`.

    A token is text or bytes. Text of several bytes is matched whole when encoding.
    """
    visible = [ord(char) for char in pre_tokenizers.ByteLevel.alphabet() if ord(char) < 256]
    hidden = sorted(set(range(256)) - set(visible))
    symbol = {byte: chr(byte) for byte in visible} | {b: chr(256 + i) for i, b in enumerate(hidden)}

    def is_word(token):
        return isinstance(token, str) and len(token.encode()) > 1

    def spell(token):
        data = token.encode() if isinstance(token, str) else token
        return token if is_word(token) else "".join(symbol[byte] for byte in data)

    tokenizer = Tokenizer(models.BPE({spell(token): i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([token for token in tokens if is_word(token) and token not in special])
    tokenizer.save(str(Path(path, "tokenizer.json")))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "eos_token": eos_token,
        # Or Qwen2's tokenizer class would add tokens of its own.
        "unk_token": None,
        "pad_token": None,
    }
    Path(path, "tokenizer_config.json").write_text(json.dumps(settings))


def _letters(count):
    return [_BYTES[(ord("a") + i) % 256] if i < 256 else f"<{i}>" for i in range(count)]


def _config(family, dtype, overrides):
    assert family in (*FAMILIES, "qwen3_moe")
    config = _TINY | {
        "model_type": family,
        "architectures": [f"{family.title().replace('_', '')}ForCausalLM"],
        **(EXPERTS if family == "qwen3_moe" else {}),
        "dtype": str(dtype).removeprefix("torch."),
        **overrides,
    }
    config.setdefault("hidden_size", 16 * config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return config


def _shapes(config):
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    output_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = output_bias or family == "qwen2"
    linears = {
        "self_attn.q_proj": (queries, hidden, qkv_bias),
        "self_attn.k_proj": (keys, hidden, qkv_bias),
        "self_attn.v_proj": (keys, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, queries, output_bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    if count := config.get("num_experts"):
        inner = config["moe_intermediate_size"]
        linears = {name: shape for name, shape in linears.items() if "mlp" not in name}
        linears["mlp.gate"] = (count, hidden, False)
        for expert in (f"mlp.experts.{index}" for index in range(count)):
            linears |= {f"{expert}.{name}_proj": (inner, hidden, False) for name in ("gate", "up")}
            linears[f"{expert}.down_proj"] = (hidden, inner, False)
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, (outputs, inputs, has_bias) in linears.items():
        layer[f"{name}.weight"] = (outputs, inputs)
        if has_bias:
            layer[f"{name}.bias"] = (outputs,)
    if family.startswith("qwen3"):
        layer |= {f"self_attn.{kind}_norm.weight": (config["head_dim"],) for kind in "qk"}

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    return shapes


def _write_model(path, config, tensors):
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config, indent=2))
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return path
