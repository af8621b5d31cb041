"""Speculates on the draft model itself, so that it gives the same drafts in fewer passes."""

from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor

from specstep.core.feed import Feed
from specstep.core.request import LlmRequest
from specstep.core.tree import Path
from specstep.drafter.copier import Copier
from specstep.drafter.tree import add_side_drafts
from specstep.models.engine import ModelEngine, logits_of

_MAX_GUESSES = 4


class Lookahead:
    """Adds n-gram guesses to a pass. While the drafts equal them, their rows save further passes.

    It is for one step of a lone request: a batch has no rows to spare.
    """

    def __init__(self, engine: ModelEngine, copier: Copier, request: LlmRequest) -> None:
        self._engine, self._copier, self._request = engine, copier, request
        self._ahead: list[tuple[int, Tensor]] = []  # Each cached guess, and the logits after it.
        self._given: list[Tensor] = []

    def has_logits_after(self, token: int) -> bool:
        """Says whether the draft after this one takes no pass."""
        return bool(self._ahead) and self._ahead[0][0] == token

    def forward(self, feed: Feed, room: int, side: Sequence[Path] | None = None) -> Tensor:
        """Returns the `[1 + len(side), vocab]` logits after a feed and after its side drafts.

        Args:
            feed: A chain.
            room: The tokens that fit behind it.
            side: Only for a feed that takes a pass.
        """
        drafts = list(feed.drafts)
        is_at_hand = drafts and self.has_logits_after(drafts[-1])
        logits = self._ahead.pop(0)[1] if is_at_hand else self._run(feed, drafts, room, side)
        self._given.append(logits[:1] if side else logits)
        return logits

    def finish(self) -> Tensor:
        """Returns all the logits that it has given, as `[drafts, vocab]`."""
        self._forget_guesses()
        return torch.cat(self._given)

    def _run(self, feed: Feed, drafts: list[int], room: int, side: Sequence[Path] | None) -> Tensor:
        self._forget_guesses()
        guesses = self._copier.guess_after(self._request, drafts, min(room, _MAX_GUESSES))
        guesses = list(takewhile(self._engine.vocab_size.__gt__, guesses))
        feed.drafts, feed.num_logits = drafts + guesses, 1 + len(guesses)
        feed.return_generation_logits = True
        if side is not None:
            add_side_drafts(feed, side)
        logits = logits_of(self._engine.forward([feed]))
        self._ahead = [(token, logits[row : row + 1]) for row, token in enumerate(guesses, 1)]
        if side and guesses:
            return torch.cat((logits[:1], logits[1 + len(guesses) :]))
        return logits[:1] if guesses else logits

    def _forget_guesses(self) -> None:
        """Takes those that were not drafted out of the cache."""
        if self._ahead:
            request_id = self._request.request_id
            self._engine.truncate(
                request_id, self._engine.num_cached(request_id) - len(self._ahead)
            )
            self._ahead = []
