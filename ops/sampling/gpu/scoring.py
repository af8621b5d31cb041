"""Reports filtered rows: whole as probabilities, or their first tokens as log-probabilities."""

import torch
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import await_inputs, release_next
from specstep.ops.sampling.gpu.filters import filter_rows
from specstep.ops.sampling.gpu.launcher import Kernel
from specstep.ops.sampling.gpu.records import (
    NUM_AHEAD,
    TILE,
    count_tiles,
    id_of,
    is_good,
    logprobs_of,
    open_row,
    read_keys,
    record_at,
    tile_ids,
)
from specstep.ops.sampling.interface import Table, TopLogprobs


@Kernel
def _write_probs(records_ptr, probs_ptr, vocab: tl.int32, overlap: tl.constexpr):
    release_next(overlap)
    await_inputs(overlap)
    index, ids = tl.program_id(0).to(tl.int64), tile_ids()
    row = open_row(record_at(records_ptr, index, vocab), vocab)
    probs = tl.exp(logprobs_of(row, read_keys(row, ids)))
    tl.store(probs_ptr + index * vocab + ids, tl.where(is_good(row), probs, 0.0), ids < vocab)


@Kernel
def _rank_tiles(
    records_ptr,
    tokens_ptr,
    leaders_ptr,  # [entries, tiles, num_leaders] keys of each tile's first tokens
    num_leaders: tl.int32,
    vocab: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    index = tl.program_id(0).to(tl.int64)
    record = record_at(records_ptr, index, vocab)
    row = open_row(record, vocab)
    token = tl.minimum(tl.maximum(tl.load(tokens_ptr + index), 0), vocab - 1).to(tl.int32)
    keys = read_keys(row, tile_ids())
    tl.atomic_add(
        record + NUM_AHEAD, tl.sum((keys > read_keys(row, token)).to(tl.int64)), sem="relaxed"
    )
    leaders_ptr += (index * tl.num_programs(1) + tl.program_id(1)) * num_leaders
    for place in range(num_leaders):
        leader = tl.max(keys)
        tl.store(leaders_ptr + place, leader)
        keys = tl.where(keys == leader, 0, keys)


@Kernel
def _write_logprobs(
    records_ptr,
    tokens_ptr,
    top_ptr,  # [entries, n] keys, in order
    token_ids_ptr,  # [entries, 1 + n]
    logprobs_ptr,  # [entries, 1 + n]
    ranks_ptr,  # [entries]
    n: tl.int32,
    vocab: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    index, columns = tl.program_id(0).to(tl.int64), tile_ids()
    record = record_at(records_ptr, index, vocab)
    row, token = open_row(record, vocab), tl.load(tokens_ptr + index)
    is_valid = is_good(row) & (token >= 0) & (token < vocab)
    top = tl.load(top_ptr + index * n + columns - 1, (columns > 0) & (columns <= n), 0)
    keys = tl.where(columns == 0, read_keys(row, tl.where(is_valid, token, 0).to(tl.int32)), top)
    tl.store(token_ids_ptr + index * (1 + n) + columns, id_of(keys), columns <= n)
    tl.store(logprobs_ptr + index * (1 + n) + columns, logprobs_of(row, keys), columns <= n)
    tl.store(ranks_ptr + index, tl.where(is_valid, tl.load(record + NUM_AHEAD) + 1, 0))


def probs(logits: Tensor, table: Table) -> Tensor:
    """See `SamplingKernels.probs`."""
    entries, vocab = table.words.shape[0], logits.shape[1]
    output = logits.new_empty((entries, vocab), dtype=torch.float32)
    _write_probs(entries, count_tiles(vocab), filter_rows(logits, table), output, vocab)
    return output


def logprobs(logits: Tensor, table: Table, tokens: Tensor, n: int) -> TopLogprobs:
    """See `SamplingKernels.logprobs`."""
    records = filter_rows(logits, table)
    entries, vocab = records.shape[0], logits.shape[1]
    tiles, num_leaders = count_tiles(vocab), min(n, TILE.value)
    leaders = records.new_empty((entries, tiles * num_leaders))
    _rank_tiles(entries, tiles, records, tokens, leaders, num_leaders, vocab)
    top = leaders.topk(n).values
    result = TopLogprobs(
        records.new_empty((entries, 1 + n), dtype=torch.int32),
        records.new_empty((entries, 1 + n), dtype=torch.float32),
        records.new_empty(entries, dtype=torch.int32),
    )
    _write_logprobs(entries, count_tiles(1 + n), records, tokens, top, *result, n, vocab)
    return result
