"""Picks the requests of each step. It reads no clock, so every rank picks alike."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from specstep.core.feed import Feed
from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.models.engine import BoundedCache, ModelEngine


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    """How much one step may hold.

    Attributes:
        max_seq_len: The context limit.
        max_batch_size: The most requests that run at once.
        max_num_tokens: The most prompt tokens in a step.
        draft_len: The most drafts for a request that does not set its own number.
        max_draft_len: The most drafts for any request.
    """

    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    draft_len: int
    max_draft_len: int


class Scheduler:
    """First come, first served. When the cache is full, the newest request makes way.

    Args:
        engine: The target.
        limits: The size of a step.
        release: Frees a request's caches when it is preempted.
    """

    def __init__(
        self, engine: ModelEngine, limits: SchedulerLimits, release: Callable[[int], None]
    ) -> None:
        self.waiting: OrderedDict[int, LlmRequest] = OrderedDict()
        self.running: OrderedDict[int, LlmRequest] = OrderedDict()
        self.num_preemptions = 0
        self._engine = engine
        self._cache = engine if isinstance(engine, BoundedCache) else None
        self.limits = limits
        self._release = release

    def find(self, request_id: int) -> LlmRequest | None:
        """Returns the waiting or running request with this id."""
        return self.running.get(request_id) or self.waiting.get(request_id)

    def remove(self, request_id: int) -> None:
        """Takes a request out of the queues."""
        self.running.pop(request_id, None)
        self.waiting.pop(request_id, None)

    def schedule(self) -> ScheduledRequests:
        """Picks the requests, their prompt chunks and their room for drafts."""
        had_room = self._make_room()
        scheduled = ScheduledRequests()
        budget = self.limits.max_num_tokens
        for request in self.running.values():
            if not request.is_mid_prompt:
                self._add_generation(scheduled, request)
            elif budget:
                budget -= self._add_context(scheduled, request, budget)
        while had_room and budget and (admitted := self._admit(scheduled)):
            budget -= self._add_context(scheduled, admitted, budget)
        return scheduled

    def _make_room(self) -> bool:
        """Gives running requests room for their next token. Returns False if one had to leave."""
        before = self.num_preemptions
        for request_id, request in list(self.running.items()):
            while request_id in self.running and not self._reserve(request):
                self._preempt_newest()
        return self.num_preemptions == before

    def _preempt_newest(self) -> None:
        request_id, request = self.running.popitem()
        self._release(request_id)
        self.waiting[request_id] = request
        self.waiting.move_to_end(request_id, last=False)
        self.num_preemptions += 1

    def _admit(self, scheduled: ScheduledRequests) -> LlmRequest | None:
        if not self.waiting or len(self.running) >= self.limits.max_batch_size:
            return None
        request = next(iter(self.waiting.values()))
        # Later samples of a prompt wait for the first, and then find the prompt cached.
        first_is_running = any(not other.sample_index for other in scheduled.context_requests)
        if (request.sample_index and first_is_running) or not self._reserve(request):
            return None
        self.running[request.request_id] = self.waiting.pop(request.request_id)
        return request

    def _add_context(self, scheduled: ScheduledRequests, request: LlmRequest, budget: int) -> int:
        start = self._engine.num_cached(request.request_id)
        request.clear_drafts()
        request.context_chunk = range(start, min(start + budget, len(request.tokens)))
        scheduled.context_requests.append(request)
        return len(request.context_chunk)

    def _add_generation(self, scheduled: ScheduledRequests, request: LlmRequest) -> None:
        limits = self.limits
        has_own_length = request.sampling_params.draft_len is not None
        request.clear_drafts()
        request.max_drafts = limits.max_draft_len if has_own_length else limits.draft_len
        room = request.room_for_drafts(limits.max_seq_len)
        while room and not self._reserve(request, room):
            room //= 2  # Drafts are never worth preempting for.
        request.max_drafts = room
        scheduled.generation_requests.append(request)

    def _reserve(self, request: LlmRequest, num_drafts: int = 0) -> bool:
        if self._cache is None:
            return True
        length = len(request.tokens)
        num_logits = 1
        if request.wants_prompt_logits:
            num_logits = length - self._engine.num_cached(request.request_id)
        feed = Feed(
            request.request_id,
            request.tokens,
            length,
            num_logits=num_logits,
            cache_salt=request.cache_salt,
        )
        return self._cache.reserve(feed, num_drafts)
