"""Mixtral and Qwen3-MoE on the native decoder."""

import json
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import save_file

from specstep import LLM, Feed, LlmRequest, ModelLoadError, SamplingParams
from specstep.drafter.pass_cost import PassCost
from specstep.models import weights
from specstep.models.architecture import Architecture
from specstep.models.files import ModelFiles
from support.checkpoints import perturbed_checkpoint, tiny_checkpoint
from support.families import cache_free_logits, tiny_model
from support.heads import FEW_TOKENS, assert_drafts_follow, eagle3, head_executor
from support.native import assert_same_logits, fresh_logits, native_engine, on_thread_ranks
from support.native import random_tokens as tokens
from support.pairs import visible
from support.quantised import TOKENS, assert_near, awq, fp8, gptq, logits_of, quantise
from support.updates import logits, saved_with, stored, trained

QWEN = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16}
QWEN |= {"num_key_value_heads": 2, "intermediate_size": 48, "moe_intermediate_size": 21}
QWEN |= {"num_experts": 9, "num_experts_per_tok": 3}
SOME_DENSE = {"decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": True}
WINDOW = {"use_sliding_window": True, "sliding_window": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("experts"), "qwen3_moe")


def edit_config(folder, edit):
    path = folder / "config.json"
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    ("family", "options", "is_stacked"),
    [
        ("mixtral", {}, False),
        ("mixtral", {"sliding_window": 8}, True),
        ("qwen3_moe", QWEN, True),
        ("qwen3_moe", QWEN | SOME_DENSE | WINDOW, False),
    ],
)
def test_both_layouts_give_transformers_logits(tmp_path, family, options, is_stacked):
    original = tiny_model(family, **options)
    original.set_experts_implementation("eager")  # The default needs aligned widths.
    original.save_pretrained(tmp_path, save_original_format=not is_stacked)
    tensors = stored(tmp_path)
    assert any(name.endswith("gate_up_proj") for name in tensors) == is_stacked
    if family == "mixtral":  # Its defaults are not Llama's.
        silent = ("rope_parameters", "rms_norm_eps", "num_experts_per_tok")
        edit_config(tmp_path, lambda config: {k: v for k, v in config.items() if k not in silent})
    actual = fresh_logits(native_engine(tmp_path), tokens(30))
    torch.testing.assert_close(actual, cache_free_logits(original, tokens(30)), rtol=0, atol=2e-4)
    shape = Architecture.from_config(json.loads((tmp_path / "config.json").read_text()))
    assert shape.num_matrix_weights == sum(t.numel() for t in tensors.values() if t.dim() > 1)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_logits_have_the_same_bits_in_any_batch_and_on_any_ranks(model, quantization):
    alone = native_engine(model, quantization=quantization)
    expected = torch.cat([alone.forward([Feed(0, tokens(12), end)]) for end in range(1, 13)])

    def beside_another(ranks):
        engine = native_engine(model, quantization=quantization, communicator=ranks)
        return engine.forward([Feed(0, tokens(20, 1), 20), Feed(1, tokens(12), 12, num_logits=12)])

    for actual in (*on_thread_ranks(1, beside_another), *on_thread_ranks(3, beside_another)):
        assert_same_logits(alone, actual[1:], expected)
    exact = fresh_logits(native_engine(model), tokens(12))
    assert (expected - exact).abs().median() <= {None: 0, "int8": 0.05, "int4": 0.5}[quantization]


@pytest.mark.parametrize(
    ("pack", "settings"),
    [
        (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
        (partial(gptq, shuffled=True), {"quant_method": "gptq", "bits": 4, "group_size": 32}),
        (
            partial(fp8, block=(16, 32), name="weight_scale_inv"),
            {"quant_method": "fp8", "weight_block_size": [16, 32]},
        ),
    ],
)
def test_experts_that_are_stored_quantised_run_and_split(tmp_path, pack, settings):
    # With every expert chosen, rounding cannot tip the router.
    shape = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 3}
    original = tiny_checkpoint(tmp_path / "model", "qwen3_moe", **shape)
    folder, twin = quantise(original, tmp_path, pack, settings)
    alone = native_engine(folder)
    expected = fresh_logits(alone, TOKENS)
    assert_near(expected, logits_of(twin))
    for actual in on_thread_ranks(
        2, lambda ranks: fresh_logits(native_engine(folder, communicator=ranks), TOKENS)
    ):
        assert_same_logits(alone, actual, expected)


