"""What the kernels know of a row of logits, and how they pass it on.

A row is split into tiles, one for each program. They meet in the row's *record*, int64 words that
start as zeros, through integer sums and maxima alone: no order of arrival changes those.

A token's *key* is a positive int64 that holds its logit and its id, and falls along the order of
`interface.py`. So a cut is one key, ties included, and an argmax is a maximum. Its *mass* is
`exp(z)` in fixed point.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

TILE = tl.constexpr(2048)
LANES = tl.constexpr(128)
BINS = tl.constexpr(1024)
UNIT_MASS = tl.constexpr(2.0**40)
MAX_KEY = tl.constexpr(2**63 - 1)
_MAX_ID = tl.constexpr(2**31 - 1)

# A row's type is a run-time value, because a draft's need not be its target's.
KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
FLOAT32, _FLOAT16 = tl.constexpr(KINDS[torch.float32]), tl.constexpr(KINDS[torch.float16])

# The row itself. An absent one has address 0.
ADDRESS, KIND, SCALE, LOG_MIN_P, TOP_P, TOP_K, NEEDS_MASS = map(tl.constexpr, range(7))
# The keys of its first token and of the last that top-k and top-p keep, and the mass that is kept.
PEAK, CUT, TOTAL = map(tl.constexpr, range(7, 10))
# The bins that hold the cut, and what comes before them.
FLOOR, BIN_SCALE, FIRST_BIN, LAST_BIN, COUNT_BEFORE, MASS_BEFORE = map(tl.constexpr, range(10, 16))
# Counters of tokens and of finished tiles.
NUM_GATHERED, NUM_AHEAD, TILES_WEIGHED, TILES_GATHERED, TILES_DRAWN = map(
    tl.constexpr, range(16, 21)
)
# Draws, as keys of noisy scores, and the state of verification at this row.
BEST, BEST_RESIDUAL, RESIDUAL, WEIGHT, UNIFORM, NUM_USABLE = map(tl.constexpr, range(21, 27))
# Arrays. A lane is the tokens whose ids are equal modulo `LANES`.
LANE_PEAKS = tl.constexpr(32)
BIN_MASSES = tl.constexpr(LANE_PEAKS.value + LANES.value)
BIN_COUNTS = tl.constexpr(BIN_MASSES.value + BINS.value)
TILE_PEAKS = tl.constexpr(BIN_COUNTS.value + BINS.value)


class Row(NamedTuple):
    """A record's fields as a kernel found them. `peak` is the largest logit."""

    address: Any
    kind: Any
    vocab: Any
    scale: Any
    log_min_p: Any
    peak: Any
    cut: Any
    total: Any


def count_tiles(vocab: int) -> int:
    """Returns the number of programs that share a row."""
    return -(-vocab // TILE.value)


def new_records(rows: int, vocab: int, device: torch.device) -> torch.Tensor:
    """Makes `[rows, words]` blank records."""
    words = TILE_PEAKS.value + count_tiles(vocab)
    return torch.zeros((rows, words), dtype=torch.int64, device=device)


@triton.jit
def record_at(records_ptr, index, vocab):
    """Points to a record."""
    return records_ptr + index.to(tl.int64) * ((vocab + (TILE - 1)) // TILE + TILE_PEAKS)


@triton.jit
def load_float(word_ptr):
    """Reads a float32 field."""
    return tl.load(word_ptr.to(tl.pointer_type(tl.float32)))


@triton.jit
def store_float(word_ptr, value):
    """Writes a float32 field."""
    tl.store(word_ptr.to(tl.pointer_type(tl.float32)), value)


@triton.jit
def is_last_tile(counter_ptr):
    """Counts this tile as done. True for the last of its row, which sees all the others' writes."""
    tl.debug_barrier()
    return tl.atomic_add(counter_ptr, 1, sem="acq_rel") == tl.num_programs(1) - 1


@triton.jit
def tile_ids():
    """Returns this program's token ids. The last tile's may pass the vocabulary's end."""
    return tl.program_id(1) * TILE + tl.arange(0, TILE)


@triton.jit
def to_keys(logits, ids):
    """Packs float32 values, none of them NaN, with their ids."""
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((ordered.to(tl.int64) + 0x80000000) << 31) | (ids ^ _MAX_ID).to(tl.int64)


@triton.jit
def logit_of(keys):
    """Unpacks the values. Key 0 gives NaN."""
    ordered = ((keys >> 31) - 0x80000000).to(tl.int32)
    return (ordered ^ ((ordered >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def id_of(keys):
    """Unpacks the ids."""
    return (keys & _MAX_ID).to(tl.int32) ^ _MAX_ID


@triton.jit
def load_logits(address, kind, vocab, ids):
    """Reads logits as float32, with -inf past the vocabulary's end."""
    inside = ids < vocab
    if kind == FLOAT32:
        logits = tl.load(address.to(tl.pointer_type(tl.float32)) + ids, inside, 0.0)
    elif kind == _FLOAT16:
        logits = tl.load(address.to(tl.pointer_type(tl.float16)) + ids, inside, 0.0).to(tl.float32)
    else:
        bits = tl.load(address.to(tl.pointer_type(tl.int16)) + ids, inside, 0)
        logits = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return tl.where(inside, logits, -float("inf"))


@triton.jit
def first_key(logits, ids):
    """Returns the highest of some tokens' keys, with NaN as bad as +inf.

    It compares floats, since making a key for every token would take longer than reading them.
    """
    logits = tl.where(logits == logits, logits, float("inf"))
    peak = tl.max(logits)
    return to_keys(peak, tl.min(tl.where(logits == peak, ids, _MAX_ID)))


@triton.jit
def open_row(record, vocab):
    """Reads a `Row`."""
    return Row(
        tl.load(record + ADDRESS),
        tl.load(record + KIND),
        vocab,
        load_float(record + SCALE),
        load_float(record + LOG_MIN_P),
        logit_of(tl.load(record + PEAK)),
        tl.load(record + CUT),
        tl.load(record + TOTAL),
    )


@triton.jit
def is_good(row):
    """Says whether the row is present and not bad."""
    return tl.abs(row.peak) < float("inf")


@triton.jit
def read_keys(row, ids):
    """Reads the keys of a good row's tokens."""
    return to_keys(load_logits(row.address, row.kind, row.vocab, ids), ids)


@triton.jit
def scaled(row, logits):
    """Returns `z`, or -inf for the tokens that `min_p` drops."""
    z = (logits - row.peak) * row.scale
    return tl.where(z >= row.log_min_p, z, -float("inf"))


@triton.jit
def to_mass(values):
    """Turns values from 0 to 1 into fixed point."""
    return (values * UNIT_MASS).to(tl.int64)


@triton.jit
def from_mass(mass):
    """Turns fixed point into float32."""
    return mass.to(tl.float32) * (1 / UNIT_MASS)


@triton.jit
def logprobs_of(row, keys):
    """Returns tokens' log-probabilities, once the row is filtered."""
    z = scaled(row, logit_of(keys))
    return tl.where(keys >= row.cut, z - tl.log(from_mass(row.total)), -float("inf"))


@triton.jit
def tile_has_survivors(record, row):
    """Says whether the filters keep any token of this program's tile of a good row."""
    return logprobs_of(row, tl.load(record + TILE_PEAKS + tl.program_id(1))) > -float("inf")
