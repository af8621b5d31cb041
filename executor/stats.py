"""An executor's running totals."""

from collections import Counter
from dataclasses import dataclass, field

from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import StepPlan


@dataclass
class ExecutorStats:
    """Counts since the executor was made, and its present load.

    A step replaces the counters rather than changing them, so any thread may read a shallow copy.

    Attributes:
        steps: Passes of the target.
        prompt_tokens: Tokens of prompts that the target has run, which leaves out prefix hits.
        drafts: Times that a request had drafts checked.
        drafted: Draft tokens checked, by their position in the draft.
        accepted: Draft tokens kept, by their position in the draft.
        preemptions: Times that a request has made way.
        rank_mismatches: Times that the ranks disagreed, and adopted rank 0's values.
        guard_seconds: The time spent comparing the ranks.
        running: The requests in the batch.
        waiting: The requests in the queue.
        cache_usage: The share of the target's cache that requests hold.
    """

    steps: int = 0
    prompt_tokens: int = 0
    drafts: int = 0
    drafted: Counter[int] = field(default_factory=Counter)
    accepted: Counter[int] = field(default_factory=Counter)
    preemptions: int = 0
    rank_mismatches: int = 0
    guard_seconds: float = 0.0
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0

    def record(self, scheduled: ScheduledRequests, plan: StepPlan) -> None:
        """Counts one step."""
        self.steps += 1
        self.prompt_tokens += sum(len(share.chunk or ()) for share in plan.shares)
        drafted, accepted = self.drafted.copy(), self.accepted.copy()
        for request in scheduled.generation_requests:
            if num_drafts := request.last.draft.depth:
                self.drafts += 1
                drafted.update(range(num_drafts))
                accepted.update(range(request.last.num_accepted))
        self.drafted, self.accepted = drafted, accepted
