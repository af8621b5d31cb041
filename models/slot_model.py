"""A draft model whose passes take their tokens and lengths from slots."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from specstep.core.feed import Feed
from specstep.models.graphs import Bucket
from specstep.models.slots import Rows, Slots, State, lay_out


class Round(NamedTuple):
    """One step's drafting, once the model has caught up. A *state* is `[width]`, perhaps empty.

    Attributes:
        logits: `[slots, vocab]`, after each slot's newest token.
        states: `[slots, width]`, from the same rows.
        extend: Runs rows of drafts, given each one's parent's state and the `[wanted]` rows, and
            returns their logits and states.
    """

    logits: Tensor
    states: Tensor
    extend: Callable[[Rows, Tensor, Tensor], tuple[Tensor, Tensor]]


class SlotModel(ABC):
    """What drafts in slots. The array `num_read` holds how many positions it has cached.

    Methods that take a `State` run on the device alone, and the others on the host.

    Attributes:
        engine: The same model, for passes outside the slots.
        pages: The name of its page table.
        num_unread: How many of a slot's last tokens it leaves out when it catches up.
        most_behind: If not 0, it must catch up before it is further behind than this.
        state_width: The width of what `read_pass` gives.
    """

    pages, num_unread, most_behind, state_width = "pages", 0, 0, 0

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def seat(self, slots: Slots, slot: int, feed: Feed) -> None:
        """Takes in a request whose prompt the target has run."""
        slots.array("num_read")

    @abstractmethod
    def num_read(self, request_id: int) -> int:
        """Counts the positions that it is known to have cached."""

    @abstractmethod
    def reserve(self, feed: Feed, num_pending: int, depth: int, is_reading: bool) -> bool:
        """Makes room to draft, or says no.

        Args:
            feed: The tokens that the host has.
            num_pending: The most that a running step may add to them.
            depth: The drafts.
            is_reading: Whether the model is in that running step.
        """

    def prepare(self, feeds: Sequence[Feed]) -> None:  # noqa: B027
        """Runs what requests that are about to draft are too far behind on."""

    @abstractmethod
    def commit(self, feed: Feed, num_read: int) -> None:
        """Records how far a step has got. `feed` has the tokens that the target has cached."""

    def begin(
        self, state: State, bucket: Bucket, is_reading: Tensor, is_drafting: Tensor, depth: int
    ) -> Round | None:
        """Catches up with some slots, and returns the round of those that draft, if `depth`."""
        first, end = state["num_read"], state["length"] - self.num_unread
        counts = (end - first) * is_reading
        rows = lay_out(state, self.pages, bucket, first, counts)
        first += counts
        return self._begin(state, rows, rows.pick(rows.starts + counts - 1), is_drafting, depth)

    @abstractmethod
    def _begin(
        self, state: State, rows: Rows, lasts: Tensor, is_drafting: Tensor, depth: int
    ) -> Round | None:
        """Runs the `rows` that catch up, of which `[slots]` `lasts` are each slot's last."""

    def read_pass(self, state: State, rows: Rows, hidden: Mapping[int, Tensor]) -> Tensor:
        """Turns the target's `hidden_layers` into `[rows, state_width]`."""
        return rows.is_real.new_empty((len(rows.is_real), 0))

    @abstractmethod
    def observe(self, state: State, states: Tensor, counts: Tensor, num_fed: Tensor) -> None:
        """Takes in a verdict, before the slots' lengths do.

        Args:
            state: The slots'.
            states: `[slots, depth + 1, state_width]`, of the rows that gave the new tokens.
            counts: `[slots]`, the new tokens.
            num_fed: `[slots]`, the first of them that were drafts and ran in this model.
        """


class WholeModel(SlotModel):
    """A `NativeEngine` as the draft, with a cache of its own."""

    pages = "draft pages"

    def num_read(self, request_id: int) -> int:
        """See `SlotModel.num_read`."""
        return self.engine.num_cached(request_id)

    def reserve(self, feed: Feed, num_pending: int, depth: int, is_reading: bool) -> bool:
        """See `SlotModel.reserve`. A prefix hit would drop the pages that a running step fills."""
        feed = replace(feed, cache_salt=None) if is_reading else feed
        return self.engine.reserve(feed, num_pending + depth - 1)

    def prepare(self, feeds: Sequence[Feed]) -> None:
        """See `SlotModel.prepare`."""
        vocab, behind = self.engine.vocab_size, []
        for feed in feeds:
            if feed.num_tokens - self.num_read(feed.request_id) > 2:
                tokens = [token if token < vocab else 0 for token in feed.tokens]
                behind.append(
                    replace(feed, tokens=tokens, num_tokens=len(tokens) - 1, num_logits=0)
                )
        if behind:
            self.engine.forward(behind)

    def commit(self, feed: Feed, num_read: int) -> None:
        """See `SlotModel.commit`."""
        if (count := min(num_read, len(feed.tokens) - 1)) > self.num_read(feed.request_id):
            self.engine.cache.commit(replace(feed, num_tokens=count))

    def observe(self, state: State, states: Tensor, counts: Tensor, num_fed: Tensor) -> None:
        """See `SlotModel.observe`."""
        state["num_read"].add_(num_fed)

    def _begin(
        self, state: State, rows: Rows, lasts: Tensor, is_drafting: Tensor, depth: int
    ) -> Round:
        return Round(*self._extend(rows, lasts, lasts), self._extend)

    def _extend(self, rows: Rows, _: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        token_ids = rows.token_ids * (rows.token_ids < self.engine.vocab_size)
        logits = self.engine.decoder.forward(token_ids, rows.batch, wanted)
        return logits, logits[:, :0]
