"""Draws one draft for each entry."""

import torch
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import await_inputs, release_next
from specstep.ops.sampling.gpu.entries import COUPLED, GREEDY, RULE, entry_at
from specstep.ops.sampling.gpu.filters import filter_rows
from specstep.ops.sampling.gpu.launcher import Kernel
from specstep.ops.sampling.gpu.noise import COUPLED_NOISE, DRAFT_NOISE, tile_gumbels
from specstep.ops.sampling.gpu.records import (
    BEST,
    PEAK,
    TILES_DRAWN,
    count_tiles,
    id_of,
    is_good,
    is_last_tile,
    logprobs_of,
    open_row,
    read_keys,
    record_at,
    tile_has_survivors,
    tile_ids,
    to_keys,
)
from specstep.ops.sampling.interface import DraftSample, Table


@Kernel
def _draw(
    records_ptr,
    table_ptr,
    key_ptr,
    earlier_ptr,  # [entries, step] int64
    tokens_ptr,  # [entries] int64
    confidence_ptr,  # [entries] float32
    vocab: tl.int32,
    step: tl.int32,
    entry_stride: tl.int64,
    step_stride: tl.int64,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    index = tl.program_id(0)
    entry, record = entry_at(table_ptr, index), record_at(records_ptr, index, vocab)
    row, rule = open_row(record, vocab), tl.load(entry + RULE)
    if (rule != GREEDY) & is_good(row) & tile_has_survivors(record, row):
        ids, purpose = tile_ids(), tl.where(rule == COUPLED, COUPLED_NOISE, DRAFT_NOISE)
        drafts_ptr = earlier_ptr + index * entry_stride
        noise = tile_gumbels(entry, key_ptr, purpose, step, drafts_ptr, step_stride)
        scores = logprobs_of(row, read_keys(row, ids)) + noise
        tl.atomic_max(record + BEST, tl.max(to_keys(scores, ids)), sem="relaxed")
    if is_last_tile(record + TILES_DRAWN):
        peak = tl.load(record + PEAK)
        token = id_of(tl.where(rule == GREEDY, peak, tl.load(record + BEST)))
        confidence = tl.exp(logprobs_of(row, peak))
        tl.store(tokens_ptr + index, tl.where(is_good(row), token, 0))
        tl.store(confidence_ptr + index, tl.where(is_good(row), confidence, 0.0))


def draw(logits: Tensor, table: Table, key: Tensor, earlier: Tensor) -> DraftSample:
    """See `SamplingKernels.draw`."""
    records = filter_rows(logits, table)
    entries, vocab = records.shape[0], logits.shape[1]
    sample = DraftSample(
        records.new_empty(entries), records.new_empty(entries, dtype=torch.float32)
    )
    sizes = (vocab, earlier.shape[1], *earlier.stride())
    _draw(entries, count_tiles(vocab), records, table.words, key, earlier, *sample, *sizes)
    return sample
