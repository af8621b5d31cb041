"""Replays a decoder's short passes as CUDA graphs, padded to a few sizes.

A graph holds the layers only. The output layer and the sampler run outside it while the device is
still busy, so each step's logits are a new tensor and its random numbers are drawn afresh.
"""

import gc
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from specstep.models.decoder import Decoder
from specstep.models.files import one_line
from specstep.ops.backend import RaggedBatch

# Larger passes keep the device busy for longer than the host needs to launch them.
MAX_ROWS = 512
MAX_ROWS_A_SEQUENCE = 32

Pass: TypeAlias = Callable[[], Tensor]


class Bucket(NamedTuple):
    """The sizes that a pass is padded to."""

    rows: int
    sequences: int
    max_rows: int

    @classmethod
    def holding(cls, batch: RaggedBatch) -> "Bucket":
        """Rounds up a batch's sizes, to steps at which the kernels' costs change."""
        rows = len(batch.positions)
        rows = _power_of_two(max(rows, 8)) if rows <= 64 else -(-rows // 64) * 64
        max_rows = _power_of_two(max(batch.max_rows, 16))
        return cls(rows, _power_of_two(len(batch.page_table)), max_rows)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class PassBuffers:
    """One model's inputs at fixed addresses. Every bucket uses the start of the same tensors."""

    def __init__(self, max_pages: int, device: torch.device) -> None:
        self._token_ids = torch.zeros(MAX_ROWS, dtype=torch.int64, device=device)
        self._logit_rows = torch.zeros_like(self._token_ids)
        self._positions = torch.zeros(MAX_ROWS, dtype=torch.int32, device=device)
        self._row_starts = self._positions.new_zeros(MAX_ROWS + 1)
        self._page_table = self._positions.new_zeros((MAX_ROWS, max_pages))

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


class CudaRecorder:
    """Captures passes as graphs. They share one memory pool, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, run: Pass) -> Pass:
        """Returns a function that repeats `run`'s device work, into the same tensor each time."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Collecting another model's graphs would break the capture.
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class GraphedDecoder:
    """Stands in for `Decoder.forward`, and gives the same bits.

    Args:
        decoder: On one rank.
        record: Turns a pass into its replay.

    Attributes:
        replays: For each bucket captured so far.
    """

    def __init__(self, decoder: Decoder, record: Callable[[Pass], Pass]) -> None:
        self._decoder = decoder
        self._record = record
        max_pages = -(-decoder.max_positions // decoder.caches[0].page_size)
        self._buffers = PassBuffers(max_pages, decoder.backend.device)
        self._has_failed = False
        self.replays: dict[Bucket, Pass] = {}

    def __call__(self, token_ids: Tensor, batch: RaggedBatch, logit_rows: Tensor) -> Tensor:
        """See `Decoder.forward`. The output layer runs outside the graph."""
        return self._decoder.logits(self._hidden_states(token_ids, batch, logit_rows))

    def _hidden_states(self, token_ids: Tensor, batch: RaggedBatch, logit_rows: Tensor) -> Tensor:
        is_large = len(token_ids) > MAX_ROWS or batch.max_rows > MAX_ROWS_A_SEQUENCE
        if is_large or batch.branches is not None:
            return self._decoder.hidden_states(token_ids, batch, logit_rows)
        bucket = Bucket.holding(batch)
        self._buffers.fill(bucket, token_ids, batch, logit_rows)
        replay = self.replays.get(bucket)
        hidden = replay() if replay else self._run_and_record(bucket, len(logit_rows))
        return hidden[: len(logit_rows)].clone()

    def _run_and_record(self, bucket: Bucket, wanted: int) -> Tensor:
        decoder, buffers = self._decoder, self._buffers

        def run() -> Tensor:
            return decoder.hidden_states(*buffers.padded(bucket))

        hidden = run()  # This also compiles and checks the kernels, which a capture cannot.
        # The reference waits for the device, and a pass without output cannot check a replay.
        if self._has_failed or "reference" in decoder.backend.name or not wanted:
            return hidden
        try:
            replay = self._record(run)
            # Comparing waits for the device, so only a model's first graph is compared.
            if not self.replays and not _same_bits(replay()[:wanted], hidden[:wanted]):
                raise RuntimeError("its replay differs from the pass")
        except RuntimeError as error:
            self._has_failed = True
            message = f"specstep cannot use a CUDA graph, so it runs slower: {one_line(error)}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return run()  # A bad replay may have written to the cache.
        self.replays[bucket] = replay
        return hidden


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.int32), second.view(torch.int32))


def fastest_forward(decoder: Decoder) -> Callable[[Tensor, RaggedBatch, Tensor], Tensor]:
    """Returns `decoder.forward`, through graphs where it runs on one GPU."""
    device = decoder.backend.device
    if device.type != "cuda" or decoder.communicator.size > 1:
        return decoder.forward
    return GraphedDecoder(decoder, CudaRecorder(device))
