"""Paged attention whose results do not depend on chunks, batches or the page size.

Keys come in blocks fixed by position, and block `b` belongs to lane `b % LANES`. Each lane runs
its own online softmax, and a row's lanes are merged in order. A small pass gives every lane a
program, which fills the device at any context length with a grid that a CUDA graph can keep. A
large pass runs the lanes one after another. Both do the same arithmetic.
"""

import bisect
import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.backend import AttentionSpec, KvPages, RaggedBatch
from specstep.ops.gpu.first_use import is_interpreted
from specstep.ops.gpu.lanes import (
    NO_PEAK,
    attend_cached,
    attend_tree,
    empty_softmax,
    merge,
    normalize,
)
from specstep.ops.gpu.launching import await_inputs, launch, release_next
from specstep.ops.gpu.operands import new_rounded_copy
from specstep.ops.gpu.rotary import rotate_and_cache

# A pass gets a program a lane if it has at most `MAX_SPLIT_ROWS` rows and less than a full grid.
# The interpreter pays by the program, so it gets sizes at which small inputs take every path.
LANES, MAX_SPLIT_ROWS, _MERGED_PAIRS = (2, 8, 32) if is_interpreted() else (32, 128, 4)
_FULL_GRID = 128


@triton.jit
def _store(out_ptr, rounded_ptr, offsets, total, inside):
    tl.store(out_ptr + offsets, total, inside)
    if rounded_ptr is not None:
        tl.store(rounded_ptr + offsets, total, inside)


@triton.jit
def _attend_lane(lane, queries, lows, highs, span, pages, scale, sizes: tl.constexpr, tile, tree):
    if tree is None:
        softmax = attend_cached(lane, queries, lows, highs, span, pages, scale, sizes)
    else:
        softmax = attend_tree(lane, queries, lows, highs, span, pages, scale, sizes, tile, tree)
    return softmax


