"""One step's trees: which side drafts each pass of the draft model runs, and what its rows add."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from specstep.core.request import LlmRequest
from specstep.core.step import Draft
from specstep.core.tree import Path
from specstep.drafter.tree import Tree
from specstep.drafter.weighing import Scales
from specstep.sampler.candidates import Candidates, Fork


class Forest:
    """The trees of the requests that draft, which are named by their place in `depths`.

    Args:
        depths: Each request's most drafts in a row.
        sizes: Its most drafts in all, or 0 for a chain.
        scales: Those of the plan's prices, if it has any.
        opens: Whether the draft model runs side drafts. Otherwise they stay leaves.

    Attributes:
        branches: Whether any tree may get side drafts.
        has_fixed_tree: Whether any has a size that no budget weighs.
        width: The tokens that are wanted of each row.
    """

    def __init__(
        self,
        depths: Mapping[LlmRequest, int],
        sizes: Sequence[int],
        scales: Scales | None,
        opens: bool,
    ) -> None:
        self._requests, self._scales, self._opens = list(depths), scales, opens
        self._trees: list[Tree] = []
        for (request, depth), size in zip(depths.items(), sizes, strict=True):
            odds = request.share.odds if scales else None
            if scales and odds:
                size *= scales.has_cheap_rows
            elif size <= depth:
                size = 0
            self._trees.append(Tree(odds, size, depth, request.end_token_ids))
        self.branches = any(tree.size for tree in self._trees)
        self.has_fixed_tree = any(tree.size and not tree.is_weighed for tree in self._trees)
        self.width = max(tree.width for tree in self._trees)
        self._opening: dict[int, list[tuple[int, Path]]] = {}

    def side_drafts(self, index: int, is_growing: bool, is_padded: bool) -> list[Path] | None:
        """Chooses the side drafts of a tree's next feed, or `None` if that is a plain chain.

        Args:
            index: The tree's.
            is_growing: Whether the pass will add to it.
            is_padded: Makes their number the same whatever was drawn.
        """
        tree, side = self._trees[index], list[Path]()
        if not (self._opens and tree.size):
            return None
        if is_growing:
            floor = self._scales.opening_floor if self._scales and tree.is_weighed else 0.0
            side, new = tree.to_open(floor)
            self._opening[index] = [(row, path) for row, path in enumerate(side, 1) if path in new]
        if is_padded:
            side += [(0,)] * (tree.size - tree.depth - len(side))
        # An engine's `truncate` goes by the last tree that it ran, so later feeds are trees too.
        tree.has_branched |= bool(side)
        return side if tree.has_branched else None

    def forks(self, index: int, chain: Iterable[int], first_row: int) -> list[Fork]:
        """Lists where a tree can grow from a pass whose rows for it start at `first_row`."""
        places = [(0, tuple(chain)), *self._opening.get(index, ())]
        request, size = self._requests[index], self._trees[index].size
        return [Fork(request, path, first_row + row) for row, path in places if size]

    def grow(
        self,
        chains: Mapping[int, Sequence[int]],
        confidences: Sequence[float],
        found: Sequence[Candidates],
    ) -> None:
        """Takes in a pass: each chain with its new draft, and the candidates of all `forks`."""
        rest = iter(found)
        for (index, chain), confidence in zip(chains.items(), confidences, strict=True):
            tree = self._trees[index]
            if not tree.size:
                tree.add_draft(confidence)
                continue
            paths = [path for _, path in self._opening.pop(index, ())]
            siblings, *own = (each.best(tree.width) for each in islice(rest, 1 + len(paths)))
            children = list(zip(paths, own, strict=True))
            # The last rows that are filled may be cheaper than the usual one.
            floor = self._scales.floor / 2 if self._scales and tree.is_weighed else 0.0
            tree.add_level(chain, confidence, siblings, children, floor)

    def go_on(self, active: Sequence[int], takes_pass: bool, is_fed: bool) -> list[bool]:
        """Says which trees are worth a further level, which may or may not be fed and priced."""
        if self._scales is None:
            return [True] * len(active)
        trees = [self._trees[index] for index in active]
        return self._scales.go_on(trees, takes_pass, self._opens and is_fed)

    def finish(self, chains: Mapping[LlmRequest, Draft]) -> dict[LlmRequest, Draft]:
        """Adds to each request's chain the side drafts that the target is to run."""
        trees = self._trees
        if self._scales and self.branches:
            counts = self._scales.count_side_drafts(trees)
        else:
            counts = [len(tree.side) for tree in trees]
        parts = zip(self._requests, trees, counts, strict=True)
        return {request: tree.finish(chains[request], count) for request, tree, count in parts}
