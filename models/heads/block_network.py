"""The native network of DFlash and DSpark: ordinary layers over a context made of states."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from specstep.models.architecture import Architecture
from specstep.models.decoder import run_layers
from specstep.models.decoder_weights import LayerWeights
from specstep.models.heads.host import Embedding, Host, OutputLayer
from specstep.models.sharding import SplitLinear
from specstep.ops.backend import RaggedBatch, RmsNorm
from specstep.ops.reference import rms_norm
from specstep.ranks.routes import record_layers


@dataclass(frozen=True)
class MarkovBias:
    """DSpark's low-rank change to a row's logits, from the token before it.

    Attributes:
        embed: Gives a token's `[rank]` vector.
        project: Turns that into logits.
        gate: If any, scales the vector, given the row's state after `norm` and the vector.
    """

    embed: Embedding
    project: OutputLayer
    gate: SplitLinear | None
    norm: RmsNorm

    def bias(self, token_ids: Tensor, states: Iterable[Tensor]) -> Tensor:
        """Gives `[rows, vocab]` for `[rows]` int64 ids. Only a gate reads the rows' states."""
        x = self.embed(token_ids)
        if self.gate:
            normed = rms_norm(torch.cat(list(states)), self.norm)
            x *= self.gate.apply(torch.cat((normed, x), dim=1)).sigmoid_()
        return self.project(x, None)


@dataclass(frozen=True, kw_only=True)
class BlockParts:
    """A block head's weights and options.

    Attributes:
        fc, context_norm: Turn the target's states into the input of every layer's keys and values.
        masks: `[block size - 1, hidden]`, the mask's embedding in each row.
        first_slot: The block's row that gives the first draft: 0 for the anchor's, or 1.
        is_causal: For each layer, whether a row of the block is blind to the later ones.
        logit_scale: Multiplies the output layer's logits.
        logit_cap: If not 0, `tanh` then bends them to stay within it.
    """

    fc: SplitLinear
    context_norm: RmsNorm
    embed: Embedding
    masks: Tensor
    first_slot: int
    layers: Sequence[LayerWeights]
    is_causal: Sequence[bool]
    final_norm: RmsNorm
    output_layer: OutputLayer
    logit_scale: float
    logit_cap: float
    markov: MarkovBias | None


class BlockNetwork:
    """A block head's layers and the tensors of its cache. On a CPU each run is a single replay.

    Attributes:
        cache_context: Caches a batch of the target's `[rows, taps * hidden]`.
        read, cache_states: Its two halves, between which are `[rows, width]` states.
        run_block: Turns `[rows, hidden]` embeddings into the wanted rows' `[wanted, hidden]`.
        weight_bytes: What a pass reads.
    """

    def __init__(
        self, host: Host, model: Architecture, parts: BlockParts, stored: torch.dtype, nbytes: int
    ) -> None:
        backend, ranks = host.backend, host.options.communicator
        caches, specs = host.allocate(model, stored), host.attention_specs(model, parts.layers)
        writes = [replace(spec, only_caches=True) for spec in specs]
        reads = [replace(s, is_causal=c) for s, c in zip(specs, parts.is_causal, strict=True)]

        def cache_states(x: Tensor, batch: RaggedBatch) -> Tensor:
            for layer, cache, spec in zip(parts.layers, caches, writes, strict=True):
                assert layer.qkv is not None
                qkv = backend.linear(x, layer.qkv, norm=parts.context_norm)
                undefined = backend.attention(qkv, cache, batch, spec)
            return undefined

        def cache_context(taps: Tensor, batch: RaggedBatch, _: Tensor) -> Tensor:
            return cache_states(parts.fc.apply(taps), batch)

        self.read, self.cache_states, self.width = parts.fc.apply, cache_states, model.hidden_size
        layers = list(zip(parts.layers, caches, reads, strict=True))
        run_block = partial(run_layers, backend, ranks, (), layers, True)
        self.cache_context = record_layers(backend, ranks, cache_context, parts.fc.num_inputs)
        self.run_block = record_layers(backend, ranks, run_block, model.hidden_size)
        self.parts = parts
        self.weight_bytes = nbytes + sum(layer.qkv.nbytes for layer in parts.layers if layer.qkv)

    def logits(self, states: Tensor) -> Tensor:
        """Turns `[rows, hidden]` from `run_block` into `[rows, vocab]`, with no Markov bias."""
        parts = self.parts
        logits = parts.output_layer(states, parts.final_norm)
        if parts.logit_scale != 1:
            logits *= parts.logit_scale
        if cap := parts.logit_cap:  # Tokens that a reduced vocabulary lacks stay impossible.
            logits = logits.where(logits.isinf(), (logits / cap).tanh_() * cap)
        return logits
