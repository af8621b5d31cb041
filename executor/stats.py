"""An executor's running totals."""

import time
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch

from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import StepPlan

Stage: TypeAlias = Literal["draft", "target"]

# The share of `AutoReport.speed_up` that each step replaces.
_FADE = 0.05


@dataclass
class ExecutorStats:
    """Counts since the executor was made, and its present load.

    A step replaces the counters rather than changing them, so any thread may read a shallow copy.

    Attributes:
        source: Where drafts come from that are not copies: `"model"`, `"head"` or `"custom"`.
        steps: Passes of the target.
        prompt_tokens: Tokens of prompts that the target has run, which leaves out prefix hits.
        prefix_queries: Tokens of the prompts that have begun.
        prefix_hits: Those of them that were in the prefix cache.
        drafts: Times that a request had drafts checked.
        drafted: Draft tokens checked, by their position in the draft.
        accepted: Draft tokens kept, by their position in the draft.
        drafted_by_source: Draft tokens checked, by `source` or `"copy"`.
        accepted_by_source: Draft tokens kept, likewise.
        seconds: See `StageClock`.
        auto_speed_up: See `AutoReport.speed_up`.
        auto_skips: See `AutoReport.skips`.
        preemptions: Times that a request has made way.
        rank_mismatches: Times that the ranks disagreed, and adopted rank 0's values.
        guard_seconds: The time spent comparing the ranks.
        running: The requests in the batch.
        waiting: The requests in the queue.
        cache_usage: The share of the target's cache that requests hold.
    """

    source: str = "model"
    steps: int = 0
    prompt_tokens: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    drafts: int = 0
    drafted: Counter[int] = field(default_factory=Counter)
    accepted: Counter[int] = field(default_factory=Counter)
    drafted_by_source: Counter[str] = field(default_factory=Counter)
    accepted_by_source: Counter[str] = field(default_factory=Counter)
    seconds: dict[Stage, float] = field(default_factory=dict)
    auto_speed_up: float | None = None
    auto_skips: Counter[str] = field(default_factory=Counter)
    preemptions: int = 0
    rank_mismatches: int = 0
    guard_seconds: float = 0.0
    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0

    def begin(self, scheduled: ScheduledRequests) -> None:
        """Notes the requests that leave the queue for the first time, before their step."""
        for request in scheduled.context_requests:
            if request.started_at is None:
                request.started_at = time.monotonic()
                request.num_cached_tokens = (request.context_chunk or range(0)).start
                self.prefix_queries += request.prompt_len
                self.prefix_hits += request.num_cached_tokens

    def record(self, scheduled: ScheduledRequests, plan: StepPlan) -> None:
        """Counts one step."""
        self.steps += 1
        self.prompt_tokens += sum(len(share.chunk or ()) for share in plan.shares)
        drafted, accepted = self.drafted.copy(), self.accepted.copy()
        offered, kept = self.drafted_by_source.copy(), self.accepted_by_source.copy()
        for request in scheduled.generation_requests:
            draft, num_accepted, _ = request.last
            if num_drafts := draft.depth:
                self.drafts += 1
                drafted.update(range(num_drafts))
                accepted.update(range(num_accepted))
                source = "copy" if draft.is_copied else self.source
                offered[source] += num_drafts
                kept[source] += num_accepted
        self.drafted, self.accepted = drafted, accepted
        self.drafted_by_source, self.accepted_by_source = offered, kept


class StageClock:
    """Adds up the time of a step's stages.

    The host runs ahead of a GPU, so there the marks are events in its stream. They are read once
    the GPU has passed them, and never waited for.

    Attributes:
        seconds: The totals, which are replaced rather than changed.
    """

    def __init__(self, device: Any) -> None:
        self.seconds: dict[Stage, float] = {"draft": 0.0, "target": 0.0}
        is_gpu = str(device).startswith("cuda") and torch.cuda.is_initialized()
        self._gpu = device if is_gpu else None
        self._events: deque[tuple[Stage | None, torch.cuda.Event]] = deque()
        self._last = 0.0

    def mark(self, ended: Stage | None = None) -> None:
        """Counts the time since the last mark for a stage, or for none."""
        if self._gpu is None:
            start, self._last = self._last, time.perf_counter()
            self.add(ended, self._last - start)
            return
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        self._events.append((ended, event))

    def read_marks(self) -> None:
        """Takes in the marks that a GPU has passed."""
        events = self._events
        while len(events) > 1 and events[1][1].query():
            (_, start), (ended, end) = events.popleft(), events[0]
            self.add(ended, start.elapsed_time(end) / 1000)

    def add(self, stage: Stage | None, seconds: float) -> None:
        """Counts time for a stage, or for none."""
        if stage:
            self.seconds = self.seconds | {stage: self.seconds[stage] + seconds}


@dataclass
class AutoReport:
    """What a budget expects of its plans, and why it drafts nothing where it does.

    Attributes:
        speed_up: The latest steps' expected speed over plain decoding's; `None` before the first.
        skips: The times that a request got no drafts in a step, by `length_policy.SKIP_REASONS`.
    """

    speed_up: float | None = None
    skips: Counter[str] = field(default_factory=Counter)

    def note(self, speed_up: float, skips: Collection[str]) -> None:
        """Takes in one step's plan, with a reason for each request that got no drafts."""
        before = self.speed_up or speed_up
        self.speed_up = before + _FADE * (speed_up - before)
        if skips:
            self.skips = self.skips + Counter(skips)
