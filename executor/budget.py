"""`draft_len="auto"`: chooses each request's kind and number of drafts, step by step."""

import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests, Stopwatch
from specstep.core.step import Copy, Prices, Share, StepPlan, shared_length
from specstep.core.tree import check_tree_size
from specstep.drafter import Drafter
from specstep.drafter.pass_cost import PassCost
from specstep.executor.acceptance import DRAWN, SIDE, UNDRAFTED, AcceptanceModel, copy_kinds
from specstep.executor.draft_checks import require_side_drafts
from specstep.executor.length_policy import (
    Lengths,
    Option,
    explain_skips,
    plan_lengths,
    plan_side_drafts,
)
from specstep.executor.probe_budget import ProbeBudget
from specstep.executor.stats import AutoReport
from specstep.models.engine import ModelEngine
from specstep.sampler import TorchSampler

AUTO_DRAFT_LEN = 16
AUTO_TREE_SIZE = 32

# A model is likelier to be right where a text repeats, so a copy must be about this sure to win.
_SURE_COPY = 0.8
# A plan that promises less than this waits until plain decoding has been timed to compare with.
_CLEAR_GAIN = 1.4
# How many more steps a request is taken to run, if its `max_tokens` allows.
_STEPS_AHEAD = 64
# About this much of what side drafts add is left once their rows are paid for.
_SIDE_PROFIT = 0.6


@dataclass(slots=True)
class _Offer:
    """What one request could get in a step. It is fixed if the request sets its own length."""

    request: LlmRequest
    start: int
    room: int
    copy: Copy | None
    is_fixed: bool
    is_copied: bool = False


