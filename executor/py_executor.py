"""The step loop."""

import sys
from functools import partial

from specstep.core.errors import RequestError
from specstep.core.request import LlmRequest
from specstep.core.results import FinishReason
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import StepPlan
from specstep.core.validation import check_int, check_vocabulary
from specstep.drafter import Drafter, NGramDrafter
from specstep.executor.budget import AUTO_DRAFT_LEN, DraftBudget
from specstep.executor.capture import StepGraphs
from specstep.executor.draft_checks import DraftChecks, require_side_drafts
from specstep.executor.flight import Flight
from specstep.executor.pause import Pause
from specstep.executor.scheduler import Scheduler, SchedulerLimits
from specstep.executor.stats import ExecutorStats, StageClock
from specstep.models.engine import ModelEngine, output_of
from specstep.sampler import TorchSampler


class PyExecutor:
    """Runs requests with continuous batching. It is for one thread at a time.

    Args:
        engine: The target model.
        sampler: Verifies the drafts and draws the tokens.
        drafter: Without one, decoding is plain.
        budget: Narrows each step's drafts to those that pay.
        draft_len: The most drafts for a request that does not set its own number; by default as
            many as the drafter and the sampler allow.
        max_num_tokens: The most prompt tokens in a step. Longer prompts are fed in chunks.

    Attributes:
        max_seq_len: The context limit: the lower of the engine's and the sampler's.
        pause: Why an `Engine` may not run a step for now.
        graphs: Runs the steps of requests that have a token, where they can be captured.
    """

    def __init__(
        self,
        engine: ModelEngine,
        sampler: TorchSampler,
        drafter: Drafter | None = None,
        *,
        budget: DraftBudget | None = None,
        draft_len: int | None = None,
        max_num_tokens: int = 512,
    ) -> None:
        self.engine, self.sampler, self.budget = engine, sampler, budget
        self.drafter = drafter or NGramDrafter(0)
        self.max_seq_len = min(engine.max_seq_len, sampler.max_seq_len)
        source = "head" if self.drafter.hidden_layers else "model"
        self._stats = ExecutorStats(source if self.drafter.engines else "custom")
        self._clock = StageClock(getattr(engine, "device", "cpu"))
        self.pause = Pause()
        sampler.vocab_size = engine.vocab_size
        author = type(getattr(drafter, "beside", None) or drafter).__name__
        self._checks = DraftChecks(engine, author)
        tree_size = (budget or self.drafter).max_total_draft_tokens
        if tree_size:
            require_side_drafts(engine)
        max_draft_len = sampler.args.max_draft_len if drafter else 0
        if draft_len is None:
            draft_len = AUTO_DRAFT_LEN if budget else self.drafter.max_draft_len
        limits = SchedulerLimits(
            max_seq_len=self.max_seq_len,
            max_batch_size=sampler.args.max_num_sequences or sys.maxsize,
            max_num_tokens=check_int("max_num_tokens", max_num_tokens, 1),
            draft_len=min(check_int("draft_len", draft_len), max_draft_len),
            max_draft_len=max_draft_len,
            tree_size=tree_size,
        )
        self.graphs = StepGraphs.of(engine, sampler, self.drafter)
        self._flight: Flight | None = None
        if self.graphs and budget:
            budget.plans_ahead = True
        # Not a method: a cycle would keep the models until the garbage collector runs.
        self._release = partial(_release, engine, self.drafter, self.graphs)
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
        stats.seconds = self._clock.seconds
        if report := self.budget and self.budget.report:
            stats.auto_speed_up, stats.auto_skips = report.speed_up, report.skips
        if guard:
            stats.rank_mismatches, stats.guard_seconds = guard.mismatches, guard.seconds
        return stats

    @property
    def engines(self) -> list[ModelEngine]:
        """The target's engine, and then those that the drafter runs."""
        return [self.engine, *self.drafter.engines]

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
        if (size := self.scheduler.limits.tree_size) and size < (params.draft_len or 0):
            raise RequestError(
                f"draft_len is {params.draft_len}, above max_total_draft_tokens of {size}"
            )
        for name, token_ids in (
            ("the prompt", request.tokens),
            ("stop_token_ids", params.stop_token_ids),
            ("end_id", params.own_end_ids),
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

    def preempt_all(self) -> None:
        """Frees the running requests' caches, and drops any step that the device still runs."""
        self.scheduler.preempt_all()
        self._land_earlier()

    def step(self) -> list[LlmRequest]:
        """Runs one pass of the target, and returns the requests that it has brought up to date.

        With `graphs` those are, as a rule, the requests of the step before, while this one runs.
        If it raises, the requests that were running have ended with `"error"`, and the executor
        can go on with those that were waiting.
        """
        try:
            scheduled = self.scheduler.schedule()
            if not (scheduled.batch_size or self._flight):
                return self._refuse_unschedulable()
            self._stats.begin(scheduled)
            if self.budget:
                self.budget.plan(scheduled)
            if self.graphs and scheduled.generation_requests:
                return self._run_ahead(self.graphs, scheduled)
            return self._land_earlier() + (self._run(scheduled) if scheduled.batch_size else [])
        except BaseException as error:
            for request in list(self.scheduler.running.values()):
                self._end(request, "error", f"the step failed: {error!r}")
            raise

    def _run(self, scheduled: ScheduledRequests) -> list[LlmRequest]:
        sampler, drafter, plan = self.sampler, self.drafter, scheduled.plan
        self._clock.mark()
        if scheduled.generation_requests:
            drafter.prepare_draft_tokens(scheduled)
        scheduled.proposal = self._checks.fit(scheduled.proposal, scheduled.plan)
        sampler.agree_on_drafts(scheduled)
        self._clock.mark("draft")
        outputs = output_of(self.engine, scheduled.feeds(drafter.hidden_layers))
        state = sampler.sample_async(scheduled, outputs)
        self._clock.mark("target")
        drafter.observe(scheduled, outputs, state)
        self._clock.mark("draft")
        sampler.update_requests(state)
        self._clock.read_marks()
        return self._conclude(scheduled, plan)

    def _run_ahead(self, graphs: StepGraphs, scheduled: ScheduledRequests) -> list[LlmRequest]:
        """The same stages on the device. The host reads the step before while this one runs."""
        prompts = ScheduledRequests(scheduled.context_requests)
        flight, outputs = graphs.launch(scheduled, prompts.feeds(self.drafter.hidden_layers))
        if outputs:
            state = self.sampler.sample_async(prompts, outputs)
            self.drafter.observe(prompts, outputs, state)
        done = self._land_earlier()
        if not outputs and graphs.may_run_ahead:
            self._flight = flight
            return done
        landed = self._land(flight)
        if outputs:
            self.sampler.update_requests(state)
        return list(dict.fromkeys(done + self._conclude(landed, flight.plan)))

    def _land_earlier(self) -> list[LlmRequest]:
        flight, self._flight = self._flight, None
        return self._conclude(self._land(flight), flight.plan) if flight else []

    def _land(self, flight: Flight) -> ScheduledRequests:
        assert self.graphs
        scheduled = self.graphs.land(flight)
        if scheduled.generation_requests:
            self._clock.add("draft", flight.seconds[0])
            self._clock.add("target", flight.seconds[1])
        return scheduled

    def _conclude(self, scheduled: ScheduledRequests, plan: StepPlan) -> list[LlmRequest]:
        if not (requests := scheduled.all_requests()):
            return requests
        if self.budget:
            self.budget.observe(scheduled)
        self._stats.record(scheduled, plan)
        for request in requests:
            if request.is_finished:
                self._retire(request)
            elif not (request.is_mid_prompt or request.num_pending):
                self.engine.truncate(request.request_id, len(request.tokens) - 1)
        return requests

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


def _release(
    engine: ModelEngine, drafter: Drafter, graphs: StepGraphs | None, request_id: int
) -> None:
    if graphs:
        graphs.release(request_id)
    engine.free(request_id)
    drafter.free(request_id)
