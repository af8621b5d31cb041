"""Speculates on the draft model itself, so that it gives the same drafts in fewer passes."""

from dataclasses import replace
from itertools import takewhile

from torch import Tensor

from specstep.core.feed import Feed
from specstep.core.request import LlmRequest
from specstep.drafter.copier import Copier
from specstep.models.engine import ModelEngine, logits_of

_MAX_GUESSES = 4


class Lookahead:
    """Adds n-gram guesses to a pass. While the drafts equal them, their rows save further passes.

    It is for one step of a lone request: a batch has no rows to spare.
    """

    def __init__(self, engine: ModelEngine, copier: Copier, request: LlmRequest) -> None:
        self._engine, self._copier, self._request = engine, copier, request
        self._ahead: list[tuple[int, Tensor]] = []  # Each cached guess, and the logits after it.

    def has_logits_after(self, token: int) -> bool:
        """Says whether the draft after this one takes no pass."""
        return bool(self._ahead) and self._ahead[0][0] == token

    def forward(self, feed: Feed, room: int) -> Tensor:
        """Returns the `[1, vocab]` logits after a feed, behind which `room` more tokens fit."""
        drafts = list(feed.drafts)
        if drafts and self.has_logits_after(drafts[-1]):
            return self._ahead.pop(0)[1]
        self.forget_guesses()
        guesses = self._copier.guess_after(self._request, drafts, min(room, _MAX_GUESSES))
        if guesses := list(takewhile(self._engine.vocab_size.__gt__, guesses)):
            feed = replace(feed, drafts=drafts + guesses, num_logits=1 + len(guesses))
        logits = logits_of(self._engine.forward([feed]))
        if guesses:
            logits, *later = logits.split(1)
            self._ahead = list(zip(guesses, later, strict=True))
        return logits

    def forget_guesses(self) -> None:
        """Takes those that were not drafted out of the cache."""
        if self._ahead:
            request_id = self._request.request_id
            self._engine.truncate(
                request_id, self._engine.num_cached(request_id) - len(self._ahead)
            )
            self._ahead = []
