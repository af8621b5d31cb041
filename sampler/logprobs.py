"""Log-probabilities of output and prompt tokens: started on the device, read on the host."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.core.results import Logprob, TokenLogprobs
from specstep.ops.sampling.interface import (
    Entry,
    Filters,
    SamplingKernels,
    Table,
    TopLogprobs,
    ids_on,
)
from specstep.sampler.batch import Batch
from specstep.sampler.plan import RequestPlan
from specstep.sampler.strategy import NO_FILTERS


def to_host(tensor: Tensor) -> Tensor:
    """Starts a copy to the host. A CUDA tensor's is valid once its stream has got that far."""
    return tensor if tensor.is_cpu else tensor.to("cpu", non_blocking=tensor.is_cuda)


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    """One request's run of rows in a kernel's result, on its way to the host.

    Of each row's likeliest tokens, it reports the first `num_top`, or all.
    """

    scores: TopLogprobs
    start: int
    num_top: int | None = None

    def read(self, count: int) -> list[TokenLogprobs]:
        """Returns the first `count` rows, short of the first that could not be scored."""
        rows = (part[self.start : self.start + count].tolist() for part in self.scores)
        entries = []
        for (token, *top_tokens), (logprob, *top_logprobs), rank in zip(*rows, strict=True):
            if not rank:
                break
            top = enumerate(islice(zip(top_tokens, top_logprobs, strict=True), self.num_top), 1)
            likeliest = {i: Logprob(value, place) for place, (i, value) in top if value > -math.inf}
            entries.append({token: Logprob(logprob, rank), **likeliest})
        return entries


@dataclass(frozen=True, slots=True)
class PendingPrompt:
    """The scores of the prompt's tokens at `positions`."""

    positions: range
    logprobs: PendingLogprobs | None


def _score(
    kernels: SamplingKernels, logits: Tensor, entries: Sequence[Entry], tokens: Tensor, n: int
) -> TopLogprobs:
    table = Table.pack(entries, logits.device)
    scores = kernels.logprobs(logits, table, tokens, min(n, logits.shape[1]))
    return TopLogprobs(*map(to_host, scores))


def scoring_filters(plan: RequestPlan) -> Filters:
    """Returns the filters under which a request's tokens are scored."""
    params = plan.params
    # At temperature 0 the pick comes before any filter, which keeps the values informative.
    is_cut_to_one = params.temperature != 0 and (params.top_k == 1 or params.top_p == 0)
    is_filtered = params.logprobs_mode == "processed" and (is_cut_to_one or not params.is_greedy)
    return plan.filters if is_filtered else NO_FILTERS


def score_outputs(
    kernels: SamplingKernels, batch: Batch, edited_logits: Tensor, tokens: Tensor
) -> dict[int, PendingLogprobs]:
    """Scores the step's `[slots, most drafts + 1]` new tokens, by slot, for those that ask."""
    groups = defaultdict(list)
    for index, slot in enumerate(batch.slots):
        params = slot.plan.params
        if params.logprobs is not None:
            groups[params.logprobs_mode == "processed", params.logprobs].append(index)

    pending: dict[int, PendingLogprobs] = {}
    for (is_processed, n), indices in groups.items():
        entries: list[Entry] = []
        places: list[int] = []
        starts = {}
        for index in indices:
            slot, starts[index] = batch.slots[index], len(places)
            filters = scoring_filters(slot.plan)
            entries += [Entry(filters, row) for row in range(slot.rows.start, slot.rows.stop)]
            places += [index * tokens.shape[1] + step for step in range(slot.num_drafts + 1)]
        chosen = tokens.take(ids_on(tokens.device, places)).long()
        logits = edited_logits if is_processed else batch.raw_logits
        scores = _score(kernels, logits, entries, chosen, n)
        pending |= {index: PendingLogprobs(scores, start) for index, start in starts.items()}
    return pending


def score_prompt(
    kernels: SamplingKernels, logits: Tensor, request: LlmRequest, first_row: int
) -> PendingPrompt:
    """Scores each prompt token that follows a position of this step's chunk."""
    chunk = request.context_chunk or range(request.prompt_len)
    positions = range(chunk.start + 1, min(chunk.stop + 1, request.prompt_len))
    if not positions:
        return PendingPrompt(positions, None)
    entries = [Entry(NO_FILTERS, first_row + offset) for offset in range(len(positions))]
    # Clipped to just outside the vocabulary, where the kernel reports them, so that they fit int64.
    tokens = [min(request.tokens[position], logits.shape[1]) for position in positions]
    given, n = ids_on(logits.device, tokens), request.sampling_params.prompt_logprobs
    return PendingPrompt(
        positions, PendingLogprobs(_score(kernels, logits, entries, given, n or 0), 0)
    )
