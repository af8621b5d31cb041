"""Makes any drafter's proposal fit the plan and the target."""

import reprlib
import warnings
from itertools import takewhile
from numbers import Integral
from typing import Any

from torch import Tensor

from specstep.core.step import NO_DRAFT, Draft, Proposal, StepPlan


class DraftChecks:
    """Cuts drafts that have no room, and those from the first that is no token of the target's."""

    def __init__(self, vocab_size: int, author: str) -> None:
        self._vocab_size, self._author, self._has_warned = vocab_size, author, False

    def fit(self, proposal: Proposal, plan: StepPlan) -> Proposal:
        """Returns the proposal as it may be verified."""
        pairs = zip(proposal.drafts, plan.shares, strict=True)
        return Proposal(
            [self._fit(d, share.depth) if share.depth else NO_DRAFT for d, share in pairs]
        )

    def _fit(self, draft: Draft, depth: int) -> Draft:
        chain, logits = draft.chain, draft.logits
        # A ratio test is biased for any drafts but the very ones that were drawn from the logits.
        if logits is not None and not (len(chain) == len(draft.drawn) and draft.is_as_drawn):
            draft = draft._replace(logits=None)
        fitting = chain[:depth]
        if not isinstance(fitting, Tensor):
            fitting = list(takewhile(self._is_token, fitting))
        if len(fitting) == len(chain):
            return draft
        logits = None if draft.logits is None else draft.logits[: len(fitting)]
        return draft._replace(tokens=fitting, logits=logits, parents=None)

    def _is_token(self, draft: Any) -> bool:
        is_id = type(draft) is int or (isinstance(draft, Integral) and not isinstance(draft, bool))
        if is_id and 0 <= int(draft) < self._vocab_size:
            return True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._author} drafted {reprlib.repr(draft)}, which is not a token id from 0 to "
                f"{self._vocab_size - 1}. Such a draft and those after it are dropped, which costs "
                "speed alone.",
                RuntimeWarning,
                stacklevel=2,
            )
        return False
