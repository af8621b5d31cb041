"""The four values that carry a step. Each is complete when built, and covers the whole batch.

A *slot* is a request's place in `ScheduledRequests.all_requests()`.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from torch import Tensor

from specstep.core.feed import chain_length
from specstep.core.tree import paths_of

Cost: TypeAlias = Callable[[int], float]
"""The seconds of a model's pass, by its rows."""


class Copy(NamedTuple):
    """What followed an earlier occurrence of a request's last tokens.

    Attributes:
        tokens: The tokens to copy.
        length: How many of the request's last tokens matched.
        is_prediction: Whether the occurrence is in the caller's prediction.
    """

    tokens: list[int]
    length: int
    is_prediction: bool = False


class Odds(NamedTuple):
    """The chance that a request keeps a draft, if it keeps those before it.

    Attributes:
        undrafted: Of one that is yet to be drawn.
        drawn: By the level of the draft model's confidence.
        side: Of a side draft, by its level, if its parent is kept and the first child is not.
    """

    undrafted: float
    drawn: Sequence[float]
    side: Sequence[float]


class Share(NamedTuple):
    """One slot of a `StepPlan`.

    Attributes:
        chunk: The positions of a prompt that the step runs.
        depth: The most drafts in a row, if the plan says.
        copy: The drafts, if they are to be copied.
        odds: Given if the drafter may stop short of `depth` and of `size`, as pays.
        size: The most drafts in a tree, if the plan says; 0 for a chain.
    """

    chunk: range | None = None
    depth: int | None = None
    copy: Copy | None = None
    odds: Odds | None = None
    size: int | None = None


class Prices(NamedTuple):
    """What a drafter weighs a draft's odds against. With them, all ranks choose alike.

    Attributes:
        rows: The rows of the target's pass without any drafts of a model.
        speed: The usual tokens a second.
        verify: The target's passes.
        draft: The drafter's.
    """

    rows: int
    speed: float
    verify: Cost
    draft: Cost


@dataclass(frozen=True, slots=True)
class StepPlan:
    """What a step is to run. A scheduler makes it, and a budget on rank 0 narrows it."""

    shares: Sequence[Share]
    prices: Prices | None = None


class Draft(NamedTuple):
    """One slot of a `Proposal`: a chain of drafts, and then any side drafts.

    Attributes:
        tokens: A list, or a `[k]` int64 tensor that stays on a GPU.
        logits: `[chain, vocab]` raw logits that the chain was drawn from, or `None`.
        parents: See `Feed.parents`.
        drawn: The tokens that a sampler has drawn for this step.
        is_edited: Whether the tokens were changed after their logits were set.
        is_predicted: Whether they are copied from `SamplingParams.prediction`.
        levels: How sure a model was of each draft of the chain, for a budget to learn from.
        runners_up: The depth, token and level of the best siblings of the chain's drafts.
        is_copied: Whether they are copied from any text, and no model has run for them.
    """

    tokens: Sequence[int] | Tensor = ()
    logits: Tensor | None = None
    parents: Sequence[int] | None = None
    drawn: Sequence[int | Tensor] = ()
    is_edited: bool = False
    is_predicted: bool = False
    levels: Sequence[int] = ()
    runners_up: Sequence[tuple[int, int, int]] = ()
    is_copied: bool = False

    @property
    def chain(self) -> Sequence[int] | Tensor:
        """The tokens that follow one another."""
        return self.tokens if self.parents is None else self.tokens[: chain_length(self.parents)]

    @property
    def depth(self) -> int:
        """The most drafts that a step could keep."""
        if not self.parents:
            return len(self.tokens)
        return max(map(len, paths_of(self.parents, self.parents)))

    @property
    def is_as_drawn(self) -> bool:
        """Whether the chain starts what was drawn. Tokens on a GPU are not looked at."""
        chain = self.chain
        is_unseen = isinstance(chain, Tensor) and not chain.is_cpu
        return len(chain) <= len(self.drawn) and (
            is_unseen or all(map(operator.eq, chain, map(int, self.drawn)))
        )


NO_SHARE, NO_DRAFT = Share(), Draft()


@dataclass(frozen=True, slots=True)
class Proposal:
    """Each slot's drafts. A drafter makes it, and the step uses it up."""

    drafts: Sequence[Draft]


@dataclass(frozen=True, slots=True)
class PassOutput:
    """What the target's pass gives. Whoever makes it hands its tensors over for good.

    Attributes:
        logits: `[rows, vocab]`, with `num_logits` rows for each slot in turn.
        hidden_states: For each of `Feed.hidden_layers`, `[tokens, hidden]` float32, slot after
            slot: a row for each of its `positions`, and then one for each of its side drafts.
        positions: For each slot, those of its tokens and its chain of drafts that ran.
    """

    logits: Tensor
    hidden_states: Mapping[int, Tensor] = field(default_factory=dict)
    positions: Sequence[range] = ()


@dataclass(frozen=True, slots=True)
class Verdict:
    """What the target keeps of the drafts and adds to them, before any stop rule, on the device.

    Attributes:
        slots: Those that get tokens, which a prompt does only with its last chunk.
        table: A row for each of them, as `SamplingKernels.verify` returns it for a chain.
        paths: If any slot has a tree, the places of each one's kept drafts among its drafts.
    """

    slots: Sequence[int]
    table: Tensor
    paths: Sequence[Sequence[int]] | None = None

    @property
    def num_accepted(self) -> Tensor:
        """`[len(slots)]` int32."""
        return self.table[:, 1]

    @property
    def tokens(self) -> Tensor:
        """`[len(slots), most drafts + 1]` int32: the kept drafts, the next token, and then -1."""
        return self.table[:, 2:]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Counts the tokens that two sequences start with alike."""
    return [*map(operator.eq, first, second), False].index(False)
