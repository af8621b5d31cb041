"""The native networks of EAGLE-3, EAGLE-1 and MiMo's MTP layer: a way in, and ordinary layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from specstep.models.architecture import Architecture
from specstep.models.batching import Span, flatten_spans
from specstep.models.decoder_weights import LayerWeights
from specstep.models.heads.host import Embedding, Host, OutputLayer
from specstep.ops.backend import RaggedBatch, RmsNorm
from specstep.ops.reference import rms_norm

Entry: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From tokens' embeddings and states to a layer's attention input and its residual."""


@dataclass(frozen=True, kw_only=True)
class EagleParts:
    """What tells one such head from another.

    Attributes:
        read: See `ShiftedNetwork.read`.
        enter: Joins embeddings and states.
        layers: Those with an entry may lack their attention norm.
        later_entries: For the layers after the first, if they too read the embeddings.
        final_norm: Comes before the output layer, if there is one.
        passes_on_normed: Whether the next draft's state is taken after that norm.
    """

    read: Callable[[Tensor], Tensor]
    embed: Embedding
    enter: Entry
    layers: Sequence[LayerWeights]
    later_entries: Sequence[Entry] = ()
    final_norm: RmsNorm | None
    output_layer: OutputLayer
    passes_on_normed: bool


class EagleNetwork:
    """A `ShiftedNetwork` on specstep's own kernels."""

    runs_side_drafts = True

    def __init__(
        self, host: Host, model: Architecture, parts: EagleParts, stored: torch.dtype, nbytes: int
    ) -> None:
        self.weight_bytes, self._parts, self._backend = nbytes, parts, host.backend
        self._vocab_size, self.width = host.target.vocab_size, model.hidden_size
        specs = host.attention_specs(model, parts.layers, first_key=1)
        self._layers = list(zip(parts.layers, host.allocate(model, stored), specs, strict=True))

    def read(self, taps: Tensor) -> Tensor:
        """See `ShiftedNetwork.read`."""
        return self._parts.read(taps)

    def run(
        self, request_ids: Sequence[int], spans: Sequence[Span], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """See `ShiftedNetwork.run`."""
        token_ids, batch, wanted = flatten_spans(spans, self._vocab_size, self._backend.device)
        return self.run_rows(
            token_ids, batch, states, wanted if len(wanted) < len(states) else None
        )

    def run_rows(
        self, token_ids: Tensor, batch: RaggedBatch, states: Tensor, wanted: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`run` for `[rows]` token ids in a batch, and the `[wanted]` rows or all of them."""
        parts, backend = self._parts, self._backend
        embeddings = parts.embed(token_ids)
        x, residual = parts.enter(embeddings, states)
        for number, (layer, cache, spec) in enumerate(self._layers, 1):
            assert layer.qkv is not None
            if number > 1 and parts.later_entries:
                x, residual = parts.later_entries[number - 2](embeddings, x)
            qkv = backend.linear(x, layer.qkv, norm=layer.attention_norm)
            attended = backend.attention(qkv, cache, batch, spec)
            if number == len(self._layers) and wanted is not None:
                attended, residual = attended[wanted], residual[wanted]
                if not len(wanted):
                    return residual.new_empty((0, self._vocab_size)), residual
            x = layer.output.apply(attended, residual=residual)
            x = residual = layer.mlp.add_to(x, layer.mlp_norm)
        logits = parts.output_layer(x, parts.final_norm)
        return logits, rms_norm(x, parts.final_norm) if parts.passes_on_normed else x

    def free(self, request_id: int) -> None:
        """Does nothing: its cache is all in the pages."""
