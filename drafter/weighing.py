"""Weighs a model's drafts against a plan's prices: when to stop, and which side drafts to add.

It reads nothing but the plan and the model's logits, so ranks need not confer.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, islice

from specstep.core.step import Prices
from specstep.drafter.tree import Tree

# A side draft is seldom likelier than this, so none is looked for while a row costs more.
_GOOD_SIDE_DRAFT = 0.3
# Even a row that looks free is not, so none goes to a side draft that is less likely than this.
_LEAST_REACH = 0.01
# A row's price is averaged over this many for each request, since the curve has steps.
_ROWS_AHEAD = 2
# The draft model's rows for a side draft's children: its own, and about one of its ancestors'.
_ROWS_TO_OPEN = 2
# A mixture's first rows wake the most experts, so a run of drafts may pay where its first does not.
# Runs of these lengths are weighed if the longest costs this little a row, beside a single draft.
_RUNS, _BULK_PRICE = (2, 4, 8, 15), 0.9


class Scales:
    """One step's reckoning. A draft pays if it should give more than its time usually does.

    Args:
        prices: The plan's.
        count: The requests that draft.
        has_free_passes: Whether only the first pass of the draft takes time.

    Attributes:
        floor: About the least reach for which a side draft pays.
        opening_floor: The same for one whose parent would have to be fed to the draft model.
    """

    def __init__(self, prices: Prices, count: int, has_free_passes: bool) -> None:
        self._prices, self._rows, self._ahead = prices, prices.rows, _ROWS_AHEAD * count
        more = max(prices.draft(count + 2 * self._ahead) - prices.draft(count), 0)
        rows = 0 if has_free_passes else _ROWS_TO_OPEN
        self._opening_price = rows * prices.speed * more / (2 * self._ahead)
        self._price_rows(count)

    @property
    def has_cheap_rows(self) -> bool:
        """Whether side drafts are worth looking for."""
        return self.floor < _GOOD_SIDE_DRAFT

    def go_on(self, trees: Sequence[Tree], takes_pass: bool, opens: bool) -> list[bool]:
        """Counts a new draft of each tree's chain, and says which should draft one more.

        Args:
            trees: Those that have just grown.
            takes_pass: Whether one more would cost a pass of the draft model.
            opens: Whether side drafts would get children by it.
        """
        self._rows += len(trees)
        if any(tree.side for tree in trees):
            self._price_rows(len(trees) + sum(self._worth(self._side_gains(trees))))
        gains = [self._gain(tree, opens) if tree.is_weighed else 0.0 for tree in trees]
        own_price = self._prices.draft if takes_pass else lambda _: 0.0
        profit, worth = self._weigh(gains, own_price)
        count, longest = len(trees), _RUNS[-1]
        in_bulk = self._added(longest * count) / longest
        if not all(worth) and in_bulk < _BULK_PRICE * self._added(count):
            for run in _RUNS:
                totals = [gain * _run_gain(t, run) for t, gain in zip(trees, gains, strict=True)]
                profit, worth = max((profit, worth), self._weigh(totals, own_price, run))
        return [pays or not tree.is_weighed for tree, pays in zip(trees, worth, strict=True)]

    def count_side_drafts(self, trees: Sequence[Tree]) -> list[int]:
        """Fills the target's rows that are still cheap with the likeliest side drafts."""
        self._rows += sum(len(tree.side) for tree in trees if not tree.is_weighed)
        worth = iter(self._worth(self._side_gains(trees)))
        return [sum(islice(worth, len(t.side))) if t.is_weighed else len(t.side) for t in trees]

    def _price_rows(self, taken: int) -> None:
        """Sets the floors by the price of a row once `taken` more have been filled."""
        seconds = max(self._added(taken + self._ahead) - self._added(taken), 0) / self._ahead
        row = self._prices.speed * seconds
        # A side draft that is kept takes a row in the next pass as well.
        self._share_left = max(1 - row, _LEAST_REACH)
        self.floor = max(row / self._share_left, _LEAST_REACH)
        self.opening_floor = self.floor + self._opening_price

    def _side_gains(self, trees: Sequence[Tree]) -> list[float]:
        return [r * self._share_left for tree in trees if tree.is_weighed for r, _ in tree.side]

    def _gain(self, tree: Tree, opens: bool) -> float:
        """The chance of the chain's next draft, and the profit of the side drafts in its pass."""
        chance = tree.odds.undrafted
        gain = tree.reach * chance
        if tree.size:
            gain += max((tree.reach - gain) * _GOOD_SIDE_DRAFT - self.floor, 0)
            for reach, _ in tree.unopened(self.opening_floor) if opens else ():
                gain += (reach * chance - self.opening_floor) * self._share_left
        return gain

    def _added(self, count: int) -> float:
        return max(self._prices.verify(self._rows + count) - self._prices.verify(self._rows), 0)

    def _worth(self, gains: Sequence[float]) -> list[bool]:
        return self._weigh(gains, lambda _: 0.0)[1]

    def _weigh(
        self, gains: Sequence[float], own_price: Callable[[int], float], run: int = 1
    ) -> tuple[float, list[bool]]:
        """Returns the best profit and the choice that brings it, given each run's tokens."""
        order = sorted(range(len(gains)), key=lambda index: -gains[index])
        profits = [0.0] + [
            gain - self._prices.speed * (run * own_price(count) + self._added(run * count))
            for count, gain in enumerate(accumulate(gains[index] for index in order), 1)
        ]
        chosen = set(order[: profits.index(max(profits))])
        return max(profits), [index in chosen for index in range(len(gains))]


def _run_gain(tree: Tree, run: int) -> float:
    """The tokens that a run of drafts should bring, for each that its first does."""
    return sum(tree.odds.undrafted**later for later in range(min(run, tree.room)))
