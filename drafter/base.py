"""The interface of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import Copy, Cost, PassOutput
from specstep.drafter.pass_cost import PassCost
from specstep.drafter.slot_drafter import SlotDrafter
from specstep.models.engine import ModelEngine
from specstep.sampler import SampleState, TorchSampler


class Drafter(ABC):
    """Guesses the next tokens of each request. No guess can change what the target outputs.

    Only `prepare_draft_tokens` must be written. Those from `guess_cost` on speak to a budget.

    Attributes:
        max_draft_len: The most drafts that it gives a request in a row.
        max_total_draft_tokens: The size of its trees, if it has been given one.
        makes_trees: Whether it grows a tree of the size that a plan gives.
        drafts_in_one_pass: Whether only its first draft of a step takes time.
        hidden_layers: The target's layers whose input `observe` needs.
        engines: The models that it runs.
        weighs_each_draft: Whether it stops by itself where a plan's odds and prices say so.
    """

    max_draft_len: int = 16
    max_total_draft_tokens: int | None = None
    makes_trees = drafts_in_one_pass = False
    hidden_layers: Sequence[int] = ()
    engines: Sequence[ModelEngine] = ()
    weighs_each_draft = False

    @abstractmethod
    def prepare_draft_tokens(self, scheduled: ScheduledRequests) -> None:
        """Sets `py_draft_tokens` on each of `scheduled.generation_requests`.

        Any number will do, none included; an executor cuts them to `request.max_drafts`. It reads
        `py_draft_logits` only if the drafts are just those that `TorchSampler.sample_drafts` drew.
        Set `py_draft_parents` too for a tree.
        """

    def observe(  # noqa: B027  Most drafters need only the tokens.
        self, scheduled: ScheduledRequests, outputs: PassOutput, state: SampleState
    ) -> None:
        """Sees every pass of the target, prompts too, and `state.verdict`, before it is applied."""

    def free(self, request_id: int) -> None:  # noqa: B027  Most drafters keep nothing.
        """Drops what is kept for a request that has ended or been preempted."""

    def in_slots(self, sampler: TorchSampler) -> SlotDrafter | None:
        """Describes itself to an executor that captures whole steps; `None` if it needs Python."""
        return None

    def guess_cost(self, target: Cost) -> PassCost | None:
        """Guesses the time of a pass that adds one draft to each request; `None` if it has none."""
        return PassCost(target(1) / 20, free_rows=16)

    def is_on_trial(self) -> bool:
        """Asks for a draft in each step even where none would pay, to see how it fares."""
        return False

    def count_unread(self, request: LlmRequest) -> int:
        """Counts the tokens that it would have to run before a request's first draft."""
        return 1

    def find_copy(self, request: LlmRequest, limit: int) -> Copy | None:
        """Offers up to `limit` drafts that take no pass. A plan may then say to use them."""
        return None
