"""The model operations in plain PyTorch: their definition, and the fallback on any device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from specstep.ops.backend import (
    AttentionSpec,
    Backend,
    Experts,
    Join,
    KvPages,
    PackedWeight,
    Quantization,
    RaggedBatch,
    RmsNorm,
)
from specstep.ops.experts import mix_experts
from specstep.ops.formats import Matrix, Stored, round_to_ints

INT8_GROUP = 32
_SCALE_CANDIDATES = 8


@dataclass(frozen=True)
class _Weight:
    matrix: Tensor
    bias: Tensor | None
    gated: bool

    @property
    def nbytes(self) -> int:
        return self.matrix.nbytes


def rms_norm(x: Tensor, norm: RmsNorm | None) -> Tensor:
    """Normalises the last dimension of `x`, or returns it as it is without a norm."""
    if norm is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def quantize_int8(matrix: Tensor, group: int = INT8_GROUP) -> tuple[Tensor, Tensor]:
    """Gives `[outputs, groups, group]` whole numbers and `[outputs, groups, 1]` scales.

    A scale is a bfloat16 value that maps its group's largest weight to about -128. Of the first
    few such values, it is the one with the least squared error.
    """
    padded = functional.pad(matrix.float(), (0, -matrix.shape[1] % group))
    groups = padded.unflatten(1, (-1, group))
    largest = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    first = (largest.abs() / 128).clamp_min(1e-30).copysign(-largest).view(torch.int32) >> 16

    def levels(scales: Tensor) -> Tensor:
        return (groups * scales.reciprocal()).round_().clamp_(-128, 127)

    candidates = [(first + step << 16).view(torch.float32) for step in range(_SCALE_CANDIDATES)]
    errors = [(levels(scales) * scales - groups).square_().sum(-1) for scales in candidates]
    best = torch.cat(candidates, -1).gather(-1, torch.stack(errors, -1).argmin(-1, keepdim=True))
    return levels(best), best


def round_to_int8(matrix: Tensor) -> Tensor:
    """Rounds `[outputs, inputs]` to 8 bits in groups of inputs, and returns it as float32."""
    levels, scales = quantize_int8(matrix)
    return (levels * scales).flatten(1)[:, : matrix.shape[1]]


def _values(part: Matrix, quantization: Quantization) -> Tensor:
    if isinstance(part, Stored):
        return part.dequantize()
    if quantization in ("int4", "int5"):
        return round_to_ints(part, 4 if quantization == "int4" else 5).dequantize()
    return round_to_int8(part) if quantization else part


def _rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary.unsqueeze(1).chunk(2, dim=-1)
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1)


class ReferenceBackend(Backend):
    """A `Backend` on PyTorch's own operations, whose rounding may change with the batch."""

    name = "reference"

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def pack(
        self,
        parts: Sequence[Matrix],
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        quantization: Quantization = None,
    ) -> PackedWeight:
        """See `Backend.pack`."""
        matrix = torch.cat([_values(part.to(self.device), quantization) for part in parts])
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return _Weight(matrix, bias, gated)

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """See `Backend.linear`."""
        assert isinstance(weight, _Weight)
        out = functional.linear(rms_norm(x, norm), weight.matrix.float(), weight.bias)
        if weight.gated:
            gate, up = out.chunk(2, dim=-1)
            out = functional.silu(gate) * up
        return out if residual is None else out + residual

    def experts(
        self,
        x: Tensor,
        layer: Experts,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        """See `Backend.experts`."""
        return mix_experts(self, x, layer, norm, residual, join)

    def embed(self, weight: PackedWeight, token_ids: Tensor) -> Tensor:
        """See `Backend.embed`."""
        assert isinstance(weight, _Weight)
        return weight.matrix[token_ids].float()

    def attention(
        self, qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
    ) -> Tensor:
        """See `Backend.attention`."""
        spec.check_batch(batch)
        counts = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
        q, k, v = qkv.unflatten(1, (-1, spec.head_dim)).split(counts, dim=1)
        rotary = spec.rotary[batch.positions]
        q, k = _rotate(rms_norm(q, spec.q_norm), rotary), _rotate(rms_norm(k, spec.k_norm), rotary)
        keys = cache.keys.unflatten(2, (cache.page_size, spec.head_dim))
        values = cache.values.unflatten(2, (cache.page_size, spec.head_dim))
        k, v = k.to(keys.dtype), v.to(values.dtype)
        forks = batch.positions + 1 if batch.branches is None else batch.branches.forks
        is_side = forks <= batch.positions

        out = q.new_zeros(q.shape)
        for table, (start, end) in zip(
            batch.page_table, pairwise(batch.row_starts.tolist()), strict=True
        ):
            if start == end:
                continue
            rows = torch.arange(start, end, device=self.device)
            if batch.positions[rows].min() < spec.first_key:
                raise ValueError(f"a position lies below first_key={spec.first_key}")
            chain, side = rows[~is_side[rows]], rows[is_side[rows]]
            new = batch.positions[chain]
            pages, slots = table[new // cache.page_size], new % cache.page_size
            keys[pages, :, slots], values[pages, :, slots] = k[chain], v[chain]
            if spec.only_caches:
                continue

            cached = torch.arange(spec.first_key, int(forks[rows].max()), device=self.device)
            pages, slots = table[cached // cache.page_size], cached % cache.page_size
            out[rows] = _attend(
                q[rows],
                torch.cat((keys[pages, :, slots], k[side])),
                torch.cat((values[pages, :, slots], v[side])),
                _visible(batch, spec, rows, cached, side),
                spec,
            )
        return out.flatten(1)


def _visible(
    batch: RaggedBatch, spec: AttentionSpec, rows: Tensor, cached: Tensor, side: Tensor
) -> Tensor:
    """Says which `cached` positions, and then which `side` rows, each of `rows` sees."""
    behind, ahead = spec.reach
    age = batch.positions[rows, None] - torch.cat((cached, batch.positions[side]))
    is_near = (age <= behind) & (age >= -ahead)
    if batch.branches is None:
        return is_near
    forks, paths = batch.branches.forks[rows, None], batch.branches.paths[rows]
    steps = batch.positions[side] - forks
    on_path = (steps >= 0) & (paths.gather(1, steps.long().clamp(0, paths.shape[1] - 1)) == side)
    return is_near & torch.cat((cached < forks, on_path), dim=1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, spec: AttentionSpec) -> Tensor:
    """Attends `[rows, heads, dim]` to `[keys, kv heads, dim]` where `[rows, keys]` allows."""
    kv_heads = list(spec.kv_head_of)
    scores = torch.einsum("rhd,thd->hrt", q, k[:, kv_heads].float()) * spec.scale
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hrt,thd->rhd", weights, v[:, kv_heads].float())
