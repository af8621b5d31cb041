"""Runs a transformers decoder on vectors in place of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specstep.models.bridge.runner import Runner
from specstep.models.bridge.state import Row, SequenceState


class EmbeddedRunner(Runner):
    """Batches and caches as `Runner` does, for a decoder without an embedding or an output layer.

    Its "tokens" are the numbers of the input's rows, and its "logits" the decoder's last states.
    Every layer must have full attention, since the mode is not probed.
    """

    def __init__(self, decoder: Any, device: torch.device) -> None:
        super().__init__(decoder, device, decoder.config.hidden_size)
        self._inputs = torch.empty(0)

    def extend(
        self, states: Sequence[SequenceState], sizes: Sequence[tuple[int, int]], inputs: Tensor
    ) -> Tensor:
        """Adds rows to some sequences.

        Args:
            states: One for each sequence.
            sizes: How many rows each gets, and for how many of its last the output is wanted.
            inputs: `[rows, hidden]`, sequence after sequence.

        Returns:
            `[wanted, hidden]`, after the decoder's norm.
        """
        rows, first = {}, 0
        for index, (state, (count, wanted)) in enumerate(zip(states, sizes, strict=True)):
            if count:
                rows[index] = Row(state, list(range(first, first + count)), 0, wanted)
            first += count
        self._inputs = inputs
        try:
            results = self._passes(rows, ())
        finally:
            self._inputs = torch.empty(0)
        for row in rows.values():
            row.advance()
        return self._joined([outputs for outputs, _ in results], self.vocab_size)

    @torch.no_grad()
    def _call(self, ids: list[list[int]], num_logits: int, **arguments: Any) -> Tensor:
        inputs = self._inputs[torch.tensor(ids, device=self._device)]
        return self.model(inputs_embeds=inputs, **arguments)[0][:, -num_logits:]
