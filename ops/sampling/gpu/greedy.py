"""Verifies a table whose entries are all greedy, in two launches that read each logit once.

Such a table needs only each row's first token, so it has no records to clear and no atomics. The
results are those that `verifying.py` gives the same entries among others.
"""

import torch
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import await_inputs, release_next
from specstep.ops.sampling.gpu.entries import (
    FIRST_DRAFT,
    FIRST_ROW,
    NO_TOKEN,
    NOT_FINITE,
    NUM_DRAFTS,
    OK,
    PLACEHOLDER,
    count_target_rows,
    entry_at,
)
from specstep.ops.sampling.gpu.launcher import Kernel
from specstep.ops.sampling.gpu.records import (
    FLOAT32,
    KINDS,
    TILE,
    count_tiles,
    first_key,
    id_of,
    load_logits,
    logit_of,
    tile_ids,
)
from specstep.ops.sampling.interface import Drafts, Table

_STEPS_AT_ONCE, _TILES_AT_ONCE = tl.constexpr(8), tl.constexpr(64)


@Kernel
def _find_leaders(
    leaders_ptr,  # [entries, max_len + 1, tiles]: the key of each tile's first token
    table_ptr,
    logits_address: tl.int64,
    row_bytes: tl.int64,
    kind: tl.int32,
    vocab: tl.int32,
    max_len: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    entry = entry_at(table_ptr, tl.program_id(0) // (max_len + 1))
    step = tl.program_id(0) % (max_len + 1)
    address = logits_address + (tl.load(entry + FIRST_ROW) + step).to(tl.int64) * row_bytes
    if step >= count_target_rows(entry):
        return

    is_whole = (tl.program_id(1) + 1) * TILE <= vocab
    if is_whole & (kind == FLOAT32) & (address % 16 == 0):  # Then a load takes four logits.
        row_ptr = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16)
        leader = first_key(tl.load(row_ptr + tile_ids()), tile_ids())
    else:
        leader = first_key(load_logits(address, kind, vocab, tile_ids()), tile_ids())
    row = tl.program_id(0).to(tl.int64)
    tl.store(leaders_ptr + row * tl.num_programs(1) + tl.program_id(1), leader)


@Kernel
def _match_drafts(
    leaders_ptr,
    table_ptr,
    tokens_ptr,
    output_ptr,  # [entries, 3 + max_len] int32
    num_tiles: tl.int32,
    max_len: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    index = tl.program_id(0).to(tl.int64)
    entry = entry_at(table_ptr, index)
    num_rows, num_drafts = count_target_rows(entry), tl.load(entry + NUM_DRAFTS)
    drafts_ptr = tokens_ptr + tl.load(entry + FIRST_DRAFT)
    leaders_ptr += index * (max_len + 1) * num_tiles
    output_ptr += index * (3 + max_len)

    kept, status = num_drafts, tl.zeros((), tl.int32) + OK
    for start in range(0, max_len + 1, _STEPS_AT_ONCE):
        steps = start + tl.arange(0, _STEPS_AT_ONCE)
        drafts = tl.load(drafts_ptr + steps, steps < num_drafts, PLACEHOLDER)
        peaks = tl.zeros((_STEPS_AT_ONCE,), tl.int64)
        for first in range(0, num_tiles, _TILES_AT_ONCE):
            tiles = first + tl.arange(0, _TILES_AT_ONCE)[None, :]
            is_written = (steps < num_rows)[:, None] & (tiles < num_tiles)
            leaders = tl.load(leaders_ptr + steps[:, None] * num_tiles + tiles, is_written, 0)
            peaks = tl.maximum(peaks, tl.max(leaders, 1))
        is_good = tl.abs(logit_of(peaks)) < float("inf")
        choices = tl.where(is_good, id_of(peaks), PLACEHOLDER)
        kept = tl.minimum(kept, tl.min(tl.where(is_good & (drafts == choices), kept, steps)))
        tokens = tl.where(steps <= kept, choices, PLACEHOLDER)
        tl.store(output_ptr + 2 + steps, tokens, steps <= max_len)

        is_empty = (steps == kept) & (logit_of(peaks) == -float("inf"))
        status = tl.where((status == OK) & (tl.max(is_empty.to(tl.int32)) > 0), NO_TOKEN, status)
        num_bad = tl.sum((logit_of(peaks) == float("inf")).to(tl.int32))
        status = tl.where(num_bad > 0, NOT_FINITE, status)
    tl.store(output_ptr, status)
    tl.store(output_ptr + 1, kept)


def verify_greedy(logits: Tensor, table: Table, drafts: Drafts) -> Tensor:
    """Does `SamplingKernels.verify` for a table with `is_greedy`."""
    entries, vocab, max_len = table.words.shape[0], logits.shape[1], drafts.max_len
    rows, tiles = entries * (max_len + 1), count_tiles(vocab)
    leaders = logits.new_empty((rows, tiles), dtype=torch.int64)
    output = logits.new_empty((entries, 3 + max_len), dtype=torch.int32)
    source = (logits.data_ptr(), logits.stride(0) * logits.element_size(), KINDS[logits.dtype])
    _find_leaders(rows, tiles, leaders, table.words, *source, vocab, max_len)
    _match_drafts(entries, 1, leaders, table.words, drafts.tokens, output, tiles, max_len)
    return output
