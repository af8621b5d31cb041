"""Ranks the tokens that a tree could branch into."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.tree import Path
from specstep.ops.sampling.interface import Entry, Filters, Rule, SamplingKernels, Table, ids_on
from specstep.ops.sampling.philox import coupled_gumbels

# Noise can lift a token past likelier ones, so more are looked at than are wanted.
NOISY_WIDTH = 24


class Fork(NamedTuple):
    """A place in a request's tree, and the row of draft logits that follows it."""

    request: LlmRequest
    path: Path
    row: int


class Candidates(NamedTuple):
    """A fork's best tokens.

    Attributes:
        weights: From the best token down, the draft's belief that the target will choose it.
        is_settled: Whether no random number is left to draw: it is greedy, or its noise is known.
    """

    weights: dict[int, float]
    is_settled: bool

    def best(self, count: int) -> "Candidates":
        """Keeps the first `count`."""
        if len(self.weights) <= count:
            return self
        return Candidates(dict(islice(self.weights.items(), count)), self.is_settled)


def find_candidates(
    kernels: SamplingKernels, logits: Tensor, entries: Sequence[Entry], key: int, count: int
) -> list[Candidates]:
    """Finds the best tokens of each entry's row, and waits for them. A bad row has none.

    Args:
        kernels: Those of the logits' device.
        logits: `[rows, vocab]`, after the requests' edits.
        entries: Each with the context of its own fork.
        key: The coupled noise's, for entries without a seed.
        count: The most tokens for each.
    """
    noisy = [index for index, entry in enumerate(entries) if entry.rule == Rule.COUPLED]
    width = min(max(count, NOISY_WIDTH) if noisy else count, logits.shape[1])
    # No cut: the target may well choose a token that the draft's top-p drops.
    uncut = [Entry(Filters(entry.filters.scale), entry.first_row) for entry in entries]
    table, unused = Table.pack(uncut, logits.device), ids_on(logits.device, [0] * len(entries))
    top = kernels.logprobs(logits, table, unused, width)
    tokens = [row[1:] for row in top.token_ids.tolist()]
    # A bad row's values are undefined. With cold caches, numpy would take longer than this.
    weights = [[math.exp(min(each, 0)) for each in row[1:]] for row in top.logprobs.tolist()]
    if noisy:
        own = [entries[index] for index in noisy]
        gumbels = coupled_gumbels(own, key, np.array([tokens[index] for index in noisy])).tolist()
        for index, entry, noise in zip(noisy, own, gumbels, strict=True):
            tokens[index], weights[index] = _lifted(
                tokens[index], weights[index], noise, entry, count
            )
    rows = zip(entries, tokens, weights, top.ranks.tolist(), strict=True)
    return [
        Candidates(
            {token: weight for token, weight in zip(*row, strict=True) if is_good and weight > 0},
            entry.rule <= Rule.COUPLED,
        )
        for entry, *row, is_good in rows
    ]


def _lifted(
    tokens: list[int], probs: list[float], noise: list[float], entry: Entry, count: int
) -> tuple[list[int], list[float]]:
    """Ranks tokens by `log q + G`. The draft's error is in its logits, so that is the unit."""
    scores = {t: math.log(q) + g for t, q, g in zip(tokens, probs, noise, strict=True) if q > 0}
    peak = max(scores.values(), default=0.0)
    lifted = {
        token: math.exp((score - peak) / entry.filters.scale) for token, score in scores.items()
    }
    best, total = sorted(lifted, key=lambda token: -lifted[token])[:count], sum(lifted.values())
    return best, [lifted[token] / total for token in best]
