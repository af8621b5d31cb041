"""The host's side of drafting in slots: what to ask of each, while it is a step behind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specstep.core.feed import Feed
from specstep.core.processors import may_have_state
from specstep.core.request import LlmRequest
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.step import Copy
from specstep.drafter.head_watch import HeadWatch
from specstep.drafter.slot_drafting import Drafting
from specstep.models.graphs import Bucket
from specstep.models.slot_model import SlotModel
from specstep.models.slots import Order, Slots

# A step's tokens may come between a copy's start and the drafts, and it ends with padding.
_COPY_WIDTH = 2 * MAX_DRAFT_LEN + 3


class Asked(NamedTuple):
    """A slot's order, and the copy that goes with it."""

    order: Order
    copy: Copy | None = None

    @property
    def is_drawing(self) -> bool:
        """Whether a model is to draft."""
        return self.order.depth > 0 and self.copy is None


IDLE = Asked(Order())


@dataclass(frozen=True)
class SlotDrafter:
    """A drafter, as a captured step needs it. Its arguments are those of the drafter itself.

    Attributes:
        model: What drafts where nothing is copied.
        is_drawn: Whether its drafts are drawn.
        find_copy: Finds the copies that no plan has chosen, where there is no model.
        watch: A head's.
    """

    max_draft_len: int
    model: SlotModel | None = None
    is_drawn: bool = False
    max_total_draft_tokens: int | None = None
    find_copy: Callable[[LlmRequest, int], Copy | None] | None = None
    watch: HeadWatch | None = None

    def plan(
        self,
        slots: Slots,
        requests: Sequence[LlmRequest | None],
        running: Sequence[Order],
        max_seq_len: int,
    ) -> tuple[list[Asked], Drafting]:
        """Makes room for the slots' drafts, and gives the device their orders.

        Args:
            slots: The device's.
            requests: By slot, or `None` for one that is not in this step.
            running: By slot, its order in the step that the host has not seen the end of.
            max_seq_len: The context limit.
        """
        pairs = list(zip(requests, running, strict=True))
        asked = [self._ask(each, last, max_seq_len) if each else IDLE for each, last in pairs]
        reading = self._plan_reading(pairs, asked) if self.model else None
        slots.write_rows("order", [each.order for each in asked])
        if copies := any(each.copy for each in asked):
            slots.array("copies", _COPY_WIDTH)
            rows = [
                [request.tokens[-1], *each.copy.tokens][: _COPY_WIDTH - 1]
                if request and each.copy
                else []
                for request, each in zip(requests, asked, strict=True)
            ]
            slots.write_rows("copies", [row + [-1] * (_COPY_WIDTH - len(row)) for row in rows])
        depth = max(each.order.depth for each in asked)
        passes = max(each.order.depth * each.is_drawing for each in asked)
        num_side = max(each.order.num_side for each in asked)
        # Unused places cost next to nothing, and each new size is another capture.
        return asked, Drafting(_round_up(depth), passes, _round_up(num_side), reading, copies)

    def _ask(self, request: LlmRequest, last: Order, max_seq_len: int) -> Asked:
        end, room = request.last_length(max_seq_len), request.room_for_drafts(max_seq_len)
        copy = request.share.copy
        if room and self.find_copy and not copy:
            room = min(room, self.max_draft_len)
            copy = self.find_copy(request, room)
        if room and copy:
            return Asked(Order(end, min(room, len(copy.tokens)), 0, len(request.tokens)), copy)
        depth, model, feed = min(room, self.max_draft_len), self.model, settled(request)
        if not (
            depth and model and model.reserve(feed, request.num_pending, depth, last.is_reading)
        ):
            return Asked(Order(end))
        size = self.max_total_draft_tokens if request.share.size is None else request.share.size
        is_chain = not size or may_have_state(request.sampling_params.logits_processor)
        return Asked(Order(end, depth, 0 if is_chain else max((size or 0) - depth, 0)))

    def _plan_reading(
        self, pairs: Sequence[tuple[LlmRequest | None, Order]], asked: list[Asked]
    ) -> Bucket | None:
        """Adds to the orders who catches up, and returns a bucket for the most rows it can take."""
        model = self.model
        assert model
        readers = {slot: each for slot, (each, _) in enumerate(pairs) if each}
        if not model.most_behind:
            readers = {slot: each for slot, each in readers.items() if asked[slot].is_drawing}
        model.prepare([settled(r) for slot, r in readers.items() if not pairs[slot][1].is_reading])
        counts = [self._most_behind(each, pairs[slot][1]) for slot, each in readers.items()]
        if max(counts, default=0) <= model.most_behind and not any(a.is_drawing for a in asked):
            return None
        for slot, request in readers.items():
            order, num_read = asked[slot].order, model.num_read(request.request_id)
            asked[slot] = Asked(order._replace(is_reading=1, num_read=num_read), asked[slot].copy)
        return Bucket.holding(sum(counts), len(pairs), max(counts))

    def _most_behind(self, request: LlmRequest, last: Order) -> int:
        model, pending = self.model, request.num_pending
        assert model
        if not last.is_reading:
            unread = len(request.tokens) - model.num_read(request.request_id)
            return unread + pending - model.num_unread
        # A whole model has cached its chain but for the last draft. A head caches no draft.
        return pending if model.most_behind or last.num_side else 2


def settled(request: LlmRequest) -> Feed:
    """Describes the tokens that the host has of a request."""
    tokens = request.tokens
    return Feed(request.request_id, tokens, len(tokens), cache_salt=request.cache_salt)


def _round_up(count: int) -> int:
    return count if count <= 4 else -(-count // 4) * 4
