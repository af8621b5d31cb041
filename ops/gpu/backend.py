"""The `Backend` on Triton kernels, each kind of which is checked before its first use."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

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
from specstep.ops.formats import Matrix
from specstep.ops.gpu import attention, decoding, experts, linear, trials, tuning, weights
from specstep.ops.gpu.first_use import checked
from specstep.ops.gpu.weights import Weight
from specstep.ops.reference import ReferenceBackend

NAME = "triton"
_verdicts: dict[Hashable, bool] = {}


@dataclass(frozen=True)
class _Unlike:
    """A layer whose parts differ in form, so that each has a launch of its own."""

    parts: Sequence[PackedWeight]
    outputs: Sequence[int]
    gated: bool

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)


class TritonBackend(Backend):
    """A `Backend` for NVIDIA GPUs, or for Triton's interpreter.

    A product's input is rounded, row by row, to the weights' type (16 bits if they are
    quantised), and sums are float32. Whatever fails its check runs on the reference, and
    changes `name`.
    """

    def __init__(self, device: torch.device) -> None:
        self.name = NAME
        self.device = device
        self._reference = ReferenceBackend(device)
        self._is_routed: WeakKeyDictionary[Experts, bool] = WeakKeyDictionary()

    def _works(self, kernel: str, kind: Hashable, trial: Callable[[], bool]) -> bool:
        key = (self.device, kernel, kind)
        if key not in _verdicts:
            _verdicts[key] = bool(checked(kernel, trial))
        if not _verdicts[key]:
            self.name = f"{NAME} and {self._reference.name}"
        return _verdicts[key]

    def pack(
        self,
        parts: Sequence[Matrix],
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        quantization: Quantization = None,
    ) -> PackedWeight:
        """See `Backend.pack`."""
        parts = [weights.prepare(part, quantization, self.device) for part in parts]
        if not weights.are_alike(parts):
            outputs = [len(part) for part in parts]
            biases = [None] * len(parts) if bias is None else bias.split(outputs)
            packed = [self.pack([part], bias=own) for part, own in zip(parts, biases, strict=True)]
            return _Unlike(packed, outputs, gated)
        kind = (weights.form_of(parts[0]), gated, bias is not None)
        trial = functools.partial(trials.try_linear, self.device, *kind)
        if not self._works("matmul", kind, trial):
            return self._reference.pack(parts, bias=bias, gated=gated)
        weight = weights.pack(parts, bias, gated)
        if self.device.type == "cuda":
            tuning.tune(weight)
        return weight

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """See `Backend.linear`."""
        if isinstance(weight, Weight):
            return linear.linear(x, weight, norm, residual)
        if isinstance(weight, _Unlike):
            outs = [self.linear(x, part, norm=norm) for part in weight.parts]
            out = functional.silu(outs[0]) * outs[1] if weight.gated else torch.cat(outs, dim=1)
            return out if residual is None else out + residual
        return self._reference.linear(x, weight, norm=norm, residual=residual)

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
        if layer not in self._is_routed:
            self._is_routed[layer] = self._can_route(layer)
        if self._is_routed[layer]:
            return experts.experts(x, layer, norm, residual, join)
        self.name = f"{NAME} and {self._reference.name}"  # No graph can hold its waits.
        return mix_experts(self, x, layer, norm, residual, join)

    def _can_route(self, layer: Experts) -> bool:
        forms = {w.form if isinstance(w, Weight) else None for w in (*layer.gate_up, *layer.down)}
        return isinstance(layer.router, Weight) and all(
            form is not None
            and self._works(
                "experts", form, functools.partial(trials.try_experts, self.device, form)
            )
            for form in forms
        )

    def embed(self, weight: PackedWeight, token_ids: Tensor) -> Tensor:
        """See `Backend.embed`."""
        if isinstance(weight, Weight):
            return decoding.embed(weight, token_ids)
        if isinstance(weight, _Unlike):
            rows = self.embed(weight.parts[0], token_ids.clamp(max=weight.outputs[0] - 1))
            for part, before, count in zip(
                weight.parts[1:], weight.outputs, weight.outputs[1:], strict=False
            ):
                token_ids = token_ids - before
                own = self.embed(part, token_ids.clamp(0, count - 1))
                rows = own.where(token_ids[:, None] >= 0, rows)
            return rows
        return self._reference.embed(weight, token_ids)

    def attention(
        self, qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
    ) -> Tensor:
        """See `Backend.attention`."""
        has_side_rows = batch.branches is not None
        kind = (cache.keys.dtype, cache.page_size, spec.head_dim, not spec.q_norm, not spec.k_norm)
        trial = functools.partial(trials.try_attention, cache, spec, has_side_rows)
        if self._works("attention", (*kind, has_side_rows), trial):
            return attention.attention(qkv, cache, batch, spec)
        return self._reference.attention(qkv, cache, batch, spec)
