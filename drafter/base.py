"""The interface of a drafter."""

from abc import ABC, abstractmethod

from specstep.core.request import ScheduledRequests
from specstep.models.engine import ModelEngine


class Drafter(ABC):
    """Guesses the next tokens of each request. No guess can change what the target outputs.

    Attributes:
        max_draft_len: The most drafts that it gives a request in one step.
    """

    max_draft_len: int = 16

    @property
    def engines(self) -> list[ModelEngine]:
        """The models that it runs."""
        return []

    @abstractmethod
    def prepare_draft_tokens(self, scheduled: ScheduledRequests) -> None:
        """Sets `py_draft_tokens` on each of `scheduled.generation_requests`.

        Any number will do, none included; an executor cuts them to `request.max_drafts`. It reads
        `py_draft_logits` only if the drafts are just those that `TorchSampler.sample_drafts` drew.
        """

    def free(self, request_id: int) -> None:  # noqa: B027  Most drafters keep nothing.
        """Drops what is kept for a request that has ended or been preempted."""
