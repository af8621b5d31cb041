"""Each publisher's names and options. scripts/oracles/eagle.py compares with their own code."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from specstep import ModelLoadError, load_engine
from specstep.core.feed import Feed
from support.checkpoints import VOCAB_SIZE
from support.heads import SHAPE, WIDTH, randomised, target_states, write_head

TOKENS, DRAFTS = list(range(40, 51)), [4, 8]


def assert_follows(target, draft, reference):
    engine = load_engine(target, device="cpu", kv_cache_tokens=64)
    head = load_engine(draft, draft_for=engine, quantization=None)
    feeds = [Feed(0, TOKENS, len(TOKENS) - 1, hidden_layers=head.hidden_layers)]
    head.observe(feeds, engine.forward(feeds))
    for depth in range(len(DRAFTS) + 1):
        [logits] = head.forward([Feed(0, TOKENS, len(TOKENS), DRAFTS[:depth])])
        torch.testing.assert_close(logits, reference(TOKENS, DRAFTS[:depth]), atol=1e-4, rtol=0)


class Eagle3(nn.Module):
    """Transformers' layers, with a switch for each variation. `joining` of them read tokens."""

    def __init__(self, target, layer, *, taps=(2, 3, 4), joining=1, windows=None, on=""):
        super().__init__()
        self.target, self.taps, self.on = target_states(target), taps, on.split()
        self.config = config = AutoConfig.for_model(**layer, attn_implementation="eager")
        kind = qwen3.Qwen3DecoderLayer if config.model_type == "qwen3" else llama.LlamaDecoderLayer
        self.layers = nn.ModuleList(kind(config, i) for i in range(config.num_hidden_layers))
        self.windows, width = windows or [99] * len(self.layers), config.hidden_size
        for each in self.layers[:joining]:
            each.hidden_norm = nn.RMSNorm(width, 1e-5)
            for name in ("q_proj", "k_proj", "v_proj"):
                rows = getattr(each.self_attn, name).out_features
                setattr(each.self_attn, name, nn.Linear(2 * width, rows, config.attention_bias))
        optional = {
            "input_norm": nn.RMSNorm(WIDTH * len(taps), 1e-5),
            "fc_norm": nn.ModuleList(nn.RMSNorm(WIDTH, 1e-5) for _ in taps),
            "embed_tokens": nn.Embedding(VOCAB_SIZE, width),
            "lm_head": nn.Linear(width, VOCAB_SIZE, bias=False),
        }
        for name in sorted(optional.keys() & self.on):
            setattr(self, name, optional[name])
        fc = nn.Linear(WIDTH * len(taps), width, bias="fc_bias" in self.on)
        self.fc = nn.Identity() if "no_fc" in self.on else fc
        self.norm = nn.Identity() if "no_norm" in self.on else nn.RMSNorm(width, 1e-5)
        randomised(self)

    def forward(self, tokens, drafts):
        model, states = self.target
        taps = [states(tokens[:-1])[tap] for tap in self.taps]
        if "fc_norm" in self.on:
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        rows = self.fc(getattr(self, "input_norm", nn.Identity())(torch.cat(taps, dim=1)))
        embed = getattr(self, "embed_tokens", model.model.embed_tokens)
        for depth in range(len(drafts) + 1):
            z = self.step(embed(torch.tensor(tokens[1:] + drafts[:depth]))[None], rows[None])[:, -1]
            rows = torch.cat((rows, self.norm(z) if "norm_output" in self.on else z))
        output = embed if "tied" in self.on else getattr(self, "lm_head", model.lm_head)
        return output.weight @ self.norm(z)[0]

    def step(self, embeddings, x):
        positions = torch.arange(x.shape[1])
        rotary = llama.LlamaRotaryEmbedding(self.config)(x, positions[None])
        back = positions[:, None] - positions
        for layer, window in zip(self.layers, self.windows, strict=True):
            mask = torch.where((back >= 0) & (back < window), 0, -torch.inf)[None, None]
            if not hasattr(layer, "hidden_norm"):
                x = layer(x, attention_mask=mask, position_embeddings=rotary)
                continue
            normed = layer.hidden_norm(x)
            joined = torch.cat((layer.input_layernorm(embeddings), normed), dim=-1)
            x = normed if "norm_before_residual" in self.on else x
            x = x + layer.self_attn(joined, rotary, mask)[0]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return x


def flat(**options):
    return lambda layer: layer | {"architectures": ["LlamaForCausalLMEagle3"]} | options


def speculators(**options):
    marks = {"speculators_model_type": "eagle3", "target_hidden_size": None}
    return lambda layer: marks | {"transformer_layer_config": layer} | options


