"""Grows the trees of all slots on the device, by the odds that `Tree` starts with."""

from functools import cache

import torch
from torch import Tensor

from specstep.drafter.tree import CONFIDENCE_EDGES, SHARE_EDGES, USUAL_ODDS
from specstep.models.slots import count_tokens, steps


@cache
def _tables(device: torch.device) -> list[Tensor]:
    values = (CONFIDENCE_EDGES, USUAL_ODDS.drawn, SHARE_EDGES, USUAL_ODDS.side)
    return [torch.tensor(each, dtype=torch.float32, device=device) for each in values]


class SlotTrees:
    """Each slot's best side drafts so far, by falling reach, and so with parents first.

    A *fork* is a row of the last pass: the chain's, and after the first pass each side draft's.

    Args:
        paths: `[slots, nodes, depth]`, all -1. It is kept up to date.
        limits: `[slots]`, the most side drafts.
        width: That of a draft model's state.

    Attributes:
        states: `[slots, nodes, width]`, the state of each one's parent.
    """

    def __init__(self, paths: Tensor, limits: Tensor, width: int) -> None:
        self.paths, self._has_room = paths, steps(paths.shape[1], paths) < limits[:, None]
        self._reach = paths.new_zeros(paths.shape[:2], dtype=torch.float32)
        self._chain_reach = self._reach.new_ones((len(paths), 1))
        self._is_new = torch.zeros_like(self._has_room)
        self.states = self._reach.new_zeros((*paths.shape[:2], width))

    def grow(
        self,
        forks: Tensor,
        drawn: Tensor,
        tokens: Tensor,
        weights: Tensor,
        states: Tensor,
        knows_noise: Tensor,
    ) -> None:
        """Takes in a pass.

        Args:
            forks: `[slots, forks, depth]`, the path of each.
            drawn: `[slots]`, the chain's next draft, or -1 where the tree is complete.
            tokens: `[slots, forks, n]`, the best after each fork.
            weights: `[slots, forks, n]`, the draft's belief in them.
            states: `[slots, forks, width]`.
            knows_noise: `[slots]` bool; see `Candidates.is_settled`.
        """
        count, width = tokens.shape[1:]
        above = torch.cat((self._chain_reach, self._reach * self._is_new), dim=1)[:, :count]
        shares, chance = _share_out(drawn, tokens, weights, knows_noise)
        new = (shares * (above * (drawn >= 0)[:, None])[..., None]).flatten(1)
        self._chain_reach = self._chain_reach * chance[:, None]

        size = self.paths.shape[1]
        reach, order = torch.cat((self._reach, new), dim=1).sort(descending=True, stable=True)
        self._reach, order = reach[:, :size] * self._has_room, order[:, :size]
        self._is_new, places = order >= size, (order - size).clamp(min=0)
        at = (steps(len(order), order)[:, None], order.where(~self._is_new, size + places // width))
        paths = torch.cat((self.paths, forks), dim=1)[at]
        is_next = steps(paths.shape[2], paths) == count_tokens(paths)[..., None]
        last = tokens.flatten(1).gather(1, places)[..., None]
        paths = last.where(is_next & self._is_new[..., None], paths)
        self.paths.copy_(paths.where((self._reach > 0)[..., None], -1))
        self.states = torch.cat((self.states, states), dim=1)[at]


def _share_out(
    drawn: Tensor, tokens: Tensor, weights: Tensor, knows_noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each token's share of its fork's reach as a side draft, and the chain's share."""
    confidence_edges, drawn_odds, share_edges, side_odds = _tables(tokens.device)
    top, best = weights.max(-1)
    # Where the noise is known, a side draft's best child is as good as a chain's.
    firsts = tokens.gather(-1, best[..., None])[..., 0].where(knows_noise[:, None], -1)
    firsts[:, 0] = drawn
    is_first = tokens == firsts[..., None]
    own = (weights * is_first).sum(-1)
    levels = torch.bucketize(own.where(knows_noise[:, None], top), confidence_edges, right=True)
    chance = drawn_odds[levels] * (firsts >= 0)
    rest = (1 - own).clamp(min=1e-6)[..., None]
    others = side_odds[torch.bucketize(weights / rest, share_edges, right=True)]
    shares = chance[..., None].where(is_first, (1 - chance[..., None]) * others) * (weights > 0)
    shares[:, 0] *= ~is_first[:, 0]
    return shares, chance[:, 0]
