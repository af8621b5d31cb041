"""Finds where top-k and top-p cut a row: roughly by a histogram, then exactly by bisection.

The *window* is the run of bins that must hold the cut. Its tokens, usually a handful, are gathered
into a list for one program to search. If they are too many for the list, as in a huge tie, that
program searches the row itself. The bins decide only the speed, never the result.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import await_inputs, release_next
from specstep.ops.sampling.gpu.launcher import Kernel
from specstep.ops.sampling.gpu.records import (
    BIN_COUNTS,
    BIN_MASSES,
    BIN_SCALE,
    BINS,
    COUNT_BEFORE,
    CUT,
    FIRST_BIN,
    FLOOR,
    LANE_PEAKS,
    LANES,
    LAST_BIN,
    MASS_BEFORE,
    MAX_KEY,
    NUM_GATHERED,
    PEAK,
    TILE_PEAKS,
    TILES_GATHERED,
    TILES_WEIGHED,
    TOP_K,
    TOP_P,
    TOTAL,
    count_tiles,
    is_last_tile,
    load_float,
    load_logits,
    logit_of,
    open_row,
    record_at,
    scaled,
    store_float,
    tile_ids,
    to_keys,
    to_mass,
)

# The bins span at most this much below the largest logit; the last takes all that is lower.
_MAX_SPAN = tl.constexpr(32.0)
_SWEEP = tl.constexpr(512)
_VOCAB_PER_LIST_SLOT = 16


class _Window(NamedTuple):
    floor: Any
    bin_scale: Any
    first_bin: Any
    last_bin: Any


@triton.jit
def _floor(record, row, top_k, top_p):
    """Returns a logit that no kept token is under, to spare the tail its atomic additions."""
    lane_peaks = logit_of(tl.load(record + LANE_PEAKS + tl.arange(0, LANES)))
    if top_k > 0:
        floor = tl.where(top_k <= LANES, tl.min(lane_peaks), -float("inf"))
    else:
        # A whole vocabulary of such tokens would weigh half of what top-p drops, at most.
        least_total = tl.sum(tl.exp(scaled(row, lane_peaks)))
        floor = row.peak + tl.log(0.5 * (1 - top_p) * least_total / row.vocab) / row.scale
    return floor


@triton.jit
def _bins_of(row, logits, floor, bin_scale):
    """Returns bins that rise as the logits fall, and `BINS` for tokens that cannot be kept."""
    bins = tl.minimum((row.peak - logits) * bin_scale, BINS - 1.0).to(tl.int32)
    passes_min_p = (logits - row.peak) * row.scale >= row.log_min_p
    return tl.where((logits >= floor) & (logits > -float("inf")) & passes_min_p, bins, BINS)


@triton.jit
def _mass_goal(top_p, total):
    """Returns the mass that top-p's prefix must reach."""
    return tl.maximum(tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _bin_reaching(amounts, goal):
    return tl.sum((tl.cumsum(amounts, 0) < goal).to(tl.int32))


@triton.jit
def _choose_window(record, top_k, top_p):
    bins = tl.arange(0, BINS)
    masses = tl.load(record + BIN_MASSES + bins)
    if top_k > 0:
        counts = tl.load(record + BIN_COUNTS + bins)
        last = _bin_reaching(counts, tl.minimum(top_k, tl.sum(counts)))
        # Top-p is a share of what top-k keeps, which is at least the bins before `last`.
        goal = _mass_goal(top_p, tl.sum(tl.where(bins < last, masses, 0)))
        first = tl.where(top_p < 1, _bin_reaching(masses, goal), last)
        tl.store(record + COUNT_BEFORE, tl.sum(tl.where(bins < first, counts, 0)))
    else:
        last = _bin_reaching(masses, _mass_goal(top_p, tl.load(record + TOTAL)))
        first = last
    tl.store(record + MASS_BEFORE, tl.sum(tl.where(bins < first, masses, 0)))
    tl.store(record + FIRST_BIN, first)
    tl.store(record + LAST_BIN, last)


@triton.jit
def fill_histogram(record, row, logits, mass, top_k, top_p):
    """Adds a tile to its row's histogram. The last tile then chooses the window."""
    floor = _floor(record, row, top_k, top_p)
    bin_scale = 1 / tl.minimum(tl.maximum(row.peak - floor, 1e-6), _MAX_SPAN) * BINS
    bins = _bins_of(row, logits, floor, bin_scale)
    tl.atomic_add(record + BIN_MASSES + bins, mass, bins < BINS, sem="relaxed")
    if top_k > 0:
        tl.atomic_add(record + BIN_COUNTS + bins, 1, bins < BINS, sem="relaxed")
    if is_last_tile(record + TILES_WEIGHED):
        store_float(record + FLOOR, floor)
        store_float(record + BIN_SCALE, bin_scale)
        _choose_window(record, top_k, top_p)


@triton.jit
def _window_keys(row, window, ids):
    """Reads the keys of tokens inside the window, and 0 for the others."""
    logits = load_logits(row.address, row.kind, row.vocab, ids)
    bins = _bins_of(row, logits, window.floor, window.bin_scale)
    return tl.where((bins >= window.first_bin) & (bins <= window.last_bin), to_keys(logits, ids), 0)


@triton.jit
def _sweep(row, window, list_ptr, length, is_listed, pivot):
    """Splits the window at a positive key.

    Returns:
        The count, the mass and the lowest key from `pivot` up, and the highest key under it.
    """
    counts = tl.zeros((_SWEEP,), tl.int32)
    masses, under = tl.zeros((_SWEEP,), tl.int64), tl.zeros((_SWEEP,), tl.int64)
    over = tl.full((_SWEEP,), MAX_KEY, tl.int64)
    for start in range(0, length, _SWEEP):
        index = start + tl.arange(0, _SWEEP)
        if is_listed:
            keys = tl.load(list_ptr + index, index < length, 0)
        else:
            keys = _window_keys(row, window, index)
        is_over = keys >= pivot
        counts += is_over.to(tl.int32)
        masses += to_mass(tl.where(is_over, tl.exp(scaled(row, logit_of(keys))), 0.0))
        over = tl.minimum(over, tl.where(is_over, keys, MAX_KEY))
        under = tl.maximum(under, tl.where(is_over, 0, keys))
    return tl.sum(counts), tl.sum(masses), tl.min(over), tl.max(under)


@triton.jit
def _bisect(row, window, list_ptr, length, is_listed, high, goal, by_count: tl.constexpr):
    """Finds the window's first token at which the count or the mass reaches `goal`.

    Each step moves a bound onto a real key, so the steps are about log2 of the window's tokens.

    Returns:
        Its key, and the window's mass up to and including it.
    """
    low, kept_mass = tl.zeros_like(high), tl.zeros_like(high)
    while low < high:
        pivot = high - ((high - low) >> 1)
        count, mass, over, under = _sweep(row, window, list_ptr, length, is_listed, pivot)
        reached = (count if by_count else mass) >= goal
        low, high = tl.where(reached, over, low), tl.where(reached, high, under)
        kept_mass = tl.where(reached, mass, kept_mass)
    return low, kept_mass


@triton.jit
def _settle_cut(record, row, window, list_ptr, capacity):
    num_gathered = tl.load(record + NUM_GATHERED).to(tl.int32)
    is_listed = num_gathered <= capacity
    length = tl.where(is_listed, num_gathered, row.vocab)
    top_p, top_k = load_float(record + TOP_P), tl.load(record + TOP_K)
    peak, mass_before = tl.load(record + PEAK), tl.load(record + MASS_BEFORE)
    cut, total = row.cut, row.total
    if top_k > 0:
        goal = tl.minimum(top_k - tl.load(record + COUNT_BEFORE), num_gathered)
        cut, mass = _bisect(row, window, list_ptr, length, is_listed, peak, goal, True)
        total = mass_before + mass
    if top_p < 1:
        goal = _mass_goal(top_p, total) - mass_before
        cut, mass = _bisect(row, window, list_ptr, length, is_listed, peak, goal, False)
        total = mass_before + mass
    tl.store(record + CUT, cut)
    tl.store(record + TOTAL, total)


@Kernel
def _find_cut(
    records_ptr,
    lists_ptr,  # [rows, capacity] keys, in no order
    capacity: tl.int32,
    vocab: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    record = record_at(records_ptr, tl.program_id(0), vocab)
    row = open_row(record, vocab)
    window = _Window(
        load_float(record + FLOOR),
        load_float(record + BIN_SCALE),
        tl.load(record + FIRST_BIN).to(tl.int32),
        tl.load(record + LAST_BIN).to(tl.int32),
    )
    tile_peak = logit_of(tl.load(record + TILE_PEAKS + tl.program_id(1)))
    if window.bin_scale == 0:  # The row has no histogram, because it has no cut.
        return

    list_ptr = lists_ptr + tl.program_id(0).to(tl.int64) * capacity
    if _bins_of(row, tile_peak, window.floor, window.bin_scale) <= window.last_bin:
        keys = _window_keys(row, window, tile_ids())
        inside = (keys != 0).to(tl.int32)
        count = tl.sum(inside)
        if count > 0:
            first = tl.atomic_add(record + NUM_GATHERED, count.to(tl.int64), sem="relaxed")
            slots = first.to(tl.int32) + tl.cumsum(inside, 0) - 1
            tl.store(list_ptr + slots, keys, (keys != 0) & (slots < capacity))
    if is_last_tile(record + TILES_GATHERED):
        _settle_cut(record, row, window, list_ptr, capacity)


def find_cuts(records: Tensor, vocab: int) -> None:
    """Sets `CUT` and `TOTAL` in the records whose histograms are filled."""
    rows, capacity = records.shape[0], vocab // _VOCAB_PER_LIST_SLOT + 1
    lists = records.new_empty((rows, capacity))
    _find_cut(rows, count_tiles(vocab), records, lists, capacity, vocab)
