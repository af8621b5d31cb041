"""Speculates on the draft model itself, so that it gives the same drafts in fewer passes."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from torch import Tensor

from specstep.core.feed import Feed
from specstep.core.request import LlmRequest
from specstep.drafter.copier import Copier
from specstep.drafter.model_drafter import Draft, ModelDrafter, Proceed
from specstep.models.engine import ModelEngine

_MAX_GUESSES = 4


class LookaheadDrafter(ModelDrafter):
    """Adds n-gram guesses to a pass. While the drafts equal them, their rows save further passes.

    It suits an engine whose pass takes about as long for a few rows as for one, and that can
    truncate anywhere. A batch has no such rows to spare, so only a lone request gets guesses.

    Attributes:
        copier: Finds the guesses.
        skipped_pass: Whether the last draft came from an earlier pass's row.
    """

    def __init__(self, draft_engine: ModelEngine, sampler: Any, max_draft_len: int) -> None:
        super().__init__(draft_engine, sampler, max_draft_len)
        self.copier = Copier()
        self.skipped_pass = False
        self._lone: Draft | None = None
        self._ahead: list[tuple[int, Tensor]] = []  # Each cached guess, and the logits after it.

    @property
    def skips_next_pass(self) -> bool:
        """Whether the logits for the next draft are at hand."""
        return bool(self._lone and self._ahead and self._ahead[0][0] == self._lone.tokens[-1])

    def free(self, request_id: int) -> None:
        """Drops a request from the draft's cache and from the n-gram index."""
        super().free(request_id)
        self.copier.free(request_id)

    def _run(self, drafts: list[Draft], proceed: Proceed | None) -> None:
        self._lone, self._ahead = drafts[0] if len(drafts) == 1 else None, []
        super()._run(drafts, proceed)
        self._forget_guesses(drafts[0].request)
        self._lone = None

    def _forward(self, feeds: list[Feed]) -> Tensor:
        self.skipped_pass = self.skips_next_pass
        if self.skipped_pass:
            return self._ahead.pop(0)[1]
        if (draft := self._lone) is None:
            return super()._forward(feeds)
        self._forget_guesses(draft.request)
        drafts = list(draft.tokens)
        room = min(draft.limit - 1 - len(drafts), _MAX_GUESSES)
        guesses = self.copier.guess_after(draft.request, drafts, room)
        guesses = list(takewhile(self.draft_engine.vocab_size.__gt__, guesses))
        feed = replace(feeds[0], drafts=drafts + guesses, num_logits=1 + len(guesses))
        logits, *later = self.draft_engine.forward([feed]).split(1)
        self._ahead = list(zip(guesses, later, strict=True))
        return logits

    def _forget_guesses(self, request: LlmRequest) -> None:
        if self._ahead:
            num_drafted = self.draft_engine.num_cached(request.request_id) - len(self._ahead)
            self.draft_engine.truncate(request.request_id, num_drafted)
            self._ahead = []
