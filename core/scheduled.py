"""One step's requests, which its stages hand on with the step's plan and proposal."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from specstep.core.feed import Feed
from specstep.core.request import LlmRequest
from specstep.core.step import NO_DRAFT, Draft, Prices, Proposal, StepPlan


class Stopwatch:
    """Times a drafter's passes for a budget. Without a clock it does nothing.

    Attributes:
        passes: The rows and the seconds of each.
    """

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self.passes: list[tuple[int, float]] = []
        self._clock, self._start = clock, clock() if clock else 0.0

    def lap(self, rows: int = 0, num_passes: int = 1) -> float:
        """Returns the seconds since the last call, and notes them as passes of any `rows`."""
        if self._clock is None:
            return 0.0
        start, self._start = self._start, self._clock()
        if rows:
            self.passes.append((rows, (self._start - start) / num_passes))
        return self._start - start


@dataclass
class ScheduledRequests:
    """One step's requests, in the order of their rows of logits.

    Attributes:
        context_requests: Those whose prompt is being fed.
        generation_requests: Those that have a token already, and may get drafts.
        prices: Those of `plan`.
        stopwatch: Is told of the drafter's passes.
        notes: What a budget keeps from its plan until it sees the outcome.
    """

    context_requests: list[LlmRequest] = field(default_factory=list)
    generation_requests: list[LlmRequest] = field(default_factory=list)
    prices: Prices | None = field(default=None, repr=False)
    stopwatch: Stopwatch = field(default_factory=Stopwatch, repr=False, compare=False)
    notes: Sequence[Any] = field(default=(), repr=False, compare=False)

    @property
    def batch_size(self) -> int:
        """The number of requests."""
        return len(self.context_requests) + len(self.generation_requests)

    @property
    def plan(self) -> StepPlan:
        """What the step is to run. Each request's `context_chunk` and `max_drafts` show it."""
        return StepPlan([request.share for request in self.all_requests()], self.prices)

    @plan.setter
    def plan(self, plan: StepPlan) -> None:
        self.prices = plan.prices
        for request, share in zip(self.all_requests(), plan.shares, strict=True):
            request.share = share

    @property
    def proposal(self) -> Proposal:
        """The step's drafts. Each request's `py_draft_` fields show it, and can change it."""
        return Proposal([request.draft for request in self.all_requests()])

    @proposal.setter
    def proposal(self, proposal: Proposal) -> None:
        for request, draft in zip(self.all_requests(), proposal.drafts, strict=True):
            request.draft, request.used_draft = draft, NO_DRAFT

    def all_requests(self) -> list[LlmRequest]:
        """Lists the context requests and then the generation requests."""
        return [*self.context_requests, *self.generation_requests]

    def propose(self, drafts: Mapping[LlmRequest, Draft]) -> None:
        """Sets `proposal` to these drafts, and to none for the other requests."""
        self.proposal = Proposal([drafts.get(request, NO_DRAFT) for request in self.all_requests()])

    def feeds(self, hidden_layers: Sequence[int] = ()) -> list[Feed]:
        """Describes the target's pass. See `LlmRequest.feed`."""
        return [request.feed(hidden_layers) for request in self.all_requests()]