QWEN3 = {"model_type": "qwen3", "head_dim": 32}
TWO = {"num_hidden_layers": 2}
WINDOW = TWO | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
ROPE = {"rope_type": "default", "rope_theta": 50.0}
VARIANTS = {
    "speculators' trainer": (
        speculators(norm_before_residual=True, norm_before_fc=True, norm_output=True),
        WINDOW | {"attention_bias": True, "mlp_bias": True},
        {"on": "norm_before_residual input_norm norm_output lm_head", "windows": [3, 99]},
    ),
    "speculators with qwen3": (
        speculators(norm_before_residual=False, eagle_aux_hidden_state_layer_ids=[0, 5]),
        QWEN3,
        {"taps": (0, 5), "on": "embed_tokens"},
    ),
    "speculators for vLLM": (speculators(), {}, {"on": "norm_before_residual"}),
    "SpecForge's 3.1": (flat(fc_norm=True, norm_output=True), {}, {"on": "fc_norm norm_output"}),
    "SpecForge with the target's keys": (
        flat(norm_output=False, sliding_window=3, rope_scaling={"type": "mrope"}, bias=True),
        {},
        {"on": "fc_bias"},
    ),
    "narrower than the target": (
        flat(target_hidden_size=WIDTH),
        {"hidden_size": 32},
        {"on": "embed_tokens lm_head"},
    ),
    "tied": (flat(tie_word_embeddings=True), {}, {"on": "embed_tokens tied"}),
    "ModelOpt": (
        flat(
            **dict.fromkeys(["rope_theta", "head_dim", "draft_vocab_size", "hidden_act"]),
            rope_scaling={"rope_type": "linear", "factor": 3.0},
            eagle_config={"use_last_layernorm": False, "parallel_draft_step": None},
        ),
        TWO | {"rope_parameters": ROPE},
        {"on": "no_norm"},
    ),
    "ModelOpt without taps": (
        flat(eagle_config={"use_aux_hidden_state": False}),
        {},
        {"taps": (-1,), "on": "no_fc"},
    ),
    "DeepSpec": (
        flat(architectures=["Qwen3Eagle3Model"], target_layer_ids=[0, 1, 2, 3, 5]),
        QWEN3 | TWO,
        {"taps": (1, 2, 3, 4, 6), "joining": 2, "on": "embed_tokens lm_head"},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_each_layout_and_option_gives_the_references_logits(heads, tmp_path, name):
    torch.manual_seed(0)
    (config, layer, switches), target = VARIANTS[name], heads("eagle3").target
    layer = SHAPE | {"model_type": "llama"} | layer
    head = Eagle3(target, layer, **switches)
    first = "midlayer" if name.startswith("SpecForge") else "layers.0"
    spellings = {"layers.0": first, "fc_norm.1": "aux_norm_mid"}
    tensors = head.state_dict()
    for usual, other in spellings.items():
        tensors = {key.replace(usual, other): tensor for key, tensor in tensors.items()}
    assert_follows(target, write_head(tmp_path, config(layer), tensors), head)


def test_a_narrower_head_cannot_borrow_the_targets_embedding(heads, tmp_path):
    target, layer = heads("eagle3").target, SHAPE | {"model_type": "llama", "hidden_size": 32}
    tensors = Eagle3(target, layer, on="lm_head").state_dict()
    draft = write_head(tmp_path, flat(target_hidden_size=WIDTH)(layer), tensors)
    with pytest.raises(ModelLoadError, match="embed_tokens, so its hidden_size must be 64, not 32"):
        load_engine(draft, draft_for=load_engine(target, device="cpu"))


def test_a_copy_of_eagle_1_for_vllm_is_read_with_its_fused_tensors(heads, tmp_path):
    head = heads("eagle1")
    tensors = load_file(head.draft / "model.safetensors")
    for fused, parts in (("self_attn.qkv", "q k v"), ("mlp.gate_up", "gate up")):
        names = [f"layers.0.{fused.split('.')[0]}.{part}_proj.weight" for part in parts.split()]
        tensors[f"layers.0.{fused}_proj.weight"] = torch.cat([tensors.pop(n) for n in names])
    tensors["layers.0.input_layernorm.weight"] = torch.ones(WIDTH)
    tensors = {f"model.{name}": tensor for name, tensor in tensors.items()}
    config = {"model_type": "eagle", "model": json.loads((head.draft / "config.json").read_text())}
    assert_follows(head.target, write_head(tmp_path, config, tensors), head.reference)


def test_a_pickle_may_be_in_shards(heads, tmp_path):
    head = heads("eagle1")
    tensors = load_file(head.draft / "model.safetensors")
    shard_of = {name: f"{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in ("0.bin", "1.bin"):
        torch.save({n: t for n, t in tensors.items() if shard_of[n] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (tmp_path / "config.json").write_text((head.draft / "config.json").read_text())
    assert_follows(head.target, tmp_path, head.reference)
    (tmp_path / "1.bin").unlink()
    with pytest.raises(ModelLoadError, match=r"1\.bin, which .* is missing"):
        load_engine(tmp_path, draft_for=load_engine(head.target, device="cpu"))
