"""A step's result: on its way from the device, and then as plain data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from specstep.core.grammar import GRAMMAR_LIMIT
from specstep.core.request import LlmRequest
from specstep.core.results import TokenLogprobs
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import Verdict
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
        side_draft: The place among the drafts of a side draft that is the last one accepted.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_start: int = 0
    error: str | None = None
    side_draft: int | None = None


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


@dataclass(slots=True)
class Verified:
    """A batch's verification, on its way to the host.

    Attributes:
        slots: The batch's.
        logits: The target's rows after the options, which nobody else will change.
        table: The kernel's result.
        on_host: A copy of it.
        logprobs: By slot, for those that ask.
    """

    slots: list[Slot]
    logits: Tensor
    table: Tensor
    on_host: Tensor
    logprobs: dict[int, PendingLogprobs]

    def read(self) -> list[Outcome]:
        """Returns each slot's outcome, once the device has got that far."""
        outcomes = []
        for index, (status, kept, *tokens) in enumerate(self.on_host.tolist()):
            outcome = Outcome(tokens[: kept + (tokens[kept] != PLACEHOLDER_TOKEN_ID)])
            if index in self.logprobs:
                outcome.logprobs = self.logprobs[index].read(len(outcome.tokens))
            if status != Status.OK:
                outcome.error = self.slots[index].failures.get(kept, _ERRORS[status])
            outcomes.append(outcome)
        return outcomes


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
    verified: Verified | None = field(default=None, repr=False)
    prompts: dict[LlmRequest, PendingPrompt] = field(default_factory=dict, repr=False)
    target_probs: dict[LlmRequest, TargetProbs] = field(default_factory=dict, repr=False)
    generation_logits: dict[LlmRequest, Tensor] = field(default_factory=dict, repr=False)
    num_accepted: dict[LlmRequest, int] = field(default_factory=dict, repr=False)
    event: torch.cuda.Event | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.index_of = {request: index for index, request in enumerate(self.requests)}
        if len(self.index_of) != len(self.requests):
            raise ValueError("scheduled_requests must not hold a request twice")

    @property
    def verdict(self) -> Verdict | None:
        """The result, still on the device; `None` if no request gets a token."""
        if self.verified is None:
            return None
        slots = [self.index_of[slot.request] for slot in self.verified.slots]
        return Verdict(slots, self.verified.table)

    def read_outcomes(self) -> list[Outcome]:
        """Waits for the device, and returns an outcome for each of `requests`."""
        if self.event is not None:
            self.event.synchronize()
        outcomes = [Outcome() for _ in self.requests]
        if self.verified:
            for slot, outcome in zip(self.verified.slots, self.verified.read(), strict=True):
                outcomes[self.index_of[slot.request]] = outcome
        for request, prompt in self.prompts.items():
            outcome, count = outcomes[self.index_of[request]], len(prompt.positions)
            outcome.prompt_start = prompt.positions.start
            outcome.prompt_logprobs = prompt.logprobs.read(count) if prompt.logprobs else []
            if len(outcome.prompt_logprobs) < count:
                outcome.tokens, outcome.logprobs, outcome.error = [], [], _BAD_PROMPT
        return outcomes
