"""Applies the filters to rows of logits without sorting them, in three passes at most.

1. Find each row's largest logit.
2. Add up its mass. For top-k and top-p, also fill a histogram of the logits that could be kept,
   which shows the bins that hold the cut.
3. Find the cut among those bins' tokens: see `cuts.py`.
"""

import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import await_inputs, release_next
from specstep.ops.sampling.gpu.cuts import fill_histogram, find_cuts
from specstep.ops.sampling.gpu.entries import (
    DRAFT_ADDRESS,
    DRAFT_STRIDE,
    FINAL_DRAFTS,
    FIRST_ROW,
    GREEDY,
    NUM_DRAFTS,
    REJECTION,
    RULE,
    count_target_rows,
    entry_at,
    filters_of,
    has_flag,
    wide_field,
)
from specstep.ops.sampling.gpu.launcher import Kernel
from specstep.ops.sampling.gpu.records import (
    ADDRESS,
    KIND,
    KINDS,
    LANE_PEAKS,
    LANES,
    LOG_MIN_P,
    NEEDS_MASS,
    PEAK,
    SCALE,
    TILE,
    TILE_PEAKS,
    TOP_K,
    TOP_P,
    TOTAL,
    count_tiles,
    first_key,
    is_good,
    load_float,
    load_logits,
    new_records,
    open_row,
    record_at,
    scaled,
    store_float,
    tile_ids,
    to_keys,
    to_mass,
)
from specstep.ops.sampling.interface import Drafts, Table


@triton.jit
def _target_address(entry, step, logits_address, row_bytes, verifying):
    address = logits_address + (tl.load(entry + FIRST_ROW) + step).to(tl.int64) * row_bytes
    return tl.where((verifying == 0) | (step < count_target_rows(entry)), address, 0)


@triton.jit
def _draft_address(entry, step, element_bytes):
    first = wide_field(entry, DRAFT_ADDRESS)
    is_read = (step < tl.load(entry + NUM_DRAFTS)) & (tl.load(entry + RULE) >= REJECTION)
    offset = tl.load(entry + DRAFT_STRIDE).to(tl.int64) * step * element_bytes
    return tl.where(is_read & (first != 0), first + offset, 0)


@Kernel
def _find_peaks(
    records_ptr,  # [entries, 2 * max_len + 1, words]: the target's rows, then the draft's
    table_ptr,
    logits_address: tl.int64,
    row_bytes: tl.int64,
    target_kind: tl.int32,
    draft_kind: tl.int32,
    draft_element_bytes: tl.int32,
    vocab: tl.int32,
    max_len: tl.int32,
    verifying: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    entry = entry_at(table_ptr, tl.program_id(0) // (2 * max_len + 1))
    slot = tl.program_id(0) % (2 * max_len + 1)
    is_draft = slot > max_len
    address = tl.where(
        is_draft,
        _draft_address(entry, slot - max_len - 1, draft_element_bytes),
        _target_address(entry, slot, logits_address, row_bytes, verifying),
    )
    if address == 0:
        return

    record = record_at(records_ptr, tl.program_id(0), vocab)
    kind, ids = tl.where(is_draft, draft_kind, target_kind), tile_ids()
    logits = load_logits(address, kind, vocab, ids)
    scale, log_min_p, top_p, top_k = filters_of(
        entry, vocab, is_draft & has_flag(entry, FINAL_DRAFTS)
    )
    needs_mass = (verifying == 0) | (tl.load(entry + RULE) != GREEDY)
    if needs_mass & ((top_k > 0) | (top_p < 1)):  # Only a histogram reads the lanes.
        lanes = tl.arange(0, LANES)
        lane_peaks = to_keys(tl.max(tl.reshape(logits, (TILE // LANES, LANES)), 0), lanes)
        tl.atomic_max(record + LANE_PEAKS + lanes, lane_peaks, sem="relaxed")
    peak = first_key(logits, ids)
    tl.store(record + TILE_PEAKS + tl.program_id(1), peak)
    tl.atomic_max(record + PEAK, peak, sem="relaxed")

    if tl.program_id(1) == 0:
        tl.store(record + ADDRESS, address)
        tl.store(record + KIND, kind)
        store_float(record + SCALE, scale)
        store_float(record + LOG_MIN_P, log_min_p)
        store_float(record + TOP_P, top_p)
        tl.store(record + TOP_K, top_k)
        tl.store(record + NEEDS_MASS, needs_mass.to(tl.int64))


@Kernel
def _weigh(records_ptr, vocab: tl.int32, overlap: tl.constexpr):
    release_next(overlap)
    await_inputs(overlap)
    record = record_at(records_ptr, tl.program_id(0), vocab)
    row = open_row(record, vocab)
    top_p, top_k = load_float(record + TOP_P), tl.load(record + TOP_K)
    if is_good(row) & (tl.load(record + NEEDS_MASS) != 0):
        logits = load_logits(row.address, row.kind, vocab, tile_ids())
        mass = to_mass(tl.exp(scaled(row, logits)))
        tl.atomic_add(record + TOTAL, tl.sum(mass), sem="relaxed")
        if (top_k > 0) | (top_p < 1):
            fill_histogram(record, row, logits, mass, top_k, top_p)


def filter_rows(logits: Tensor, table: Table, drafts: Drafts | None = None) -> Tensor:
    """Filters each entry's `first_row` or, given `drafts`, all the rows that verifying them reads.

    Returns:
        The rows' records: one for each entry, or `2 * drafts.max_len + 1`.
    """
    vocab = logits.shape[1]
    max_len, draft_dtype = (drafts.max_len, drafts.dtype) if drafts else (0, logits.dtype)
    rows, tiles = table.words.shape[0] * (2 * max_len + 1), count_tiles(vocab)
    records = new_records(rows, vocab, logits.device)
    source = (logits.data_ptr(), logits.stride(0) * logits.element_size())
    types = (KINDS[logits.dtype], KINDS[draft_dtype], draft_dtype.itemsize)
    _find_peaks(
        rows, tiles, records, table.words, *source, *types, vocab, max_len, int(bool(drafts))
    )
    _weigh(rows, tiles, records, vocab)
    if table.has_cut:
        find_cuts(records, vocab)
    return records
