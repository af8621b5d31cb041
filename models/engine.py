"""The interface between a model and everything that drives it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.core.step import PassOutput


class Sparsity(NamedTuple):
    """How little of a mixture of experts a row needs.

    Attributes:
        share: The experts' part of the weights' bytes.
        chance: That a row chooses a given expert.
    """

    share: float
    chance: float


DENSE = Sparsity(share=0.0, chance=1.0)


class ModelEngine(Protocol):
    """A causal language model that caches each request's tokens. Implement it over any model.

    An engine knows how many of a request's tokens it has cached, and a pass runs whatever is
    missing. Prefill, a draft's catch-up and resuming after preemption are that one mechanism.

    An engine may also have these attributes:

    - `weight_bytes` and `device`, from which a budget first guesses the time of a pass.
    - `sparsity`: a `Sparsity`, which tells it that more rows wake more experts.
    - `is_split`: false if its passes make no collective call, which saves the ranks some checks.
    - `has_spare_rows`: true if a few rows take about as long as one, and it truncates exactly.
    - `runs_side_drafts`: true if it follows `Feed.parents`. Its `truncate` must then also forget
      the chain from where the feed's `tokens` have left it.
    """

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""

    @property
    def max_seq_len(self) -> int:
        """The longest sequence that the engine can hold."""

    def num_cached(self, request_id: int) -> int:
        """Counts a request's cached tokens; 0 for an unknown request."""

    def forward(self, feeds: Sequence[Feed]) -> Tensor | PassOutput:
        """Runs and caches each feed's missing tokens.

        Returns:
            `[sum of num_logits, vocab]` raw logits, in the feeds' order. The caller owns them.
            For feeds with `hidden_layers`, a `PassOutput`.
        """

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets a request's tokens after the first `num_tokens`, if it has that many.

        An engine that cannot go back so exactly may forget more; the next pass feeds them again.
        """

    def free(self, request_id: int) -> None:
        """Forgets a request, if it is known."""


@runtime_checkable
class BoundedCache(Protocol):
    """What an engine adds when its cache can run out, so that a scheduler can plan for it."""

    def reserve(self, feed: Feed, num_extra: int = 0) -> bool:
        """Makes room for a feed and `num_extra` more tokens, or changes nothing and says no.

        A request with nothing cached first takes what it can of a shared prefix, short of the
        positions that the feed wants logits for. `truncate` gives unused room back.
        """

    @property
    def cache_usage(self) -> float:
        """The share of the cache that requests hold, from 0 to 1."""


def logits_of(output: Tensor | PassOutput) -> Tensor:
    """Returns the logits of what `ModelEngine.forward` has given."""
    return output.logits if isinstance(output, PassOutput) else output


def output_of(engine: ModelEngine, feeds: Sequence[Feed]) -> PassOutput:
    """Runs a pass, or refuses by name if the engine has no hidden states for those who ask."""
    output = engine.forward(feeds)
    output = output if isinstance(output, PassOutput) else PassOutput(output)
    if missing := [layer for layer in feeds[0].hidden_layers if layer not in output.hidden_states]:
        raise SpecstepError(
            f"the drafter needs hidden_layers {missing}, which {type(engine).__name__} lacks"
        )
    return output
