"""Matrices that are split over ranks by output column.

Each number is then computed whole on one rank, so the result has the same bits on any number of
ranks, and the shares need not be equal.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from specstep.ops.backend import Backend, Experts, PackedWeight, RmsNorm
from specstep.ranks.communicator import Communicator


@dataclass(frozen=True)
class Split:
    """How a dimension is shared out.

    Attributes:
        widths: Each rank's number of columns, which may be 0.
        mine: This rank's columns.
    """

    widths: tuple[int, ...]
    mine: slice

    @classmethod
    def evenly(cls, count: int, communicator: Communicator, unit: int = 1) -> Self:
        """Shares out `count` groups of `unit` columns. Rank 0 always gets some."""
        size, rank = communicator.size, communicator.rank
        edges = [unit * -(-count * i // size) for i in range(size + 1)]
        return cls(tuple(b - a for a, b in pairwise(edges)), slice(edges[rank], edges[rank + 1]))


@dataclass(frozen=True)
class HeadShare:
    """One rank's query heads, and the KV heads that they read, which another rank may hold too.

    Attributes:
        queries: How the query channels are shared out.
        kv_channels: This rank's key channels, and likewise its value channels.
        kv_head_of: For each of its query heads, which of its KV heads it reads.
    """

    queries: Split
    kv_channels: slice
    kv_head_of: tuple[int, ...]

    @classmethod
    def evenly(
        cls, num_heads: int, num_kv_heads: int, head_dim: int, communicator: Communicator
    ) -> Self:
        """Shares out the query heads."""
        queries = Split.evenly(num_heads, communicator, head_dim)
        heads = range(queries.mine.start // head_dim, queries.mine.stop // head_dim)
        read = [head * num_kv_heads // num_heads for head in heads]
        first, end = (read[0], read[-1] + 1) if read else (0, 0)
        return cls(queries, slice(first * head_dim, end * head_dim), tuple(h - first for h in read))

    @property
    def kv_width(self) -> int:
        """The number of this rank's key channels."""
        return self.kv_channels.stop - self.kv_channels.start


@dataclass(frozen=True, slots=True)
class SplitLinear:
    """A linear layer of which each rank holds some outputs. Its calls are collective.

    Attributes:
        weight: This rank's outputs; `None` if it has none.
    """

    weight: PackedWeight | None
    num_inputs: int
    split: Split
    backend: Backend
    communicator: Communicator

    def apply(
        self, x: Tensor, norm: RmsNorm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Returns the whole `[rows, outputs]` of `layer(norm(x)) + residual` on every rank."""
        alone = self.communicator.size == 1
        if residual is not None and not alone:
            residual = residual[:, self.split.mine]
        if self.weight is None:
            part = x.new_empty((len(x), 0))
        else:
            part = self.backend.linear(x, self.weight, norm=norm, residual=residual)
        return part if alone else self.communicator.gather_columns(part, self.split.widths)

    def look_up(self, token_ids: Tensor) -> Tensor:
        """Returns `[rows, inputs]`: the matrix's rows for `[rows]` int64 ids, as an embedding."""
        size, mine = self.communicator.size, self.split.mine
        if size == 1:
            assert self.weight is not None
            return self.backend.embed(self.weight, token_ids)
        # Every rank offers a row for every token, and its owner's is kept.
        if self.weight is None:
            offer = token_ids.new_empty((len(token_ids), 0), dtype=torch.float32)
        else:
            local_ids = token_ids.clamp(mine.start, mine.stop - 1) - mine.start
            offer = self.backend.embed(self.weight, local_ids)
        widths = [self.num_inputs if width else 0 for width in self.split.widths]
        offers = self.communicator.gather_columns(offer, widths).split(widths, dim=1)
        rows, start = offers[0], 0
        for offer, width in zip(offers, self.split.widths, strict=True):
            if start and width:
                rows = torch.where((token_ids >= start).unsqueeze(1), offer, rows)
            start += width
        return rows.contiguous()


@dataclass(frozen=True, slots=True)
class SplitMlp:
    """A gated MLP. Its call is collective."""

    gate_up: SplitLinear
    down: SplitLinear

    def add_to(self, x: Tensor, norm: RmsNorm) -> Tensor:
        """Returns `x + mlp(norm(x))` for `[rows, hidden]`."""
        return self.down.apply(self.gate_up.apply(x, norm), residual=x)


@dataclass(frozen=True, slots=True)
class SplitExperts:
    """A mixture with the whole router on each rank, and some outputs of every expert.

    So the ranks have equal work whichever experts are chosen, and gather as often as for an MLP.
    """

    layer: Experts
    inner: Split
    outputs: Split
    backend: Backend
    communicator: Communicator

    def add_to(self, x: Tensor, norm: RmsNorm) -> Tensor:
        """Returns `x + experts(norm(x))` for `[rows, hidden]`."""
        if self.communicator.size == 1:
            return self.backend.experts(x, self.layer, norm=norm, residual=x)
        gather = self.communicator.gather_columns
        part = self.backend.experts(
            x,
            self.layer,
            norm=norm,
            residual=x[:, self.outputs.mine],
            join=lambda inner: gather(inner, self.inner.widths),
        )
        return gather(part, self.outputs.widths)
