"""Drafts by copying from the prompt, the output, or the caller's prediction."""

from specstep.core.request import ScheduledRequests
from specstep.core.validation import check_int
from specstep.drafter.base import Drafter
from specstep.drafter.copier import Copier


class NGramDrafter(Drafter):
    """Copies what followed the longest earlier occurrence of a request's last tokens.

    It looks in the prompt and the output, and in `SamplingParams.prediction`. The cost for each
    token does not grow with their length.

    Args:
        max_draft_len: The most drafts a step.
    """

    def __init__(self, max_draft_len: int = 4) -> None:
        self.max_draft_len = check_int("max_draft_len", max_draft_len)
        self._copier = Copier()

    def prepare_draft_tokens(self, scheduled: ScheduledRequests) -> None:
        """Sets `py_draft_tokens` on each generation request; empty where nothing matches."""
        for request in scheduled.generation_requests:
            request.clear_drafts()
            limit = min(self.max_draft_len, request.room_for_drafts())
            if limit and (match := self._copier.find_match(request, limit)):
                request.draft_tokens = match.tokens
                request.drafts_are_predicted = match.is_prediction

    def free(self, request_id: int) -> None:
        """Drops a request's indexes."""
        self._copier.free(request_id)
