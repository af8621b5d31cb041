"""Packs one rank's share of a decoder's weights, a tensor at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specstep.models.architecture import Architecture
from specstep.models.mixture import Mixture, Named, StoredExperts
from specstep.models.options import EngineOptions
from specstep.models.sharding import HeadShare, Split, SplitExperts, SplitLinear, SplitMlp
from specstep.models.weight_table import Piece, WeightTable
from specstep.models.weights import WeightSource
from specstep.ops.backend import Backend, Experts, PackedWeight, RmsNorm
from specstep.ops.formats import Matrix, Stored

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """One layer. `qkv` covers this rank's heads, and is `None` if it has none."""

    attention_norm: RmsNorm | None
    qkv: PackedWeight | None
    q_norm: RmsNorm | None
    k_norm: RmsNorm | None
    output: SplitLinear
    mlp_norm: RmsNorm
    mlp: SplitMlp | SplitExperts


@dataclass(frozen=True)
class DecoderWeights:
    """All of a decoder. With tied embeddings, `head` is `embedding`."""

    embedding: SplitLinear
    layers: Sequence[LayerWeights]
    final_norm: RmsNorm
    head: SplitLinear
    heads: HeadShare

    @property
    def mixtures(self) -> list[Experts]:
        """The experts of each layer that has them."""
        return [layer.mlp.layer for layer in self.layers if isinstance(layer.mlp, SplitExperts)]


