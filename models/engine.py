"""The interface between a model and everything that drives it."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from specstep.core.feed import Feed


class ModelEngine(Protocol):
    """A causal language model that caches each request's tokens. Implement it over any model.

    An engine knows how many of a request's tokens it has cached, and a pass runs whatever is
    missing. Prefill, a draft's catch-up and resuming after preemption are that one mechanism.
    """

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""

    @property
    def max_seq_len(self) -> int:
        """The longest sequence that the engine can hold."""

    def num_cached(self, request_id: int) -> int:
        """Counts a request's cached tokens; 0 for an unknown request."""

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """Runs and caches each feed's missing tokens.

        Returns:
            `[sum of num_logits, vocab]` raw logits, in the feeds' order. The caller owns them.
        """

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets a request's tokens after the first `num_tokens`, if it has that many.

        An engine that cannot go back so exactly may forget more; the next pass feeds them again.
        """

    def free(self, request_id: int) -> None:
        """Forgets a request, if it is known."""


@runtime_checkable
class BoundedCache(Protocol):
    """What an engine adds when its cache can run out, so that a scheduler can plan for it."""

    def reserve(self, feed: Feed, num_extra: int = 0) -> bool:
        """Makes room for a feed and `num_extra` more tokens, or changes nothing and says no.

        A request with nothing cached first takes what it can of a shared prefix, short of the
        positions that the feed wants logits for. `truncate` gives unused room back.
        """

    @property
    def cache_usage(self) -> float:
        """The share of the cache that requests hold, from 0 to 1."""
