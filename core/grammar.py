"""What the sampler needs of a grammar."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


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
        """

    def accept(self, token: int) -> bool | None:
        """Moves on by a token that was kept. Returns True if no text can follow, to end there."""
