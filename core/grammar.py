"""What the sampler needs of a grammar."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from specstep.core.errors import RequestError

GRAMMAR_LIMIT = "guided_decoding is too complex to follow any further"


class GrammarLimitError(RequestError):
    """A grammar cannot tell what may follow the first `num_drafts` drafts."""

    def __init__(self, cause: str, num_drafts: int) -> None:
        super().__init__(f"{GRAMMAR_LIMIT}: {cause}")
        self.num_drafts = num_drafts


class Grammar(Protocol):
    """The tokens that may follow one request's output. Its state follows kept tokens only."""

    def allowed(self, drafts: Sequence[int], first_row: int = 0) -> Tensor:
        """Looks ahead along drafts, and leaves the state as it was.

        Args:
            drafts: Tokens that would follow the output. They may break the grammar.
            first_row: Leaves out the rows before this one.

        Returns:
            `[len(drafts) + 1 - first_row, vocab]` bool on the CPU: row `i` marks the tokens that
            may follow `drafts[:i]`. Rows after an illegal draft or an end token allow everything.

        Raises:
            GrammarLimitError: A row is too costly to work out.
        """

    def may_end_after(self, drafts: Sequence[int]) -> bool:
        """Says whether the form is whole after these legal drafts. If not, a stop token is text."""

    def is_complete_after(self, drafts: Sequence[int]) -> bool:
        """Says whether `accept` would return True for the last of these legal drafts."""

    def accept(self, token: int) -> bool | None:
        """Moves on by a token that was kept. Returns True if no text can follow, to end there."""
