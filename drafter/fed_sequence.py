"""Keeps track of what a draft model has cached."""

from dataclasses import dataclass, field

from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.step import shared_length


@dataclass(slots=True)
class FedSequence:
    """What the draft model has been fed of one request.

    Attributes:
        tokens: The request's when it last drafted; 0 stands for any that the model does not have.
        drafts: Those that followed, on a GPU for as long as they are being drawn.
        limit: The most that fit.
        num_disputes: The request's at that time.
        logits: The view of the buffer that it was given.
    """

    request: LlmRequest
    tokens: list[int] = field(default_factory=list)
    drafts: list[int] | Tensor = field(default_factory=list)
    limit: int = 0
    num_disputes: int = 0
    logits: Tensor | None = None

    def count_valid(self) -> int:
        """Counts the tokens that were fed and that the request still has, its newest aside."""
        request, start = self.request, len(self.tokens)
        # Ranks that drafted differently must forget alike, or a split model would fall apart.
        if len(request.tokens) <= start + 1 or request.num_disputes != self.num_disputes:
            return min(start, len(request.tokens) - 1)
        # A new token shows that the sampler has waited for the device, and so for this copy.
        fed = self.drafts.tolist() if isinstance(self.drafts, Tensor) else self.drafts
        return start + shared_length(fed[:-1], request.tokens[start:-1])

    @property
    def is_complete(self) -> bool:
        """Whether no further draft fits or could be kept."""
        drafts = self.drafts
        has_ended = isinstance(drafts, list) and drafts[-1] in self.request.end_token_ids
        return has_ended or len(drafts) == self.limit
