"""The step loop."""

import reprlib
import sys
import warnings
from functools import partial
from itertools import takewhile
from numbers import Integral
from typing import Any

from torch import Tensor

from specstep.core.errors import RequestError
from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.core.results import FinishReason
from specstep.core.validation import check_int, check_vocabulary
from specstep.drafter.auto_drafter import AutoDrafter
from specstep.drafter.base import Drafter
from specstep.executor.alternates import follow_alternates
from specstep.executor.scheduler import Scheduler, SchedulerLimits
from specstep.executor.stats import ExecutorStats
from specstep.models.engine import ModelEngine
from specstep.sampler import TorchSampler


class PyExecutor:
    """Runs requests with continuous batching. It is for one thread at a time.

    Args:
        engine: The target model.
        sampler: Verifies the drafts and draws the tokens.
        drafter: Without one, decoding is plain.
        draft_len: The most drafts for a request that does not set its own number; by default as
            many as the drafter and the sampler allow.
        max_num_tokens: The most prompt tokens in a step. Longer prompts are fed in chunks.

    Attributes:
        max_seq_len: The context limit: the lower of the engine's and the sampler's.
    """

    def __init__(
        self,
        engine: ModelEngine,
        sampler: TorchSampler,
        drafter: Drafter | None = None,
        *,
        draft_len: int | None = None,
        max_num_tokens: int = 512,
    ) -> None:
        self.engine, self.sampler, self.drafter = engine, sampler, drafter
        self.max_seq_len = min(engine.max_seq_len, sampler.max_seq_len)
        self._stats = ExecutorStats()
        sampler.vocab_size = engine.vocab_size
        self._has_warned = False
        max_draft_len = sampler.args.max_draft_len if drafter else 0
        if draft_len is None:
            draft_len = drafter.max_draft_len if drafter else 0
        limits = SchedulerLimits(
            max_seq_len=self.max_seq_len,
            max_batch_size=sampler.args.max_num_sequences or sys.maxsize,
            max_num_tokens=check_int("max_num_tokens", max_num_tokens, 1),
            draft_len=min(check_int("draft_len", draft_len), max_draft_len),
            max_draft_len=max_draft_len,
        )
        # Not a method: a cycle would keep the models until the garbage collector runs.
        self._release = partial(_release, engine, drafter)
        self.scheduler = Scheduler(engine, limits, self._release)

    @property
    def has_requests(self) -> bool:
        """Whether any request is waiting or running."""
        return bool(self.scheduler.running or self.scheduler.waiting)

    @property
    def stats(self) -> ExecutorStats:
        """Running totals, and the present load."""
        stats, scheduler, guard = self._stats, self.scheduler, self.sampler.guard
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.preemptions = scheduler.num_preemptions
        stats.cache_usage = getattr(self.engine, "cache_usage", 0.0)
        if guard:
            stats.rank_mismatches, stats.guard_seconds = guard.mismatches, guard.seconds
        return stats

    @property
    def engines(self) -> list[ModelEngine]:
        """The target's engine, and then those that the drafter runs."""
        return [self.engine, *(self.drafter.engines if self.drafter else ())]

    def check_request(self, request: LlmRequest) -> None:
        """Raises `RequestError` if a request does not suit the model."""
        params, vocab_size = request.sampling_params, self.engine.vocab_size
        longest, aim = self.max_seq_len - 1, "generate after"
        if params.max_tokens == 0:
            longest, aim = self.max_seq_len, "score"
        if len(request.tokens) > longest:
            raise RequestError(
                f"the prompt has {len(request.tokens)} tokens, but the context limit of "
                f"{self.max_seq_len} leaves room to {aim} at most {longest}"
            )
        for name, token_ids in (
            ("the prompt", request.tokens),
            ("stop_token_ids", params.stop_token_ids),
            ("allowed_token_ids", params.allowed_token_ids),
            ("logit_bias", params.logit_bias),
            ("prediction", request.prediction_ids),
        ):
            check_vocabulary(name, token_ids, vocab_size)

    def add_request(self, request: LlmRequest) -> None:
        """Queues a request, or raises `RequestError` and changes nothing."""
        self.check_request(request)
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """Ends a request and frees its caches, unless it has ended already."""
        if request := self.scheduler.find(request_id):
            self._end(request, "abort")

    def step(self) -> list[LlmRequest]:
        """Runs one pass of the target, and returns the requests that were in it.

        If it raises, the requests that were running have ended with `"error"`, and the executor
        can go on with those that were waiting.
        """
        try:
            scheduled = self.scheduler.schedule()
            requests = scheduled.all_requests()
            if not requests:
                return self._refuse_unschedulable()
            self._stats.prompt_tokens += sum(len(r.context_chunk or ()) for r in requests)
            self._draft(scheduled)
            self.sampler.agree_on_drafts(scheduled)
            logits = self.engine.forward([request.feed() for request in requests])
            state = self.sampler.sample_async(scheduled, {"logits": logits, "owned": True})
            self.sampler.update_requests(state)
            self._forget_refused(requests)
            follow_alternates(self.sampler, scheduled.generation_requests, logits)
            self._record(scheduled)
            for request in requests:
                if request.is_finished:
                    self._retire(request)
        except BaseException as error:
            for request in list(self.scheduler.running.values()):
                self._end(request, "error", f"the step failed: {error!r}")
            raise
        return requests

    def _draft(self, scheduled: ScheduledRequests) -> None:
        if self.drafter and scheduled.generation_requests:
            self.drafter.prepare_draft_tokens(scheduled)
            for request in scheduled.context_requests:
                request.clear_drafts()
            for request in scheduled.generation_requests:
                self._fit_drafts(request)

    def _fit_drafts(self, request: LlmRequest) -> None:
        """Cuts drafts that have no room, and those from the first that is no token."""
        drafts = request.draft_tokens
        # A ratio test is biased for any drafts but the very ones that were drawn from the logits.
        are_drawn = request.count_drawn() == len(drafts) == len(request.drawn_tokens)
        if request.drafts_were_replaced or not are_drawn:
            request.draft_logits = None
        fitting = drafts[: request.max_drafts]
        if not isinstance(fitting, Tensor):
            fitting = list(takewhile(self._is_token, fitting))
        if len(fitting) < len(drafts):
            logits = request.draft_logits
            request.draft_tokens, request.alternates = fitting, ()
            request.draft_logits = None if logits is None else logits[: len(fitting)]

    def _is_token(self, draft: Any) -> bool:
        is_id = isinstance(draft, Integral) and not isinstance(draft, bool)
        if is_id and 0 <= int(draft) < self.engine.vocab_size:
            return True
        if not self._has_warned:
            self._has_warned = True
            author = getattr(self.drafter, "model", None) or self.drafter
            warnings.warn(
                f"{type(author).__name__} drafted {reprlib.repr(draft)}, which is not a "
                f"token id from 0 to {self.engine.vocab_size - 1}. Such a draft and those after it "
                "are dropped, which costs speed alone.",
                RuntimeWarning,
                stacklevel=2,
            )
        return False

    def _record(self, scheduled: ScheduledRequests) -> None:
        if isinstance(self.drafter, AutoDrafter) and scheduled.generation_requests:
            self.drafter.learn(scheduled)
        self._stats.record(scheduled)

    def _forget_refused(self, requests: list[LlmRequest]) -> None:
        """Rolls the target back. A drafter does the same for itself when it next drafts."""
        for request in requests:
            if not request.is_mid_prompt:
                self.engine.truncate(request.request_id, len(request.tokens) - 1)

    def _refuse_unschedulable(self) -> list[LlmRequest]:
        """Ends the next request if it finds no room with nothing running, since it never will."""
        request = self.scheduler.first_waiting()
        if request is None:
            return []
        self._end(request, "error", f"the KV cache has no room for {len(request.tokens)} tokens")
        return [request]

    def _end(self, request: LlmRequest, reason: FinishReason, error: str | None = None) -> None:
        request.finish(reason, error)
        request.drop_logits()
        self._retire(request)

    def _retire(self, request: LlmRequest) -> None:
        self.scheduler.remove(request.request_id)
        self._release(request.request_id)


def _release(engine: ModelEngine, drafter: Drafter | None, request_id: int) -> None:
    engine.free(request_id)
    if drafter:
        drafter.free(request_id)
