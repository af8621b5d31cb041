"""Picks the requests of each step. It reads no clock, so every rank picks alike."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import islice

from specstep.core.errors import RequestError
from specstep.core.feed import Feed
from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import Share, StepPlan
from specstep.models.engine import BoundedCache, ModelEngine

# How far down the queue a short prompt is looked for.
_LOOKAHEAD = 1024


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    """How much one step may hold.

    Attributes:
        max_seq_len: The context limit.
        max_batch_size: The most requests that run at once.
        max_num_tokens: The most prompt tokens in a step.
        draft_len: The most drafts for a request that does not set its own number.
        max_draft_len: The most drafts in a row for any request.
        tree_size: The drafts of a request that sets its own length, if it gets a tree.
    """

    max_seq_len: int
    max_batch_size: int
    max_num_tokens: int
    draft_len: int
    max_draft_len: int
    tree_size: int | None = None


class Scheduler:
    """First come, first served. When the cache is full, the newest request makes way.

    No caller shuts out the others: shorter prompts get half of each step beside a long one, and a
    group of requests that could fill most of the batch lets one of every other group run. The
    drafts that a group's requests fix for themselves count against `max_num_tokens` too.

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
        self._group_sizes: Counter[int | None] = Counter()
        self._last_groups: set[int | None] = set()

    def add(self, request: LlmRequest) -> None:
        """Queues a request, or raises `RequestError` if its id is in use."""
        if self.find(request.request_id):
            raise RequestError(f"request id {request.request_id} is already in use")
        self.waiting[request.request_id] = request
        self._group_sizes[request.group] += 1

    def find(self, request_id: int) -> LlmRequest | None:
        """Returns the waiting or running request with this id."""
        return self.running.get(request_id) or self.waiting.get(request_id)

    def first_waiting(self) -> LlmRequest | None:
        """Returns the request at the head of the queue."""
        return next(iter(self.waiting.values()), None)

    def remove(self, request_id: int) -> None:
        """Takes a request out of the queues."""
        if request := self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            self._group_sizes[request.group] -= 1
            if not self._group_sizes[request.group]:
                del self._group_sizes[request.group]

    def preempt_all(self) -> None:
        """Frees the running requests' caches. They wait first in line, in their order."""
        for request in reversed(list(self.running.values())):
            self._preempt(request)

    def schedule(self) -> ScheduledRequests:
        """Picks the requests, their prompt chunks and their room for drafts."""
        had_room = self._make_room()
        if had_room:
            self._let_in_another_group()
        chunks: dict[LlmRequest, Share] = {}
        generating, prompts = {}, []
        asked: Counter[int | None] = Counter()
        for request in self.running.values():
            if request.is_mid_prompt:
                prompts.append(request)
            elif self._can_go_on(request) and self._has_turn(request, asked):
                generating[request] = Share(depth=self._make_room_for_drafts(request))
        budget = self.limits.max_num_tokens
        if prompts and self._num_left(prompts[0]) > budget:
            budget -= self._add_shorter_prompts(chunks, prompts, budget // 2, had_room)
        for request in prompts:
            if budget and request not in chunks:
                budget -= self._add_context(chunks, request, budget)
        while had_room and budget and (admitted := self._admit(self.first_waiting(), chunks)):
            budget -= self._add_context(chunks, admitted, budget)
        scheduled = ScheduledRequests(list(chunks), list(generating))
        scheduled.plan = StepPlan([*chunks.values(), *generating.values()])
        scheduled.propose({})
        self._last_groups = {request.group for request in scheduled.all_requests()}
        return scheduled

    def _can_go_on(self, request: LlmRequest) -> bool:
        """Has a request wait for its running step if that ends it, or may use up its room."""
        if not request.num_pending:
            return True
        is_ending = len(request.tokens) + 1 >= request.last_length(self.limits.max_seq_len)
        return not is_ending and self._reserve(request)

    def _has_turn(self, request: LlmRequest, asked: Counter[int | None]) -> bool:
        """Has a request sit out once its group has fixed many drafts, and counts its own if not.

        Shortening them would make its text depend on the batch, under rejection or block.
        """
        share = self.limits.max_num_tokens // (2 if len(self._group_sizes) == 1 else 8)
        if request.group is not None and asked[request.group] >= max(share, 1):
            return False
        if depth := min(request.sampling_params.draft_len or 0, self.limits.max_draft_len):
            asked[request.group] += self.limits.tree_size or depth
        return True

    def _add_shorter_prompts(
        self,
        chunks: dict[LlmRequest, Share],
        prompts: list[LlmRequest],
        budget: int,
        may_admit: bool,
    ) -> int:
        """Adds those with less left than the oldest, shortest first, and counts their tokens."""
        waiting = islice(self.waiting.values(), _LOOKAHEAD if may_admit else 0)
        longest, spent = self._num_left(prompts[0]), 0
        for request in sorted([*prompts[1:], *waiting], key=self._num_left):
            if spent == budget or self._num_left(request) >= longest:
                break
            if request.request_id in self.running or self._admit(request, chunks):
                spent += self._add_context(chunks, request, budget - spent)
        return spent

    def _num_left(self, request: LlmRequest) -> int:
        is_running = request.request_id in self.running
        return len(request.tokens) - (self._engine.num_cached(request.request_id) * is_running)

    def _let_in_another_group(self) -> None:
        """Moves a request of a group that is not running past a large group that is."""
        sizes, first = self._group_sizes, self.first_waiting()
        if first is None or sizes.keys() <= self._last_groups:
            return
        held = Counter(request.group for request in self.running.values())
        is_full = len(self.running) >= self.limits.max_batch_size
        large = held.most_common(1)[0][0] if is_full else first.group
        can_spare = held[large] > 1 if is_full else large in self._last_groups
        if not can_spare or sizes[large] <= max(self.limits.max_batch_size // 2, 1):
            return
        served = self._last_groups | held.keys()
        others = [request for request in self.waiting.values() if request.group not in served]
        if not others:
            return
        if is_full:
            self._preempt(next(r for r in reversed(self.running.values()) if r.group == large))
        chosen = min(others, key=lambda request: sizes[request.group])
        self.waiting.move_to_end(chosen.request_id, last=False)

    def _make_room(self) -> bool:
        """Gives running requests room for their next token. Returns False if one had to leave."""
        before = self.num_preemptions
        for request_id, request in list(self.running.items()):
            while request_id in self.running and not (
                request.num_pending or self._reserve(request)
            ):
                self._preempt(next(reversed(self.running.values())))
        return self.num_preemptions == before

    def _preempt(self, request: LlmRequest) -> None:
        request_id = request.request_id
        self._release(request_id)
        request.drop_logits()
        self.waiting[request_id] = self.running.pop(request_id)
        self.waiting.move_to_end(request_id, last=False)
        self.num_preemptions += 1

    def _admit(
        self, request: LlmRequest | None, chunks: Container[LlmRequest]
    ) -> LlmRequest | None:
        if request is None or len(self.running) >= self.limits.max_batch_size:
            return None
        # Later samples of a prompt wait for the first, and then find the prompt cached.
        first = self.running.get(request.request_id - request.sample_index)
        if (first and (first.context_chunk or first in chunks)) or not self._reserve(request):
            return None
        self.running[request.request_id] = self.waiting.pop(request.request_id)
        return request

    def _add_context(
        self, chunks: dict[LlmRequest, Share], request: LlmRequest, budget: int
    ) -> int:
        start = self._engine.num_cached(request.request_id)
        chunk = range(start, min(start + budget, len(request.tokens)))
        chunks[request] = Share(chunk)
        return len(chunk)

    def _make_room_for_drafts(self, request: LlmRequest) -> int:
        limits = self.limits
        has_own_length = request.sampling_params.draft_len is not None
        most = limits.max_draft_len if has_own_length else limits.draft_len
        room = min(request.room_for_drafts(limits.max_seq_len), most)
        while room and not self._reserve(request, room):
            room //= 2  # Drafts are never worth preempting for.
        return room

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
        return self._cache.reserve(feed, request.num_pending + num_drafts)
