"""Gains a token where the target's correction is one that its pass has already run.

Verification never sees the alternates. They only supply, ahead of time, the logits that the next
plain step would compute, so no choice of them can change the output's distribution.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from torch import Tensor

from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.sampler import TorchSampler


def follow_alternates(
    sampler: TorchSampler, requests: Sequence[LlmRequest], logits: Tensor
) -> None:
    """Draws one more token for each request whose step has just ended on an alternate.

    The engine has not cached that alternate, and runs it again in the request's next pass.

    Args:
        sampler: The one that verified the step.
        requests: The step's generation requests.
        logits: `[rows, vocab]`, which end with a row for each of their alternates in turn.
    """
    offered = [(request, alternate) for request in requests for alternate in request.alternates]
    rows = {
        request: row
        for row, (request, alternate) in enumerate(offered, len(logits) - len(offered))
        if alternate == (request.py_num_accepted_draft_tokens, request.tokens[-1])
        and not request.is_finished
    }
    if not rows:
        return
    with ExitStack() as stack:
        for request in rows:
            stack.enter_context(request.past_alternate())
        outputs = {"logits": logits[list(rows.values())], "owned": True}
        sampler.update_requests(sampler.sample_async(ScheduledRequests([], list(rows)), outputs))