@triton.jit(
    do_not_specialize=[
        "table_stride",
        "depth",
        "num_heads",
        "group",
        "behind",
        "ahead",
        "first_key",
    ],
    do_not_specialize_on_alignment=[
        "positions_ptr",
        "forks_ptr",
        "paths_ptr",
        "row_starts_ptr",
        "table_ptr",
    ],
)
def _attention_kernel(
    queries_ptr,  # [rows, heads, head_dim]
    keys_ptr,  # [pages, kv heads, page_size, head_dim]
    values_ptr,
    side_ptr,  # [rows, 2 * kv heads, head_dim], or None without side rows
    out_ptr,  # [rows, heads, head_dim]; with `stats_ptr`, [rows, heads, lanes, head_dim]
    rounded_ptr,  # The result again in 16 bits, or None
    stats_ptr,  # [rows, heads, lanes, 2] for a program a lane, else None
    head_starts_ptr,  # [kv heads + 1], each KV head's first query head
    positions_ptr,
    forks_ptr,
    paths_ptr,  # [rows, depth]
    row_starts_ptr,
    table_ptr,
    table_stride,
    page_stride,
    depth,
    num_heads,
    group,  # The most query heads that share a KV head
    behind,
    ahead,
    first_key,
    scale,
    lanes: tl.constexpr,
    page_size: tl.constexpr,
    head_dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_pairs: tl.constexpr,
    block_keys: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    tile, kv_head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    own_lane = 0
    if stats_ptr is not None:
        tile, own_lane = tile // lanes, tile % lanes
    first_row = tl.load(row_starts_ptr + sequence)
    num_rows = tl.load(row_starts_ptr + sequence + 1) - first_row
    first_head = tl.load(head_starts_ptr + kv_head)
    end_head = tl.load(head_starts_ptr + kv_head + 1)
    if tile * block_pairs >= num_rows * group:
        return

    # A tile is a run of (row, query head) pairs that read the same KV head.
    pairs = tile * block_pairs + tl.arange(0, block_pairs)
    rows, heads = pairs // group, first_head + pairs % group
    is_pair = (rows < num_rows) & (heads < end_head)
    top_row = tile * block_pairs // group
    bottom_row = tl.minimum(((tile + 1) * block_pairs - 1) // group, num_rows - 1)
    tree_tile, tree = None, None
    if side_ptr is None:
        origin = tl.load(positions_ptr + first_row)
        positions, lowest, highest = origin + rows, origin + top_row, origin + bottom_row
        last = tl.minimum(highest + ahead, origin + num_rows - 1)
    else:
        held = first_row + tl.minimum(rows, bottom_row)
        positions, forks = tl.load(positions_ptr + held), tl.load(forks_ptr + held)
        lowest, highest = tl.min(positions), tl.max(positions)
        last = highest
        tree_tile = (held, forks, first_row + top_row, first_row + bottom_row + 1)
        side_keys_ptr, half = side_ptr + kv_head * head_dim, tl.num_programs(1) * head_dim
        tree = (
            positions_ptr,
            forks_ptr,
            paths_ptr,
            depth,
            side_keys_ptr,
            side_keys_ptr + half,
            2 * half,
        )
    if own_lane * block_keys > highest + ahead:
        return

    lows, highs = tl.maximum(positions - behind, first_key), tl.minimum(positions + ahead, last)
    span = (tl.maximum(lowest - behind, first_key), last)
    index = (first_row + rows).to(tl.int64) * num_heads + heads
    channels = tl.arange(0, block_dim)[None, :]
    inside = is_pair[:, None] & (channels < head_dim)
    queries = tl.load(queries_ptr + index[:, None] * head_dim + channels, inside, 0.0)
    head = kv_head * (page_size * head_dim)
    pages = (keys_ptr + head, values_ptr + head, table_ptr + sequence * table_stride, page_stride)
    sizes: tl.constexpr = (lanes, block_keys, page_size, head_dim)

    if stats_ptr is not None:
        peak, mass, total = _attend_lane(
            own_lane, queries, lows, highs, span, pages, scale, sizes, tree_tile, tree
        )
        index = index * lanes + own_lane
        tl.store(stats_ptr + 2 * index, peak, is_pair)
        tl.store(stats_ptr + 2 * index + 1, mass, is_pair)
    else:
        peak, mass, total = empty_softmax(block_pairs, block_dim)
        for lane in range(tl.minimum(last // block_keys + 1, lanes)):
            lane_peak, lane_mass, lane_total = _attend_lane(
                lane, queries, lows, highs, span, pages, scale, sizes, tree_tile, tree
            )
            peak, mass, total = merge(peak, mass, total, lane_peak, lane_mass, lane_total)
        total = normalize(total, mass)
    _store(out_ptr, rounded_ptr, index[:, None] * head_dim + channels, total, inside)


@triton.jit(
    do_not_specialize=["num_pairs", "num_heads", "ahead"],
    do_not_specialize_on_alignment=["positions_ptr"],
)
def _merge_kernel(
    totals_ptr,  # [rows, heads, lanes, head_dim]
    stats_ptr,  # [rows, heads, lanes, 2]
    out_ptr,  # [rows, heads, head_dim]
    rounded_ptr,
    positions_ptr,
    num_pairs,
    num_heads,
    ahead,
    lanes: tl.constexpr,
    head_dim: tl.constexpr,
    block_dim: tl.constexpr,
    block_pairs: tl.constexpr,
    block_keys: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    index = tl.program_id(0) * block_pairs + tl.arange(0, block_pairs)
    reach = tl.load(positions_ptr + index // num_heads, index < num_pairs, -1 - ahead) + ahead
    channels = tl.arange(0, block_dim)[None, :]
    inside = (index < num_pairs)[:, None] & (channels < head_dim)
    peak, mass, total = empty_softmax(block_pairs, block_dim)
    for lane in tl.static_range(lanes):
        has_keys, part = lane * block_keys <= reach, index * lanes + lane
        lane_peak = tl.load(stats_ptr + 2 * part, has_keys, NO_PEAK)
        lane_mass = tl.load(stats_ptr + 2 * part + 1, has_keys, 0.0)
        lane_total = tl.load(
            totals_ptr + part[:, None] * head_dim + channels, has_keys[:, None] & inside, 0.0
        )
        peak, mass, total = merge(peak, mass, total, lane_peak, lane_mass, lane_total)
    total = normalize(total, mass)
    _store(out_ptr, rounded_ptr, index[:, None] * head_dim + channels, total, inside)


@functools.cache
def _head_groups(kv_head_of: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """Returns each KV head's first query head, with the end of the last, and the largest group."""
    starts = [bisect.bisect_left(kv_head_of, head) for head in range(kv_head_of[-1] + 2)]
    group = max(map(kv_head_of.count, kv_head_of))
    return torch.tensor(starts, dtype=torch.int32, device=device), group


def attention(qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec) -> Tensor:
    """See `Backend.attention`. Queries and softmax weights are rounded to the cache's type."""
    spec.check_batch(batch)
    rows, heads, head_dim = len(qkv), spec.num_heads, spec.head_dim
    out = totals = qkv.new_empty((rows, heads * head_dim))
    if not rows:
        return out
    queries, side = rotate_and_cache(qkv, cache, batch, spec)
    if spec.only_caches:
        return out
    branches, (behind, ahead) = batch.branches, spec.reach
    head_starts, group = _head_groups(spec.kv_head_of, qkv.device)
    # Tiles set the order of a row's sums, so they follow only the cache's type and the head.
    block_dim = max(triton.next_power_of_2(head_dim), 16)
    is_wide = cache.keys.dtype == torch.float32 or block_dim > 128
    block_pairs, block_keys = (16, 32) if is_wide else (64, 64)
    sizes = {"lanes": LANES, "head_dim": head_dim, "block_dim": block_dim, "block_keys": block_keys}

    rounded = new_rounded_copy(out, cache.keys.dtype)
    stats, programs = None, triton.cdiv(batch.max_rows * group, block_pairs)
    if rows <= MAX_SPLIT_ROWS and programs * spec.num_kv_heads * len(batch.page_table) < _FULL_GRID:
        totals = qkv.new_empty((rows, heads, LANES, head_dim))
        stats, programs = qkv.new_empty((rows, heads, LANES, 2)), programs * LANES
    launch(
        _attention_kernel,
        (programs, spec.num_kv_heads, len(batch.page_table)),
        queries,
        cache.keys,
        cache.values,
        side,
        totals,
        rounded if stats is None else None,
        stats,
        head_starts,
        batch.positions,
        branches.forks if branches else None,
        branches.paths if branches else None,
        batch.row_starts,
        batch.page_table,
        batch.page_table.stride(0),
        cache.keys.stride(0),
        branches.paths.stride(0) if branches else 0,
        heads,
        group,
        behind,
        ahead,
        spec.first_key,
        spec.scale * math.log2(math.e),
        page_size=cache.page_size,
        block_pairs=block_pairs,
        num_stages=2,
        **sizes,
    )
    if stats is not None:
        grid = (triton.cdiv(rows * heads, _MERGED_PAIRS),)
        arguments = (totals, stats, out, rounded, batch.positions, rows * heads, heads, ahead)
        launch(_merge_kernel, grid, *arguments, block_pairs=_MERGED_PAIRS, **sizes)
    return out
