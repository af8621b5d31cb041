"""Gains a token where the target's correction is a side draft, which its pass has already run.

Verification never sees side drafts. They only supply, ahead of time, the logits that the next
plain step would compute, so no choice of them can change the output's distribution.
"""

from collections.abc import Callable

from specstep.core.step import NO_DRAFT
from specstep.sampler.batch import Batch, Slot
from specstep.sampler.state import Outcome, SampleState, Verified


def follow_side_drafts(
    state: SampleState, outcomes: list[Outcome], verify: Callable[[Batch], Verified], limit: int
) -> None:
    """Adds one more token to each outcome that ends on a side draft, within the context `limit`."""
    if state.verified is None:
        return
    slots, rows, extended = [], list[int](), []
    for slot in state.verified.slots:
        request, draft = slot.request, slot.draft
        outcome = outcomes[state.index_of[request]]
        if draft.parents is None or outcome.error or request.is_finished:
            continue
        *accepted, last = outcome.tokens
        for node in range(slot.num_drafts, len(draft.tokens)):
            if (draft.parents[node], draft.tokens[node]) == (len(accepted) - 1, last):
                if not request.ends_with(outcome.tokens, limit):
                    slots.append(
                        Slot(request, slot.plan, NO_DRAFT, len(rows), 0, 0, outcome.tokens)
                    )
                    rows.append(slot.first_row + 1 + node)
                    extended.append((outcome, node))
                break
    if slots:
        later = verify(Batch(slots, state.verified.logits[rows])).read()
        for (outcome, node), more in zip(extended, later, strict=True):
            outcome.tokens += more.tokens
            outcome.logprobs += more.logprobs
            outcome.error, outcome.side_draft = more.error, node if more.tokens else None
