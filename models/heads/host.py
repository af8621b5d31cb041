"""What a head takes from its target: its pages, and any vocabulary that the head lacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from specstep.core.feed import FINAL_NORM
from specstep.models.architecture import Architecture
from specstep.models.decoder_weights import EMBEDDING, HEAD, WeightPacker
from specstep.models.memory import allocate_pages, cache_dtype, count_pages
from specstep.models.native_engine import NativeEngine
from specstep.models.options import EngineOptions
from specstep.models.paged_cache import PagedCache
from specstep.models.weight_table import Piece, WeightTable
from specstep.models.weights import DecoderSource, WeightSource
from specstep.ops.backend import AttentionSpec, KvPages, RmsNorm
from specstep.ops.formats import Matrix, dense
from specstep.ops.reference import rms_norm
from specstep.ops.select import select_backend

Embedding: TypeAlias = Callable[[Tensor], Tensor]
"""From `[rows]` int64 ids to `[rows, hidden]`."""
OutputLayer: TypeAlias = Callable[[Tensor, RmsNorm | None], Tensor]
"""From `[rows, hidden]`, and a norm to apply first, to `[rows, the target's vocabulary]`."""

# A request may hold this many pages for drafts that its target has no room set aside for.
_SPARE_PAGES = 6


@dataclass(frozen=True)
class TargetWeights:
    """Where the target's embedding and output layer are stored."""

    source: WeightSource
    names: tuple[str, str]
    shape: tuple[int, int]

    def read(self, which: int) -> tuple[Matrix, Piece]:
        """Returns the matrix of one of the `names`, and what a copy of it must follow."""
        matrix, piece = read_piece(self.source, self.names[which], *self.shape)
        return matrix, piece._replace(is_targets=True)


@dataclass(frozen=True)
class UnpackedMatrix(WeightSource):
    """A `WeightSource` of the one matrix that a transformers target holds as a `PackedMatrix`."""

    matrix: Any

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """See `WeightSource.read`."""
        return self.matrix.look_up(torch.arange(shape[0], device=self.matrix.device)).cpu()


