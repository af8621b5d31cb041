"""What a request collects beside its tokens."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import torch
from torch import Tensor

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]
TokenSource: TypeAlias = Literal["plain", "accepted", "corrected", "bonus"]


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability, and its rank from 1 among all tokens at its position."""

    logprob: float
    rank: int


TokenLogprobs: TypeAlias = dict[int, Logprob]


@dataclass
class SpeculationStats:
    """How well speculation went.

    Attributes:
        drafted: Draft tokens that the target checked. Side drafts do not add to it.
        accepted: Those of them that are in the output.
        steps: Passes of the target that gave tokens, the prompt's included.
    """

    drafted: int = 0
    accepted: int = 0
    steps: int = 0

    @property
    def acceptance_rate(self) -> float:
        """The share of drafts that were accepted, or 0 with none."""
        return self.accepted / self.drafted if self.drafted else 0.0

    def __add__(self, other: "SpeculationStats") -> "SpeculationStats":
        return SpeculationStats(
            self.drafted + other.drafted, self.accepted + other.accepted, self.steps + other.steps
        )


@dataclass
class PyResult:
    """Values for each token.

    Attributes:
        logprobs: One entry for each output token, if they were asked for.
        prompt_logprobs: One entry for each prompt token, if asked for; the first is `None`.
        token_sources: How each output token came about.
    """

    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs | None] = field(default_factory=list)
    token_sources: list[TokenSource] = field(default_factory=list)
    _logits: list[Tensor] = field(default_factory=list, repr=False)

    def append_generation_logits(self, logits: Tensor) -> None:
        """Keeps a copy of raw `[steps, vocab]` logits."""
        self._logits.append(logits.clone())

    @property
    def generation_logits(self) -> Tensor | None:
        """The `[steps, vocab]` logits that were kept, or `None`."""
        return torch.cat(self._logits) if self._logits else None

    def take_generation_logits(self) -> list[Tensor]:
        """Hands over the logits that were kept since the last call, in runs of rows."""
        runs, self._logits = self._logits, []
        return runs
