"""What an engine is given for one request in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Alternate(NamedTuple):
    """Another guess at the token after the first `depth` drafts."""

    depth: int
    token: int


@dataclass(slots=True)
class Feed:
    """One sequence, `tokens[:num_tokens]` and then `drafts`, of which an engine runs what it lacks.

    Attributes:
        request_id: Names the sequence in the engine's cache.
        tokens: The prompt and the output so far. It is the request's own list: do not change it.
        num_tokens: How many of them this pass reaches; fewer than all for a prompt's early chunks.
        drafts: Tokens that may yet be refused. On a GPU they can be a `[k]` int64 tensor that the
            host has not seen.
        num_logits: The pass returns logits for this many of the sequence's last positions, none
            of which is cached yet. May be 0.
        return_generation_logits: When no feed of a pass sets it, the caller needs only each
            row's likeliest token, and an engine may return those ids in place of logits.
        cache_salt: Sequences with the same salt may share cached prefixes; `None` shares nothing.
        alternates: Each is run in place of its draft and is not cached. Their logits come after
            those of all feeds. Only `LLM`'s own engine on a CPU is ever given any.
    """

    request_id: int
    tokens: Sequence[int]
    num_tokens: int
    drafts: Sequence[int] | Tensor = ()
    num_logits: int = 1
    return_generation_logits: bool = True
    cache_salt: str | None = None
    alternates: Sequence[Alternate] = ()

    @property
    def length(self) -> int:
        """The length of the sequence, which is what the engine has cached after the pass."""
        return self.num_tokens + len(self.drafts)

    def missing(self, num_cached: int) -> list[int]:
        """Lists the sequence's tokens after the first `num_cached`, waiting for a GPU's drafts."""
        drafts = self.drafts.tolist() if isinstance(self.drafts, Tensor) else self.drafts
        skipped = max(num_cached - self.num_tokens, 0)
        return [*self.tokens[num_cached : self.num_tokens], *drafts[skipped:]]
