"""`adapter` gives the logits of peft's own model, and `dtype` those of a converted checkpoint."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specstep import LLM, ModelLoadError, SamplingParams, load_engine
from support.checkpoints import tiny_checkpoint
from support.cli import specstep
from support.families import tiny_model
from support.gguf_files import write_gguf
from support.quantised import TOKENS, assert_near, edit_json, logits_of
from support.updates import logits, saved_with, stored, trained

on_both = pytest.mark.parametrize("backend", ["native", "transformers"])
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about tied layers.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen2", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def lora(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, train(model, folder, target_modules=["q_proj", "down_proj"])


def train(model, folder, **settings):
    """Saves an adapter with random values, and returns the logits of peft's unmerged model."""
    network = AutoModelForCausalLM.from_pretrained(model)
    network = peft.get_peft_model(network, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for weight in network.parameters():
            weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
        network.save_pretrained(folder)
        return network(torch.tensor([TOKENS])).logits[0]


@on_both
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "use_rslora": True, "bias": "all"},
        {
            "target_modules": ["q_proj", "v_proj", "up_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"layers\.1\..*_proj": 20, "proj": 1},
        },
        {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["embed_tokens", "o_proj"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {
            "target_modules": ["o_proj"],
            "modules_to_save": ["embed_tokens"],
            "ensure_weight_tying": True,
        },
        {"target_modules": ["lm_head"]},
        {"target_modules": ["gate_proj"], "use_dora": True},
    ],
)
def test_logits_are_pefts(model, tmp_path, settings, backend):
    expected = train(model, tmp_path, **settings)
    assert_near(logits_of(model, adapter=tmp_path, backend=backend), expected, 1e-5)


def test_gpt2s_transposed_layers(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "model")
    expected = train(tmp_path / "model", tmp_path / "lora", target_modules=["c_attn", "c_proj"])
    assert_near(logits_of(tmp_path / "model", adapter=tmp_path / "lora"), expected, 1e-5)


def test_a_model_object_is_left_as_it_is(model, lora):
    network = AutoModelForCausalLM.from_pretrained(model)
    assert_near(logits_of(network, adapter=lora[0]), lora[1], 1e-5)
    assert_near(logits_of(network), logits_of(model), 1e-5)


def test_an_adapter_beside_its_model(model, lora, tmp_path):
    for source in (model, lora[0]):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    assert_near(logits_of(tmp_path, adapter=tmp_path), lora[1], 1e-5)


@on_both
def test_on_a_quantised_model(model, lora, tmp_path, backend, caplog):
    path = write_gguf(model, tmp_path / "model.gguf", "Q8_0", twin=tmp_path / "twin")
    expected = logits_of(tmp_path / "twin", adapter=lora[0])
    assert_near(logits_of(path, adapter=lora[0], backend=backend), expected)
    assert "memory" in caplog.text


def test_the_draft_is_not_adapted_and_the_text_is_the_targets(model, lora, tmp_path):
    draft, params = (
        tiny_checkpoint(tmp_path, num_attention_heads=2),
        SamplingParams(temperature=0, max_tokens=1),
    )
    llm = LLM(model, adapter=lora[0], draft=draft, draft_len=2)
    assert llm.generate([TOKENS], params)[0].outputs[0].token_ids == [lora[1][-1].argmax()]


@on_both
def test_an_update_replaces_merged_tensors_and_takes_the_dtype(model, lora, tmp_path, backend):
    llm = LLM(model, adapter=lora[0], dtype="bfloat16", backend=backend)
    tensors = trained(stored(model))
    llm.update_weights(tensors)
    fresh = LLM(saved_with(model, tmp_path, tensors), dtype="bfloat16", backend=backend)
    assert logits(llm) == logits(fresh)


@on_both
def test_an_update_needs_both_matrices_that_an_adapter_has_untied(model, tmp_path, backend):
    train(model, tmp_path / "lora", target_modules=["embed_tokens"])
    options = {"quantization": "int8", "backend": backend}
    llm, tensors = LLM(model, adapter=tmp_path / "lora", **options), trained(stored(model))
    with pytest.raises(ValueError, match=r"adapter has untied.*'lm_head\.weight' is missing"):
        llm.update_weights(tensors)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    llm.update_weights(tensors)
    edit_json(
        saved_with(model, tmp_path / "new", tensors) / "config.json", tie_word_embeddings=False
    )
    assert logits(llm) == logits(LLM(tmp_path / "new", **options))


def test_a_resumed_run_notices_an_adapter_and_a_dtype(model, lora, tmp_path):
    (tmp_path / "in.txt").write_text("one\n")
    flags = ("--model", model, "--input", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl")
    assert specstep("generate", *flags, "--max-tokens", 2, "--adapter", lora[0]).status == 0
    errors = specstep("generate", *flags, "--max-tokens", 2, "--resume", "--dtype", "half").err
    assert "--adapter differs" in errors and "--dtype was unset" in errors


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "'pissa' changes the base model"),
        ({"use_dora": True}, "lora_A, lora_B for .*not supported"),
        ({"alpha_pattern": {"(": 1}}, "alphas.*malformed"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(model, lora, tmp_path, settings, cause):
    shutil.copytree(lora[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **settings)
    with pytest.raises(ModelLoadError, match=cause):
        load_engine(model, adapter=tmp_path)


@on_both
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_hidden_layers": 1}, r"adapts model\.layers\.1.*does not have"),
        ({"intermediate_size": 32}, "down_proj.*made for another model"),
    ],
)
def test_another_models_adapter_is_refused(lora, tmp_path, config, cause, backend):
    with pytest.raises(ModelLoadError, match=cause):
        load_engine(tiny_checkpoint(tmp_path, **config), adapter=lora[0], backend=backend)


@on_both
def test_dtype_gives_the_bits_of_a_checkpoint_in_that_type(model, tmp_path, backend):
    narrow = tiny_checkpoint(tmp_path, "qwen2", tie_word_embeddings=True, dtype=torch.bfloat16)
    converted, stored = (
        load_engine(folder, backend=backend, dtype=dtype)
        for folder, dtype in ((model, "bfloat16"), (narrow, "auto"))
    )
    assert converted.weight_bytes == stored.weight_bytes
    expected = logits_of(narrow, backend=backend)
    assert torch.equal(logits_of(model, dtype=torch.bfloat16, backend=backend), expected)


def test_a_dtype_that_is_unknown_or_too_narrow_is_refused(tmp_path):
    tensors = load_file(tiny_checkpoint(tmp_path) / "model.safetensors")
    save_file(
        {name: value * 1e6 for name, value in tensors.items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(ModelLoadError, match="too large for dtype"):
        load_engine(tmp_path, dtype="float16")
    with pytest.raises(ValueError, match="dtype must be"):
        load_engine(tmp_path, dtype="int8")
