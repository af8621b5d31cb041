import copy
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from specstep import LLM, SamplingParams
from specstep.core.errors import ModelLoadError, RequestError
from specstep.core.feed import Feed
from specstep.models import memory
from specstep.models.bridge.packing import PackedMatrix
from specstep.models.bridge.runner import Mode
from support.families import cache_free_logits, needs_recurrent_rollback, save_model, tiny_model
from support.recorded_runs import Recorded, engine_for

TOKENS = [(7 * i * i + 3 * i) % 256 for i in range(200)]
REMOTE_CODE = """
from pathlib import Path
from transformers import GPT2Config, GPT2LMHeadModel

Path({marker!r}).touch()

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(model, **options):
    with pytest.raises(ModelLoadError) as caught:
        LLM(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def gpt2(tmp_path):
    return save_model(tiny_model("gpt2"), tmp_path / "gpt2")


@pytest.mark.parametrize("family", ["gemma2", "mamba", "nemotron_h", "qwen3_next", "lfm2"])
def test_long_chunks_continue_a_state_and_a_block_rolls_back_to_any_token(family):
    model = tiny_model(family)
    engine = Recorded(engine_for(model))
    engine.forward([Feed(0, TOKENS, 70, num_logits=70)])
    engine.forward([Feed(0, TOKENS, 150, num_logits=0)])
    length = 150
    for kept in (0, 20, 7, 1):
        drafts = TOKENS[length + 1 : length + 1 + kept] + [255] * (20 - kept)
        engine.forward([Feed(0, TOKENS, length + 1, drafts, 21)])
        length += 1 + kept
        engine.truncate(0, length)
        assert engine.num_cached(0) == length
    engine.forward([Feed(0, TOKENS, length + 1)])
    engine.assert_matches(model)


@pytest.mark.parametrize(("family", "left"), [("gpt2", 5), ("gemma2", 0), ("mamba2", 0)])
def test_going_back_past_the_drafts_recomputes_what_cannot_be_cut(family, left):
    if family == "mamba2":
        needs_recurrent_rollback()
    model = tiny_model(family)
    engine = Recorded(engine_for(model))
    engine.forward([Feed(0, TOKENS, 90)])
    engine.truncate(0, 5)
    assert engine.num_cached(0) == left
    engine.forward([Feed(0, TOKENS, 6)])
    engine.assert_matches(model)


def test_a_batch_is_verified_in_one_call_of_the_model():
    model, shapes = tiny_model("nemotron_h"), []
    model.lm_head.register_forward_hook(lambda *call: shapes.append(call[-1].shape[:2]))
    engine = engine_for(model)
    engine.forward([Feed(i, TOKENS, 5 + i) for i in range(3)])
    shapes.clear()
    engine.forward([Feed(i, TOKENS, 6 + i, [9] * i, 1 + i) for i in range(3)])
    assert shapes == [(3, 3)]


def test_short_requests_are_not_padded_to_a_very_long_one():
    model, sizes = tiny_model("gpt2", max_position_embeddings=2048), []
    model.lm_head.register_forward_hook(lambda *call: sizes.append(len(call[-1])))
    engine, lengths = engine_for(model), (5, 1100, 300)
    for extra in (0, 1):
        sizes.clear()
        engine.forward([Feed(i, TOKENS * 6, length + extra) for i, length in enumerate(lengths)])
    assert sorted(sizes) == [1, 2]


def test_a_window_that_only_the_config_names_hides_no_keys():
    model = tiny_model("llama", sliding_window=12)
    engine = Recorded(engine_for(model))
    for length in (30, 31):
        engine.forward([Feed(0, TOKENS, length)])
    engine.assert_matches(model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mpt", {"max_seq_len": 32}),
        ("gpt_neo", {"max_position_embeddings": 32, "attention_types": [[["global"], 2]]}),
    ],
)
def test_padding_never_takes_a_pass_beyond_the_context_limit(family, settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = tiny_model(family, **sizes, **settings)
    engine = Recorded(engine_for(model))
    engine.forward([Feed(0, TOKENS, 30), Feed(1, TOKENS, 3)])
    engine.forward([Feed(0, TOKENS, 31), Feed(1, TOKENS, 4, TOKENS[4:8], 5)])
    assert engine.runner.mode is Mode.BATCHED
    engine.assert_matches(model)


def test_a_convolutions_inputs_do_not_count_against_the_context(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda device: 100_000)
    # One attention layer keeps 2 heads of 8 keys and values: 128 bytes a token.
    assert engine_for(tiny_model("nemotron_h")).max_seq_len == 272


def test_a_model_that_ignores_padding_runs_each_request_alone():
    model = tiny_model("gpt2")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    engine = Recorded(engine_for(model))
    assert engine.runner.mode is Mode.SINGLY
    for extra in (0, 2):
        engine.forward([Feed(0, TOKENS, 3 + extra), Feed(1, TOKENS[9:], 8 + extra)])
    engine.assert_matches(model)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss"])
def test_matrices_are_packed_once_and_keep_their_stored_width(tmp_path, family):
    model = tiny_model(family, hidden_size=128, tie_word_embeddings=True).bfloat16()
    folder = save_model(model, tmp_path)
    stored = sum(parameter.nbytes for parameter in model.parameters())
    expected = cache_free_logits(model.float(), TOKENS[:12])
    sizes = []
    for quantization, tolerance in ((None, 0.005), ("int8", 0.05)):
        engine = engine_for(folder, quantization=quantization, backend="transformers")
        logits = engine.forward([Feed(0, TOKENS, 12, num_logits=12)])
        assert (logits - expected).abs().median() < tolerance * expected.std()
        inner = engine.runner.model
        assert isinstance(inner.lm_head.weight, PackedMatrix)
        assert inner.lm_head.weight is inner.get_input_embeddings().weight
        values = [value for module in inner.modules() for value in vars(module).values()]
        assert not any("dense" in vars(v) for v in values if isinstance(v, PackedMatrix))
        sizes.append(engine.weight_bytes)
    assert sizes[1] < sizes[0] < 1.5 * stored


def test_a_bad_feed_changes_nothing(gpt2):
    engine = engine_for(gpt2)
    with pytest.raises(RequestError, match="token id 258"):
        engine.forward([Feed(0, [1, 2], 2), Feed(1, [258], 1)])
    assert engine.num_cached(0) == 0


@pytest.mark.parametrize("family", ["gpt2", "llama", "nemotron_h"])
def test_a_model_object_runs_as_target_and_draft_and_is_left_as_it_was(gpt2, family):
    model = tiny_model(family).train()
    weights, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    options = {"draft": model, "draft_len": 3, "draft_quantization": None}
    with LLM(model, tokenizer=AutoTokenizer.from_pretrained(gpt2), **options) as llm:
        [result] = llm.generate("Hello", SamplingParams(max_tokens=9, ignore_eos=True))

    assert model.training
    assert model.config.to_dict() == config
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    own = model.eval().generate(torch.tensor([list(b"Hello")]), max_new_tokens=9, do_sample=False)
    assert result.outputs[0].token_ids == own[0, 5:].tolist()
    assert result.speculation.accepted == result.speculation.drafted > 0


def test_a_model_object_finds_the_tokenizer_that_it_was_saved_with(gpt2):
    model = type(tiny_model("gpt2")).from_pretrained(gpt2)
    assert LLM(model).tokenizer.encode("ab") == [97, 98]
    assert LLM(tiny_model("gpt2"), tokenizer=gpt2).tokenizer.encode("ab") == [97, 98]
    assert LLM(tiny_model("gpt2")).tokenizer is None


def test_objects_that_cannot_run_are_refused():
    model = tiny_model("gpt2")
    assert "not a transformers model" in refusal(torch.nn.Linear(2, 2))
    assert "no output layer" in refusal(model.transformer)
    assert "a model object" in refusal(model, backend="native")
    prefix_tuned = torch.nn.Identity()
    prefix_tuned.get_base_model = lambda: model
    prefix_tuned.active_peft_config = SimpleNamespace(is_prompt_learning=True)
    assert "virtual tokens" in refusal(prefix_tuned)
    assert "not in memory" in refusal(model.to("meta"))
    with pytest.raises(ValueError, match="tokenizer"):
        LLM(model, tokenizer=3)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "t5", "is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "masked language model"),
        ({"model_type": "vit"}, "not a causal language model"),
        ({"model_type": "nothing"}, "does not know the model type 'nothing'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "stored quantised"),
        ({"attn_implementation": "someone/kernel"}, "trust_remote_code"),
        ({"n_inner": 8}, "but config.json implies"),
        ({"n_layer": 3}, "lack the tensor transformer.h.2"),
        ({"n_head": 5}, "transformers cannot build it"),
    ],
)
def test_a_model_that_cannot_work_is_refused_with_the_reason(gpt2, changes, reason):
    edit_config(gpt2, **changes)
    assert reason in refusal(gpt2)


def test_a_model_that_sees_later_tokens_is_refused():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    assert "not a causal" in refusal(tiny_model("bert", intermediate_size=32, **sizes))


def test_the_context_limit_is_the_models_own(gpt2):
    assert engine_for(gpt2).max_seq_len == 512
    assert "limit is 512" in refusal(gpt2, max_seq_len=513)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    assert engine_for(model).max_seq_len == 64


def test_pickled_weights_are_never_read(gpt2):
    torch.save(load_file(gpt2 / "model.safetensors"), gpt2 / "pytorch_model.bin")
    (gpt2 / "model.safetensors").unlink()
    assert "pickled" in refusal(gpt2)


def test_a_config_cannot_redirect_loading_to_a_pickle(gpt2):
    torch.save(load_file(gpt2 / "model.safetensors"), gpt2 / "adapter_model.bin")
    edit_config(gpt2, transformers_weights="adapter_model.bin")
    assert "takes the weights from 'adapter_model.bin'" in refusal(gpt2)


def test_a_vocabulary_size_that_is_left_at_its_default_is_found(tmp_path):
    folder = save_model(tiny_model("gpt2", vocab_size=50257), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    del config["vocab_size"]
    (folder / "config.json").write_text(json.dumps(config))
    assert engine_for(folder).vocab_size == 258


def test_float32_tensors_among_narrower_ones_are_not_rounded(tmp_path):
    model = tiny_model("nemotron_h")
    path = save_model(model, tmp_path) / "model.safetensors"
    mixed = {name: t.bfloat16() if t.dim() > 1 else t for name, t in load_file(path).items()}
    save_file(mixed, path, {"format": "pt"})
    engine = Recorded(engine_for(tmp_path))
    engine.forward([Feed(0, TOKENS, 40)])
    engine.assert_matches(type(model).from_pretrained(tmp_path, dtype=torch.float32))


def test_weights_are_not_rounded_to_the_type_that_the_config_names(gpt2):
    expected = engine_for(gpt2).forward([Feed(0, TOKENS, 4)])
    edit_config(gpt2, dtype="bfloat16")
    assert torch.equal(engine_for(gpt2).forward([Feed(0, TOKENS, 4)]), expected)


def test_a_models_own_code_runs_only_when_trusted(gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr("sys.path", sys.path.copy())
    params, marker = SamplingParams(max_tokens=5), tmp_path / "ran"
    expected = LLM(gpt2).generate("Hi", params)[0].outputs
    (gpt2 / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(gpt2, model_type="own", auto_map=classes)

    assert "trust_remote_code=True" in refusal(gpt2)
    assert not marker.exists()
    assert LLM(gpt2, trust_remote_code=True).generate("Hi", params)[0].outputs == expected
    assert marker.exists()
