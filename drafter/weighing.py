"""Weighs a model's drafts against a plan's prices: when to stop, and which side drafts to add.

It reads nothing but the plan and the model's logits, so ranks need not confer.
"""

import math
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.step import Draft, Prices
from specstep.ops.sampling import select_sampling_kernels
from specstep.ops.sampling.interface import Entry, Filters, Table, ids_on
from specstep.sampler.strategy import NO_FILTERS, filters_of

# The levels of `Odds.drawn`, by a row's top probability, and of `Odds.side`, by a token's share of
# the probability that the top one leaves.
CONFIDENCE_EDGES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
SHARE_EDGES = (0.04, 0.08, 0.15, 0.25, 0.4, 0.6, 0.8)
# Beyond the likeliest four tokens, none is worth a row.
_TOP_TOKENS = 4
# A side draft is seldom likelier than this, so none is looked for while a row costs more.
_GOOD_SIDE_DRAFT = 0.3


class Scales:
    """One step's reckoning. A draft pays if it should give more than its time usually does."""

    def __init__(self, prices: Prices) -> None:
        self._prices, self._rows = prices, prices.rows
        self._levels: dict[LlmRequest, list[int]] = {}
        # For each depth from 0, the chance that all the drafts before it are kept.
        self._survival: dict[LlmRequest, list[float]] = {}

    def go_on(
        self, requests: Sequence[LlmRequest], confidences: Sequence[float], takes_pass: bool
    ) -> list[bool]:
        """Takes in a new draft of each request, and says which should draft one more."""
        self._rows += len(requests)
        gains = []
        for request, confidence in zip(requests, confidences, strict=True):
            level, odds = bisect(CONFIDENCE_EDGES, confidence), request.share.odds
            self._levels.setdefault(request, []).append(level)
            survival = self._survival.setdefault(request, [1.0])
            survival.append(survival[-1] * odds.drawn[level] if odds else 0.0)
            gains.append(survival[-1] * odds.undrafted if odds else 0.0)
        worth = self._worth(gains, self._prices.draft if takes_pass else lambda _: 0.0)
        return [pays or not r.share.odds for r, pays in zip(requests, worth, strict=True)]

    def finish(self, drafts: Mapping[LlmRequest, Draft]) -> dict[LlmRequest, Draft]:
        """Fills the target's rows that are still cheap with the likeliest side drafts."""
        # One that is kept takes a row in the next pass as well.
        share_left = 1 - self._prices.speed * self._added(1)
        looks = self._prices.takes_side_drafts and self._worth([_GOOD_SIDE_DRAFT * share_left])[0]
        found, gains = {}, []
        for request, draft in drafts.items():
            odds, survival = request.share.odds, self._survival[request]
            found[request] = find_runners_up(request, draft) if looks and odds else []
            for depth, _, level in found[request]:
                assert odds
                gains.append(
                    (survival[depth] - survival[depth + 1]) * odds.side[level] * share_left
                )
        worth = iter(self._worth(gains))
        return {
            request: with_side_drafts(
                draft._replace(levels=self._levels[request], runners_up=found[request]),
                [each for each in found[request] if next(worth)],
            )
            for request, draft in drafts.items()
        }

    def _added(self, count: int) -> float:
        return max(self._prices.verify(self._rows + count) - self._prices.verify(self._rows), 0)

    def _worth(
        self, gains: Sequence[float], own_price: Callable[[int], float] = lambda _: 0.0
    ) -> list[bool]:
        """Chooses the drafts that bring the most, given their chances and a row for each."""
        order = sorted(range(len(gains)), key=lambda index: -gains[index])
        profits = [0.0] + [
            gain - self._prices.speed * (own_price(count) + self._added(count))
            for count, gain in enumerate(accumulate(gains[index] for index in order), 1)
        ]
        chosen = set(order[: profits.index(max(profits))])
        return [index in chosen for index in range(len(gains))]


def with_side_drafts(draft: Draft, runners_up: Sequence[tuple[int, int, int]]) -> Draft:
    """Adds runners-up to a chain."""
    if not runners_up:
        return draft
    parents = [*range(-1, len(draft.tokens) - 1), *(depth - 1 for depth, _, _ in runners_up)]
    return draft._replace(tokens=[*draft.tokens, *(t for _, t, _ in runners_up)], parents=parents)


def find_runners_up(request: LlmRequest, draft: Draft) -> list[tuple[int, int, int]]:
    """Lists the depth, token and level of the likeliest other tokens of each row of a chain."""
    logits, params = draft.logits, request.sampling_params
    if logits is None:
        return []
    # No cut: the target may well correct to a token that the draft's top-p drops.
    filters = NO_FILTERS if params.is_greedy else Filters(filters_of(params).scale)
    table = Table.pack([Entry(filters, row) for row in range(len(logits))], logits.device)
    drafts = (
        draft.tokens if isinstance(draft.tokens, Tensor) else ids_on(logits.device, draft.tokens)
    )
    top = select_sampling_kernels(logits.device).logprobs(
        logits, table, drafts, min(_TOP_TOKENS, logits.shape[1])
    )
    all_probs = [[math.exp(min(each, 0)) for each in row] for row in top.logprobs.tolist()]
    rows = zip(top.token_ids.tolist(), all_probs, top.ranks.tolist(), strict=True)
    return [
        (depth, token, bisect(SHARE_EDGES, prob / max(1 - probs[0], 1e-6)))
        for depth, (tokens, probs, is_scored) in enumerate(rows)
        for token, prob in zip(tokens, probs, strict=True)
        if is_scored and prob and token != tokens[0] and token not in request.end_token_ids
    ]
