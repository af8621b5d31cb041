"""Sends rows to their experts and brings the results back, with no shape that depends on data.

A *pair* is one choice of one row, and has the number `row * top_k + choice`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specstep.ops.gpu.launching import await_inputs, launch, release_next

_BLOCK = 1024


class Routes(NamedTuple):
    """Where a pass's rows go.

    Attributes:
        chosen: `[rows, top_k]` int32 experts, no two alike in a row.
        shares: `[rows, top_k]` float32.
        counts: `[experts]` int32, the pairs that each one has.
        lists: `[experts, rows]` int32, which start with those pairs.
    """

    chosen: Tensor
    shares: Tensor
    counts: Tensor
    lists: Tensor


@triton.jit(do_not_specialize=["top_k"])
def _choose_kernel(
    scores_ptr,  # [rows, experts] float32
    chosen_ptr,
    shares_ptr,
    num_experts,
    top_k,
    normalizes: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    is_free = experts < num_experts
    scores = tl.load(scores_ptr + row * num_experts + experts, is_free, float("-inf"))
    weights = tl.exp(scores - tl.max(scores))
    scores = tl.where(scores == scores, scores, float("-inf"))  # Even padding needs real experts.
    ranks = tl.full((block,), -1, tl.int32)
    for choice in range(top_k):
        best = tl.max(tl.where(is_free, scores, float("-inf")))
        expert = tl.min(tl.where(is_free & (scores == best), experts, block))
        ranks, is_free = tl.where(experts == expert, choice, ranks), is_free & (experts != expert)
    total = tl.sum(tl.where(ranks >= 0, weights, 0.0) if normalizes else weights)
    tl.store(chosen_ptr + row * top_k + ranks, experts, ranks >= 0)
    tl.store(shares_ptr + row * top_k + ranks, weights / total, ranks >= 0)


@triton.jit(do_not_specialize=["num_rows", "num_pairs"])
def _list_kernel(
    chosen_ptr,
    counts_ptr,
    lists_ptr,
    num_rows,
    num_pairs,
    block: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    expert, count = tl.program_id(0), 0
    for start in range(0, num_pairs, block):
        pairs = start + tl.arange(0, block)
        is_mine = tl.load(chosen_ptr + pairs, pairs < num_pairs, -1) == expert
        slots = count + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(lists_ptr + expert * num_rows + slots, pairs, is_mine)
        count += tl.sum(is_mine.to(tl.int32))
    tl.store(counts_ptr + expert, count)


def route(scores: Tensor, top_k: int, normalizes: bool) -> Routes:
    """Chooses by `[rows, experts]` contiguous scores, as `Backend.experts` says."""
    rows, experts = scores.shape
    chosen, counts, lists = (
        scores.new_empty(shape, dtype=torch.int32)
        for shape in ((rows, top_k), (experts,), (experts, rows))
    )
    shares = scores.new_empty((rows, top_k))
    if rows:
        options = {"normalizes": normalizes, "block": triton.next_power_of_2(experts)}
        arguments = (scores, chosen, shares, experts, top_k)
        launch(_choose_kernel, (rows,), *arguments, num_warps=1, **options)
        launch(_list_kernel, (experts,), chosen, counts, lists, rows, rows * top_k, block=_BLOCK)
    return Routes(chosen, shares, counts, lists)


@triton.jit(do_not_specialize=["top_k"])
def _mix_kernel(
    terms_ptr,  # [pairs, outputs] float32
    shares_ptr,
    residual_ptr,  # [rows, outputs], or None
    out_ptr,  # [rows, outputs]
    num_outputs,
    residual_stride,
    top_k,
    block: tl.constexpr,
    overlap: tl.constexpr,
):
    release_next(overlap)
    await_inputs(overlap)
    row, outputs = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    inside, total = outputs < num_outputs, tl.zeros((block,), tl.float32)
    for choice in range(top_k):
        pair = row * top_k + choice
        term = tl.load(terms_ptr + pair * num_outputs + outputs, inside)
        total += term * tl.load(shares_ptr + pair)
    if residual_ptr is not None:
        total += tl.load(residual_ptr + row * residual_stride + outputs, inside)
    tl.store(out_ptr + row * num_outputs + outputs, total, inside)


def mix(terms: Tensor, shares: Tensor, residual: Tensor | None) -> Tensor:
    """Adds up each row's `[pairs, outputs]` terms by their shares, in order, then its residual."""
    (rows, top_k), outputs = shares.shape, terms.shape[1]
    out = terms.new_empty((rows, outputs))
    if residual is not None and residual.stride(1) != 1:
        residual = residual.contiguous()
    if out.numel():
        sizes = (outputs, 0 if residual is None else residual.stride(0), top_k)
        grid = (rows, triton.cdiv(outputs, _BLOCK))
        launch(_mix_kernel, grid, terms, shares, residual, out, *sizes, block=_BLOCK)
    return out
