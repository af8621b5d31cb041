"""AWQ, GPTQ, compressed-tensors and FP8 checkpoints run as the numbers that they stand for."""

import shutil
from functools import partial

import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, MixtralConfig

from specstep import LLM, ModelLoadError, load_engine
from specstep.models.checkpoint import Checkpoint
from specstep.ops.formats import Stored, round_to_int4
from support.checkpoints import tiny_checkpoint
from support.heads import mimo
from support.native import assert_same_logits, fresh_logits, native_engine, on_thread_ranks
from support.quantised import TOKENS, assert_near, awq, edit_json, fp8, gptq, logits_of, quantise
from support.updates import draft_logits

WEIGHTS, UP = "model.safetensors", "model.layers.0.mlp.up_proj"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
ALL = 2**20
PACKINGS = {
    "awq": (awq, AWQ),
    "gptq": (gptq, GPTQ),
    "gptq with g_idx": (partial(gptq, shuffled=True), GPTQ),
    "gptq with a short group": (partial(gptq, size=64, shuffled=True), GPTQ | {"group_size": 64.0}),
    "gptq v2 at 8 bits": (
        partial(gptq, bits=8, size=ALL, version=2),
        GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
    ),
    "Qwen's fp8": (
        partial(fp8, block=(64, 64), name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
    ),
    "ModelOpt's by tensor": (
        partial(fp8, block=(ALL, ALL), name="weight_scale", arrange=torch.squeeze),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "ModelOpt's with quant_library": (
        partial(fp8, block=(ALL, ALL), name="weight_scale", arrange=torch.squeeze),
        {"quant_library": "modelopt", "quant_algo": "FP8"},
    ),
    "ModelOpt's by row": (
        partial(fp8, block=(1, ALL), name="weight_scale", arrange=torch.squeeze),
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "qwen2", num_hidden_layers=1)


def assert_stands_for(stored, twin, rtol=0.0):
    weights = Checkpoint.open(stored).weights
    for name, expected in load_file(twin / WEIGHTS).items():
        if name.endswith("proj.weight"):
            assert isinstance(weights[name], Stored)
            torch.testing.assert_close(weights[name].dequantize(), expected, rtol=rtol, atol=0)
    assert_near(logits_of(stored), logits_of(twin))


def change_tensors(folder, changes):
    tensors = {name: value.clone() for name, value in load_file(folder / WEIGHTS).items()}
    save_file({k: v for k, v in (tensors | changes).items() if v is not None}, folder / WEIGHTS)


@pytest.mark.parametrize("packing", PACKINGS)
def test_each_packing(model, tmp_path, packing):
    assert_stands_for(*quantise(model, tmp_path, *PACKINGS[packing]))


def test_transformers_static_fp8_has_another_name_for_the_inputs_scale(model, tmp_path):
    stored, twin = quantise(model, tmp_path, *PACKINGS["Qwen's fp8"])
    change_tensors(stored, {f"{UP}.input_scale": None, f"{UP}.activation_scale": torch.ones(())})
    assert_stands_for(stored, twin)


def test_gptqs_biases_of_zeros_are_passed_over_where_transformers_renames_them(tmp_path):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = MixtralConfig(vocab_size=258, hidden_size=32, intermediate_size=32, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    stored, twin = quantise(tmp_path / "model", tmp_path, *PACKINGS["gptq"])
    bias = "model.layers.0.block_sparse_moe.experts.1.w1.bias"
    change_tensors(stored, {bias: torch.zeros(32)})
    assert_near(logits_of(stored, backend="transformers"), logits_of(twin))
    change_tensors(stored, {bias: torch.ones(32)})
    with pytest.raises(ModelLoadError, match=r"w1\.bias.*unused"):
        load_engine(stored, backend="transformers")


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        ({"num_bits": 4, "strategy": "group", "group_size": 32}, None),
        ({"num_bits": 4, "strategy": "group", "group_size": 16, "symmetric": False}, None),
        ({"num_bits": 8, "strategy": "channel"}, None),
        ({"num_bits": 8, "strategy": "channel"}, {"strategy": "token", "dynamic": True}),
        ({"type": "float", "strategy": "tensor"}, {"type": "float", "strategy": "tensor"}),
        (
            {"type": "float", "strategy": "block", "block_structure": [16, 32]},
            {"type": "float", "strategy": "token", "dynamic": True},
        ),
    ],
)
def test_what_compressed_tensors_writes(model, tmp_path, weights, inputs):
    network = AutoModelForCausalLM.from_pretrained(model).requires_grad_(False)
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = quantization.QuantizationConfig(config_groups={"all": group}, ignore=["lm_head"])
    quantization.apply_quantization_config(network, config)
    for layer in network.modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = torch.atleast_2d(layer.weight_scale).shape
            blocks = layer.weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            args = layer.quantization_scheme.weights
            scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            layer.weight_scale.data = scales.view_as(layer.weight_scale)
            if not args.symmetric:
                layer.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    stored, twin = (shutil.copytree(model, tmp_path / name) for name in ("stored", "twin"))
    save_file(network.state_dict(), stored / WEIGHTS)
    compressor.update_config(stored)
    compressor.decompress_model(network)
    save_file({k: network.state_dict()[k] for k in load_file(model / WEIGHTS)}, twin / WEIGHTS)
    assert_stands_for(stored, twin, rtol=1e-6)


@pytest.mark.parametrize(
    ("packing", "filename", "content"),
    [
        ("ModelOpt's by tensor", "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own_also_for_a_draft(
    model, tmp_path, packing, filename, content
):
    stored, twin = quantise(model, tmp_path, PACKINGS[packing][0], None)
    edit_json(stored / filename, **content)
    draft = load_engine(stored, draft_for=load_engine(twin))
    assert draft.stored_format and draft.quantization is None
    assert_near(fresh_logits(draft, TOKENS), logits_of(twin))


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_autogptqs_biases_of_zeros_are_left_out_and_others_are_not(model, tmp_path, backend):
    stored, twin = quantise(model, tmp_path, *PACKINGS["gptq with g_idx"])
    change_tensors(stored, {f"{UP}.bias": torch.zeros(96)})
    assert_near(logits_of(stored, backend=backend), logits_of(twin))
    change_tensors(stored, {f"{UP}.bias": torch.ones(96)})
    with pytest.raises(ModelLoadError, match=r"up_proj\.bias.*unused"):
        load_engine(stored, backend=backend)


def test_ranks_give_the_same_bits(model, tmp_path):
    stored, _ = quantise(model, tmp_path, *PACKINGS["gptq with g_idx"])
    alone = native_engine(stored)
    for logits in on_thread_ranks(
        3, lambda rank: fresh_logits(native_engine(stored, communicator=rank), TOKENS)
    ):
        assert_same_logits(alone, logits, fresh_logits(alone, TOKENS))


def test_a_checkpoints_own_mtp_layer_drafts(tmp_path):
    stored, twin = quantise(mimo(tmp_path).target, tmp_path, *PACKINGS["Qwen's fp8"])
    ours, theirs = (
        torch.tensor(draft_logits(LLM(each, draft="mtp", draft_len=1, draft_quantization=None)))
        for each in (stored, twin)
    )
    assert_near(ours, theirs)


def test_the_two_versions_of_gptq_are_told_apart_by_ranks(model, tmp_path):
    stored, _ = quantise(model, tmp_path, gptq, GPTQ)
    first = Checkpoint.open(stored).fingerprint
    edit_json(stored / "config.json", quantization_config=GPTQ | {"checkpoint_format": "gptq_v2"})
    assert Checkpoint.open(stored).fingerprint != first


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        (GPTQ | {"bits": 3}, {}, "gptq with 3 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "marlin"),
        (AWQ | {"version": "gemv"}, {}, "AWQ's gemv"),
        ({"quant_method": "bitsandbytes"}, {}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, {}, "transform"),
        ({"quant_method": "compressed-tensors", "config_groups": [1]}, {}, "malformed"),
        (AWQ, {}, "not a sound AWQ layer"),
        (GPTQ, {f"{UP}.qzeros": None}, "up_proj.*lacks the tensor qzeros"),
        (GPTQ, {f"{UP}.scales": torch.ones(2, 95)}, r"scales has the shape \[2, 95\]"),
        (GPTQ, {f"{UP}.g_idx": torch.full((64,), 7).int()}, "g_idx does not put 32"),
        (GPTQ, {f"{UP}.g_idx": torch.zeros(640).int()}, "qweight has the shape"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(model, tmp_path, settings, tensors, cause):
    stored, _ = quantise(model, tmp_path, gptq, settings)
    change_tensors(stored, tensors)
    with pytest.raises(ModelLoadError, match=cause):
        load_engine(stored)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_int4_keeps_8_bits_for_the_logits_and_the_outer_down_projections(tmp_path, backend):
    model = tiny_checkpoint(tmp_path / "model", num_hidden_layers=4)
    kept = ["lm_head", "norm", *(f"layers.{layer}.mlp.down_proj" for layer in (0, 1, 3))]
    if backend == "transformers":  # It keeps an untied embedding in float32.
        kept.append("embed_tokens")
    twin = shutil.copytree(model, tmp_path / "twin")
    rounded = {n: w for n, w in load_file(twin / WEIGHTS).items() if not any(k in n for k in kept)}
    change_tensors(twin, {name: round_to_int4(w).dequantize() for name, w in rounded.items()})
    assert_near(logits_of(model, quantization="int4", backend=backend), logits_of(twin))
