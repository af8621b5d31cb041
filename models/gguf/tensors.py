"""A GGUF model's tensors, under transformers' names and in its order of rows."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import gguf
import torch

from specstep.models.gguf.header import Place
from specstep.models.weights import LazyWeights
from specstep.ops.formats import GGUF_BLOCKS, GgufBlocks, Matrix

ROPE_FACTORS = "rope_freqs.weight"

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
}
_MAX_EXPERTS = 4096
_WEIGHTS_AT_ONCE = 2**22


def read_tensor(place: Place) -> Matrix:
    """Maps a tensor. One of a type without kernels is dequantised to float16."""
    data = place.map()
    if place.kind in _FLOATS:
        return data.view(_FLOATS[place.kind]).view(place.shape)
    rows = data.view(*place.shape[:-1], -1)
    if _has_kernels(place):
        return GgufBlocks(place.kind, rows)
    out, kind = torch.empty(place.shape, dtype=torch.float16), gguf.GGMLQuantizationType[place.kind]
    step, width = max(_WEIGHTS_AT_ONCE // place.shape[-1], 1), rows.shape[-1]
    pieces = out.view(-1, place.shape[-1]).split(step), data.view(-1, width).split(step)
    for values, blocks in zip(*pieces, strict=True):
        values.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)))
    return out


class GgufWeights(LazyWeights):
    """The tensors. Each expert is one of its own, as in transformers' checkpoints.

    Attributes:
        commonest: The quantised type that takes the most bytes; `None` if there is none.
        widened: The types that are dequantised when read.

    Raises:
        ValueError: A type cannot be dequantised, or experts are not stacked as they should be.
    """

    def __init__(self, places: Mapping[str, Place], config: Mapping[str, Any]) -> None:
        family = config["model_type"]
        inner = _INNER | _MIXTRAL if family == "mixtral" else _INNER
        self._places = {
            ours: piece
            for name, place in places.items()
            if name != ROPE_FACTORS
            for ours, piece in _renamed(name, place, inner)
        }
        super().__init__(self._places)
        self._head_dim = config["head_dim"] if family in ("llama", "mixtral") else None
        quantised = {n: place for n, place in self._places.items() if place.kind not in _FLOATS}
        sizes: Counter[str] = Counter()
        for name, place in quantised.items():
            if place.kind not in sizes and not _can_dequantize(place.kind):
                raise ValueError(f"{name} has the GGUF type {place.kind}, which is not supported")
            sizes[place.kind] += place.nbytes
        self.commonest = sizes.most_common(1)[0][0] if sizes else None
        self.widened = sorted({p.kind for p in quantised.values() if not _has_kernels(p)})

    def __getitem__(self, name: str) -> Matrix:
        tensor, size = read_tensor(self._places[name]), self._head_dim
        if size and re.search(r"\.[qk]_proj\.", name) and not (size % 2 or len(tensor) % size):
            # llama.cpp turns a Llama's channel with its neighbour, and we with one half a head on.
            return tensor[torch.arange(len(tensor)).view(-1, size // 2, 2).mT.flatten()]
        return tensor


def _has_kernels(place: Place) -> bool:
    return place.kind in GGUF_BLOCKS and len(place.shape) == 2


def _can_dequantize(name: str) -> bool:
    kind = gguf.GGMLQuantizationType[name]
    block = torch.zeros(1, gguf.GGML_QUANT_SIZES[kind][1], dtype=torch.uint8)
    try:
        gguf.dequantize(block.numpy(), kind)
    except NotImplementedError:
        return False
    return True


def _renamed(name: str, place: Place, inner: Mapping[str, str]) -> Iterator[tuple[str, Place]]:
    """A name that is not known stays, and is then refused as that of an unused tensor."""
    stem, _, ending = name.rpartition(".")
    layer = re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)
    if not (layer and layer[2] in inner):
        yield f"{_OUTER[stem]}.{ending}" if stem in _OUTER else name, place
        return
    start, own = f"model.layers.{layer[1]}", inner[layer[2]]
    if "{}" not in own:
        yield f"{start}.{own}.{ending}", place
        return
    if len(place.shape) != 3 or place.shape[0] > _MAX_EXPERTS:
        raise ValueError(f"{name} has the shape {list(place.shape)}, which is no stack of experts")
    each = replace(place, shape=place.shape[1:], nbytes=place.nbytes // place.shape[0])
    for index in range(place.shape[0]):
        piece = replace(each, start=place.start + index * each.nbytes)
        yield f"{start}.{own.format(index)}.{ending}", piece
