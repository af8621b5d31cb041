"""The model that runs is the one that was named, or the load is refused with the cause."""

import base64
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from specstep import LLM, Feed, ModelLoadError, SamplingParams
from specstep.models.bridge.runner import Mode
from specstep.models.checkpoint import Checkpoint
from specstep.models.loading import EngineOptions, load_checkpoint
from support.checkpoints import EOS_ID, tiny_checkpoint
from support.families import tiny_model

WEIGHTS = "model.safetensors"
TOKENS = [5, 9, 200, 31]
on_both = pytest.mark.parametrize("backend", ["auto", "transformers"])


@pytest.fixture
def model(tmp_path):
    return tiny_checkpoint(tmp_path / "model")


def write_json(path, **changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


def change_weights(model, change):
    tensors = {name: value.clone() for name, value in load_file(model / WEIGHTS).items()}
    save_file(change(tensors), model / WEIGHTS, {"format": "pt"})


def logits_of(model, backend):
    engine = load_checkpoint(Checkpoint.open(model), EngineOptions(backend=backend))
    return engine.forward([Feed(0, TOKENS, len(TOKENS), num_logits=len(TOKENS))])


def scale(model, dtype=torch.float8_e4m3fn):
    name = "model.layers.0.mlp.up_proj.weight"
    change_weights(model, lambda t: t | {name: t[name].to(dtype), f"{name}_scale": torch.ones(())})


def modelopt(model):
    scale(model)
    write_json(model / "hf_quant_config.json", quantization={"quant_algo": "NVFP4"})


def lora(model, alone=False):
    write_json(model / "adapter_config.json", peft_type="LORA")
    save_file({"q_proj.lora_A.weight": torch.ones(2, 2)}, model / "adapter_model.safetensors")
    for name in (WEIGHTS, "config.json") if alone else ():
        (model / name).unlink()


def gguf(model):
    for path in model.iterdir():
        path.unlink()
    (model / "model-Q4_K_M.gguf").write_bytes(b"GGUF")


def eagle(model):
    layer = {name: value for name, value in load_file(model / WEIGHTS).items() if ".0." in name}
    change_weights(model, lambda _: {"fc.weight": torch.ones(64, 128)} | layer)


def config(**changes):
    return lambda model: write_json(model / "config.json", **changes)


@on_both
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (modelopt, "quantised.*ModelOpt's NVFP4"),
        (scale, "quantised"),
        (lambda model: scale(model, torch.float32), "quantised"),
        (lora, "LoRA adapter is saved beside"),
        (lambda model: lora(model, alone=True), "LoRA adapter, not a whole model"),
        (config(is_causal=False), "is_causal"),
        (config(num_hidden_layers=1), r"layers\.1\..*unused"),
        (gguf, "GGUF"),
        (eagle, "EAGLE"),
        (config(architectures=["LlamaForCausalLMEagle3"]), "EAGLE"),
        (
            config(model_type="mistral3", architectures=["Mistral3ForConditionalGeneration"]),
            "mistral3",
        ),
    ],
)
def test_what_would_not_run_as_it_was_meant_is_refused_by_name(model, backend, damage, cause):
    damage(model)
    with pytest.raises(ModelLoadError, match=cause):
        LLM(model, backend=backend)


def test_a_gguf_file_is_named(model):
    gguf(model)
    with pytest.raises(ModelLoadError, match="GGUF"):
        LLM(model / "model-Q4_K_M.gguf")


@on_both
def test_a_stored_output_layer_is_used_if_one_row_differs_from_the_tied_embedding(model, backend):
    def nearly_tied(tensors):
        head = tensors["model.embed_tokens.weight"].clone()
        head[101] += 1
        return tensors | {"lm_head.weight": head}

    change_weights(model, nearly_tied)
    expected = logits_of(model, backend)
    config(tie_word_embeddings=True)(model)
    torch.testing.assert_close(logits_of(model, backend), expected)


@on_both
def test_weights_without_the_model_prefix_load(model, backend):
    expected = logits_of(model, backend)
    change_weights(model, lambda t: {name.removeprefix("model."): t[name] for name in t})
    torch.testing.assert_close(logits_of(model, backend), expected)


@on_both
def test_qwens_yarn_recipe_gives_four_times_the_context(tmp_path, backend):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    model = tiny_checkpoint(tmp_path, "qwen2", max_position_embeddings=32768, rope_scaling=scaling)
    with LLM(model, backend=backend, max_seq_len=131072, max_batch_size=1) as llm:
        assert llm.max_seq_len == 131072
    with pytest.raises(ModelLoadError, match="131072"):
        LLM(model, backend=backend, max_seq_len=131073)


def test_a_stale_eos_id_in_the_config_ends_nothing(model):
    config(eos_token_id=2)(model)
    write_json(model / "generation_config.json", eos_token_id=EOS_ID)
    assert Checkpoint.open(model).eos_token_ids == (EOS_ID,)


def test_a_resized_model_object_needs_its_own_tokenizer_and_then_emits_the_new_token(model):
    loaded, tokenizer = (
        kind.from_pretrained(model) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    tokenizer.add_tokens(["<new>"])
    loaded.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.raises(ModelLoadError, match=r"resized.*tokenizer="):
        LLM(loaded)
    with LLM(loaded, tokenizer=tokenizer) as llm:
        [result] = llm.generate("a", SamplingParams(max_tokens=1, logit_bias={258: 100}))
    assert result.outputs[0].text == "<new>"


def test_tekken_json_is_a_tokenizer(tmp_path):
    model = tiny_checkpoint(tmp_path, vocab_size=280, eos_token_id=2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).unlink()
    pieces = [*(bytes([byte]) for byte in range(256)), b"no", b" no", b"unused"]
    write_json(
        model / "tekken.json",
        config={"pattern": r" ?\S+", "default_vocab_size": 278, "default_num_special_tokens": 20},
        vocab=[{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces],
    )
    with LLM(model) as llm:
        [result] = llm.generate("no no猫", SamplingParams(max_tokens=1, logit_bias={277: 100}))
    assert result.prompt_token_ids == [1, 276, 277, *(20 + byte for byte in "猫".encode())]
    assert result.outputs[0].text == " no"


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(("drift", "mode"), [(0, Mode.BATCHED), (0.02, Mode.UNCACHED)])
def test_the_check_at_load_sees_a_cache_that_is_slightly_wrong(quantization, drift, mode):
    def spoil(module, arguments, options, output):
        has_cache = any(hasattr(value, "get_seq_length") for value in options.values())
        return output[0] * (1 + drift * has_cache), *output[1:]

    model = tiny_model("gpt2")
    model.transformer.h[0].attn.register_forward_hook(spoil, with_kwargs=True)
    with LLM(model, quantization=quantization, device="cpu") as llm:
        assert llm.engine.executor.engine.runner.mode == mode
