"""The one native decoder: Llama, of which Mistral, Qwen2 and Qwen3 are small variations."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from specstep.models.architecture import Architecture
from specstep.models.decoder_weights import DecoderWeights, LayerWeights
from specstep.ops.backend import AttentionSpec, Backend, KvPages, Layers, RaggedBatch
from specstep.ranks.communicator import Communicator
from specstep.ranks.routes import record_layers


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
        layers = list(zip(weights.layers, caches, specs, strict=True))
        run = partial(_run_layers, backend, communicator, weights.heads.queries.widths, layers)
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


# These are no methods: a recording that held the decoder would keep it alive in a cycle.
def _run_all(
    layers: Layers, weights: DecoderWeights, x: Tensor, batch: RaggedBatch, wanted: Tensor
) -> Tensor:
    return weights.head.apply(layers(x, batch, wanted), weights.final_norm)


def _run_layers(
    backend: Backend,
    communicator: Communicator,
    widths: Sequence[int],
    layers: Sequence[tuple[LayerWeights, KvPages, AttentionSpec]],
    x: Tensor,
    batch: RaggedBatch,
    wanted: Tensor,
) -> Tensor:
    for number, (layer, cache, spec) in enumerate(layers, start=1):
        if layer.qkv is None:
            attended = x.new_empty((len(x), 0))
        else:
            qkv = backend.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = backend.attention(qkv, cache, batch, spec)
        if communicator.size > 1:
            attended = communicator.gather_columns(attended, widths)
        if number == len(layers):  # Once it has cached them, the other rows are of no more use.
            x, attended = backend.select_rows(x, wanted), backend.select_rows(attended, wanted)
        x = layer.output.apply(attended, residual=x)
        x = layer.down.apply(layer.gate_up.apply(x, layer.mlp_norm), residual=x)
    return x
