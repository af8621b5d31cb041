"""Quantised safetensors checkpoints, each beside a twin that holds the numbers it stands for.

The packings of AutoAWQ, AutoGPTQ and ModelOpt follow their sources, with which
scripts/oracles/packings.py compares the reader.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from specstep import load_engine
from support.native import fresh_logits, random_tokens

TOKENS = random_tokens(12)


def logits_of(model, **options):
    return fresh_logits(load_engine(model, kv_cache_tokens=64, **options), TOKENS)


def assert_near(actual, expected, tolerance=0.03):
    """The default allows for inputs that are rounded to 8 bits, as docs/checkpoints.md says."""
    assert (actual - expected).norm() <= tolerance * expected.norm()


def edit_json(path, **changes):
    before = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


def quantise(model, folder, pack, settings):
    """Writes `folder/stored` and `folder/twin`. `pack` gives a matrix's tensors and its values."""
    tensors, values = {}, {}
    for name, weight in load_file(Path(model, "model.safetensors")).items():
        tensors[name] = values[name] = weight
        if name.endswith("proj.weight"):
            parts, values[name] = pack(tensors.pop(name).float())
            tensors |= {name.replace("weight", end): t.contiguous() for end, t in parts.items()}
    stored, twin = (shutil.copytree(model, folder / name) for name in ("stored", "twin"))
    save_file(tensors, stored / "model.safetensors", {"format": "pt"})
    save_file({k: v.contiguous() for k, v in values.items()}, twin / "model.safetensors")
    if settings:
        edit_json(stored / "config.json", quantization_config=settings)
    return stored, twin


def round_in_groups(weight, bits, group_of):
    """Gives `[outputs, inputs]` levels and values, and `[outputs, groups]` scales and zeros."""
    columns = [weight[:, group_of == group] for group in range(int(group_of.max()) + 1)]
    low = torch.stack([part.amin(1) for part in columns], 1).clamp_max(0)
    high = torch.stack([part.amax(1) for part in columns], 1).clamp_min(0)
    scales = ((high - low) / (2**bits - 2)).half()
    zeros = (-low / scales).round().int().clamp(1, 2**bits - 1)
    levels = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 2**bits - 1)
    return levels.int(), (levels - zeros[:, group_of]) * scales[:, group_of], scales, zeros


def _words(numbers, bits, order=None):
    """Packs the last dimension into int32, the first number of each word lowest."""
    groups = numbers.long().unflatten(-1, (-1, 32 // bits))
    groups = groups if order is None else groups[..., order]
    return (groups << torch.arange(0, 32, bits)).sum(-1).int()


def awq(weight, size=32):
    levels, values, scales, zeros = round_in_groups(
        weight, 4, torch.arange(weight.shape[1]) // size
    )
    qweight, qzeros = (_words(part.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for part in (levels, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def gptq(weight, bits=4, size=32, *, shuffled=False, version=1):
    inputs = weight.shape[1]
    group_of = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
    levels, values, scales, zeros = round_in_groups(weight, bits, group_of)
    parts = {"qweight": _words(levels, bits).T, "qzeros": _words(zeros.T - int(version == 1), bits)}
    return parts | {"scales": scales.T, "g_idx": group_of.int()}, values


def fp8(weight, block, name, arrange=lambda scales: scales):
    """`block` is the rows and columns that share a scale."""
    rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape, block, strict=True))
    scales = weight.abs().max() / 448 * (1 + torch.rand(rows[-1] + 1, columns[-1] + 1))
    spread = scales[rows][:, columns]
    stored = (weight / spread).to(torch.float8_e4m3fn)
    parts = {"weight": stored, name: arrange(scales), "input_scale": torch.tensor(0.1)}
    return parts, stored.float() * spread
