"""The native decoder against transformers."""

import json

import pytest
import torch
import transformers

from specstep.core.feed import Feed
from support.checkpoints import FAMILIES, table_checkpoint, tiny_checkpoint
from support.native import fresh_logits, native_engine, open_checkpoint, random_tokens

SHAPE = {
    "vocab_size": 100,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}
VARIANTS = {
    "llama 1": ("llama", {"num_key_value_heads": 6}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama 3": ("llama", {"rope_parameters": {**LLAMA3, **ORIGINAL, "rope_theta": 500.0}}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "mistral without window": ("mistral", {"sliding_window": None}),
    "qwen2 late windows": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen2 yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "qwen3 tuned yarn": (
        "qwen3",
        {"rope_parameters": {**YARN, "beta_fast": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "qwen3 layer types": (
        "qwen3",
        {**WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    ),
}


def transformers_logits(model, tokens):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return loaded(torch.tensor([tokens])).logits[0]


def assert_matches_transformers(path):
    tokens = random_tokens(40, vocab=100)
    engine = native_engine(path)
    chunks = [engine.forward([Feed(0, tokens, 30, num_logits=30)])]
    chunks += [engine.forward([Feed(0, tokens, end)]) for end in range(31, 41)]
    expected = transformers_logits(path, tokens)
    torch.testing.assert_close(torch.cat(chunks), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(("family", "options"), VARIANTS.values(), ids=VARIANTS)
def test_sharded_checkpoints_that_transformers_saves_give_its_logits(tmp_path, family, options):
    config = transformers.AutoConfig.for_model(family, **SHAPE | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data.normal_(float(name.endswith("norm.weight")), 0.15)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"rope_theta": 500, "rope_scaling": LLAMA3 | ORIGINAL, "sliding_window": 4}),
        ("llama", {"rope_scaling": LLAMA3 | ORIGINAL, "original_max_position_embeddings": 16}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, **ORIGINAL}}),
        ("qwen2", {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 0}),
        ("qwen2", {**WINDOW, "max_window_layers": 1}),
    ],
)
def test_older_configs_mean_what_they_do_to_transformers(tmp_path, family, options):
    assert_matches_transformers(tiny_checkpoint(tmp_path, family, **options))


@pytest.mark.parametrize(
    ("family", "dtype"), list(zip(FAMILIES, [torch.bfloat16, torch.float16] * 2, strict=True))
)
def test_half_precision_weights_are_summed_in_float32(tmp_path, family, dtype):
    assert_matches_transformers(tiny_checkpoint(tmp_path, family, dtype=dtype))


def test_a_stored_head_that_differs_is_used_although_the_config_ties_it(tmp_path):
    config = tiny_checkpoint(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert_matches_transformers(tmp_path)


@pytest.mark.real_model
def test_the_real_135m_model_is_within_a_thousandth_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = open_checkpoint(name).tokenizer.encode("Tides rise and fall twice a day, because the")
    logits = fresh_logits(native_engine(name), tokens)
    torch.testing.assert_close(logits, transformers_logits(name, tokens), rtol=0, atol=1e-3)


def test_a_table_model_returns_its_table_without_the_padding_columns(tmp_path):
    table = torch.randn(12, 12)
    table[:, 11] = 50
    engine = native_engine(table_checkpoint(tmp_path, table, tokens=list("0123456789")))
    assert engine.vocab_size == 10
    torch.testing.assert_close(fresh_logits(engine, list(range(10))), table[:10, :10])


def test_tied_embeddings_are_held_once(tmp_path):
    tied = native_engine(tiny_checkpoint(tmp_path / "tied", tie_word_embeddings=True))
    untied = native_engine(tiny_checkpoint(tmp_path / "untied"))
    assert untied.weight_bytes - tied.weight_bytes >= 258 * 64 * 4


def test_int8_stays_close_to_the_stored_weights_and_halves_the_cache(tmp_path):
    stored = native_engine(tiny_checkpoint(tmp_path))
    rounded = native_engine(tmp_path, quantization="int8")
    feed = Feed(0, random_tokens(64), 64, num_logits=64)
    log_p, log_q = stored.forward([feed]).log_softmax(-1), rounded.forward([feed]).log_softmax(-1)
    assert 0 < (log_p.exp() * (log_p - log_q)).sum(-1).mean() < 0.01
    assert rounded.cache_bytes_in_use * 2 == stored.cache_bytes_in_use == 64 * 2 * 2 * 32 * 4
