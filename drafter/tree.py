"""Grows one request's tree of drafts, pass by pass, where the target is likeliest to go."""

from bisect import bisect
from collections.abc import Sequence
from operator import itemgetter

from specstep.core.feed import Feed
from specstep.core.step import Draft, Odds
from specstep.core.tree import Path, join_paths
from specstep.sampler.candidates import Candidates

# The levels of `Odds.drawn`, by a row's top probability, and of `Odds.side`, by a token's share of
# the probability that the first child leaves.
CONFIDENCE_EDGES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
SHARE_EDGES = (0.015, 0.04, 0.08, 0.15, 0.25, 0.4, 0.6, 0.8)
USUAL_ODDS = Odds(
    0.65,
    (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95),
    (0.007, 0.025, 0.06, 0.11, 0.2, 0.3, 0.45, 0.6, 0.8),
)
"""Those of a typical pair, until a budget has measured them."""

# A budget learns from this many siblings of each draft of the chain.
_RUNNERS_UP = 4
# Beyond this many tokens of a row, none is worth a row of the target's.
_WIDTH = 6


class Tree:
    """A chain, which is drawn and so never pruned, and the best side drafts around it.

    A draft's *reach* is the chance that it is kept. It is below its parent's, so the drafts with
    the highest reach always form a tree.

    Args:
        odds: The request's, if a budget weighs its drafts.
        size: The most drafts in all, or 0 for a chain.
        depth: The most in a row.
        end_tokens: Those that no row of logits need follow.

    Attributes:
        width: The tokens that it looks at in each row; enough for a fixed size, even as leaves.
        reach: That of the chain's last draft.
        side: The reach and path of each side draft, from the highest down.
        has_branched: Whether the draft model has been fed any of them.
    """

    def __init__(
        self, odds: Odds | None, size: int, depth: int, end_tokens: frozenset[int]
    ) -> None:
        self.odds, self.is_weighed = odds or USUAL_ODDS, odds is not None
        self.size, self.depth, self._end_tokens = size, depth, end_tokens
        self.width = _WIDTH if odds else max(-(-size // depth) + 1, _WIDTH)
        self.reach, self.has_branched = 1.0, False
        self.side: list[tuple[float, Path]] = []
        self._levels: list[int] = []
        self._runners_up: list[tuple[int, int, int]] = []
        self._opened: set[Path] = set()

    @property
    def room(self) -> int:
        """How many more drafts the chain may have."""
        return self.depth - len(self._levels)

    def add_draft(self, confidence: float) -> None:
        """Takes in the chain's next draft."""
        self._levels.append(bisect(CONFIDENCE_EDGES, confidence))
        self.reach *= self.odds.drawn[self._levels[-1]]

    def add_level(
        self,
        chain: Sequence[int],
        confidence: float,
        siblings: Candidates,
        children: Sequence[tuple[Path, Candidates]],
        floor: float,
    ) -> None:
        """Takes in a pass: the chain's next draft, its siblings, and the children of side drafts.

        Args:
            chain: With that draft.
            confidence: The top probability of its row.
            siblings: The best tokens of its row.
            children: The best tokens after each side draft that was opened.
            floor: No reach below this is worth a row.
        """
        before, token, above = self.reach, chain[-1], tuple(chain[:-1])
        weight = siblings.weights.get(token, 0.0)
        self.add_draft(weight if siblings.is_settled and weight else confidence)
        reaches = {path: reach for reach, path in self.side}
        others = self._add_others(above, before - self.reach, siblings, token, floor)
        self._runners_up += [(len(above), *each) for each in others[:_RUNNERS_UP]]
        for path, found in children:
            self._opened.add(path)
            left, first = reaches[path], None
            if found.is_settled and found.weights:  # Its best child is as good as a chain's.
                first, weight = next(iter(found.weights.items()))
                reach = left * self.odds.drawn[bisect(CONFIDENCE_EDGES, weight)]
                self._add((*path, first), reach, floor)
                left -= reach
            self._add_others(path, left, found, first, floor)
        self.side.sort(key=itemgetter(0), reverse=True)
        del self.side[self.size - len(chain) :]

    def unopened(self, floor: float) -> list[tuple[float, Path]]:
        """Lists the side drafts whose best child should reach above `floor` and find room."""
        room = self.size - (len(self._levels) + 1 if self.is_weighed else self.depth)
        if room <= 0:
            return []
        if len(self.side) >= room:
            floor = max(floor, self.side[room - 1][0])
        floor /= self.odds.undrafted
        return [each for each in self.side if each[0] > floor and each[1] not in self._opened]

    def to_open(self, floor: float) -> tuple[list[Path], set[Path]]:
        """Returns the side drafts to feed, parents first, and those among them that are new.

        The others are their ancestors, which no engine caches.
        """
        new = {path for _, path in self.unopened(floor)}
        needed = {path[:depth] for path in new for depth in range(1, len(path) + 1)}
        return [path for _, path in self.side if path in needed], new

    def finish(self, draft: Draft, count: int) -> Draft:
        """Adds the best `count` side drafts to the chain, and what a budget learns from."""
        draft = draft._replace(levels=self._levels, runners_up=self._runners_up)
        if not count:
            return draft
        tokens, parents = join_paths(list(draft.tokens), [path for _, path in self.side[:count]])
        return draft._replace(tokens=tokens, parents=parents)

    def _add_others(
        self, above: Path, left: float, found: Candidates, first: int | None, floor: float
    ) -> list[tuple[int, int]]:
        """Shares out the reach that a first child leaves. Returns each token and its level."""
        rest = 1.0 if first is None else max(1 - found.weights.get(first, 0.0), 1e-6)
        others = [
            (token, bisect(SHARE_EDGES, weight / rest))
            for token, weight in found.weights.items()
            if token != first
        ]
        for token, level in others:
            self._add((*above, token), left * self.odds.side[level], floor)
        return others

    def _add(self, path: Path, reach: float, floor: float) -> None:
        if reach > floor and path[-1] not in self._end_tokens:
            self.side.append((reach, path))


def add_side_drafts(feed: Feed, side: Sequence[Path]) -> None:
    """Makes a draft model's feed a tree, with a row of logits for each side draft."""
    # With the chain among its tokens, the engine's next `truncate` takes none of it for refused.
    feed.tokens = [*feed.tokens, *feed.drafts]
    feed.drafts, feed.parents = join_paths(list(feed.drafts), side)
    feed.num_logits += len(side)
