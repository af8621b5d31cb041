"""The `Backend` on Triton kernels, each kind of which is checked before its first use."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from specstep.ops.backend import (
    AttentionSpec,
    Backend,
    Branches,
    Experts,
    Join,
    KvPages,
    PackedWeight,
    Quantization,
    RaggedBatch,
    RmsNorm,
)
from specstep.ops.experts import mix_experts
from specstep.ops.formats import Matrix, dense, with_int4
from specstep.ops.gpu import attention, linear
from specstep.ops.gpu.first_use import checked
from specstep.ops.reference import ReferenceBackend

NAME = "triton"
# Few rows and many take different tiles, and different ways through attention.
_TRIAL_ROWS = (3, attention.MAX_SPLIT_ROWS + 2)
# The error allowed in a row, as a share of its length: a few roundings to the operands' type.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_verdicts: dict[Hashable, bool] = {}


def assert_rows_close(actual: Tensor, expected: Tensor, operand_dtype: torch.dtype) -> None:
    """Raises unless each row is within rounding of the reference's. NaN never is."""
    expected = expected.cpu()
    error = ((actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()
    if not error <= _TOLERANCES[operand_dtype]:
        raise AssertionError(f"a row differs from the reference by {error:.2g} of its length")


def _noise(*shape: int) -> Tensor:
    """Makes trial data on the CPU, without touching the user's generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _try_linear(
    device: torch.device, dtype: torch.dtype, quantization: Quantization, gated: bool, biased: bool
) -> bool:
    reference = ReferenceBackend()
    parts, bias = (_noise(96, 288) / 16).to(dtype).chunk(2), _noise(96) if biased else None
    weight = linear.pack(parts, bias, gated, quantization, device)
    plain = reference.pack(parts, bias=bias, gated=gated, quantization=quantization)
    gain = _noise(288)
    for rows in _TRIAL_ROWS:
        x, residual = _noise(rows, 288), _noise(rows, 48 if gated else 96) / 8
        norm = RmsNorm(gain.to(device), 1e-5)
        actual = linear.linear(x.to(device), weight, norm, residual.to(device))
        expected = reference.linear(x, plain, norm=RmsNorm(gain, 1e-5), residual=residual)
        assert_rows_close(actual, expected, weight.operand_dtype)
    return True


def _as_one_branch(batch: RaggedBatch) -> RaggedBatch:
    """Makes side rows of all but the first row of a batch with one sequence."""
    rows = len(batch.positions)
    forks = batch.positions[1].repeat(rows)
    paths = torch.arange(1, rows, dtype=torch.int32, device=forks.device).repeat(rows, 1)
    return replace(batch, branches=Branches(forks, paths))


def _try_attention(cache: KvPages, spec: AttentionSpec, has_side_rows: bool) -> bool:
    device, dtype, past = cache.keys.device, cache.keys.dtype, 70
    angles = _noise(past + max(_TRIAL_ROWS), spec.head_dim // 2)
    rotary = torch.cat((angles.cos(), angles.sin()), dim=1).to(device)
    # A model's own gains may be large enough to turn rounding into a different softmax.
    norm = RmsNorm((1 + _noise(spec.head_dim) / 8).to(device), 1e-5)
    norms = (spec.q_norm and norm, spec.k_norm and norm)
    spec = AttentionSpec((0, 0), spec.head_dim, spec.head_dim**-0.5, rotary, None, *norms)
    num_pages = len(angles) // cache.page_size + 1
    keys, values = _noise(2, num_pages, 1, cache.page_size * spec.head_dim).to(device, dtype)
    for rows in _TRIAL_ROWS:
        layout = (range(past, past + rows), (0, rows), [range(num_pages)[::-1]])
        positions, starts, table = (torch.tensor(part, device=device).int() for part in layout)
        batch = RaggedBatch(positions, starts, table, rows)
        qkv = _noise(rows, 4 * spec.head_dim).to(device)
        actual, expected = (
            attend(qkv, KvPages(keys.clone(), values.clone(), cache.page_size), batch, spec)
            for attend in (attention.attention, ReferenceBackend(device).attention)
        )
        assert_rows_close(actual, expected, dtype)
        if has_side_rows:
            pages = KvPages(keys.clone(), values.clone(), cache.page_size)
            if not torch.equal(
                attention.attention(qkv, pages, _as_one_branch(batch), spec), actual
            ):
                raise AssertionError("side rows lack the bits of a chain")
    return True


class TritonBackend(Backend):
    """A `Backend` for NVIDIA GPUs, or for Triton's interpreter.

    A product's input is rounded, row by row, to the weights' type (bfloat16 for int8), and sums
    are float32. Whatever fails its check runs on the reference, and changes `name`.
    """

    def __init__(self, device: torch.device) -> None:
        self.name = NAME
        self.device = device
        self._reference = ReferenceBackend(device)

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
        if quantization == "int4":
            parts, quantization = with_int4([part.to(self.device) for part in parts]), None
        plain = [dense(part).to(part.dtype) for part in parts]
        kind = (parts[0].dtype, quantization, gated, bias is not None)
        if self._works("matmul", kind, functools.partial(_try_linear, self.device, *kind)):
            return linear.pack(plain, bias, gated, quantization, self.device)
        return self._reference.pack(parts, bias=bias, gated=gated, quantization=quantization)

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """See `Backend.linear`."""
        if isinstance(weight, linear.Weight):
            return linear.linear(x, weight, norm, residual)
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
        self.name = f"{NAME} and {self._reference.name}"  # No graph can hold its waits.
        return mix_experts(self, x, layer, norm, residual, join)

    def embed(self, weight: PackedWeight, token_ids: Tensor) -> Tensor:
        """See `Backend.embed`."""
        if isinstance(weight, linear.Weight):
            return linear.embed(weight, token_ids)
        return self._reference.embed(weight, token_ids)

    def attention(
        self, qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
    ) -> Tensor:
        """See `Backend.attention`."""
        has_side_rows = batch.branches is not None
        kind = (cache.keys.dtype, cache.page_size, spec.head_dim, not spec.q_norm, not spec.k_norm)
        trial = functools.partial(_try_attention, cache, spec, has_side_rows)
        if self._works("attention", (*kind, has_side_rows), trial):
            return attention.attention(qkv, cache, batch, spec)
        return self._reference.attention(qkv, cache, batch, spec)
