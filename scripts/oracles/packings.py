"""Loads checkpoints that AutoAWQ, AutoGPTQ, ModelOpt and transformers' FP8 have packed.

Run it in an environment with nvidia-modelopt and specstep, given clones of the first two:
`python scripts/oracles/packings.py AUTOAWQ AUTOGPTQ`. Each library also says which numbers its
tensors stand for. The exit status is 1 if specstep reads others, or if its logits are further from
transformers' on those numbers than docs/checkpoints.md allows.
"""

import copy
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, LlamaConfig

from specstep import load_engine
from specstep.core.feed import Feed
from specstep.models.checkpoint import Checkpoint
from specstep.ops.formats import dense

# AutoAWQ dequantises in float16.
WEIGHT_TOLERANCE, LOGIT_TOLERANCE = 1e-3, 0.03
WIDTH, GROUP, TOKENS = 256, 128, list(range(3, 27))

Values = dict[str, Tensor]


def random_model() -> Any:
    """Returns a small Llama."""
    sizes: dict[str, Any] = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "vocab_size": 96}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    return AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()


def awq(layer: nn.Linear) -> tuple[nn.Module, Tensor]:
    """Packs a layer. Returns it, and the matrix that it stands for."""
    groups = layer.weight.unflatten(1, (-1, GROUP))
    scales = ((groups.amax(2) - groups.amin(2)) / 14).half().T
    zeros = (-groups.amin(2).T / scales).round()
    packer = import_module("awq.modules.linear.gemm").WQLinear_GEMM
    packed = packer.from_linear(layer, 4, GROUP, scales=scales, zeros=zeros)
    unpack = import_module("awq.utils.packing_utils").dequantize_gemm
    return packed, unpack(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T


def gptq(bits: int, is_symmetric: bool, reorders: bool, layer: nn.Linear) -> tuple[Any, Tensor]:
    """Rounds and packs a layer. Returns it, and the matrix that it stands for."""
    solver = import_module("auto_gptq.quantization.gptq").GPTQ(layer)
    solver.quantizer.configure(bits, perchannel=True, sym=is_symmetric)
    inputs = torch.randn(1, 4 * WIDTH, layer.in_features) * torch.rand(layer.in_features)
    solver.add_batch(inputs, layer(inputs))
    with patch("torch.cuda.synchronize"):
        scales, zeros, group_of = solver.fasterquant(group_size=GROUP, actorder=reorders)
    packer = import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = packer(bits, GROUP, layer.in_features, layer.out_features, False)
    packed.pack(layer, scales, zeros, group_of)
    return packed, packed(torch.eye(layer.in_features)).T


def by_layers(pack: Callable[..., Any], settings: Any, model: Any, folder: Path) -> Values:
    """Saves a model with each projection packed, and returns the matrices that they stand for."""
    values = {}
    for name, layer in list(model.named_modules()):
        if name.endswith("_proj"):
            packed, values[f"{name}.weight"] = pack(layer)
            model.set_submodule(name, packed)
    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return values


def modelopt(preset: str, model: Any, folder: Path) -> Values:
    """Exports a model under one of ModelOpt's presets, and returns its rounded matrices."""
    library = import_module("modelopt.torch.quantization")
    library.quantize(model, getattr(library, preset), lambda each: each(torch.tensor([TOKENS])))
    layers = {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}
    originals = {name: layer.weight.clone() for name, layer in layers.items()}
    import_module("modelopt.torch.export").export_hf_checkpoint(model, export_dir=folder)
    # The export gives a fused layer's parts one scale, so they are rounded after it.
    return {f"{name}.weight": layers[name].weight_quantizer(w) for name, w in originals.items()}


def block_fp8(model: Any, folder: Path) -> Values:
    """Saves a model in the form of Qwen's FP8 checkpoints, and has transformers read it back."""
    model.config.quantization_config = FineGrainedFP8Config()
    converter = import_module("transformers.integrations.finegrained_fp8").Fp8Quantize(model.config)
    tensors = model.state_dict()
    layers = {name: tensor for name, tensor in tensors.items() if name.endswith("_proj.weight")}
    save_file(tensors | converter.convert(layers), folder / "model.safetensors")
    model.config.save_pretrained(folder)
    reading = {"quantization_config": FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    return AutoModelForCausalLM.from_pretrained(folder, **reading).state_dict()


CASES: dict[str, Callable[[Any, Path], Values]] = {
    "AWQ": partial(by_layers, awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP}),
    **{
        f"GPTQ, {bits} bits, sym={sym}, desc_act={order}": partial(
            by_layers,
            partial(gptq, bits, sym, order),
            {"quant_method": "gptq", "bits": bits, "group_size": GROUP},
        )
        for bits, sym, order in ((4, True, False), (4, False, True), (8, True, True))
    },
    "FP8 in blocks": block_fp8,
    **{
        preset: partial(modelopt, preset)
        for preset in (
            "FP8_DEFAULT_CFG",
            "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        )
    },
}


def distance(actual: Tensor, expected: Tensor) -> float:
    """Returns the norm of the difference over that of `expected`."""
    return ((actual - expected.float()).norm() / expected.float().norm()).item()


def agrees(name: str, folder: Path) -> bool:
    """Runs one case, and prints its distances."""
    torch.manual_seed(0)
    twin = random_model()
    values = CASES[name](copy.deepcopy(twin), folder)
    twin.load_state_dict(values, strict=False)
    read = Checkpoint.open(folder).weights
    weights = max(distance(dense(read[key]), matrix) for key, matrix in values.items())
    feed = Feed(0, TOKENS, len(TOKENS), num_logits=len(TOKENS))
    logits = distance(load_engine(folder).forward([feed]), twin(torch.tensor([TOKENS])).logits[0])
    print(f"{name}: weights {weights:.1e}, logits {logits:.1e}")
    return weights <= WEIGHT_TOLERANCE and logits <= LOGIT_TOLERANCE


def main() -> int:
    """Returns the exit status."""
    # Their `__init__` files import models that today's transformers lacks.
    packages = (("awq", "awq.modules.linear"), ("auto_gptq", "auto_gptq.quantization"))
    for clone, names in zip(sys.argv[1:], packages, strict=True):
        for name in names:
            sys.modules[name] = ModuleType(name)
            sys.modules[name].__path__ = [str(Path(clone, *name.split(".")))]
    results = []
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(agrees(name, Path(folder)))
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