class DraftBudget:
    """Measures what passes cost and which drafts are kept, and plans the drafts that pay.

    Call `plan` before the drafter and `observe` after `update_requests`, in every step. On several
    ranks `plan` is a collective call: rank 0 chooses, and shares the plan.

    Args:
        engine: The target.
        drafter: States its own cost.
        sampler: Gives the context limit and the ranks.
        clock: Times the passes. With `None` the costs stay as guessed, and runs repeat exactly.
        max_total_draft_tokens: The most drafts for a request, side drafts included; by default the
            drafter's. Without any, trees have up to 32 on a CPU, and a GPU gets chains.

    Attributes:
        verify_cost: The target's passes.
        draft_cost: The drafter's, or `None` if it only copies.
        tree_size: The most drafts in a tree whose size it chooses; 0 keeps those to chains.
        plans_ahead: Set by an executor whose drafter cannot stop midway, since the host does not
            see its draws. Depths and sizes then follow from earlier steps alone.
        report: What rank 0 expects of its plans, and why it has left requests without drafts.
    """

    def __init__(
        self,
        engine: ModelEngine,
        drafter: Drafter,
        sampler: TorchSampler,
        *,
        clock: Callable[[], float] | None = time.perf_counter,
        max_total_draft_tokens: int | None = None,
    ) -> None:
        size = check_tree_size(max_total_draft_tokens) or drafter.max_total_draft_tokens
        if size:
            require_side_drafts(engine)
        if max_total_draft_tokens and not drafter.makes_trees:
            name = type(getattr(drafter, "beside", None) or drafter).__name__
            raise ValueError(f"max_total_draft_tokens needs trees, which {name} does not make")
        self.max_total_draft_tokens = size
        self.verify_cost = PassCost.of(engine) or PassCost(0.3, free_rows=10)
        self.draft_cost = drafter.guess_cost(self.verify_cost.curve)
        self._drafter, self._ranks, self._clock = drafter, sampler.ranks, clock
        self._max_seq_len = min(engine.max_seq_len, sampler.max_seq_len)
        self._max_draft_len = sampler.args.max_draft_len
        # On a GPU, growing a tree has the host wait for more in each pass of the draft.
        is_on_cpu = str(getattr(engine, "device", "cpu")).startswith("cpu")
        has_trees = getattr(engine, "runs_side_drafts", False) and drafter.makes_trees
        is_default = has_trees and is_on_cpu and sampler.enable_mixed_sampler
        self.tree_size = size or AUTO_TREE_SIZE * is_default
        self._acceptance = AcceptanceModel()
        self._probes = ProbeBudget(is_mixture=bool(self.verify_cost.curve.sparsity.share))
        self.plans_ahead = False
        self._repeated_rows = 0
        self.report = AutoReport()

    def plan(self, scheduled: ScheduledRequests) -> None:
        """Narrows `scheduled.plan` to the drafts that should pay."""
        if scheduled.generation_requests:
            scheduled.plan = self._ranks.broadcast(
                scheduled.plan if self._ranks.rank else self._choose(scheduled)
            )
            scheduled.stopwatch = Stopwatch(None if self._ranks.rank else self._clock)

    def observe(self, scheduled: ScheduledRequests) -> None:
        """Takes in the times and the outcome of the step that has just ended."""
        seconds, stayed = scheduled.stopwatch.lap(), set(scheduled.generation_requests)
        offers = [offer for offer in scheduled.notes if offer.request in stayed]
        is_whole, scheduled.notes = len(offers) == len(scheduled.notes), ()
        if offers and is_whole and self._clock and seconds and not scheduled.context_requests:
            rows = sum(1 + len(offer.request.last.draft.tokens) for offer in offers)
            self.verify_cost.record(rows + self._repeated_rows, seconds)
        if offers and self._clock and self.draft_cost:
            for rows, seconds in scheduled.stopwatch.passes:
                self.draft_cost.record(rows, seconds)
        for offer in offers:
            self._learn(offer)

    def _learn(self, offer: _Offer) -> None:
        request, record = offer.request, self._acceptance.record
        new_tokens, (draft, accepted, num_side_drafts) = request.tokens[offer.start :], request.last
        self._acceptance.record_step(len(new_tokens), num_side_drafts)
        if offer.copy:  # It can be scored against the new tokens even if it was not used.
            kinds = copy_kinds(offer.copy)[: len(new_tokens)]
            record(request, kinds, shared_length(offer.copy.tokens, new_tokens))
        if new_tokens and not offer.is_copied:
            accepted -= num_side_drafts
            record(request, [DRAWN[level] for level in draft.levels], accepted)
            record(request, [UNDRAFTED] * len(draft.chain), accepted)
            for depth, token, level in draft.runners_up:
                if depth == accepted < len(new_tokens):
                    record(request, [SIDE[level]], token == new_tokens[depth])

    def _offer(self, request: LlmRequest) -> _Offer:
        is_fixed = request.sampling_params.draft_len is not None
        room = min(request.room_for_drafts(self._max_seq_len), self._max_draft_len)
        room = 0 if request.is_finished else room if is_fixed else min(room, AUTO_DRAFT_LEN)
        room = min(room, self.max_total_draft_tokens or room)
        may_copy = room and not (is_fixed and self.draft_cost)
        copy = self._drafter.find_copy(request, room) if may_copy else None
        return _Offer(request, len(request.tokens), room, copy, is_fixed)

    def _choose(self, scheduled: ScheduledRequests) -> StepPlan:
        offers = scheduled.notes = list(map(self._offer, scheduled.generation_requests))
        # A side draft that was kept is not cached, and so runs again.
        self._repeated_rows = sum(offer.request.last.num_side_drafts for offer in offers)
        shares = [request.share for request in scheduled.context_requests]
        if not any(offer.room and (offer.copy or self.draft_cost) for offer in offers):
            self.report.note(1.0, self._without_drafts(offers))
            return StepPlan(shares + [Share(depth=0)] * len(offers))
        verify = self.verify_cost.curve
        draft = self.draft_cost.curve if self.draft_cost else verify
        rows = len(offers) + sum(
            len(r.context_chunk or r.tokens) for r in scheduled.context_requests
        )
        prices = Prices(rows, 0.0, verify, draft)
        options = [self._option(offer, prices) for offer in offers]
        lengths, speed = self._lengths(offers, options, prices)
        is_weighed = self._drafter.weighs_each_draft and not self.plans_ahead
        num_side = self._count_side_drafts(options, lengths, prices) if self.plans_ahead else 0
        for offer, option, length in zip(offers, options, lengths, strict=True):
            weighs = length and option.runs_model and is_weighed
            depth = offer.room if offer.is_fixed or weighs else length
            odds = self._acceptance.odds(offer.request) if weighs else None
            copy = offer.copy if depth and not option.runs_model else None
            size = self.tree_size if weighs else self.max_total_draft_tokens
            if self.plans_ahead and not offer.is_fixed:
                size = min(depth + num_side, self.tree_size)
            shares.append(Share(None, depth if copy or option.runs_model else 0, copy, odds, size))
            offer.is_copied = copy is not None
            rows += depth * offer.is_copied
        speed /= 1 - _SIDE_PROFIT * self._acceptance.side_share  # The lengths count chains alone.
        return StepPlan(shares, prices._replace(rows=rows + self._repeated_rows, speed=speed))

    def _lengths(self, offers: list[_Offer], options: list[Option], prices: Prices) -> Lengths:
        size = self.max_total_draft_tokens
        rows = prices.rows + sum(size or o.room for o in offers if o.is_fixed and o.room)
        lengths, speed = plan_lengths(options, rows, prices.verify, prices.draft)
        plain_speed = rows / prices.verify(rows)
        is_guess = self._clock is not None and not self.verify_cost.has_timed(rows)
        if is_waiting := is_guess and speed < _CLEAR_GAIN * plain_speed:
            lengths, speed = [0] * len(options), plain_speed
        models = [index for index, each in enumerate(options) if each.runs_model and each.gains]
        if any(lengths[index] for index in models):
            self._probes.note_use()
        if idle := [index for index in models if not lengths[index]]:
            lag, index = min((self._drafter.count_unread(offers[i].request), i) for i in idle)
            is_on_trial = self._drafter.is_on_trial()
            lengths[index] = int(is_on_trial or self._probes.allows(prices, lag, not is_waiting))
        unpaid = [each for each, n in zip(options, lengths, strict=True) if each.gains and not n]
        skips = ["timing_plain"] * len(unpaid)
        if unpaid and not is_waiting:
            skips = explain_skips(unpaid, rows + sum(lengths), prices.verify, prices.draft)
        self.report.note(speed / plain_speed, skips + self._without_drafts(offers))
        return Lengths(lengths, speed)

    def _count_side_drafts(self, options: list[Option], lengths: list[int], prices: Prices) -> int:
        depths = [n for each, n in zip(options, lengths, strict=True) if each.runs_model and n]
        if not (depths and self.tree_size):
            return 0
        passes = 1 if self._drafter.drafts_in_one_pass else max(depths)
        chains = prices._replace(rows=prices.rows + sum(lengths))
        return plan_side_drafts(self.tree_size - min(depths), len(depths), passes, chains)

    def _without_drafts(self, offers: list[_Offer]) -> list[str]:
        """Gives a reason for each request that could have no draft at any price."""
        return [
            _why_no_draft(offer)
            for offer in offers
            if not (offer.room and (offer.copy or self.draft_cost))
        ]

    def _option(self, offer: _Offer, prices: Prices) -> Option:
        request, chance = offer.request, self._acceptance.chance
        if offer.is_fixed:
            return Option((), runs_model=self.draft_cost is not None)
        copied = [chance(request, kind) for kind in copy_kinds(offer.copy)] if offer.copy else []
        if request.num_pending:  # The running step gives the copy's first token, at the least.
            copied = [math.prod(copied[:2]), *copied[2:]][: min(len(copied[1:]), offer.room)]
        if self.draft_cost is None:
            return Option(_survival(copied), runs_model=False)
        drawn, one_pass = chance(request, UNDRAFTED), prices.draft(1)
        if copied and copied[0] >= min(1.2 * drawn - one_pass / prices.verify(1), _SURE_COPY):
            return Option(_survival(copied), runs_model=False)
        # The time that the model needs to catch up is spread over the steps that will gain by it.
        max_tokens = request.sampling_params.max_tokens or math.inf
        steps = min(max_tokens - request.num_output_tokens, 2 * _STEPS_AHEAD) / 2
        catch_up = max(prices.draft(self._drafter.count_unread(request)) - one_pass, 0)
        gains = _survival([drawn] * min(offer.room, self._drafter.max_draft_len))
        return Option(gains, True, catch_up / max(steps, 1), self._drafter.drafts_in_one_pass)


def _why_no_draft(offer: _Offer) -> str:
    if offer.room:
        return "nothing_to_copy"
    return "switched_off" if offer.request.sampling_params.draft_len == 0 else "no_room"


def _survival(chances: list[float]) -> list[float]:
    return list(accumulate(chances, operator.mul))
