"""The operations that a model is written in, and that each device implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from specstep.ops.formats import Matrix

Quantization: TypeAlias = Literal["int8", "int5", "int4"] | None
# A distance beyond any context, whose sum with a position still fits in int32.
UNLIMITED = 2**30


@dataclass(frozen=True)
class RmsNorm:
    """`x * rsqrt(mean(x * x) + eps) * weight`, with a float32 `[features]` weight."""

    weight: Tensor
    eps: float


@dataclass(frozen=True)
class AttentionSpec:
    """What one layer's attention does, for the heads that this rank holds.

    Attributes:
        kv_head_of: For each query head, the KV head it reads; never decreasing. A rank's share
            of the query heads need not cover its KV heads' groups evenly.
        head_dim: Channels in a head.
        scale: Multiplies the scores before the softmax.
        rotary: `[max positions, head_dim]` float32: the cosines, then the sines. Channel `i`
            turns with channel `i + head_dim / 2`.
        window: A row at position `t` sees the keys after `t - window`; `None` sees all. If
            not `is_causal`, it sees from `t - window` to `t + window` inclusive, which is what
            transformers means by a bidirectional `sliding_window`.
        q_norm: Applied to each query head before the rotation.
        k_norm: The same for each key head.
        first_key: Positions below it are never read, and may hold NaN. No row may lie there.
        is_causal: If false, a row also sees the later rows of its sequence in this pass, and the
            batch may have no side rows.
        only_caches: Caches the keys and values and does not attend. The output is undefined.
    """

    kv_head_of: tuple[int, ...]
    head_dim: int
    scale: float
    rotary: Tensor
    window: int | None = None
    q_norm: RmsNorm | None = None
    k_norm: RmsNorm | None = None
    first_key: int = 0
    is_causal: bool = True
    only_caches: bool = False

    def __post_init__(self) -> None:
        if self.first_key < 0:
            raise ValueError(f"first_key must not be negative, not {self.first_key}")

    @property
    def num_heads(self) -> int:
        """The number of query heads."""
        return len(self.kv_head_of)

    @property
    def num_kv_heads(self) -> int:
        """The number of key and value heads."""
        return self.kv_head_of[-1] + 1

    @property
    def reach(self) -> tuple[int, int]:
        """How many positions a row sees before its own, and how many after."""
        if self.is_causal:
            return UNLIMITED if self.window is None else self.window - 1, 0
        return (UNLIMITED, UNLIMITED) if self.window is None else (self.window, self.window)

    def check_batch(self, batch: "RaggedBatch") -> None:
        """Raises `ValueError` if the batch has side rows that this attention cannot order."""
        if batch.branches is not None and not self.is_causal:
            raise ValueError("attention with is_causal=False cannot have side rows")


@dataclass(frozen=True)
class Branches:
    """Where each row of a pass finds its ancestors. Both tensors are int32.

    Attributes:
        forks: `[rows]`. A row reads the positions below its fork from the cache. So the fork of a
            side row is at most its position, and that of any other row is its position plus one.
        paths: `[rows, depth]`, contiguous. For a side row, the side rows that stand at the
            positions from its fork to its own, the last being itself. The rest is padding.
    """

    forks: Tensor
    paths: Tensor


@dataclass(frozen=True)
class RaggedBatch:
    """Where the rows of one pass belong. All tensors are int32, on the model's device.

    A sequence's rows are adjacent and have consecutive positions. Rows from `row_starts[-1]` on,
    and sequences without rows, are padding: they touch no page, and their output is undefined.

    *Side rows*, the nodes of a tree that are off its chain, may follow a sequence's consecutive
    rows or be its only ones. A side row sees its ancestors and itself, and is not cached.

    Attributes:
        positions: `[rows]`, each row's position in its sequence.
        row_starts: `[sequences + 1]`, the first row of each sequence and the end of the last.
        page_table: `[sequences, pages]`, each sequence's pages in order, padded with 0.
        max_rows: No sequence has more rows than this.
        branches: `None` if there are no side rows.
    """

    positions: Tensor
    row_starts: Tensor
    page_table: Tensor
    max_rows: int
    branches: Branches | None = None


@dataclass(frozen=True)
class KvPages:
    """One layer's cache. Both tensors are `[pages, kv heads, page_size * head_dim]`.

    The order within the last dimension is the backend's own. Slots that were never written, or
    were rolled back, may hold anything, NaN included.
    """

    keys: Tensor
    values: Tensor
    page_size: int


# Maps `[rows, inputs]` float32, its batch and `[wanted]` int64 row numbers to new activations.
Layers: TypeAlias = Callable[[Tensor, RaggedBatch, Tensor], Tensor]


class PackedWeight(Protocol):
    """A matrix in a backend's own layout."""

    @property
    def nbytes(self) -> int:
        """The memory it holds."""


