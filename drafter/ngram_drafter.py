"""Drafts by copying from the prompt, the output, or the caller's prediction."""

from dataclasses import replace

from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import Copy, Cost, Draft, PassOutput
from specstep.core.validation import check_int
from specstep.drafter.base import Drafter
from specstep.drafter.copier import Copier
from specstep.drafter.model_drafter import ModelDrafter
from specstep.drafter.pass_cost import PassCost
from specstep.drafter.slot_drafter import SlotDrafter
from specstep.sampler import SampleState, TorchSampler


class NGramDrafter(Drafter):
    """Copies what followed the longest earlier occurrence of a request's last tokens.

    It looks in the prompt and the output, and in `SamplingParams.prediction`. The cost for each
    token does not grow with their length.

    Args:
        max_draft_len: The most drafts a step.
        beside: Drafts for every request for which a `DraftBudget` has not chosen a copy.
        needs_prediction: Copies only for requests that have a `prediction`.
        copier: Finds the copies, if that is to be done another way.
    """

    def __init__(
        self,
        max_draft_len: int = 4,
        *,
        beside: Drafter | None = None,
        needs_prediction: bool = False,
        copier: Copier | None = None,
    ) -> None:
        self._max_copy_len = self.max_draft_len = check_int("max_draft_len", max_draft_len)
        self.beside, self._needs_prediction = beside, needs_prediction
        self._copier = copier or (isinstance(beside, ModelDrafter) and beside.lookahead) or Copier()
        if beside:
            self.max_draft_len, self.engines = beside.max_draft_len, beside.engines
            self.hidden_layers = beside.hidden_layers
            self.weighs_each_draft = beside.weighs_each_draft
            self.max_total_draft_tokens = beside.max_total_draft_tokens
            self.makes_trees = beside.makes_trees
            self.drafts_in_one_pass = beside.drafts_in_one_pass

    def prepare_draft_tokens(self, scheduled: ScheduledRequests) -> None:
        """Sets `py_draft_tokens` on each generation request; empty where nothing matches."""
        drafts, others = {}, []
        for request in scheduled.generation_requests:
            copy, room = request.share.copy, request.room_for_drafts()
            if room and not (copy or self.beside):
                copy = self.find_copy(request, min(room, self.max_draft_len))
            if copy:
                drafts[request] = Draft(
                    copy.tokens[:room], is_predicted=copy.is_prediction, is_copied=True
                )
            elif room:
                others.append(request)
        scheduled.propose(drafts)
        if self.beside and others:
            stopwatch = scheduled.stopwatch
            stopwatch.lap()
            self.beside.prepare_draft_tokens(replace(scheduled, generation_requests=others))
            if not stopwatch.passes:  # It does not time itself.
                depth = max(request.max_drafts or 1 for request in others)
                stopwatch.lap(len(others), 1 if self.drafts_in_one_pass else depth)

    def observe(
        self, scheduled: ScheduledRequests, outputs: PassOutput, state: SampleState
    ) -> None:
        """Passes the step on to `beside`."""
        if self.beside:
            self.beside.observe(scheduled, outputs, state)

    def free(self, request_id: int) -> None:
        """Drops a request's indexes."""
        self._copier.free(request_id)
        if self.beside:
            self.beside.free(request_id)

    def in_slots(self, sampler: TorchSampler) -> SlotDrafter | None:
        """See `Drafter.in_slots`. A subclass may draft another way."""
        if type(self) is not NGramDrafter:
            return None
        if self.beside:
            return self.beside.in_slots(sampler)
        return SlotDrafter(self.max_draft_len, find_copy=self.find_copy)

    def guess_cost(self, target: Cost) -> PassCost | None:
        """That of `beside`."""
        return self.beside.guess_cost(target) if self.beside else None

    def is_on_trial(self) -> bool:
        """That of `beside`."""
        return self.beside is not None and self.beside.is_on_trial()

    def count_unread(self, request: LlmRequest) -> int:
        """That of `beside`."""
        return self.beside.count_unread(request) if self.beside else 1

    def find_copy(self, request: LlmRequest, limit: int) -> Copy | None:
        """Returns the offer of `beside`, or else the best match, which pending tokens lengthen."""
        if self.beside and (copy := self.beside.find_copy(request, limit)):
            return copy
        if not self._max_copy_len or (self._needs_prediction and not request.prediction_ids):
            return None
        return self._copier.find_match(
            request, min(limit, self._max_copy_len) + request.num_pending
        )
