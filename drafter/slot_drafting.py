"""The device's side of drafting: copies, a model's chains and their trees, for all slots."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specstep.drafter.slot_tree import SlotTrees
from specstep.models.graphs import Bucket
from specstep.models.slot_model import Round, SlotModel
from specstep.models.slots import Order, Rows, SideDrafts, State, lay_out, steps
from specstep.sampler.slot_sampler import SlotSampler


class Drafting(NamedTuple):
    """The sizes of a step's drafting.

    Attributes:
        depth: The most drafts in a row.
        passes: The most that a model draws.
        num_side: The most side drafts.
        reading: The pass in which the model catches up, if there is one.
        copies: Whether any slot's drafts are copied.
    """

    depth: int = 0
    passes: int = 0
    num_side: int = 0
    reading: Bucket | None = None
    copies: bool = False


@dataclass(frozen=True)
class SlotProposal:
    """Where a step's drafts are written.

    Attributes:
        chain: `[slots, depth]` int64.
        side: `[slots, side drafts, depth]` int64, their paths.
        logits: `[1 or 2, slots, passes, vocab]`, that the chain was drawn from: raw, then edited.
    """

    chain: Tensor
    side: Tensor
    logits: Tensor

    def side_drafts(self) -> SideDrafts | None:
        """Describes the side drafts, if the step can have any."""
        return SideDrafts.of(self.chain, self.side) if self.side.shape[1] else None


@dataclass(frozen=True)
class SlotDrafting:
    """Fills a proposal, for one shape of step.

    Attributes:
        is_drawn: Whether drafts are drawn, or are the model's likeliest tokens.
        agree: Gives every rank rank 0's `[slots, ...]` tokens.
    """

    sizes: Drafting
    state: State
    proposal: SlotProposal
    model: SlotModel | None
    sampler: SlotSampler
    is_drawn: bool
    agree: Callable[[Tensor], Tensor]

    def __call__(self) -> None:
        """Drafts as the slots' orders say, and as far as their lengths allow."""
        state, sizes, order = self.state, self.sizes, Order.of(self.state)
        room = order.end - state["length"] - 1
        depths = order.depth.minimum(room)
        self.proposal.chain.fill_(-1), self.proposal.side.fill_(-1)
        if self.model and sizes.reading:
            # The last draft is never fed, so it needs no room in the model's own context.
            own_room = self.model.engine.max_seq_len + 1 - state["length"]
            is_reading = (order.is_reading > 0) & (room >= 0) & (own_room > 0)
            own = depths.minimum(own_room) * (is_reading & (order.copies_at == 0))
            torch.maximum(state["num_read"], order.num_read, out=state["num_read"])
            if begun := self.model.begin(state, sizes.reading, is_reading, own > 0, sizes.passes):
                self._draw(begun, own, order.num_side)
        if sizes.copies:
            self._copy(order.copies_at, depths)

    def _copy(self, found_at: Tensor, depths: Tensor) -> None:
        """A copy starts with the token that it was found after, and later steps may have run on."""
        copies, chain = self.state["copies"], self.proposal.chain
        places = steps(chain.shape[1] + 1, chain)
        at = (self.state["length"] - found_at)[:, None] + places
        tokens = copies.gather(1, at.clamp(0, copies.shape[1] - 1))
        fits = (found_at > 0) & (tokens[:, 0] == self.state["recent"][:, -1])
        torch.where(places[1:] <= (depths * fits)[:, None], tokens[:, 1:], chain, out=chain)

    def _draw(self, begun: Round, depths: Tensor, num_side: Tensor) -> None:
        sampler, chain, kept = self.sampler, self.proposal.chain, self.proposal.logits
        count, table = len(chain), sampler.draft_table(self.is_drawn)
        logits, states, trees = begun.logits, begun.states, None
        if self.sizes.num_side:
            trees = SlotTrees(self.proposal.side, num_side, states.shape[1])
        actives, zero = depths > steps(self.sizes.passes, depths)[:, None], logits.new_zeros(())
        chain_passes = self._chain_passes(depths)
        for level, is_active in enumerate(actives):
            forks = chain[:, None]
            if level and trees:
                forks = torch.cat((forks, trees.paths), dim=1)
                logits, states = self._extend_trees(begun, level, is_active, states, trees)
            elif level:
                next_rows, wanted = next(chain_passes)
                logits, states = begun.extend(next_rows, states[:, 0][next_rows.slots], wanted)
            if (missing := kept.shape[-1] - logits.shape[1]) != 0:
                logits = functional.pad(logits, (0, missing), value=-math.inf)
            rows = logits.unflatten(0, (count, -1))
            torch.where(is_active[:, None], rows[:, 0], zero, out=kept[0, :, level])
            if len(kept) > 1:
                slots = steps(len(logits), chain) // forks.shape[1]
                sampler.edit(logits, slots, forks.flatten(0, 1))
                torch.where(is_active[:, None], rows[:, 0], zero, out=kept[1, :, level])
            drawn = sampler.draw(kept[-1, :, level], table, chain[:, :level])
            drawn, states = self.agree(drawn.where(is_active, -1)), states.unflatten(0, (count, -1))
            if trees:
                found = sampler.rank(logits, forks, self.sizes.num_side + 1)
                trees.grow(forks, drawn, *found, states, sampler.knows_noise())
            chain[:, level] = drawn
        if trees:
            trees.paths.copy_(self.agree(trees.paths))

    def _chain_passes(self, depths: Tensor) -> Iterator[tuple[Rows, Tensor]]:
        """Yields the rows that run each chain's last draft, and the wanted ones, pass by pass.

        One layout serves them all: a slot whose chain is complete runs its last row again.
        """
        assert self.model
        state, chain = self.state, self.proposal.chain
        bucket = Bucket.holding(len(chain), len(chain), 1)
        rows = lay_out(state, self.model.pages, bucket, state["length"], (depths > 1).long())
        lasts = (depths[rows.slots] - 2).clamp(min=0) * rows.is_real
        places = steps(self.sizes.passes - 1, chain)[:, None].minimum(lasts)
        positions, wanted = (rows.batch.positions + places).int(), rows.pick(rows.starts)
        for place, position, depth in zip(places, positions, places + 1, strict=True):
            token_ids = chain[rows.slots, place].clamp(min=0)
            batch = replace(rows.batch, positions=position)
            yield rows._replace(token_ids=token_ids, batch=batch, depths=depth), wanted

    def _extend_trees(
        self, begun: Round, level: int, is_active: Tensor, states: Tensor, trees: SlotTrees
    ) -> tuple[Tensor, Tensor]:
        """Runs each chain's last draft, and all side drafts, which no model caches."""
        assert self.model
        chain, side = self.proposal.chain, self.proposal.side_drafts()
        width = 1 + self.sizes.num_side
        bucket = Bucket.holding(len(chain) * width, len(chain), width)
        first = self.state["length"] + (level - 1)
        rows = lay_out(self.state, self.model.pages, bucket, first, is_active.long(), chain, side)
        assert rows.nodes is not None
        parents = torch.cat((states[:, :1], trees.states), dim=1)[rows.slots, rows.nodes + 1]
        return begun.extend(rows, parents, rows.pick(rows.starts[:, None] + steps(width, chain)))
