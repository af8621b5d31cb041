"""A step's result: on its way from the device, and then as plain data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from specstep.core.grammar import GRAMMAR_LIMIT
from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.core.results import TokenLogprobs
from specstep.ops.sampling.interface import (
    PLACEHOLDER_TOKEN_ID,
    Entry,
    Filters,
    SamplingKernels,
    Status,
    Table,
)
from specstep.sampler.batch import Slot
from specstep.sampler.logprobs import PendingLogprobs, PendingPrompt

NO_TOKEN_LEFT = "the sampling options leave no token to choose"
_ERRORS = {
    Status.NOT_FINITE: "the target's logits hold NaN or +inf",
    Status.NO_TOKEN: NO_TOKEN_LEFT,
}
_BAD_PROMPT = "the prompt cannot be scored: its logits hold NaN or +inf, or lack one of its tokens"


def is_request_fault(error: str) -> bool:
    """Says whether a request's `error` comes from its own options, rather than from the model."""
    return error == NO_TOKEN_LEFT or error.startswith(GRAMMAR_LIMIT)


@dataclass(slots=True)
class Outcome:
    """What one step did for one request, as plain data that can be sent between ranks.

    Attributes:
        tokens: The accepted drafts and then the target's own token, before any stop rule.
        logprobs: One entry for each token, if they were asked for.
        prompt_logprobs: The entries of the prompt's tokens from `prompt_start` on.
        prompt_start: A position from 1, or 0 if this step scored no prompt.
        error: Why the request ends after `tokens`.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_start: int = 0
    error: str | None = None


@dataclass(slots=True)
class TargetProbs:
    """Computes `py_target_probs` when they are read, from logits that nobody changes."""

    kernels: SamplingKernels
    logits: Tensor
    rows: slice
    filters: Filters

    def __call__(self) -> Tensor:
        """Returns `[rows, vocab]` float32 probabilities."""
        entries = [Entry(self.filters, row) for row in range(self.rows.start, self.rows.stop)]
        return self.kernels.probs(self.logits, Table.pack(entries, self.logits.device))

    def release_batch(self) -> None:
        """Keeps only its own rows, so that a finished request does not hold the whole batch's."""
        self.logits = self.logits[self.rows].clone()
        self.rows = slice(0, len(self.logits))


@dataclass
class SampleState:
    """What `TorchSampler.sample_async` started. Give it to `update_requests`.

    Attributes:
        scheduled_requests: The step's requests.
        requests: The same in row order, as they were when the step was sampled.
        outcomes: One for each of `requests`, once the sampler has waited for them.
    """

    scheduled_requests: ScheduledRequests
    requests: list[LlmRequest]
    outcomes: list[Outcome] | None = None
    slots: list[Slot] = field(default_factory=list, repr=False)
    result: Tensor | None = field(default=None, repr=False)
    logprobs: dict[int, PendingLogprobs] = field(default_factory=dict, repr=False)
    prompts: dict[LlmRequest, PendingPrompt] = field(default_factory=dict, repr=False)
    target_probs: dict[LlmRequest, TargetProbs] = field(default_factory=dict, repr=False)
    generation_logits: dict[LlmRequest, Tensor] = field(default_factory=dict, repr=False)
    num_accepted: dict[LlmRequest, int] = field(default_factory=dict, repr=False)
    event: torch.cuda.Event | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.index_of = {request: index for index, request in enumerate(self.requests)}
        if len(self.index_of) != len(self.requests):
            raise ValueError("scheduled_requests must not hold a request twice")

    def read_outcomes(self) -> list[Outcome]:
        """Waits for the device, and returns an outcome for each of `requests`."""
        if self.event is not None:
            self.event.synchronize()
        outcomes = [Outcome() for _ in self.requests]
        rows = [] if self.result is None else self.result.tolist()
        for index, (slot, (status, kept, *tokens)) in enumerate(zip(self.slots, rows, strict=True)):
            outcome = outcomes[self.index_of[slot.request]]
            outcome.tokens = tokens[: kept + (tokens[kept] != PLACEHOLDER_TOKEN_ID)]
            if index in self.logprobs:
                outcome.logprobs = self.logprobs[index].read(len(outcome.tokens))
            if status != Status.OK:
                outcome.error = slot.failures.get(kept, _ERRORS[status])
        for request, prompt in self.prompts.items():
            outcome, count = outcomes[self.index_of[request]], len(prompt.positions)
            outcome.prompt_start = prompt.positions.start
            outcome.prompt_logprobs = prompt.logprobs.read(count) if prompt.logprobs else []
            if len(outcome.prompt_logprobs) < count:
                outcome.tokens, outcome.logprobs, outcome.error = [], [], _BAD_PROMPT
        return outcomes
