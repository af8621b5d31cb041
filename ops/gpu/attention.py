"""Paged causal attention whose results do not depend on chunks, batches or the page size.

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
from specstep.ops.gpu.launching import await_inputs, dot, launch, release_next
from specstep.ops.gpu.rotary import rotate_and_cache

# A pass gets a program a lane if it has at most `MAX_SPLIT_ROWS` rows and less than a full grid.
# The interpreter pays by the program, so it gets sizes at which small inputs take every path.
LANES, MAX_SPLIT_ROWS, _MERGED_PAIRS = (2, 8, 32) if is_interpreted() else (32, 128, 4)
_FULL_GRID = 128
_NO_WINDOW = 2**30
# The peak of a lane without keys. It is finite, so that merging two such lanes gives no NaN.
_NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def _merge(peak, mass, total, lane_peak, lane_mass, lane_total):
    """Adds a lane's softmax to the lanes' before it. An empty lane changes no bit."""
    new_peak = tl.maximum(peak, lane_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(lane_peak - new_peak)
    return new_peak, mass * old + lane_mass * new, total * old[:, None] + lane_total * new[:, None]


@triton.jit
def _empty_softmax(count: tl.constexpr, block_dim: tl.constexpr):
    """Returns the highest score, the sum of weights and the weighted values of no keys."""
    peak = tl.full((count,), _NO_PEAK, tl.float32)
    return peak, tl.zeros((count,), tl.float32), tl.zeros((count, block_dim), tl.float32)


@triton.jit
def _normalize(total, mass):
    """Divides weighted values by the sum of their weights, which only padding has as 0."""
    return total * (1 / tl.where(mass == 0, 1.0, mass))[:, None]


@triton.jit
def _attend_lane(lane, queries, positions, span, pages, scale, window, sizes: tl.constexpr):
    """Runs the softmax of `[pairs, block_dim]` queries over one lane's keys within `span`."""
    first, last = span
    keys_ptr, values_ptr, table_ptr, page_stride = pages
    lanes: tl.constexpr = sizes[0]
    block_keys: tl.constexpr = sizes[1]
    page_size: tl.constexpr = sizes[2]
    head_dim: tl.constexpr = sizes[3]
    channels = tl.arange(0, queries.shape[1])[None, :]
    peak, mass, total = _empty_softmax(queries.shape[0], queries.shape[1])
    first_block = lane + (first // block_keys + lanes - 1 - lane) // lanes * lanes
    for start in range(first_block * block_keys, last + 1, lanes * block_keys):
        seen = start + tl.arange(0, block_keys)
        # Other slots may hold NaN, which a weight of zero would not remove.
        is_written = (seen >= first) & (seen <= last)
        page = tl.load(table_ptr + seen // page_size, is_written, 0).to(tl.int64)
        slots = (page * page_stride + seen % page_size * head_dim)[:, None] + channels
        readable = is_written[:, None] & (channels < head_dim)
        keys = tl.load(keys_ptr + slots, readable, 0.0)
        values = tl.load(values_ptr + slots, readable, 0.0)

        age = positions[:, None] - seen[None, :]
        scores = dot(queries, tl.trans(keys), tl.zeros(age.shape, tl.float32)) * scale
        scores = tl.where((age >= 0) & (age < window), scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = dot(weights.to(values.dtype), values, total * decay[:, None])
        peak = new_peak
    return peak, mass, total


@triton.jit(
    do_not_specialize=["table_stride", "num_heads", "group", "window"],
    do_not_specialize_on_alignment=["positions_ptr", "row_starts_ptr", "table_ptr"],
)
def _attention_kernel(
    queries_ptr,  # [rows, heads, head_dim]
    keys_ptr,  # [pages, kv heads, page_size, head_dim]
    values_ptr,
    out_ptr,  # [rows, heads, head_dim]; with `stats_ptr`, [rows, heads, lanes, head_dim]
    stats_ptr,  # [rows, heads, lanes, 2] for a program a lane, else None
    head_starts_ptr,  # [kv heads + 1], each KV head's first query head
    positions_ptr,
    row_starts_ptr,
    table_ptr,
    table_stride,
    page_stride,
    num_heads,
    group,  # The most query heads that share a KV head
    window,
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
    origin = tl.load(positions_ptr + first_row)
    first = tl.maximum(origin + tile * block_pairs // group - window + 1, 0)
    last = origin + tl.minimum(((tile + 1) * block_pairs - 1) // group, num_rows - 1)
    if own_lane * block_keys > last:
        return

    # A tile is a run of (row, query head) pairs that read the same KV head.
    pairs = tile * block_pairs + tl.arange(0, block_pairs)
    rows, heads = pairs // group, first_head + pairs % group
    is_pair = (rows < num_rows) & (heads < end_head)
    index = (first_row + rows).to(tl.int64) * num_heads + heads
    channels = tl.arange(0, block_dim)[None, :]
    inside = is_pair[:, None] & (channels < head_dim)
    queries = tl.load(queries_ptr + index[:, None] * head_dim + channels, inside, 0.0)
    head = kv_head * (page_size * head_dim)
    pages = (keys_ptr + head, values_ptr + head, table_ptr + sequence * table_stride, page_stride)
    sizes: tl.constexpr = (lanes, block_keys, page_size, head_dim)

    if stats_ptr is not None:
        peak, mass, total = _attend_lane(
            own_lane, queries, origin + rows, (first, last), pages, scale, window, sizes
        )
        index = index * lanes + own_lane
        tl.store(stats_ptr + 2 * index, peak, is_pair)
        tl.store(stats_ptr + 2 * index + 1, mass, is_pair)
    else:
        peak, mass, total = _empty_softmax(block_pairs, block_dim)
        for lane in range(tl.minimum(last // block_keys + 1, lanes)):
            lane_peak, lane_mass, lane_total = _attend_lane(
                lane, queries, origin + rows, (first, last), pages, scale, window, sizes
            )
            peak, mass, total = _merge(peak, mass, total, lane_peak, lane_mass, lane_total)
        total = _normalize(total, mass)
    tl.store(out_ptr + index[:, None] * head_dim + channels, total, inside)


@triton.jit(
    do_not_specialize=["num_pairs", "num_heads"], do_not_specialize_on_alignment=["positions_ptr"]
)
def _merge_kernel(
    totals_ptr,  # [rows, heads, lanes, head_dim]
    stats_ptr,  # [rows, heads, lanes, 2]
    out_ptr,  # [rows, heads, head_dim]
    positions_ptr,
    num_pairs,
    num_heads,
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
    positions = tl.load(positions_ptr + index // num_heads, index < num_pairs, -1)
    channels = tl.arange(0, block_dim)[None, :]
    inside = (index < num_pairs)[:, None] & (channels < head_dim)
    peak, mass, total = _empty_softmax(block_pairs, block_dim)
    for lane in tl.static_range(lanes):
        has_keys, part = lane * block_keys <= positions, index * lanes + lane
        lane_peak = tl.load(stats_ptr + 2 * part, has_keys, _NO_PEAK)
        lane_mass = tl.load(stats_ptr + 2 * part + 1, has_keys, 0.0)
        lane_total = tl.load(
            totals_ptr + part[:, None] * head_dim + channels, has_keys[:, None] & inside, 0.0
        )
        peak, mass, total = _merge(peak, mass, total, lane_peak, lane_mass, lane_total)
    tl.store(out_ptr + index[:, None] * head_dim + channels, _normalize(total, mass), inside)


@functools.cache
def _head_groups(kv_head_of: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    """Returns each KV head's first query head, with the end of the last, and the largest group."""
    starts = [bisect.bisect_left(kv_head_of, head) for head in range(kv_head_of[-1] + 2)]
    group = max(map(kv_head_of.count, kv_head_of))
    return torch.tensor(starts, dtype=torch.int32, device=device), group


def attention(qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec) -> Tensor:
    """See `Backend.attention`. Queries and softmax weights are rounded to the cache's type."""
    rows, heads, head_dim = len(qkv), spec.num_heads, spec.head_dim
    out = totals = qkv.new_empty((rows, heads * head_dim))
    if not rows:
        return out
    queries = rotate_and_cache(qkv, cache, batch, spec)
    head_starts, group = _head_groups(spec.kv_head_of, qkv.device)
    # Tiles set the order of a row's sums, so they follow only the cache's type and the head.
    block_dim = max(triton.next_power_of_2(head_dim), 16)
    is_wide = cache.keys.dtype == torch.float32 or block_dim > 128
    block_pairs, block_keys = (16, 32) if is_wide else (64, 64)
    sizes = {"lanes": LANES, "head_dim": head_dim, "block_dim": block_dim, "block_keys": block_keys}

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
        totals,
        stats,
        head_starts,
        batch.positions,
        batch.row_starts,
        batch.page_table,
        batch.page_table.stride(0),
        cache.keys.stride(0),
        heads,
        group,
        spec.window or _NO_WINDOW,
        spec.scale * math.log2(math.e),
        page_size=cache.page_size,
        block_pairs=block_pairs,
        num_stages=2,
        **sizes,
    )
    if stats is not None:
        grid = (triton.cdiv(rows * heads, _MERGED_PAIRS),)
        arguments = (totals, stats, out, batch.positions, rows * heads, heads)
        launch(_merge_kernel, grid, *arguments, block_pairs=_MERGED_PAIRS, **sizes)
    return out
