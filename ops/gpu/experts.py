"""A mixture of experts whose launches depend on nothing but the number of rows.

A product has a program for as many tiles of pairs as any routing could need. Each finds its expert
from the counts and the expert's matrix in a table, and then does what `linear.py` does. So a pair's
bits do not depend on which others share its expert, and only woken experts are read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.backend import Experts, Join, RmsNorm
from specstep.ops.gpu import linear
from specstep.ops.gpu.launching import architecture, await_inputs, launch, release_next
from specstep.ops.gpu.linear import finish, multiply, product_options, tile_columns_of
from specstep.ops.gpu.operands import new_rounded_copy, operand
from specstep.ops.gpu.routing import Routes, mix, route
from specstep.ops.gpu.tiles import choose_tile
from specstep.ops.gpu.weights import Weight


class _Bank(NamedTuple):
    """The matrices of one form among a layer's, which one launch multiplies.

    Attributes:
        first: One of them.
        table: `[experts, 3]` int64: whether an expert is in the bank, and by how many elements its
            matrix and its scales lie after the first's.
        orders: `[experts, width]` int64, if the form has orders.
    """

    first: Weight
    table: Tensor
    orders: Tensor | None


class _Banks(NamedTuple):
    addresses: list[int]
    gate_up: list[_Bank]
    down: list[_Bank]


_known: WeakKeyDictionary[Experts, _Banks] = WeakKeyDictionary()


def _distance(tensor: Tensor | None, first: Tensor | None) -> int:
    if tensor is None or first is None:
        return 0
    distance = tensor.data_ptr() - first.data_ptr()
    assert distance % 64 == 0, "the kernel counts on the alignment of a new tensor"
    return distance // first.element_size()


def _make_banks(weights: Sequence[Weight]) -> list[_Bank]:
    banks = []
    for form, first in {weight.form: weight for weight in weights}.items():
        members = [weight if weight.form == form else first for weight in weights]
        table = [
            (own is w, _distance(w.matrix, first.matrix), _distance(w.scales, first.scales))
            for own, w in zip(weights, members, strict=True)
        ]
        orders = [weight.order.long() for weight in members if weight.order is not None]
        on_device = torch.tensor(table, dtype=torch.int64, device=first.matrix.device)
        banks.append(_Bank(first, on_device, torch.stack(orders) if orders else None))
    return banks


def _banks_of(layer: Experts) -> _Banks:
    """Makes a layer's tables when it is first met, and again if its weights left and came back."""
    gate_up, down = (cast(Sequence[Weight], each) for each in (layer.gate_up, layer.down))
    addresses = [
        tensor.data_ptr()
        for weight in (*gate_up, *down)
        for tensor in (weight.matrix, weight.scales)
        if tensor is not None
    ]
    if layer not in _known or _known[layer].addresses != addresses:
        _known[layer] = _Banks(addresses, _make_banks(gate_up), _make_banks(down))
    return _known[layer]


@triton.jit(do_not_specialize=["num_rows", "num_tiles", "pairs_per_input", "num_units"])
def _experts_kernel(
    x_ptr,  # [pairs / pairs_per_input, width]
    matrix_ptr,  # These two are those of a bank's first.
    scales_ptr,
    table_ptr,
    counts_ptr,
    lists_ptr,
    out_ptr,  # [pairs, outputs] float32
    rounded_ptr,  # The same in 16 bits, or None
    num_rows,
    num_tiles,
    pairs_per_input,
    num_experts,
    num_columns,
    num_outputs,
    num_units,
    num_groups,
    block_experts: tl.constexpr,
    gated: tl.constexpr,
    code: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    tile_depth: tl.constexpr,
    swap: tl.constexpr,
    overlap: tl.constexpr,
):
    await_inputs(overlap)
    tile, column_tile = tl.program_id(0) % num_tiles, tl.program_id(0) // num_tiles
    experts = tl.arange(0, block_experts)
    tiles = tl.cdiv(tl.load(counts_ptr + experts, experts < num_experts, 0), tile_rows)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if tl.load(table_ptr + 3 * expert, expert < num_experts, 0) == 0:
        return

    slots = (tile - tl.sum(tl.where(is_before, tiles, 0))) * tile_rows + tl.arange(0, tile_rows)
    is_pair = slots < tl.load(counts_ptr + expert)
    pairs = tl.load(lists_ptr + expert * num_rows + slots, is_pair, 0)
    matrix_ptr += tl.multiple_of(tl.load(table_ptr + 3 * expert + 1), 16)
    if scales_ptr is not None:
        scales_ptr += tl.multiple_of(tl.load(table_ptr + 3 * expert + 2), 16)
    columns = tile_columns_of(column_tile, num_columns, tile_columns)
    weights = (matrix_ptr, scales_ptr, columns, num_units, num_groups)
    inputs = (pairs // pairs_per_input).to(tl.int64)
    total = multiply(x_ptr, inputs, is_pair, *weights, code, tile_depth, swap)
    release_next(overlap)
    results = (None, out_ptr, rounded_ptr, num_outputs, 0)
    finish(total, pairs.to(tl.int64), is_pair, column_tile, *results, gated)


def _product(
    operand_as: Callable[[torch.dtype], Tensor],
    banks: Sequence[_Bank],
    routes: Routes,
    rounds_to: torch.dtype = torch.float32,
) -> Tensor:
    """Multiplies each pair's input, which is its own or its row's, by its expert's matrix."""
    (num_experts, rows), pairs = routes.lists.shape, routes.chosen.numel()
    out = routes.shares.new_empty((pairs, banks[0].first.outputs))
    if not out.numel():
        return out
    rounded = new_rounded_copy(out, rounds_to)
    for first, table, orders in banks:
        x, columns = operand_as(first.form.dtype), len(first.matrix)
        if orders is not None:
            each_pairs = x[:, None].expand(-1, pairs // len(x), -1)
            x = each_pairs.gather(2, orders[routes.chosen].view_as(each_pairs)).flatten(0, 1)
        mean_rows = triton.cdiv(pairs, num_experts)
        tile = choose_tile(mean_rows, columns, first.form, architecture(x.device))
        num_tiles = min(pairs, (pairs + num_experts * (tile.rows - 1)) // tile.rows)
        launch(
            _experts_kernel,
            (num_tiles * triton.cdiv(columns, tile.columns),),
            x,
            first.matrix,
            first.scales,
            table,
            routes.counts,
            routes.lists,
            out,
            rounded,
            rows,
            num_tiles,
            pairs // len(x),
            num_experts,
            block_experts=triton.next_power_of_2(num_experts),
            **product_options(first, tile),
        )
    return out


def experts(
    x: Tensor, layer: Experts, norm: RmsNorm | None, residual: Tensor | None, join: Join | None
) -> Tensor:
    """See `Backend.experts`. Every matrix is a `Weight`. A layer's first call copies its tables."""
    _, gate_up, down = _banks_of(layer)
    router, normed = cast(Weight, layer.router), functools.cache(lambda t: operand(x, t, norm))
    if router.order is None:
        scores = linear.product(normed(router.form.dtype), router, None)
    else:
        scores = linear.linear(x, router, norm, None)
    routes = route(scores, layer.top_k, layer.normalizes)

    if join is None:
        inner = _product(normed, gate_up, routes, down[0].first.form.dtype)
    else:
        inner = join(_product(normed, gate_up, routes))
    terms = _product(functools.cache(functools.partial(operand, inner)), down, routes)
    return mix(terms, routes.shares, residual)
