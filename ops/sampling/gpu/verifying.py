"""Verifies drafts by every rule, in three launches after the filters.

1. Walk each entry's drafts, and give a positive `WEIGHT` to each row at which it could stop.
2. For all those rows at once, draw the token that would follow, and add up the residual.
3. Choose the row, and write the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import await_inputs, release_next
from specstep.ops.sampling.gpu.entries import (
    BLOCK,
    COUPLED,
    FIRST_DRAFT,
    GREEDY,
    NO_TOKEN,
    NOT_FINITE,
    NUM_DRAFTS,
    OK,
    PLACEHOLDER,
    REJECTION,
    RULE,
    entry_at,
)
from specstep.ops.sampling.gpu.filters import filter_rows
from specstep.ops.sampling.gpu.greedy import verify_greedy
from specstep.ops.sampling.gpu.launcher import Kernel, scalar_kernel
from specstep.ops.sampling.gpu.noise import (
    COUPLED_NOISE,
    REDRAW_NOISE,
    accept_uniform,
    tile_gumbels,
)
from specstep.ops.sampling.gpu.records import (
    ADDRESS,
    BEST,
    BEST_RESIDUAL,
    NUM_USABLE,
    PEAK,
    RESIDUAL,
    UNIFORM,
    WEIGHT,
    count_tiles,
    from_mass,
    id_of,
    is_good,
    load_float,
    logit_of,
    logprobs_of,
    open_row,
    read_keys,
    record_at,
    store_float,
    tile_has_survivors,
    tile_ids,
    to_keys,
    to_mass,
)
from specstep.ops.sampling.interface import Drafts, Table


@triton.jit
def _open_entry(records_ptr, table_ptr, tokens_ptr, index, vocab, max_len):
    """Points to an entry, to the record of its first target row, and to its first draft."""
    entry = entry_at(table_ptr, index)
    first = record_at(records_ptr, index * (2 * max_len + 1), vocab)
    return entry, first, tokens_ptr + tl.load(entry + FIRST_DRAFT)


@triton.jit
def _draft_probs(draft, token, ids):
    """Returns `q` at `ids`. A draft that has no row was not drawn."""
    if draft.address != 0:
        q = tl.exp(logprobs_of(draft, read_keys(draft, ids)))
    else:
        q = (ids == token).to(tl.float32)
    return q


@triton.jit
def _next_weight(rule, weight, p, q, uniform):
    """Returns block verification's next `w`; for rejection, 1 until a draft fails and then 0."""
    by_block = tl.minimum(tl.div_rn(weight * p, q), 1.0)
    by_rejection = tl.where(uniform * q < p, weight, 0.0)
    return tl.where(q > 0, tl.where(rule == BLOCK, by_block, by_rejection), 0.0)


