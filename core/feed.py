"""What an engine is given for one request in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

FINAL_NORM = -1
"""Among `hidden_layers`, the last state after the final norm. Users spell it `"norm"`."""


def name_layers(layers: Sequence[int]) -> str:
    """Spells layers as `--draft-layers` takes them."""
    return ",".join("norm" if layer == FINAL_NORM else str(layer) for layer in layers)


def chain_length(parents: Sequence[int]) -> int:
    """Counts the first drafts of a tree that follow one another."""
    return next((node for node, parent in enumerate(parents) if parent != node - 1), len(parents))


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
        parents: `None` for a chain. Otherwise each draft's parent among them, or -1 under the
            root. A chain comes first, and is cached. The rest are side drafts, each under the root
            or any earlier draft; they all need logits, and all run in every pass that has them.
            Only an engine whose `runs_side_drafts` is true is given any.
        hidden_layers: Asks for a `PassOutput` with the input of each of these layers. The number
            of layers stands for the last one's output, and `FINAL_NORM` for that after the norm.
    """

    request_id: int
    tokens: Sequence[int]
    num_tokens: int
    drafts: Sequence[int] | Tensor = ()
    num_logits: int = 1
    return_generation_logits: bool = True
    cache_salt: str | None = None
    parents: Sequence[int] | None = None
    hidden_layers: Sequence[int] = ()

    @property
    def length(self) -> int:
        """The length of the sequence, which is what the engine has cached after the pass."""
        num_drafts = len(self.drafts) if self.parents is None else chain_length(self.parents)
        return self.num_tokens + num_drafts

    @property
    def num_side_drafts(self) -> int:
        """The drafts after the chain. They have rows of logits, but are not cached."""
        return self.num_tokens + len(self.drafts) - self.length

    def side_positions(self) -> list[int]:
        """Lists the position of each side draft."""
        positions: list[int] = []
        for parent in self.parents or ():
            positions.append(self.num_tokens if parent == -1 else positions[parent] + 1)
        return positions[self.length - self.num_tokens :]

    def missing(self, num_cached: int) -> list[int]:
        """Lists the sequence's tokens after the first `num_cached`, waiting for a GPU's drafts."""
        drafts = self.drafts.tolist() if isinstance(self.drafts, Tensor) else self.drafts
        skipped = max(num_cached - self.num_tokens, 0)
        return [*self.tokens[num_cached : self.num_tokens], *drafts[skipped:]]
