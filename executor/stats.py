"""An executor's running totals."""

from collections import Counter
from dataclasses import dataclass, field

from specstep.core.request import LlmRequest


@dataclass
class ExecutorStats:
    """Counts since the executor was made.

    Attributes:
        steps: Passes of the target.
        drafts: Times that a request had drafts checked.
        drafted: Draft tokens checked, by their position in the draft.
        accepted: Draft tokens kept, by their position in the draft.
        rank_mismatches: Times that the ranks disagreed, and adopted rank 0's values.
    """

    steps: int = 0
    drafts: int = 0
    drafted: Counter[int] = field(default_factory=Counter)
    accepted: Counter[int] = field(default_factory=Counter)
    rank_mismatches: int = 0

    def record(self, requests: list[LlmRequest]) -> None:
        """Counts one step."""
        self.steps += 1
        for request in requests:
            if num_drafts := len(request.verified_drafts):
                self.drafts += 1
                self.drafted.update(range(num_drafts))
                kept = request.py_num_accepted_draft_tokens + request.took_alternate
                self.accepted.update(range(kept))
