"""One lane of attention: an online softmax over its blocks of keys, and how lanes are merged.

A *softmax* here is each query's highest score, its sum of weights and its weighted values.
"""

import triton
import triton.language as tl

from specstep.ops.gpu.launching import dot

# The peak of a lane without keys. It is finite, so that merging two such lanes gives no NaN.
NO_PEAK = tl.constexpr(-1e30)


@triton.jit
def merge(peak, mass, total, lane_peak, lane_mass, lane_total):
    """Adds a lane's softmax to the lanes' before it. An empty lane changes no bit."""
    new_peak = tl.maximum(peak, lane_peak)
    old, new = tl.exp2(peak - new_peak), tl.exp2(lane_peak - new_peak)
    return new_peak, mass * old + lane_mass * new, total * old[:, None] + lane_total * new[:, None]


@triton.jit
def empty_softmax(count: tl.constexpr, block_dim: tl.constexpr):
    """Returns the highest score, the sum of weights and the weighted values of no keys."""
    peak = tl.full((count,), NO_PEAK, tl.float32)
    return peak, tl.zeros((count,), tl.float32), tl.zeros((count, block_dim), tl.float32)


@triton.jit
def normalize(total, mass):
    """Divides weighted values by the sum of their weights, which only padding has as 0."""
    return total * (1 / tl.where(mass == 0, 1.0, mass))[:, None]


@triton.jit
def _first_start(lane, position, sizes: tl.constexpr):
    """Finds the start of a lane's first block that does not end before `position`."""
    lanes: tl.constexpr = sizes[0]
    block_keys: tl.constexpr = sizes[1]
    return (lane + (position // block_keys + lanes - 1 - lane) // lanes * lanes) * block_keys


@triton.jit
def _read_cache(seen, first, last, pages, block_dim: tl.constexpr, sizes: tl.constexpr):
    """Loads the keys and values at the positions `seen`, with zeros outside `first` to `last`."""
    keys_ptr, values_ptr, table_ptr, page_stride = pages
    page_size: tl.constexpr = sizes[2]
    head_dim: tl.constexpr = sizes[3]
    channels = tl.arange(0, block_dim)[None, :]
    # Other slots may hold NaN, which a weight of zero would not remove.
    is_written = (seen >= first) & (seen <= last)
    page = tl.load(table_ptr + seen // page_size, is_written, 0).to(tl.int64)
    slots = (page * page_stride + seen % page_size * head_dim)[:, None] + channels
    readable = is_written[:, None] & (channels < head_dim)
    return tl.load(keys_ptr + slots, readable, 0.0), tl.load(values_ptr + slots, readable, 0.0)


@triton.jit
def _add_block(peak, mass, total, queries, keys, values, seen, lows, highs, scale):
    """Adds the keys from each query's low position to its high one. None changes no bit."""
    visible = (seen[None, :] >= lows[:, None]) & (seen[None, :] <= highs[:, None])
    scores = dot(queries, tl.trans(keys), tl.zeros(visible.shape, tl.float32)) * scale
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    mass = mass * decay + tl.sum(weights, 1)
    return new_peak, mass, dot(weights.to(values.dtype), values, total * decay[:, None])


@triton.jit
def attend_cached(lane, queries, lows, highs, span, pages, scale, sizes: tl.constexpr):
    """Runs the softmax of `[pairs, block_dim]` queries over one lane's keys within `span`."""
    first, last = span
    peak, mass, total = empty_softmax(queries.shape[0], queries.shape[1])
    for start in range(_first_start(lane, first, sizes), last + 1, sizes[0] * sizes[1]):
        seen = start + tl.arange(0, sizes[1])
        keys, values = _read_cache(seen, first, last, pages, queries.shape[1], sizes)
        peak, mass, total = _add_block(
            peak, mass, total, queries, keys, values, seen, lows, highs, scale
        )
    return peak, mass, total


@triton.jit
def attend_tree(lane, queries, lows, highs, span, pages, scale, sizes: tl.constexpr, tile, tree):
    """As `attend_cached`, for a tile that may have side rows.

    Blocks before the tile's first fork are shared. Each later one is built again for every side
    row with ancestors in it, with those in the slots where a chain would have cached them.
    """
    first, last = span
    rows, forks, first_row, end_row = tile
    positions_ptr, forks_ptr, paths_ptr, depth, side_keys_ptr, side_values_ptr, side_stride = tree
    block_keys: tl.constexpr = sizes[1]
    channels = tl.arange(0, queries.shape[1])[None, :]
    is_side, last_cached = forks <= highs, tl.max(forks) - 1
    parting = tl.min(tl.where(is_side, forks // block_keys * block_keys, last + 1))
    peak, mass, total = attend_cached(
        lane, queries, lows, highs, (first, parting - 1), pages, scale, sizes
    )
    end = tl.where(parting > last, 0, last + 1)
    begin = _first_start(lane, tl.maximum(first, parting), sizes)
    for start in range(begin, end, sizes[0] * block_keys):
        seen = start + tl.arange(0, block_keys)
        keys, values = _read_cache(seen, first, last_cached, pages, queries.shape[1], sizes)
        shared_highs = tl.where(is_side & (forks < start + block_keys), -1, highs)
        peak, mass, total = _add_block(
            peak, mass, total, queries, keys, values, seen, lows, shared_highs, scale
        )
        for row in range(first_row, end_row):
            fork, position = tl.load(forks_ptr + row), tl.load(positions_ptr + row)
            if tl.maximum(fork, start) <= tl.minimum(position, start + block_keys - 1):
                on_path = (seen >= fork) & (seen <= position)
                ancestors = tl.load(paths_ptr + row * depth + (seen - fork), on_path, 0)
                slots = ancestors.to(tl.int64)[:, None] * side_stride + channels
                readable = on_path[:, None] & (channels < sizes[3])
                own_keys = tl.load(side_keys_ptr + slots, readable, keys)
                own_values = tl.load(side_values_ptr + slots, readable, values)
                own_highs = tl.where(rows == row, highs, -1)
                peak, mass, total = _add_block(
                    peak, mass, total, queries, own_keys, own_values, seen, lows, own_highs, scale
                )
    return peak, mass, total
