"""A request's slot of each of a step's values, under the names that loops use."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from specstep.core.step import NO_DRAFT, NO_SHARE, Draft
from specstep.core.watched_list import WatchedList


class LastStep(NamedTuple):
    """What a request's last step verified, without its logits, and how much of that it kept.

    Attributes:
        draft: Its drafts.
        num_accepted: Those that it kept.
        num_side_drafts: Those among them that are off the chain, and so not cached.
    """

    draft: Draft = NO_DRAFT
    num_accepted: int = 0
    num_side_drafts: int = 0


class StepViews:
    """The part of `LlmRequest` that changes with every step.

    Attributes:
        share: Its slot of the `StepPlan`.
        draft: Its slot of the `Proposal`.
        last: Its slot of the last `Verdict`, after the stop rules.
        num_pending: The most tokens that it may get from a step that a device is still running.
        used_draft: The last step's drafts, for as long as the `py_` fields show them.
    """

    share, draft, last, used_draft = NO_SHARE, NO_DRAFT, LastStep(), NO_DRAFT
    num_pending = 0
    _target_probs: Tensor | Callable[[], Tensor] | None = None

    @property
    def context_chunk(self) -> range | None:
        """The positions that this step runs, while a prompt is fed in chunks."""
        return self.share.chunk

    @context_chunk.setter
    def context_chunk(self, chunk: range | None) -> None:
        self.share = self.share._replace(chunk=chunk)

    @property
    def max_drafts(self) -> int | None:
        """The most drafts that this step's plan has room for, if it says."""
        return self.share.depth

    @property
    def py_draft_tokens(self) -> list[int]:
        """This step's drafts. Reading them waits for a GPU that still holds them.

        A step uses them up. They can be read until the next step asks for `feed` or `num_logits`.
        """
        tokens = self._shown.tokens
        if isinstance(tokens, list) and self._shown is self.draft and self.draft.logits is None:
            return tokens
        return WatchedList(tokens.tolist() if isinstance(tokens, Tensor) else tokens, self._edit)

    @py_draft_tokens.setter
    def py_draft_tokens(self, tokens: Sequence[int] | Tensor | None) -> None:
        if isinstance(tokens, Tensor):
            self._edit(tokens.tolist() if tokens.is_cpu else tokens.long())
        else:
            self._edit([] if tokens is None else list(tokens))

    @property
    def py_draft_parents(self) -> Sequence[int] | None:
        """`None` for a chain. Otherwise each draft's parent among them, or -1 under the root.

        Parents come first, and so does the chain that was drawn. The step checks them.
        """
        return self.draft.parents if self.draft.parents is not None else self._shown.parents

    @py_draft_parents.setter
    def py_draft_parents(self, parents: Sequence[int] | Tensor | None) -> None:
        if parents is not None:
            parents = parents.tolist() if isinstance(parents, Tensor) else list(parents)
        is_chain = parents == list(range(-1, len(self.draft.tokens) - 1))
        self.draft = self.draft._replace(parents=None if is_chain else parents)
        self.used_draft = self.used_draft._replace(parents=None)

    @property
    def py_draft_logits(self) -> Tensor | None:
        """The `[k, vocab]` raw logits that the chain of drafts was drawn from, or `None`."""
        return self._shown.logits if self.draft.logits is None else self.draft.logits

    @py_draft_logits.setter
    def py_draft_logits(self, logits: Tensor | None) -> None:
        drawn = () if self.draft.is_edited else self.draft.drawn
        self.draft = self.draft._replace(logits=logits, drawn=drawn, is_edited=False)
        self.used_draft = self.used_draft._replace(logits=None)

    @property
    def py_num_accepted_draft_tokens(self) -> int:
        """The drafts that the last step kept."""
        return self.last.num_accepted

    @property
    def py_target_probs(self) -> Tensor | None:
        """The last step's `[k + 1, vocab]` target probabilities after all options.

        The sampler leaves a function here, which runs when they are first read.
        """
        if callable(self._target_probs):
            self._target_probs = self._target_probs()
        return self._target_probs

    @py_target_probs.setter
    def py_target_probs(self, probs: Tensor | Callable[[], Tensor] | None) -> None:
        self._target_probs = probs

    def drop_logits(self) -> None:
        """Lets go of the last step's rows, which may hold a whole batch's in memory."""
        self.py_target_probs = self.py_draft_logits = None

    @property
    def _shown(self) -> Draft:
        return self.draft if len(self.draft.tokens) else self.used_draft

    def _edit(self, tokens: Sequence[int] | Tensor) -> None:
        old = self.draft
        # Even if they are equal: a test that is chosen by the tokens drawn is biased too.
        is_edited = old.is_edited or (old.logits is not None and len(old.tokens) > 0)
        # Parents may be set first. Those of another number of tokens describe another tree.
        is_same_tree = len(tokens) == len(old.tokens) or not len(old.tokens)
        parents = old.parents if is_same_tree else None
        self.draft = Draft(tokens, old.logits, parents, old.drawn, is_edited)
        self.used_draft = NO_DRAFT

    def _end_step(self, num_accepted: int, num_side_drafts: int) -> None:
        self.last = LastStep(self.draft._replace(logits=None), num_accepted, num_side_drafts)
        self.share, self.draft, self.used_draft = NO_SHARE, NO_DRAFT, self.draft
