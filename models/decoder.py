"""The one native decoder: Llama, of which the other families are small variations."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import TypeAlias

from torch import Tensor

from specstep.core.feed import FINAL_NORM
from specstep.core.validation import bad_value
from specstep.models.architecture import Architecture
from specstep.models.decoder_weights import DecoderWeights, LayerWeights
from specstep.ops.backend import AttentionSpec, Backend, KvPages, Layers, RaggedBatch
from specstep.ops.reference import rms_norm
from specstep.ranks.communicator import Communicator
from specstep.ranks.routes import record_layers

_Layer: TypeAlias = tuple[LayerWeights, KvPages, AttentionSpec]


class Decoder:
    """A model and its cache's tensors. It knows nothing of requests, and never waits for a device.

    Attributes:
        max_positions: Every position must be below this.
        caches: Each layer's pages, for this rank's KV heads.
    """

    def __init__(
        self,
        architecture: Architecture,
        weights: DecoderWeights,
        caches: Sequence[KvPages],
        backend: Backend,
        communicator: Communicator,
        max_positions: int,
    ) -> None:
        self.weights = weights
        self.caches = caches
        self.backend = backend
        self.communicator = communicator
        self.max_positions = max_positions
        rotary = architecture.rotary.table(max_positions).to(backend.device)
        specs = [
            AttentionSpec(
                kv_head_of=weights.heads.kv_head_of,
                head_dim=architecture.head_dim,
                scale=architecture.head_dim**-0.5,
                rotary=rotary,
                window=window,
                q_norm=layer.q_norm,
                k_norm=layer.k_norm,
            )
            for layer, window in zip(weights.layers, architecture.windows, strict=True)
        ]
        self._layers = list(zip(weights.layers, caches, specs, strict=True))
        self._segments: dict[tuple[int, int], Layers] = {}
        run = self._runner(self._layers, drops_rows=True)
        width = weights.embedding.num_inputs
        self._run_layers = record_layers(backend, communicator, run, width)
        if communicator.size == 1:
            run_all = partial(_run_all, run, weights)
            self._run_all = record_layers(backend, communicator, run_all, width)
        else:  # Few rows of logits fit the memory that a replay gathers through.
            self._run_all = partial(_run_all, self._run_layers, weights)

    def forward(self, token_ids: Tensor, batch: RaggedBatch, logit_rows: Tensor) -> Tensor:
        """Returns `logits(hidden_states(...))`, which one CPU rank computes in a single replay."""
        return self._run_all(self.weights.embedding.look_up(token_ids), batch, logit_rows)

    def run(
        self, token_ids: Tensor, batch: RaggedBatch, logit_rows: Tensor, layers: Sequence[int]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns what `forward_tapped` does, by the faster `forward` if there are no `layers`."""
        if layers:
            return self.forward_tapped(token_ids, batch, logit_rows, layers)
        return self.forward(token_ids, batch, logit_rows), {}

    def forward_tapped(
        self, token_ids: Tensor, batch: RaggedBatch, logit_rows: Tensor, layers: Sequence[int]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns `forward`'s logits, and all rows' `[rows, hidden]` input to each of `layers`."""
        depth, x = len(self._layers), self.weights.embedding.look_up(token_ids)
        if bad := [layer for layer in layers if not FINAL_NORM <= layer <= depth]:
            raise bad_value("each of hidden_layers", bad[0], f"from 0 to {depth}")
        inputs = {0: x}
        for span in pairwise(sorted({0, *layers, depth} - {FINAL_NORM})):
            if span not in self._segments:
                run = self._runner(self._layers[slice(*span)], drops_rows=False)
                self._segments[span] = record_layers(
                    self.backend, self.communicator, run, x.shape[1]
                )
            x = inputs[span[1]] = self._segments[span](x, batch, logit_rows)
        if FINAL_NORM in layers:
            inputs[FINAL_NORM] = rms_norm(x, self.weights.final_norm)
        return self.logits(x.index_select(0, logit_rows)), inputs

    def hidden_states(self, token_ids: Tensor, batch: RaggedBatch, logit_rows: Tensor) -> Tensor:
        """Runs and caches a batch.

        Args:
            token_ids: `[rows]` int64, each within the vocabulary.
            batch: The rows' sequences, positions and pages.
            logit_rows: `[wanted]` int64, the rows whose logits are wanted; may be empty.

        Returns:
            `[wanted, hidden]` float32, the input of the final norm.
        """
        return self._run_layers(self.weights.embedding.look_up(token_ids), batch, logit_rows)

    def logits(self, hidden: Tensor) -> Tensor:
        """Turns `[rows, hidden]` from `hidden_states` into `[rows, vocab]` float32."""
        return self.weights.head.apply(hidden, self.weights.final_norm)

    def _runner(self, layers: Sequence[_Layer], *, drops_rows: bool) -> Layers:
        widths = self.weights.heads.queries.widths
        return partial(run_layers, self.backend, self.communicator, widths, layers, drops_rows)


# These are no methods: a recording that held the decoder would keep it alive in a cycle.
def _run_all(
    layers: Layers, weights: DecoderWeights, x: Tensor, batch: RaggedBatch, wanted: Tensor
) -> Tensor:
    return weights.head.apply(layers(x, batch, wanted), weights.final_norm)


def run_layers(
    backend: Backend,
    communicator: Communicator,
    widths: Sequence[int],
    layers: Sequence[_Layer],
    drops_rows: bool,
    x: Tensor,
    batch: RaggedBatch,
    wanted: Tensor,
) -> Tensor:
    """Runs and caches `[rows, hidden]`. With `drops_rows`, only the `wanted` rows come out."""
    for number, (layer, cache, spec) in enumerate(layers, start=1):
        if layer.qkv is None:
            attended = x.new_empty((len(x), 0))
        else:
            qkv = backend.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = backend.attention(qkv, cache, batch, spec)
        if communicator.size > 1:
            attended = communicator.gather_columns(attended, widths)
        if drops_rows and number == len(layers):  # It has cached them, and so is done with them.
            x, attended = backend.select_rows(x, wanted), backend.select_rows(attended, wanted)
        x = layer.output.apply(attended, residual=x)
        x = layer.mlp.add_to(x, layer.mlp_norm)
    return x