class Host:
    """A loaded target, as the place where a head is to run. Each rank holds all of the head.

    Args:
        target: A `NativeEngine` or a `TransformersEngine`.
        options: The head's.
        stored: Lets the head pack the target's vocabulary again, whole and in its own type.

    Attributes:
        cache: The target's pages if it has any, so that hits and preemption cover both.
        shares_pages: Whether they are.
        weight_table, cache_tensors: Where the head's weights and its cache are.
    """

    def __init__(self, target: Any, options: EngineOptions, stored: TargetWeights | None) -> None:
        self.target, self.options, self._stored = target, options, stored
        self.backend = select_backend(options.device)
        self.hidden_size: int = target.hidden_size
        self.num_layers: int = target.num_layers
        self.shares_pages = isinstance(target, NativeEngine)
        self.cache = target.cache if self.shares_pages else _own_cache(target, options)
        self.weight_table, self.cache_tensors = WeightTable(), list[Tensor]()

    def packer(self, source: WeightSource, model: Architecture) -> WeightPacker:
        """Returns what packs the head's weights."""
        return WeightPacker(source, model, self.backend, self.options, self.weight_table)

    def allocate(self, model: Architecture, stored: torch.dtype) -> list[KvPages]:
        """Allocates the cache of each of the head's layers."""
        options = replace(self.options, page_size=self.cache.page_size)
        kv_width, dtype = model.num_kv_heads * model.head_dim, cache_dtype(stored, options)
        layers = allocate_pages(model, kv_width, self.cache.pool.num_pages, dtype, options)
        self.cache_tensors += [tensor for layer in layers for tensor in (layer.keys, layer.values)]
        return layers

    def check_layers(self, layers: Sequence[int], count: int) -> None:
        """Raises `ValueError` unless these are `count` layers that the target has."""
        if len(layers) != count:
            raise ValueError(f"it reads {count} of the target's layers, not {len(layers)}")
        if bad := [layer for layer in layers if not FINAL_NORM <= layer <= self.num_layers]:
            raise ValueError(
                f"it reads the state after {bad[0]} layers, but the target has {self.num_layers}"
            )

    def embedding(self, source: DecoderSource, model: Architecture) -> Embedding:
        """Returns the head's own embedding if it has one, and else the target's."""
        if source.stored_name(f"{EMBEDDING}.weight"):
            return self.look_up(*read_piece(source, EMBEDDING, model.vocab_rows, model.hidden_size))
        if self._stored and self.target.is_split:
            return self.look_up(*self._stored.read(0))
        return self.target.embed

    def look_up(self, matrix: Matrix, piece: Piece) -> Embedding:
        """Packs a matrix of which a pass reads a few rows, and so adds nothing to its cost."""
        rounding = self.options.quantization
        weight = self.backend.pack([matrix], quantization=rounding)
        self.weight_table.add_packed([piece], self.backend, weight, matrix.dtype, False, rounding)
        return partial(self.backend.embed, weight)

    def embedding_row(self, source: DecoderSource, model: Architecture, token: int) -> Tensor:
        """Returns a token's `[1, hidden]` embedding, even from the padding that a target drops."""
        if source.stored_name(f"{EMBEDDING}.weight"):
            matrix, piece = read_piece(source, EMBEDDING, model.vocab_rows, model.hidden_size)
        elif self._stored and self.shares_pages:
            matrix, piece = self._stored.read(0)
        else:
            read = partial(self.target.embed, torch.tensor([token], device=self.backend.device))
            row = read()
            self.weight_table.derived.append(lambda: row.copy_(read()))
            return row
        piece = piece._replace(rows=slice(token, token + 1))
        row = dense(matrix[piece.rows]).to(self.backend.device, torch.float32, copy=True)
        self.weight_table.add_tensor(piece, row)
        return row

    def output_layer(
        self,
        source: DecoderSource,
        packer: WeightPacker,
        model: Architecture,
        rows: int | None,
        name: str = HEAD,
    ) -> OutputLayer:
        """Returns the head's layer of this name, of `rows` tokens if given, or the target's own."""
        vocab, rows = self.target.vocab_size, rows or model.vocab_rows
        ids = _target_ids(source, rows, model.vocab_rows)
        is_alike = bool(self.options.quantization) == bool(
            getattr(self.target, "quantization", None)
        )
        if name != HEAD or source.stored_name(f"{HEAD}.weight"):
            matrix, piece = read_piece(source, name, rows, model.hidden_size)
        elif self._stored and (self.target.is_split or not is_alike or ids is not None):
            matrix, piece = self._stored.read(1)
        else:
            packer.nbytes += self.target.output_layer_bytes
            own = None if ids is None else ids[ids < vocab].to(self.backend.device)
            return partial(_borrowed, self.target.output_layer, own)
        if ids is None:
            piece = piece._replace(rows=slice(vocab))
        else:
            piece = piece._replace(rows=ids[ids < vocab] if piece.is_targets else ids < vocab)
        weight = packer.pack([matrix[piece.rows]], gives_logits=True, pieces=[piece])
        linear = self.backend.linear
        if ids is None:
            return lambda x, norm: linear(x, weight, norm=norm)
        ids = ids[ids < vocab].to(self.backend.device)
        return lambda x, norm: _widened(linear(x, weight, norm=norm), ids, vocab)

    def attention_specs(
        self, model: Architecture, layers: Sequence[Any], **options: Any
    ) -> list[AttentionSpec]:
        """Describes the attention of each of the head's `LayerWeights`."""
        rotary = model.rotary.table(self.target.max_seq_len).to(self.backend.device)
        kv_head_of = [
            head * model.num_kv_heads // model.num_heads for head in range(model.num_heads)
        ]
        shared = (tuple(kv_head_of), model.head_dim, model.head_dim**-0.5, rotary)
        return [
            AttentionSpec(*shared, window, layer.q_norm, layer.k_norm, **options)
            for layer, window in zip(layers, model.windows, strict=True)
        ]


def read_piece(source: WeightSource, layer: str, rows: int, inputs: int) -> tuple[Matrix, Piece]:
    """Returns a layer's weight, and its description."""
    matrix = source.read_matrix(f"{layer}.weight", (rows, inputs))
    return matrix, Piece(f"{layer}.weight", (rows, inputs), matrix.dtype)


def _own_cache(target: Any, options: EngineOptions) -> PagedCache:
    """Matches the target's cache as far as memory allows. A recurrent model's has no real limit."""
    spare = _SPARE_PAGES * options.page_size
    limit = target.cache_tokens + spare * options.max_batch_size
    # A layer's float32 keys and values, were each as wide as the state.
    token_bytes = 2 * target.hidden_size * torch.float32.itemsize
    options = replace(options, max_cache_tokens=limit)
    return PagedCache(
        count_pages(token_bytes, target.max_seq_len + spare, options), options.page_size
    )


def _target_ids(source: DecoderSource, rows: int, vocab_rows: int) -> Tensor | None:
    """Reads which of the target's tokens a reduced output layer has. `d2t` holds offsets."""
    source.unused -= {"d2t", "t2d"}
    if rows == vocab_rows:
        return None
    ids = source.read_integers("d2t", rows) + torch.arange(rows)
    if ids.min() < 0 or ids.max() >= vocab_rows or len(ids.unique()) < rows:
        raise ValueError(f"its d2t does not give {rows} different tokens among {vocab_rows}")
    return ids


def _widened(logits: Tensor, ids: Tensor, vocab: int) -> Tensor:
    return logits.new_full((len(logits), vocab), -math.inf).index_copy_(1, ids, logits)


def _borrowed(
    layer: Callable[[Tensor], Tensor], ids: Tensor | None, x: Tensor, norm: RmsNorm | None
) -> Tensor:
    logits = layer(rms_norm(x, norm))
    return logits if ids is None else _widened(logits[:, ids], ids, logits.shape[1])
