"""Norms and rotates a pass's queries and keys, and writes its keys and values to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.backend import AttentionSpec, KvPages, RaggedBatch
from specstep.ops.gpu.launching import aligned, await_inputs, launch, release_next

_HEADS_PER_PROGRAM = 8
_SEARCH_BLOCK = tl.constexpr(128)


@triton.jit
def _find_sequence(row_starts_ptr, num_sequences, row):
    """Counts the sequences that end before a row; all of them do for a padding row."""
    count = 0
    for first in range(0, num_sequences, _SEARCH_BLOCK):
        sequences = first + tl.arange(0, _SEARCH_BLOCK)
        ends = tl.load(row_starts_ptr + 1 + sequences, sequences < num_sequences, row + 1)
        count += tl.sum((ends <= row).to(tl.int32))
    return count


@triton.jit
def _norm(low, high, chosen, gain_ptr, eps, channels, half: tl.constexpr):
    """Norms the `chosen` heads, each given as its two halves."""
    factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * half) + eps)[:, None]
    low_gain = tl.load(gain_ptr + channels, channels < half, 0.0)
    high_gain = tl.load(gain_ptr + half + channels, channels < half, 0.0)
    return (
        tl.where(chosen, low * factor * low_gain, low),
        tl.where(chosen, high * factor * high_gain, high),
    )


@triton.jit
def _store_halves(ptrs, low, high, mask, half: tl.constexpr):
    tl.store(ptrs, low, mask)
    tl.store(ptrs + half, high, mask)


@triton.jit(
    do_not_specialize=["num_sequences", "table_stride", "num_heads", "num_kv_heads"],
    do_not_specialize_on_alignment=["positions_ptr", "forks_ptr", "row_starts_ptr", "table_ptr"],
)
def _rotary_kernel(
    qkv_ptr,  # [rows, heads + 2 * kv heads, head_dim] float32
    queries_ptr,  # [rows, heads, head_dim]
    keys_ptr,  # [pages, kv heads, page_size, head_dim]
    values_ptr,
    side_ptr,  # [rows, 2 * kv heads, head_dim], or None without side rows
    rotary_ptr,  # [max positions, head_dim]
    q_gain_ptr,  # [head_dim], or None
    k_gain_ptr,
    positions_ptr,
    forks_ptr,
    row_starts_ptr,
    table_ptr,
    q_eps,
    k_eps,
    num_sequences,
    table_stride,
    page_stride,
    num_heads,
    num_kv_heads,
    page_size: tl.constexpr,
    half: tl.constexpr,
    block_half: tl.constexpr,
    block_heads: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    row = tl.program_id(0)
    heads = tl.program_id(1) * block_heads + tl.arange(0, block_heads)[:, None]
    channels = tl.arange(0, block_half)[None, :]
    all_heads = num_heads + 2 * num_kv_heads
    inside = (heads < all_heads) & (channels < half)
    source = qkv_ptr + (row.to(tl.int64) * all_heads + heads) * (2 * half) + channels
    low, high = tl.load(source, inside, 0.0), tl.load(source + half, inside, 0.0)
    position = tl.load(positions_ptr + row)
    sequence = _find_sequence(row_starts_ptr, num_sequences, row)
    if sequence == num_sequences:
        return

    page_ptr, cacheable = table_ptr + sequence * table_stride + position // page_size, inside
    if side_ptr is not None:
        is_cached = tl.load(forks_ptr + row) > position
        page = tl.load(page_ptr, is_cached, 0)
        cacheable = inside & (heads < tl.where(is_cached, all_heads, 0))
    else:
        page = tl.load(page_ptr)
    cos = tl.load(rotary_ptr + position * (2 * half) + channels, channels < half, 0.0)
    sin = tl.load(rotary_ptr + position * (2 * half) + half + channels, channels < half, 0.0)
    is_query, is_value = heads < num_heads, heads >= num_heads + num_kv_heads
    is_key = (heads >= num_heads) & (heads < num_heads + num_kv_heads)
    kv_heads = (heads - num_heads) - tl.where(is_value, num_kv_heads, 0)
    slot = (kv_heads * page_size + position % page_size) * (2 * half)
    cached = page.to(tl.int64) * page_stride + slot + channels
    _store_halves(values_ptr + cached, low, high, cacheable & is_value, half)

    if q_gain_ptr is not None:
        low, high = _norm(low, high, is_query, q_gain_ptr, q_eps, channels, half)
    if k_gain_ptr is not None:
        low, high = _norm(low, high, is_key, k_gain_ptr, k_eps, channels, half)
    plain_low, plain_high = low, high
    low, high = low * cos - high * sin, high * cos + low * sin
    _store_halves(keys_ptr + cached, low, high, cacheable & is_key, half)
    if side_ptr is not None:
        side = (row.to(tl.int64) * 2 * num_kv_heads + heads - num_heads) * (2 * half) + channels
        _store_halves(side_ptr + side, low, high, inside & is_key, half)
        _store_halves(side_ptr + side, plain_low, plain_high, inside & is_value, half)
    queries = queries_ptr + (row.to(tl.int64) * num_heads + heads) * (2 * half) + channels
    _store_halves(queries, low, high, inside & is_query, half)


def rotate_and_cache(
    qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
) -> tuple[Tensor, Tensor | None]:
    """Does the first half of `Backend.attention`.

    Returns:
        `[rows, heads, head_dim]` rotated queries and, if the batch has side rows, every row's
        `[rows, 2 * kv heads, head_dim]` keys and then values. Both have the cache's type.
    """
    queries = cache.keys.new_empty((len(qkv), spec.num_heads, spec.head_dim))
    side = None
    if batch.branches is not None:
        side = cache.keys.new_empty((len(qkv), 2 * spec.num_kv_heads, spec.head_dim))
    launch(
        _rotary_kernel,
        (len(qkv), triton.cdiv(qkv.shape[1] // spec.head_dim, _HEADS_PER_PROGRAM)),
        aligned(qkv),
        queries,
        cache.keys,
        cache.values,
        side,
        aligned(spec.rotary),
        aligned(spec.q_norm.weight) if spec.q_norm else None,
        aligned(spec.k_norm.weight) if spec.k_norm else None,
        batch.positions,
        batch.branches.forks if batch.branches else None,
        batch.row_starts,
        batch.page_table,
        spec.q_norm.eps if spec.q_norm else 0.0,
        spec.k_norm.eps if spec.k_norm else 0.0,
        len(batch.page_table),
        batch.page_table.stride(0),
        cache.keys.stride(0),
        spec.num_heads,
        spec.num_kv_heads,
        page_size=cache.page_size,
        half=spec.head_dim // 2,
        block_half=triton.next_power_of_2(spec.head_dim // 2),
        block_heads=_HEADS_PER_PROGRAM,
    )
    return queries, side
