"""Replays a decoder's short passes as CUDA graphs, for callers that run one pass at a time.

A graph holds the layers only. The output layer runs outside it while the device is still busy, so
each pass's logits are a new tensor.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from specstep.models.capture import Captures, Recorder, lasting_zeros
from specstep.models.decoder import Decoder
from specstep.ops.backend import RaggedBatch

# Larger passes keep the device busy for longer than the host needs to launch them.
MAX_ROWS = 512
MAX_ROWS_A_SEQUENCE = 32


class Bucket(NamedTuple):
    """The sizes that a pass is padded to."""

    rows: int
    sequences: int
    max_rows: int

    @classmethod
    def holding(cls, rows: int, sequences: int, max_rows: int) -> "Bucket":
        """Rounds up a batch's sizes, to steps at which the kernels' costs change."""
        rows = _power_of_two(max(rows, 8)) if rows <= 64 else -(-rows // 64) * 64
        return cls(rows, _power_of_two(sequences), _power_of_two(max(max_rows, 16)))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class PassBuffers:
    """One model's inputs at fixed addresses. Every bucket uses the start of the same tensors."""

    def __init__(self, max_pages: int, device: torch.device) -> None:
        self._token_ids = lasting_zeros([MAX_ROWS], torch.int64, device)
        self._logit_rows = lasting_zeros([MAX_ROWS], torch.int64, device)
        self._positions = lasting_zeros([MAX_ROWS], torch.int32, device)
        self._row_starts = lasting_zeros([MAX_ROWS + 1], torch.int32, device)
        self._page_table = lasting_zeros([MAX_ROWS, max_pages], torch.int32, device)

    def fill(self, bucket: Bucket, token_ids: Tensor, batch: RaggedBatch, wanted: Tensor) -> None:
        """Copies a pass in. Padding rows keep older ids and positions, but have no sequence."""
        rows, (sequences, pages) = len(token_ids), batch.page_table.shape
        self._token_ids[:rows] = token_ids
        self._logit_rows[: len(wanted)] = wanted
        self._positions[:rows] = batch.positions
        self._row_starts[: sequences + 1] = batch.row_starts
        self._page_table[:sequences, :pages] = batch.page_table
        if sequences < bucket.sequences:
            self._row_starts[sequences + 1 : bucket.sequences + 1].fill_(rows)

    def padded(self, bucket: Bucket) -> tuple[Tensor, RaggedBatch, Tensor]:
        """Returns the arguments of `Decoder.hidden_states` at a bucket's sizes."""
        rows, sequences, max_rows = bucket
        starts, table = self._row_starts[: sequences + 1], self._page_table[:sequences]
        batch = RaggedBatch(self._positions[:rows], starts, table, max_rows)
        # A larger bucket may have left row numbers that this one lacks.
        return self._token_ids[:rows], batch, self._logit_rows[:rows].clamp(max=rows - 1)


class GraphedDecoder:
    """Stands in for `Decoder.forward`, and gives the same bits.

    Attributes:
        replays: For each bucket met so far.
    """

    def __init__(self, decoder: Decoder, recorder: Recorder) -> None:
        self._decoder, self._captures = decoder, Captures(recorder, decoder.communicator)
        max_pages, device = (
            -(-decoder.max_positions // decoder.caches[0].page_size),
            decoder.backend.device,
        )
        self._buffers = PassBuffers(max_pages, device)
        self._hidden = lasting_zeros(
            [MAX_ROWS, decoder.weights.head.num_inputs], torch.float32, device
        )
        self.replays: dict[Bucket, Callable[[], None]] = {}

    def __call__(self, token_ids: Tensor, batch: RaggedBatch, logit_rows: Tensor) -> Tensor:
        """See `Decoder.forward`."""
        decoder, buffers, hidden = self._decoder, self._buffers, self._hidden
        bucket = Bucket.holding(len(token_ids), len(batch.page_table), batch.max_rows)
        is_large = bucket.rows > MAX_ROWS or bucket.max_rows > MAX_ROWS_A_SEQUENCE
        # A pass without output could not check a new graph.
        if (
            is_large
            or batch.branches is not None
            or not (len(logit_rows) or bucket in self.replays)
        ):
            return decoder.forward(token_ids, batch, logit_rows)

        def run() -> None:
            hidden[: bucket.rows] = decoder.hidden_states(*buffers.padded(bucket))

        buffers.fill(bucket, token_ids, batch, logit_rows)
        wanted = hidden[: len(logit_rows)]
        if replay := self.replays.get(bucket):
            replay()
        else:
            self.replays[bucket] = self._captures.first_run(run, [wanted])
        return decoder.logits(wanted)