class WeightPacker:
    """Reads tensors by name and hands this rank's rows of them to the backend.

    Attributes:
        nbytes: The memory held by all that was packed so far.
        dtype: The stored type of the last matrix packed.
        table: Notes where each tensor goes.
    """

    def __init__(
        self,
        source: WeightSource,
        architecture: Architecture,
        backend: Backend,
        options: EngineOptions,
        table: WeightTable | None = None,
    ) -> None:
        self.table = table or WeightTable()
        self._source = source
        self._model = architecture
        self._backend = backend
        self._options = options
        shape = architecture.num_heads, architecture.num_kv_heads, architecture.head_dim
        self._heads = HeadShare.evenly(*shape, options.communicator)
        self.nbytes = 0
        self.dtype = torch.float32

    def decoder(self, vocab_size: int, embedding_name: str, head_name: str) -> DecoderWeights:
        """Packs the whole model, without the vocabulary's padding rows."""
        model = self._model
        steps = len(model.windows) + 1
        progress = self._options.progress or (lambda done, total: None)
        progress(0, steps)

        # The largest tensors go first, while the memory for their mapped copies is still free.
        shape = (model.vocab_rows, model.hidden_size)
        embedding = head = self.linear([head_name], shape, outputs=vocab_size, gives_logits=True)
        if head_name != embedding_name:
            embedding = self.linear([embedding_name], shape, outputs=vocab_size)
        else:
            self.table.aliases = {
                f"{name}.weight": f"{head_name}.weight" for name in (EMBEDDING, HEAD)
            }
        if model.mixture:
            self.table.respell = model.mixture.respell
        progress(1, steps)
        layers = []
        for index in range(len(model.windows)):
            mixture = model.mixture if model.mixture and index in model.mixture.layers else None
            layers.append(self.layer(f"model.layers.{index}", mixture=mixture))
            progress(index + 2, steps)
        final_norm = self.norm("model.norm", model.hidden_size)
        return DecoderWeights(embedding, layers, final_norm, head, self._heads)

    def layer(
        self,
        prefix: str,
        *,
        inputs: int | None = None,
        has_norm: bool = True,
        mixture: Mixture | None = None,
    ) -> LayerWeights:
        """Packs a layer. A head's attention may have more `inputs`, or no norm before it."""
        heads = self._heads
        model, attention, hidden = self._model, f"{prefix}.self_attn", self._model.hidden_size
        q_shape = (model.num_heads * model.head_dim, inputs or hidden)
        kv_shape = (model.num_kv_heads * model.head_dim, inputs or hidden)
        qkv = [
            (f"{attention}.q_proj", q_shape, heads.queries.mine),
            (f"{attention}.k_proj", kv_shape, heads.kv_channels),
            (f"{attention}.v_proj", kv_shape, heads.kv_channels),
        ]
        return LayerWeights(
            attention_norm=self.norm(f"{prefix}.input_layernorm", hidden) if has_norm else None,
            qkv=self._share(qkv, model.qkv_bias),
            q_norm=self.norm(f"{attention}.q_norm", model.head_dim) if model.qk_norm else None,
            k_norm=self.norm(f"{attention}.k_norm", model.head_dim) if model.qk_norm else None,
            output=self.linear([f"{attention}.o_proj"], (hidden, q_shape[0]), model.output_bias),
            mlp_norm=self.norm(f"{prefix}.post_attention_layernorm", hidden),
            mlp=self._experts(prefix, mixture) if mixture else self._mlp(f"{prefix}.mlp"),
        )

    def _mlp(self, name: str) -> SplitMlp:
        model = self._model
        hidden, inner, has_bias = model.hidden_size, model.mlp_size, model.mlp_bias
        return SplitMlp(
            self.linear([f"{name}.gate_proj", f"{name}.up_proj"], (inner, hidden), has_bias),
            self.linear([f"{name}.down_proj"], (hidden, inner), has_bias),
        )

    def _experts(self, prefix: str, mixture: Mixture) -> SplitExperts:
        ranks, hidden = self._options.communicator, mixture.hidden
        if ranks.size > min(mixture.size, hidden):
            raise ValueError(
                f"experts of {mixture.size} by {hidden} cannot be split over {ranks.size} ranks"
            )
        inner, outputs = Split.evenly(mixture.size, ranks), Split.evenly(hidden, ranks)
        stored = StoredExperts(self._source, prefix, mixture)
        # It is small, and rounding it would send rows to other experts.
        name, scores = stored.router()
        router = self._backend.pack([scores])
        self.nbytes += router.nbytes
        piece = Piece(name, tuple(scores.shape), scores.dtype)
        self.table.add_packed([piece], self._backend, router, scores.dtype)
        gate_ups, downs = [], []
        for gate, up, down in stored:
            gate_ups.append(self._pack_rows([gate, up], inner.mine))
            downs.append(self._pack_rows([down], outputs.mine))
        layer = Experts(router, gate_ups, downs, mixture.top_k, mixture.normalizes)
        return SplitExperts(layer, inner, outputs, self._backend, ranks)

    def _pack_rows(self, parts: Sequence[Named], rows: slice) -> PackedWeight:
        pieces = [Piece(name, tuple(matrix.shape), matrix.dtype, rows) for name, matrix in parts]
        matrices = [matrix[rows] for _, matrix in parts]
        return self.pack(matrices, gated=len(parts) == 2, pieces=pieces)

    def linear(
        self,
        names: Sequence[str],
        shape: tuple[int, int],
        has_bias: bool = False,
        outputs: int | None = None,
        gives_logits: bool = False,
    ) -> SplitLinear:
        """Packs one matrix, or a gate and an up projection."""
        communicator = self._options.communicator
        split = Split.evenly(outputs or shape[0], communicator)
        parts = [(name, shape, split.mine) for name in names]
        weight = self._share(parts, has_bias, len(names) == 2, gives_logits)
        return SplitLinear(weight, shape[1], split, self._backend, communicator)

    def _share(
        self,
        parts: Sequence[tuple[str, tuple[int, int], slice]],
        has_bias: bool,
        gated: bool = False,
        gives_logits: bool = False,
    ) -> PackedWeight | None:
        """Stacks some rows of each of several layers, given as name, full shape and rows."""
        read, read_matrix = self._source.read, self._source.read_matrix
        matrices = [read_matrix(f"{name}.weight", shape)[rows] for name, shape, rows in parts]
        pieces = [
            Piece(f"{name}.weight", shape, matrix.dtype, rows)
            for (name, shape, rows), matrix in zip(parts, matrices, strict=True)
        ]
        biases = []
        for name, shape, rows in parts if has_bias else ():
            biases.append(read(f"{name}.bias", shape[:1])[rows])
            pieces.append(Piece(f"{name}.bias", shape[:1], biases[-1].dtype, rows))
        self.table.expect(pieces)
        bias = torch.cat(biases) if biases else None
        return self.pack(matrices, bias, gated, gives_logits, pieces) if len(matrices[0]) else None

    def pack(
        self,
        matrices: Sequence[Matrix],
        bias: Tensor | None = None,
        gated: bool = False,
        gives_logits: bool = False,
        pieces: Sequence[Piece] = (),
    ) -> PackedWeight:
        """See `Backend.pack`. `pieces` says where the matrices, and then the bias, come from."""
        if len({matrix.dtype for matrix in matrices if isinstance(matrix, Tensor)}) > 1:
            matrices = [m if isinstance(m, Stored) else m.float() for m in matrices]
        name, depth = pieces[0].name if pieces else "", len(self._model.windows)
        quantization = self._options.quantization_of(name, depth, gives_logits)
        weight = self._backend.pack(matrices, bias=bias, gated=gated, quantization=quantization)
        self.nbytes += weight.nbytes
        self.dtype = matrices[0].dtype
        if pieces:
            self.table.add_packed(pieces, self._backend, weight, self.dtype, gated, quantization)
        return weight

    def norm(self, name: str, size: int) -> RmsNorm:
        """Reads a norm's weight."""
        stored = self._source.read(f"{name}.weight", (size,))
        weight = stored.to(self._backend.device, torch.float32, copy=True)
        self.nbytes += weight.nbytes
        self.table.add_tensor(Piece(f"{name}.weight", (size,), stored.dtype), weight)
        return RmsNorm(weight, self._model.norm_eps)
