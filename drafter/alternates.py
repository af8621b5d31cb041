"""Finds a draft model's next best tokens, for the rows that the target's pass has to spare."""

from typing import NamedTuple

import torch

from specstep.core.feed import Alternate
from specstep.core.request import LlmRequest
from specstep.drafter.acceptance import Kind, alternate_kind
from specstep.ops.sampling import select_sampling_kernels
from specstep.ops.sampling.interface import Entry, Filters, Table
from specstep.sampler.strategy import NO_FILTERS, filters_of

# Beyond the likeliest four tokens, none is worth a row.
_TOP_TOKENS = 4


class Candidate(NamedTuple):
    """An alternate that could be offered."""

    alternate: Alternate
    kind: Kind


def find_candidates(request: LlmRequest) -> list[Candidate]:
    """Lists the likeliest other tokens of each row of `py_draft_logits`, if there are any."""
    logits, params = request.py_draft_logits, request.sampling_params
    if logits is None:
        return []
    # No cut: the target may well correct to a token that the draft's top-p drops.
    filters = NO_FILTERS if params.is_greedy else Filters(filters_of(params).scale)
    table = Table.pack([Entry(filters, row) for row in range(len(logits))], logits.device)
    drafts = torch.as_tensor(request.draft_tokens, device=logits.device)
    top = select_sampling_kernels(logits.device).logprobs(
        logits, table, drafts, min(_TOP_TOKENS, logits.shape[1])
    )
    rows = zip(top.token_ids.tolist(), top.logprobs.exp().tolist(), top.ranks.tolist(), strict=True)
    return [
        Candidate(Alternate(depth, token), alternate_kind(prob / max(1 - probs[0], 1e-6)))
        for depth, (tokens, probs, is_scored) in enumerate(rows)
        for token, prob in zip(tokens, probs, strict=True)
        if is_scored and prob and token != tokens[0] and token not in request.end_token_ids
    ]
