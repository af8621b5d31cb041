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
    to_device,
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


def error_of(status: int, failure: str | None) -> str | None:
    """Explains a `Status`, by the `failure` of the request's own code on the last row if any."""
    return None if status == Status.OK else failure or _ERRORS[Status(status)]


def _status_of(error: str | None) -> Status:
    if error == _ERRORS[Status.NOT_FINITE]:
        return Status.NOT_FINITE
    return Status.NO_TOKEN if error else Status.OK


@dataclass(slots=True)
class Outcome:
    """What one step did for one request, as plain data that can be sent between ranks.

    Attributes:
        tokens: The accepted drafts and then the target's own token, before any stop rule.
        logprobs: One entry for each token, if they were asked for.
        prompt_logprobs: The entries of the prompt's tokens from `prompt_start` on.
        prompt_start: A position from 1, or 0 if this step scored no prompt.
        error: Why the request ends after `tokens`.
        side_path: The places among the drafts of the last accepted ones, if off the chain.
    """

    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_start: int = 0
    error: str | None = None
    side_path: tuple[int, ...] = ()

    @property
    def rows(self) -> list[int]:
        """For each token, which of the request's rows of logits it came from."""
        return [*range(len(self.tokens) - len(self.side_path)), *(1 + n for n in self.side_path)]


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
        """Returns the outcome of each request's slot, once the device has got that far."""
        results, outcomes = self.on_host.tolist(), []
        for index, slot in enumerate(self.slots):
            if slot.path:
                break
            outcomes.append(self._outcome(index, results[index]))
            if slot.branches:
                self._walk_down(slot, outcomes[-1], results)
        return outcomes

    def _outcome(self, index: int, result: list[int]) -> Outcome:
        status, kept, *tokens = result
        outcome = Outcome(tokens[: kept + (tokens[kept] != PLACEHOLDER_TOKEN_ID)])
        if index in self.logprobs:
            outcome.logprobs = self.logprobs[index].read(len(outcome.tokens))
        outcome.error = error_of(status, self.slots[index].failures.get(kept))
        return outcome

    def _walk_down(self, slot: Slot, outcome: Outcome, results: list[list[int]]) -> None:
        """Goes on from a chain's outcome for as long as its last token is a side draft."""
        node = len(outcome.tokens) - 2
        while not outcome.error and (branch := slot.branches.get((node, outcome.tokens[-1]))):
            node, index = branch
            more = self._outcome(index, results[index])
            outcome.tokens += more.tokens
            outcome.logprobs += more.logprobs
            outcome.side_path += (node,) * len(more.tokens)
            outcome.error = more.error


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
        """The result, on the device; `None` if no request gets a token.

        With a tree, reading it brings the step's wait forward.
        """
        if (verified := self.verified) is None:
            return None
        slots = [self.index_of[slot.request] for slot in verified.slots if not slot.path]
        if len(slots) == len(verified.slots):
            return Verdict(slots, verified.table)
        if self.event is not None:
            self.event.synchronize()
        results, paths = verified.on_host.tolist(), []
        width = 3 + max(slot.draft.depth for slot in verified.slots[: len(slots)])
        for index, outcome in enumerate(verified.read()):
            paths.append([*range(results[index][1]), *outcome.side_path])
            row = [_status_of(outcome.error), len(paths[-1]), *outcome.tokens]
            results[index] = row + [PLACEHOLDER_TOKEN_ID] * (width - len(row))
        table = torch.tensor(results[: len(slots)], dtype=torch.int32)
        return Verdict(slots, to_device(table, verified.table.device), paths)

    def read_outcomes(self) -> list[Outcome]:
        """Waits for the device, and returns an outcome for each of `requests`."""
        if self.event is not None:
            self.event.synchronize()
        outcomes = [Outcome() for _ in self.requests]
        if self.verified:
            for slot, outcome in zip(self.verified.slots, self.verified.read(), strict=False):
                outcomes[self.index_of[slot.request]] = outcome
        for request, prompt in self.prompts.items():
            outcome, count = outcomes[self.index_of[request]], len(prompt.positions)
            outcome.prompt_start = prompt.positions.start
            outcome.prompt_logprobs = prompt.logprobs.read(count) if prompt.logprobs else []
            if len(outcome.prompt_logprobs) < count:
                outcome.tokens, outcome.logprobs, outcome.error = [], [], _BAD_PROMPT
        return outcomes
