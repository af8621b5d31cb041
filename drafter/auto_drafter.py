"""`draft_len="auto"`: chooses each request's kind and number of drafts, step by step."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from specstep.core.feed import Alternate
from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.drafter.acceptance import UNDRAFTED, AcceptanceModel, Kind, copy_kind, model_kind
from specstep.drafter.alternates import Candidate, find_candidates
from specstep.drafter.base import Drafter
from specstep.drafter.copier import Copier, Match
from specstep.drafter.length_policy import (
    Option,
    Plan,
    plan_lengths,
    worth_a_row,
    worth_an_alternate,
    worth_another_pass,
)
from specstep.drafter.lookahead_drafter import LookaheadDrafter
from specstep.drafter.model_drafter import ModelDrafter
from specstep.drafter.pass_cost import PassCost
from specstep.drafter.probe_budget import ProbeBudget
from specstep.models.engine import ModelEngine
from specstep.ranks.communicator import Communicator, SingleRank

AUTO_DRAFT_LEN = 16

# A model is likelier to be right where a text repeats, so a copy must be about this sure to win.
_SURE_COPY = 0.8
# A plan that promises less than this waits until plain decoding has been timed to compare with.
_CLEAR_GAIN = 1.4
# How many more steps a request is taken to run, if its `max_tokens` allows.
_STEPS_AHEAD = 64
# An alternate is seldom likelier than this, so none is looked for while a row costs more.
_GOOD_ALTERNATE = 0.3


@dataclass(slots=True)
class _Choice:
    """What one request is offered in a step, and what was known of each draft."""

    request: LlmRequest
    start: int
    room: int
    match: Match | None
    copies: bool = False
    kinds: list[Kind] = field(default_factory=list)
    survival: float = 1.0
    refusals: list[float] = field(default_factory=list)  # Each draft's chance to be the first.
    candidates: list[Candidate] = field(default_factory=list)

    @property
    def is_fixed(self) -> bool:
        return self.request.sampling_params.draft_len is not None

    def copy_kinds(self) -> list[Kind]:
        match = self.match
        if match is None:
            return []
        return [copy_kind(match.length + i, match.is_prediction) for i in range(len(match.tokens))]


class AutoDrafter(Drafter):
    """Copies where a match is good, runs the model where that pays, and otherwise drafts nothing.

    Rank 0 makes every choice and shares it.

    Args:
        model: The draft model or the user's drafter, if there is one.
        verify_cost: The target's passes.
        draft_cost: The passes of `model`.
        may_copy: Says whether a request may get n-gram drafts.
        clock: Times the passes. Without one the costs stay as guessed, and runs repeat exactly.
        communicator: Joins the ranks.
        adds_alternates: Whether the target's engine runs alternates.
    """

    max_draft_len = MAX_DRAFT_LEN

    def __init__(
        self,
        model: Drafter | None,
        verify_cost: PassCost,
        draft_cost: PassCost,
        *,
        may_copy: Callable[[LlmRequest], bool],
        clock: Callable[[], float] | None,
        communicator: Communicator | None = None,
        adds_alternates: bool = False,
    ) -> None:
        self.model = model
        self._lookahead = model if isinstance(model, LookaheadDrafter) else None
        self._copier = self._lookahead.copier if self._lookahead else Copier()
        self._may_copy = may_copy
        self._verify_cost, self._draft_cost = verify_cost, draft_cost
        self._clock = clock
        self._communicator = communicator or SingleRank()
        self._adds_alternates = adds_alternates
        self._acceptance = AcceptanceModel()
        self._choices: dict[int, _Choice] = {}
        self._drafted_up_to: dict[int, int] = {}
        self._probes = ProbeBudget(verify_cost, draft_cost)
        self._rows, self._repeated_rows, self._speed, self._lap_start = 0, 0, 0.0, 0.0

    @property
    def engines(self) -> list[ModelEngine]:
        """Those of `model`."""
        return self.model.engines if self.model else []

    def prepare_draft_tokens(self, scheduled: ScheduledRequests) -> None:
        """Sets `py_draft_tokens`, and `py_draft_logits` where the model drew them."""
        choices = [self._offer(request) for request in scheduled.generation_requests]
        self._choices = {choice.request.request_id: choice for choice in choices}
        self._rows = len(choices) + sum(
            len(request.context_chunk or request.tokens) for request in scheduled.context_requests
        )
        decisions = self._communicator.broadcast(self._decide(choices))
        self._repeated_rows = sum(choice.request.took_alternate for choice in choices)
        self._rows += self._repeated_rows
        copies = []
        for choice, (copying, length) in zip(choices, decisions, strict=True):
            choice.copies = copying
            choice.request.max_drafts = 0 if copying else length
            if copying and choice.match:
                copies.append((choice.request, choice.match, length))
                self._rows += length
        if self.model:
            self._run_model(self.model, scheduled)
        for request, match, length in copies:
            request.clear_drafts()
            request.draft_tokens, request.max_drafts = match.tokens[:length], length
            request.drafts_are_predicted = match.is_prediction
        if self._adds_alternates and any(length and not copying for copying, length in decisions):
            chosen = self._communicator.broadcast(self._choose_alternates(choices))
            for choice, alternates in zip(choices, chosen, strict=True):
                choice.request.alternates = alternates
        self._lap()

    def learn(self, scheduled: ScheduledRequests) -> None:
        """Takes in the time and the outcome of the target's pass, straight after it."""
        seconds = self._lap()
        if self._clock and not scheduled.context_requests:
            requests = scheduled.generation_requests
            rows = sum(1 + len(r.verified_drafts) + len(r.alternates) for r in requests)
            self._verify_cost.record(rows + self._repeated_rows, seconds)
        for request_id, choice in self._choices.items():
            request = choice.request
            if choice.match:
                # A match can be scored against the new tokens even if it was not used.
                new_tokens = request.tokens[choice.start :]
                agrees = [*map(operator.eq, choice.match.tokens, new_tokens), False]
                kinds = choice.copy_kinds()[: len(new_tokens)]
                self._acceptance.record(request_id, kinds, agrees.index(False))
            if not choice.copies:
                accepted = request.py_num_accepted_draft_tokens
                drafted = len(request.verified_drafts)
                self._acceptance.record(request_id, choice.kinds, accepted)
                self._acceptance.record(request_id, [UNDRAFTED] * drafted, accepted)
                if drafted:
                    self._drafted_up_to[request_id] = choice.start + min(accepted, drafted - 1)
                for correction in request.tokens[choice.start + accepted :][:1]:
                    for (depth, token), kind in choice.candidates:
                        if depth == accepted:
                            self._acceptance.record(request_id, [kind], token == correction)

    def free(self, request_id: int) -> None:
        """Drops all that is kept for a request."""
        self._choices.pop(request_id, None)
        self._drafted_up_to.pop(request_id, None)
        self._acceptance.free(request_id)
        self._copier.free(request_id)
        if self.model:
            self.model.free(request_id)

    def _offer(self, request: LlmRequest) -> _Choice:
        choice = _Choice(request, len(request.tokens), request.room_for_drafts(), None)
        if choice.room and self._may_copy(request) and not (choice.is_fixed and self.model):
            choice.match = self._copier.find_match(request, choice.room)
        return choice

    def _decide(self, choices: list[_Choice]) -> list[tuple[bool, int]]:
        """Returns, for each request, whether it copies and the most drafts that it may get."""
        if not any(choice.room and (choice.match or self.model) for choice in choices):
            return [(False, 0)] * len(choices)
        options = [self._option(choice) for choice in choices]
        rows = self._rows + sum(choice.room for choice in choices if choice.is_fixed)
        plan = self._plan(options, rows)
        self._speed = plan.speed
        if any(o.runs_model and length for o, length in zip(options, plan.lengths, strict=True)):
            self._probes.note_use()
        idle = [
            index
            for index, option in enumerate(options)
            if option.runs_model and option.gains and not plan.lengths[index]
        ]
        probed = self._pick_probe(choices, idle)

        decisions = []
        for index, (choice, option) in enumerate(zip(choices, options, strict=True)):
            length = plan.lengths[index] or int(index == probed)
            stops_itself = option.runs_model and isinstance(self.model, ModelDrafter)
            if choice.is_fixed or (length and stops_itself):
                length = choice.room
            decisions.append((not option.runs_model, length))
        return decisions

    def _plan(self, options: list[Option], rows: int) -> Plan:
        plan = plan_lengths(options, rows, self._verify_cost, self._draft_cost)
        plain_speed = rows / self._verify_cost(rows)
        is_guess = self._clock is not None and not self._verify_cost.has_timed(rows)
        if is_guess and plan.speed < _CLEAR_GAIN * plain_speed:
            return Plan([0] * len(options), plain_speed)
        return plan

    def _option(self, choice: _Choice) -> Option:
        request_id = choice.request.request_id
        if choice.is_fixed:
            return Option((), runs_model=self.model is not None)
        model_chance = self._acceptance.chance(request_id, UNDRAFTED) if self.model else 0.0
        chances = [self._acceptance.chance(request_id, kind) for kind in choice.copy_kinds()]
        if self.model is None or self._prefers_copy(chances, model_chance):
            return Option(_survival(chances), runs_model=False)
        gains = _survival([model_chance] * min(choice.room, self.model.max_draft_len))
        return Option(gains, True, self._catch_up_share(choice.request))

    def _catch_up_share(self, request: LlmRequest) -> float:
        """Spreads the time that the model needs to catch up over the steps that will gain by it."""
        max_tokens = request.sampling_params.max_tokens or math.inf
        steps = min(max_tokens - request.num_output_tokens, 2 * _STEPS_AHEAD) / 2
        return max(self._draft_cost(self._lag(request)) - self._draft_cost(1), 0) / max(steps, 1)

    def _prefers_copy(self, copy_chances: list[float], model_chance: float) -> bool:
        if not copy_chances:
            return False
        model_price = self._draft_cost(1) / self._verify_cost(1)
        return copy_chances[0] >= min(1.2 * model_chance - model_price, _SURE_COPY)

    def _pick_probe(self, choices: list[_Choice], idle: list[int]) -> int | None:
        """Picks the idle request that is cheapest to try one draft on, if a probe is due."""
        if not idle:
            return None
        lag, index = min((self._lag(choices[index].request), index) for index in idle)
        return index if self._probes.allows(self._rows, lag) else None

    def _lag(self, request: LlmRequest) -> int:
        """Counts the tokens that the model must catch up on."""
        return max(len(request.tokens) - self._drafted_up_to.get(request.request_id, 0), 1)

    def _run_model(self, model: Drafter, scheduled: ScheduledRequests) -> None:
        self._lap()
        if isinstance(model, ModelDrafter):
            model.prepare_draft_tokens(scheduled, proceed=self._after_pass)
            return
        requests = [request for request in scheduled.generation_requests if request.max_drafts]
        if requests:
            model.prepare_draft_tokens(ScheduledRequests(scheduled.context_requests, requests))
            num_passes = max(request.max_drafts or 0 for request in requests)
            self._record_pass(requests, self._lap() / num_passes)

    def _after_pass(self, requests: list[LlmRequest], confidences: list[float]) -> list[bool]:
        lookahead, seconds = self._lookahead, self._lap()
        if not (lookahead and lookahead.skipped_pass):
            self._record_pass(requests, seconds)
        self._rows += len(requests)
        gains = []
        for request, confidence in zip(requests, confidences, strict=True):
            choice = self._choices[request.request_id]
            choice.kinds.append(model_kind(confidence))
            chance = self._acceptance.chance(request.request_id, choice.kinds[-1])
            choice.refusals.append(choice.survival * (1 - chance))
            choice.survival *= chance
            gains.append(choice.survival * self._acceptance.chance(request.request_id, UNDRAFTED))
        pricing = self._rows, self._speed, self._verify_cost
        if lookahead and lookahead.skips_next_pass:
            worth = worth_a_row(gains, *pricing)
        else:
            worth = worth_another_pass(gains, *pricing, self._draft_cost)
        fixed = [self._choices[request.request_id].is_fixed for request in requests]
        return self._communicator.broadcast(list(map(operator.or_, worth, fixed)))

    def _choose_alternates(self, choices: list[_Choice]) -> list[list[Alternate]]:
        """Fills the rows that are still cheap with each request's likeliest alternates."""
        pricing = self._rows, self._speed, self._verify_cost
        if worth_an_alternate([_GOOD_ALTERNATE], *pricing)[0]:
            for choice in choices:
                if choice.refusals and not choice.is_fixed:
                    choice.candidates = find_candidates(choice.request)
        gains = [
            choice.refusals[alternate.depth]
            * self._acceptance.chance(choice.request.request_id, kind)
            for choice in choices
            for alternate, kind in choice.candidates
        ]
        worth = iter(worth_an_alternate(gains, *pricing))
        return [[each.alternate for each in choice.candidates if next(worth)] for choice in choices]

    def _record_pass(self, requests: list[LlmRequest], seconds: float) -> None:
        # A pass that catches up says little of the usual ones, but prices the next catch-up.
        lags = [self._lag(request) for request in requests]
        if self._clock:
            self._draft_cost.record(sum(lag if lag > 2 else 1 for lag in lags), seconds)
        for request in requests:
            self._drafted_up_to[request.request_id] = len(request.tokens)

    def _lap(self) -> float:
        """Returns the seconds since the last call."""
        start, self._lap_start = self._lap_start, self._clock() if self._clock else 0.0
        return self._lap_start - start


def _survival(chances: list[float]) -> list[float]:
    return list(accumulate(chances, operator.mul))