@scalar_kernel
def _walk_drafts(
    records_ptr,
    table_ptr,
    tokens_ptr,
    key_ptr,
    vocab: tl.int32,
    max_len: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    entry, first, drafts_ptr = _open_entry(
        records_ptr, table_ptr, tokens_ptr, tl.program_id(0), vocab, max_len
    )
    rule, num_usable = tl.load(entry + RULE), tl.load(entry + NUM_DRAFTS)
    step, weight = tl.zeros((), tl.int32), tl.where(rule == GREEDY, 0.0, 1.0)
    while step < num_usable:
        record, token = record_at(first, step, vocab), tl.load(drafts_ptr + step)
        target = open_row(record, vocab)
        draft = open_row(record_at(first, max_len + 1 + step, vocab), vocab)
        has_rows = is_good(target) & ((draft.address == 0) | is_good(draft))
        if has_rows & (token >= 0) & (token < vocab):
            own_weight = weight
            if (rule >= REJECTION) & (weight > 0):
                x, uniform = token.to(tl.int32), accept_uniform(entry, key_ptr, step)
                p = tl.exp(logprobs_of(target, read_keys(target, x)))
                weight = _next_weight(rule, weight, p, _draft_probs(draft, token, x), uniform)
                own_weight = tl.where((rule == REJECTION) & (weight > 0), 0.0, own_weight)
                store_float(record_at(first, step + 1, vocab) + UNIFORM, uniform)
            store_float(record + WEIGHT, own_weight)
            step += 1
        else:
            num_usable = step
    store_float(record_at(first, step, vocab) + WEIGHT, weight)
    tl.store(first + NUM_USABLE, num_usable)


@Kernel
def _draw_endings(
    records_ptr,
    table_ptr,
    tokens_ptr,
    key_ptr,
    vocab: tl.int32,
    max_len: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    index, step = tl.program_id(0) // (max_len + 1), tl.program_id(0) % (max_len + 1)
    entry, first, drafts_ptr = _open_entry(
        records_ptr, table_ptr, tokens_ptr, index, vocab, max_len
    )
    record = record_at(first, step, vocab)
    target, weight = open_row(record, vocab), load_float(record + WEIGHT)
    is_coupled, num_usable = tl.load(entry + RULE) == COUPLED, tl.load(first + NUM_USABLE)
    if (weight > 0) & is_good(target) & tile_has_survivors(record, target):
        ids = tile_ids()
        logprobs = logprobs_of(target, read_keys(target, ids))
        purpose = tl.where(is_coupled, COUPLED_NOISE, REDRAW_NOISE)
        noise = tile_gumbels(entry, key_ptr, purpose, tl.where(is_coupled, step, 0), drafts_ptr, 1)
        tl.atomic_max(record + BEST, tl.max(to_keys(logprobs + noise, ids)), sem="relaxed")
        if (step < num_usable) & ~is_coupled:
            draft = open_row(record_at(first, max_len + 1 + step, vocab), vocab)
            q = _draft_probs(draft, tl.load(drafts_ptr + step), ids)
            residual = tl.maximum(weight * tl.exp(logprobs) - q, 0.0)
            keys = tl.where(residual > 0, to_keys(tl.log(residual) + noise, ids), 0)
            tl.atomic_max(record + BEST_RESIDUAL, tl.max(keys), sem="relaxed")
            tl.atomic_add(record + RESIDUAL, tl.sum(to_mass(residual)), sem="relaxed")


@triton.jit
def _ending(record, rule):
    """Returns the token that follows if verification stops at this good row."""
    from_residual = tl.load(record + BEST_RESIDUAL)
    drawn = tl.where(from_residual != 0, from_residual, tl.load(record + BEST))
    return id_of(tl.where(rule == GREEDY, tl.load(record + PEAK), drawn))


@triton.jit
def _count_kept(first, drafts_ptr, rule, vocab):
    num_usable = tl.load(first + NUM_USABLE).to(tl.int32)
    kept, step = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    while step < num_usable:
        matches = tl.load(drafts_ptr + step) == _ending(record_at(first, step, vocab), rule)
        by_match = matches & (kept == step)
        step += 1
        record = record_at(first, step, vocab)
        weight, residual = load_float(record + WEIGHT), from_mass(tl.load(record + RESIDUAL))
        inner = tl.where(residual > 0, tl.div_rn(residual, residual + (1 - weight)), 0.0)
        threshold = tl.where(step == num_usable, weight, inner)
        by_ratio = tl.where(rule == BLOCK, load_float(record + UNIFORM) < threshold, weight > 0)
        kept = tl.where(tl.where(rule >= REJECTION, by_ratio, by_match), step, kept)
    return kept


@scalar_kernel
def _conclude(
    records_ptr,
    table_ptr,
    tokens_ptr,
    output_ptr,  # [entries, 3 + max_len] int32
    vocab: tl.int32,
    max_len: tl.int32,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    index = tl.program_id(0)
    entry, first, drafts_ptr = _open_entry(
        records_ptr, table_ptr, tokens_ptr, index, vocab, max_len
    )
    rule = tl.load(entry + RULE)
    kept = _count_kept(first, drafts_ptr, rule, vocab)
    record = record_at(first, kept, vocab)
    has_last = is_good(open_row(record, vocab))
    last = tl.where(has_last, _ending(record, rule), PLACEHOLDER)
    status = tl.where(has_last | (tl.load(record + ADDRESS) == 0), OK, NO_TOKEN)

    output_ptr += index * (3 + max_len)
    for start in range(0, max_len + 1, 32):
        steps = start + tl.arange(0, 32)
        peaks = tl.load(record_at(first, steps, vocab) + PEAK, steps <= max_len, 0)
        num_bad = tl.sum((logit_of(peaks) == float("inf")).to(tl.int32))
        status = tl.where(num_bad > 0, NOT_FINITE, status)
        tokens = tl.load(drafts_ptr + steps, steps < kept, PLACEHOLDER).to(tl.int32)
        tl.store(output_ptr + 2 + steps, tl.where(steps == kept, last, tokens), steps <= max_len)
    tl.store(output_ptr, status)
    tl.store(output_ptr + 1, kept)


def verify(logits: Tensor, table: Table, key: Tensor, drafts: Drafts) -> Tensor:
    """See `SamplingKernels.verify`."""
    if table.is_greedy:
        return verify_greedy(logits, table, drafts)
    entries, vocab, max_len = table.words.shape[0], logits.shape[1], drafts.max_len
    batch = (filter_rows(logits, table, drafts), table.words, drafts.tokens)
    output = logits.new_empty((entries, 3 + max_len), dtype=torch.int32)
    _walk_drafts(entries, 1, *batch, key, vocab, max_len)
    _draw_endings(entries * (max_len + 1), count_tiles(vocab), *batch, key, vocab, max_len)
    _conclude(entries, 1, *batch, output, vocab, max_len)
    return output