def test_a_pass_gathers_four_times_a_layer_and_twice_more(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=3)

    def count(ranks):
        engine = native_engine(folder, communicator=ranks)
        ranks.gather_columns = Mock(wraps=ranks.gather_columns)
        engine.forward([Feed(0, tokens(5), 5)])
        return ranks.gather_columns.call_count

    assert on_thread_ranks(2, count) == [4 * 3 + 2] * 2


def test_a_mixture_is_target_and_draft_with_trees_and_cached_prefixes(model, tmp_path):
    params = SamplingParams(max_tokens=12, temperature=1, seed=2, logprobs=1, ignore_eos=True)
    prompts, draft = [tokens(40), tokens(3)], perturbed_checkpoint(model, tmp_path, 0.02)
    expected = visible(LLM(model).generate(prompts, params))
    llm = LLM(model, draft=draft, draft_len=3, max_total_draft_tokens=7)
    for hits in (0, 32):
        results = llm.generate(prompts, params)
        assert visible(results) == expected
        assert results[0].speculation.accepted and llm.engine.executor.stats.prefix_hits == hits


def test_a_head_reads_a_mixtures_layers(tmp_path):
    head = eagle3(tmp_path, "qwen3_moe")
    request = LlmRequest(0, tokens(9), SamplingParams(max_tokens=6, allowed_token_ids=FEW_TOKENS))
    assert assert_drafts_follow(head.reference, head_executor(head), [request]) > 1


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_an_update_in_either_layout_equals_a_fresh_load(tmp_path, quantization):
    def load(folder):
        return LLM(folder, kv_cache_tokens=256, draft_len=0, quantization=quantization)

    trainer = tiny_model("mixtral")
    trainer.save_pretrained(old := tmp_path / "old")
    llm, new = load(old), trained(stored(old))
    before = logits(llm)
    some = {name: t for name, t in new.items() if name.endswith(("w3.weight", "moe.gate.weight"))}
    for tensors in (some, new):
        llm.update_weights(tensors)
        assert before != logits(llm) == logits(load(saved_with(old, tmp_path / "new", tensors)))
    stacked = trainer.state_dict()
    llm.update_weights(stacked)
    assert logits(llm) == before

    name = "model.layers.0.mlp.experts.down_proj"
    with pytest.raises(ValueError, match="down_proj' must have the shape"):
        llm.update_weights(new | {name: stacked[name][1:]})
    with pytest.raises(ValueError, match=r"w2.weight' and '.*down_proj' hold the same weights"):
        llm.update_weights(new | {name: stacked[name]})
    assert logits(llm) == before


def test_a_file_of_many_experts_is_not_parsed_for_each_of_them(tmp_path, monkeypatch):
    tensors = {str(index): torch.full((256,), float(index)) for index in range(1024)}
    save_file(tensors, tmp_path / "model.safetensors")
    read = weights.SafetensorsWeights(ModelFiles(tmp_path), may_be_head=True)
    monkeypatch.setattr(weights, "safe_open", opening := Mock(wraps=weights.safe_open))
    monkeypatch.setattr(weights, "_SHARED_BYTES", 256 << 10)
    assert all(read[name].equal(tensor) for name, tensor in tensors.items())
    assert opening.call_count == 4


def test_the_first_guess_at_a_pass_knows_that_a_row_reads_few_experts(model):
    engine = native_engine(model)
    experts = 2 * 6 * 3 * 32 * 64 * 4
    assert engine.sparsity == pytest.approx((experts / engine.weight_bytes, 2 / 6))
    curve = PassCost.of(engine).curve
    assert curve(1) / curve.seconds == pytest.approx(1 - engine.sparsity.share * 4 / 6, rel=0.01)
    assert curve(2) - curve(1) > 1.3 * (curve(4) - curve(3))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok must be"),
        ({"num_experts": 5}, r"mlp.gate.weight has the shape \[6, 64\]"),
        ({"moe_intermediate_size": 16}, "experts.0.gate_proj.weight has the shape"),
        ({"mlp_only_layers": 1}, "mlp_only_layers must be"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step must be"),
        ({}, "lack the tensor model.layers.1.mlp.experts.5.up_proj.weight"),
    ],
)
def test_a_config_or_a_file_that_does_not_fit_is_named(tmp_path, change, cause):
    edit_config(tiny_checkpoint(tmp_path, "qwen3_moe"), lambda config: config | change)
    tensors = stored(tmp_path)
    del tensors["model.layers.1.mlp.experts.5.up_proj.weight"]
    (tmp_path / "model.safetensors").unlink()
    save_file(tensors, tmp_path / "model.safetensors")
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ModelLoadError, match=cause):
        native_engine(tmp_path)
