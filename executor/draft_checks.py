"""Makes any drafter's proposal fit the plan and the target."""

import reprlib
import warnings
from collections.abc import Sequence
from itertools import takewhile
from numbers import Integral
from typing import Any

from torch import Tensor

from specstep.core.step import NO_DRAFT, Draft, Proposal, Share, StepPlan
from specstep.core.tree import MAX_TREE_SIZE, count_ordered, paths_of
from specstep.models.engine import ModelEngine

_DROPPED = "Such a draft and those after it are dropped, which costs speed alone."


def require_side_drafts(engine: ModelEngine) -> None:
    """Refuses `max_total_draft_tokens` for a target that runs only chains."""
    if not getattr(engine, "runs_side_drafts", False):
        raise ValueError(
            f"max_total_draft_tokens needs a target that runs trees, as the native back end does, "
            f"but {type(engine).__name__} does not"
        )


class DraftChecks:
    """Cuts drafts that have no room, and those from the first that the target could not run."""

    def __init__(self, engine: ModelEngine, author: str) -> None:
        self._vocab_size, self._author, self._warned = engine.vocab_size, author, set[str]()
        self._runs_side_drafts = getattr(engine, "runs_side_drafts", False)

    def fit(self, proposal: Proposal, plan: StepPlan) -> Proposal:
        """Returns the proposal as it may be verified."""
        pairs = zip(proposal.drafts, plan.shares, strict=True)
        return Proposal([self._fit(draft, share) for draft, share in pairs])

    def _fit(self, draft: Draft, share: Share) -> Draft:
        if not share.depth:
            return NO_DRAFT
        if draft.parents is None:
            return self._fit_chain(draft, share.depth)
        tokens, parents = self._well_formed(draft.tokens, draft.parents)
        whole = Draft(tokens, parents=parents).chain
        draft = self._fit_chain(draft._replace(tokens=whole, parents=None), share.depth)
        length = len(draft.tokens)
        if len(whole) == len(tokens):
            return draft
        if not self._runs_side_drafts:
            self._warn("tree", "a tree, which the target cannot run. Only its chain is verified.")
            return draft

        # Under the end of a chain that was cut, a side draft would be taken for part of it.
        depth = share.depth if length == len(whole) else length
        places = {node: node for node in range(-1, length)}
        paths, size = paths_of(tokens, parents), share.size or MAX_TREE_SIZE
        for node in range(len(whole), len(tokens)):
            if len(places) > size or not self._is_token(tokens[node]):
                break
            if len(paths[node]) <= depth and parents[node] in places:
                places[node] = len(places) - 1
        kept = list(places)[1:]
        if len(kept) == length:
            return draft
        return draft._replace(
            tokens=[int(tokens[node]) for node in kept], parents=[places[parents[n]] for n in kept]
        )

    def _well_formed(
        self, drafts: Sequence[int] | Tensor, parents: Sequence[int]
    ) -> tuple[list[int], Sequence[int]]:
        tokens = drafts.tolist() if isinstance(drafts, Tensor) else list(drafts)
        count = min(count_ordered(parents), len(tokens))
        if count < max(len(tokens), len(parents)):
            self._warn(
                "parents",
                f"{len(tokens)} tokens with the py_draft_parents {reprlib.repr(parents)}, which "
                f"leave a draft without -1 or an earlier draft as its parent. {_DROPPED}",
            )
        return tokens[:count], parents[:count]

    def _fit_chain(self, draft: Draft, depth: int) -> Draft:
        chain, logits = draft.tokens, draft.logits
        # A ratio test is biased for any drafts but the very ones that were drawn from the logits.
        if logits is not None and not (len(chain) == len(draft.drawn) and draft.is_as_drawn):
            draft = draft._replace(logits=None)
        fitting = chain[:depth]
        if not isinstance(fitting, Tensor):
            fitting = list(takewhile(self._is_token, fitting))
        if len(fitting) == len(chain):
            return draft
        logits = None if draft.logits is None else draft.logits[: len(fitting)]
        return draft._replace(tokens=fitting, logits=logits)

    def _is_token(self, draft: Any) -> bool:
        is_id = type(draft) is int or (isinstance(draft, Integral) and not isinstance(draft, bool))
        if is_id and 0 <= int(draft) < self._vocab_size:
            return True
        self._warn(
            "token",
            f"{reprlib.repr(draft)}, which is not a token id from 0 to {self._vocab_size - 1}. "
            + _DROPPED,
        )
        return False

    def _warn(self, fault: str, message: str) -> None:
        if fault not in self._warned:
            self._warned.add(fault)
            warnings.warn(f"{self._author} drafted {message}", RuntimeWarning, stacklevel=2)
