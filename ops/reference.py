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
    KvPages,
    PackedWeight,
    Quantization,
    RaggedBatch,
    RmsNorm,
)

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
        parts: Sequence[Tensor],
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        quantization: Quantization = None,
    ) -> PackedWeight:
        """See `Backend.pack`."""
        matrix = torch.cat([part.to(self.device) for part in parts])
        if quantization:
            matrix = round_to_int8(matrix)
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

    def embed(self, weight: PackedWeight, token_ids: Tensor) -> Tensor:
        """See `Backend.embed`."""
        assert isinstance(weight, _Weight)
        return weight.matrix[token_ids].float()

    def attention(
        self, qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
    ) -> Tensor:
        """See `Backend.attention`."""
        counts = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
        q, k, v = qkv.unflatten(1, (-1, spec.head_dim)).split(counts, dim=1)
        rotary = spec.rotary[batch.positions]
        q, k = _rotate(rms_norm(q, spec.q_norm), rotary), _rotate(rms_norm(k, spec.k_norm), rotary)
        keys = cache.keys.unflatten(2, (cache.page_size, spec.head_dim))
        values = cache.values.unflatten(2, (cache.page_size, spec.head_dim))
        kv_heads = list(spec.kv_head_of)

        out = q.new_zeros(q.shape)
        for table, (start, end) in zip(
            batch.page_table, pairwise(batch.row_starts.tolist()), strict=True
        ):
            if start == end:
                continue
            positions = batch.positions[start:end]
            seen = torch.arange(int(positions.max()) + 1, device=self.device)
            pages, slots = table[seen // cache.page_size], seen % cache.page_size
            cached = seen[int(positions[0]) :]
            own_keys, own_values = k[start:end].to(keys.dtype), v[start:end].to(values.dtype)
            keys[pages[cached], :, slots[cached]] = own_keys[: len(cached)]
            values[pages[cached], :, slots[cached]] = own_values[: len(cached)]

            # Each row takes its own key and value from itself, as a side row must.
            age = positions.unsqueeze(1) - seen
            hidden = (age <= 0) | (age >= (spec.window or len(seen)))
            past_keys = keys[pages, :, slots][:, kv_heads].float()
            past_values = values[pages, :, slots][:, kv_heads].float()
            scores = torch.einsum("rhd,thd->hrt", q[start:end], past_keys)
            own_scores = (q[start:end] * own_keys[:, kv_heads]).sum(-1).T.unsqueeze(-1)
            scores = torch.cat((scores.masked_fill(hidden, -torch.inf), own_scores), dim=-1)
            weights = (scores * spec.scale).softmax(-1)
            out[start:end] = torch.einsum("hrt,thd->rhd", weights[..., :-1], past_values)
            out[start:end] += weights[..., -1].T.unsqueeze(-1) * own_values[:, kv_heads]
        return out.flatten(1)
