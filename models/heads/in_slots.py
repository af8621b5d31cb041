"""Heads whose passes take their tokens and the target's states from slots."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specstep.core.feed import Feed
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.models.graphs import Bucket
from specstep.models.slot_model import Round, SlotModel
from specstep.models.slots import RECENT, Rows, Slots, State, lay_out, steps


class HeadInSlots(SlotModel):
    """Keeps each slot's `RECENT` last states, at their positions modulo that, in `states`.

    A step without drafts only stores them, and the head reads them some steps later.
    """

    most_behind = (RECENT - MAX_DRAFT_LEN) // 2

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self.num_unread, self.state_width = 1 - engine.shift, engine.network.width
        self._network = engine.network

    def seat(self, slots: Slots, slot: int, feed: Feed) -> None:
        """See `SlotModel.seat`."""
        super().seat(slots, slot, feed)
        states = slots.array("states", RECENT, self.state_width, dtype=torch.float32)
        last = self._network.read(self.engine.hand_over(feed))
        states[slot, (feed.num_tokens - 2) % RECENT] = last[0]

    def num_read(self, request_id: int) -> int:
        """See `SlotModel.num_read`."""
        return self.engine.num_cached(request_id) + self.engine.shift

    def reserve(self, feed: Feed, num_pending: int, depth: int, is_reading: bool) -> bool:
        """See `SlotModel.reserve`. The target's pages hold its rows too."""
        return True

    def commit(self, feed: Feed, num_read: int) -> None:
        """See `SlotModel.commit`."""
        self.engine.commit(replace(feed, num_tokens=min(num_read, feed.num_tokens)), num_read)

    def read_pass(self, state: State, rows: Rows, hidden: Mapping[int, Tensor]) -> Tensor:
        """See `SlotModel.read_pass`. The last row to run at a page's end is the true one."""
        taps = torch.cat([hidden[layer] for layer in self.engine.hidden_layers], dim=1)
        positions, size = rows.batch.positions, self.engine.cache.page_size
        ends_page = rows.is_real & (positions % size == size - 1)
        if rows.nodes is not None:
            ends_page &= rows.nodes < 0
        kept = self.engine.last_states
        pages = state["pages"][rows.slots, positions // size].where(ends_page, len(kept) - 1)
        kept.index_copy_(0, pages.long(), taps)
        return self._network.read(taps)

    def observe(self, state: State, states: Tensor, counts: Tensor, num_fed: Tensor) -> None:
        """See `SlotModel.observe`."""
        own, places = state["states"], steps(states.shape[1], counts)
        at = (steps(len(own), own)[:, None], (state["length"][:, None] - 1 + places) % RECENT)
        own[at] = states.where((places < counts[:, None])[..., None], own[at])

    def _states_of(self, state: State, rows: Rows) -> Tensor:
        return state["states"][rows.slots, (rows.batch.positions - self.engine.shift) % RECENT]


class ShiftedInSlots(HeadInSlots):
    """EAGLE's kind, which drafts a token a pass."""

    def _begin(
        self, state: State, rows: Rows, lasts: Tensor, is_drafting: Tensor, depth: int
    ) -> Round | None:
        first = self._extend(rows, self._states_of(state, rows), lasts if depth else lasts[:0])
        return Round(*first, self._extend) if depth else None

    def _extend(self, rows: Rows, states: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        return self._network.run_rows(rows.token_ids, rows.batch, states, wanted)


class BlockInSlots(HeadInSlots):
    """DFlash's kind, which drafts a block in one pass."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._size = len(engine.network.parts.masks) + 1

    def reserve(self, feed: Feed, num_pending: int, depth: int, is_reading: bool) -> bool:
        """See `SlotModel.reserve`. It is the whole block that needs room."""
        return self.engine.host.target.reserve(feed, num_pending + self._size - 1)

    def _begin(
        self, state: State, rows: Rows, lasts: Tensor, is_drafting: Tensor, depth: int
    ) -> Round | None:
        self._network.cache_states(self._states_of(state, rows), rows.batch)
        if not depth:
            return None
        parts, anchors, count = self._network.parts, state["length"] - 1, len(lasts)
        sizes = (self.engine.max_seq_len - anchors).clamp(max=self._size) * is_drafting
        bucket = Bucket.holding(count * self._size, count, self._size)
        block = lay_out(state, self.pages, bucket, anchors, sizes)
        x = parts.embed(block.token_ids).where((block.depths == 0)[:, None], parts.masks[:1])
        wanted = block.pick(block.starts[:, None] + parts.first_slot + steps(depth, anchors))
        states = self._network.run_block(x, block.batch, wanted)
        look_up = partial(self._look_up, self._network.logits(states), states)
        first = look_up(depth * steps(count, anchors), state["recent"][:, -1].clamp(min=0))
        return Round(*first, partial(_extend_block, look_up, depth))

    def _look_up(
        self, logits: Tensor, states: Tensor, at: Tensor, preceding: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = logits[at]
        if markov := self._network.parts.markov:
            logits += markov.bias(preceding, [states[at]])
        return logits, logits[:, :0]


def _extend_block(
    look_up: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    depth: int,
    rows: Rows,
    _: Tensor,
    wanted: Tensor,
) -> tuple[Tensor, Tensor]:
    places = depth * rows.slots + rows.depths.clamp(0, depth - 1)
    return look_up(places[wanted], rows.token_ids[wanted])
