"""The network of an MTP module whose block is one of transformers' own decoder layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from specstep.models.batching import Span, flatten_spans
from specstep.models.bridge.embedded import EmbeddedRunner
from specstep.models.bridge.state import SequenceState
from specstep.models.heads.host import Embedding, Host, OutputLayer


class MtpModule(nn.Module):
    """The weights of one module.

    Args:
        decoder: The family's base model, with one layer and the module's last norm.
    """

    def __init__(self, decoder: Any) -> None:
        super().__init__()
        width, eps = decoder.config.hidden_size, decoder.config.rms_norm_eps
        # The family's own class, because Qwen's multiplies by 1 + weight.
        norm = type(decoder.norm)
        self.token_norm, self.state_norm = norm(width, eps=eps), norm(width, eps=eps)
        self.project = nn.Linear(2 * width, width, bias=False)
        self.decoder = decoder

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        """Joins two `[rows, hidden]` into the decoder's `[rows, hidden]` input."""
        return self.project(torch.cat((self.token_norm(embeddings), self.state_norm(states)), 1))


class MtpNetwork:
    """A `ShiftedNetwork` that keeps each request's keys and values itself, outside the pages."""

    runs_side_drafts = False

    def __init__(
        self,
        host: Host,
        module: MtpModule,
        embed: Embedding,
        output_layer: OutputLayer,
        weight_bytes: int,
    ) -> None:
        self.weight_bytes = weight_bytes
        self._module, self._embed, self._output_layer = module, embed, output_layer
        self._vocab_size, self._device = host.target.vocab_size, host.backend.device
        self._runner = EmbeddedRunner(module.decoder, self._device)
        self._caches: dict[int, SequenceState] = {}

    def read(self, taps: Tensor) -> Tensor:
        """See `ShiftedNetwork.read`."""
        return taps

    def run(
        self, request_ids: Sequence[int], spans: Sequence[Span], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """See `ShiftedNetwork.run`. Position `i` is kept at `i - 1`, which RoPE cannot tell."""
        caches = [self._caches.setdefault(request, SequenceState()) for request in request_ids]
        for cache, span in zip(caches, spans, strict=True):
            cache.truncate(span.start - 1)
            assert cache.length == span.start - 1
        token_ids, _, _ = flatten_spans(spans, self._vocab_size, self._device)
        sizes = [(span.num_rows, span.num_logits) for span in spans]
        outputs = self._runner.extend(caches, sizes, self._module(self._embed(token_ids), states))
        if not len(outputs):
            return outputs.new_empty((0, self._vocab_size)), outputs
        return self._output_layer(outputs, None), outputs

    def free(self, request_id: int) -> None:
        """See `ShiftedNetwork.free`."""
        self._caches.pop(request_id, None)