@dataclass(frozen=True, eq=False)
class Experts:
    """A mixture of gated MLPs. Its matrices are from `Backend.pack`, and have no bias.

    A backend may keep a table of their addresses for as long as this object lives. Experts have
    one shape, but need not have one format.

    Attributes:
        router: `[experts, hidden]`, which scores the experts.
        gate_up: Each expert's gated `[inner, hidden]`, or this rank's outputs of it.
        down: Each expert's `[hidden, inner]`, likewise.
        top_k: How many experts a row goes through.
        normalizes: A row's shares are the softmax of its chosen scores, and so add up to 1.
            Otherwise they are the chosen entries of the softmax of all its scores.
    """

    router: PackedWeight
    gate_up: Sequence[PackedWeight]
    down: Sequence[PackedWeight]
    top_k: int
    normalizes: bool


# Turns this rank's columns of some float32 rows into all ranks' columns.
Join: TypeAlias = Callable[[Tensor], Tensor]


class Backend(Protocol):
    """A device's kernels.

    Except on the reference, a row's result depends on nothing but that row and its own sequence:
    not on the other rows, the threads, the page size or the other columns of a matrix.

    The result of `attention` or of a gated `linear` must not be changed in place before it goes to
    `linear`: a backend may have kept a rounded copy of it for that.

    Attributes:
        name: Backends of one name round alike.
        device: Where every tensor lives.
    """

    name: str
    device: torch.device

    def pack(
        self,
        parts: Sequence[Matrix],
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        quantization: Quantization = None,
    ) -> PackedWeight:
        """Copies a linear layer into this backend's layout.

        Args:
            parts: `[outputs, inputs]` matrices of any size, stacked by output. They are bfloat16,
                float16, float32 or `Stored`, not all alike, on any device, and may be views of a
                mapped file. `linear` may round its input for a `Stored` part.
            bias: `[all outputs]`.
            gated: The two parts are a gate and an up projection; the layer gives
                `silu(gate) * up`.
            quantization: Rounds the parts that are plain tensors, and lets `linear` round its
                input. `"int4"` and `"int5"`, which is for CPUs, are `round_to_ints`.
        """

    def memory_of(self, weight: PackedWeight) -> list[Tensor]:
        """Returns tensors over all that `pack` wrote, which may be written while `weight` lives.

        Layers that were packed alike have alike tensors. None of them shares its storage with what
        `pack` was given, and no byte depends on two rows or holds an address.
        """
        return _tensors_in(weight)

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """Computes `layer(norm(x)) + residual`.

        Args:
            x: `[rows, inputs]` float32.
            weight: From `pack`.
            norm: Applied to `x` first.
            residual: `[rows, outputs]` float32; may be a slice of a wider tensor's columns.

        Returns:
            `[rows, outputs]` float32, a new tensor.
        """

    def experts(
        self,
        x: Tensor,
        layer: Experts,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        """Computes `sum(share * down(gate_up(norm(x)))) + residual` over each row's experts.

        A row chooses the `top_k` highest scores, the lower number first in a tie. Its terms are
        added in that order, and the residual last. A row that is not finite chooses any experts.

        Args:
            x: `[rows, hidden]` float32. There may be no rows.
            layer: The router and the experts.
            norm: Applied to `x` first, for the router too.
            residual: `[rows, outputs]` float32; may be a slice of a wider tensor's columns.
            join: On several ranks, it is called once, on the `[rows * top_k, gate_up's outputs]`
                activations, in an order that all ranks share. It gives `down` its inputs.

        Returns:
            `[rows, down's outputs]` float32, a new tensor.
        """

    def embed(self, weight: PackedWeight, token_ids: Tensor) -> Tensor:
        """Reads rows of a packed matrix, so that tied embeddings are held once.

        Args:
            weight: From `pack`, not gated.
            token_ids: `[rows]` int64, each below the number of outputs.

        Returns:
            `[rows, inputs]` float32.
        """

    def select_rows(self, x: Tensor, wanted: Tensor) -> Tensor:
        """Copies the `[wanted]` int64 rows of `[rows, width]` float32, as a step of a recording."""
        return x.index_select(0, wanted)

    def attention(
        self, qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
    ) -> Tensor:
        """Norms and rotates queries and keys, caches keys and values, and attends.

        Args:
            qkv: `[rows, (heads + 2 * kv heads) * head_dim]` float32; may be overwritten.
            cache: Float32, float16 or bfloat16 pages of any size, changed in place.
            batch: The rows' sequences and positions.
            spec: The layer's heads and options.

        Returns:
            `[rows, heads * head_dim]` float32.
        """


def _tensors_in(value: object) -> list[Tensor]:
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
