"""What the sampler works out once for each request."""

from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from specstep.core.processors import may_have_state
from specstep.core.request import LlmRequest
from specstep.ops.sampling.interface import Entry, Flag, Rule
from specstep.sampler.row_editor import RowEditor, has_edits
from specstep.sampler.strategy import NO_FILTERS, filters_of

Verification: TypeAlias = Literal["auto", "rejection", "block", "coupled"] | None

RULES: dict[Verification, tuple[Rule, Rule]] = {
    None: (Rule.REJECTION, Rule.COUPLED),
    "auto": (Rule.BLOCK, Rule.COUPLED),
    "rejection": (Rule.REJECTION, Rule.REJECTION),
    "block": (Rule.BLOCK, Rule.BLOCK),
    "coupled": (Rule.COUPLED, Rule.COUPLED),
}
"""For each choice, the rule of requests without a seed and of those with one."""


class RequestPlan:
    """A request's options in the kernels' terms. It holds no reference to the request.

    Attributes:
        params: The options that it was made from.
        rule: How the request is verified.
        filters: Those that give its tokens' distribution.
        needs_key: Whether it draws from the global generator.
        own_stream: Its stream if it does not.
        edits_in_order: Whether a processor must see only the rows that give output tokens.
        may_edit: False if no option will ever change its rows.
    """

    def __init__(self, request: LlmRequest, verification: Verification) -> None:
        params = self.params = request.sampling_params
        is_seeded = params.seed is not None
        self.rule = Rule.GREEDY if params.is_greedy else RULES[verification][is_seeded]
        self.edits_in_order = may_have_state(params.logits_processor)
        if self.edits_in_order and self.rule == Rule.BLOCK:
            self.rule = Rule.REJECTION  # Block verification reads rows that it does not reach.
        self.filters = filters_of(params)
        self.needs_key = not (params.is_greedy or is_seeded)
        self.own_stream = request.sample_index % 2**32
        self.may_edit = has_edits(request)
        self._draw_filters = NO_FILTERS if params.is_greedy else self.filters
        self._flags = Flag.SEEDED if is_seeded else 0
        self._seed = (params.seed or 0) % 2**64
        self._editor: RowEditor | None = None

    def entry(self, first_row: int, stream: int, context: int, *drafts: int) -> Entry:
        """Describes the request to a kernel.

        Args:
            first_row: Its first row of the logits.
            stream: Sets it apart from the others that use its key.
            context: The hash of its tokens.
            *drafts: The fields of `Entry` from `num_drafts` on.
        """
        head = (self._draw_filters, first_row, self.rule, self._flags, self._seed)
        return Entry(*head, stream, context, *drafts)

    def edits(self, request: LlmRequest) -> bool:
        """Whether `edit` would change the request's rows in this step."""
        return self.may_edit and has_edits(request)

    def edit(
        self,
        request: LlmRequest,
        rows: Tensor,
        drafts: Tensor,
        first: int,
        *,
        reached: bool = False,
    ) -> dict[int, str]:
        """See `RowEditor.edit`. `reached` promises that each row gives a token of the output."""
        editor = self.editor(request, rows.shape[1], rows.device)
        return editor.edit(request, rows, drafts, first, reached or not self.edits_in_order)

    def editor(self, request: LlmRequest, vocab: int, device: torch.device) -> RowEditor:
        """Returns the request's editor for such rows."""
        if self._editor is None or (self._editor.vocab, self._editor.device) != (vocab, device):
            self._editor = RowEditor(request, vocab, device)
        return self._editor

    def edit_chain(
        self, num_rows: int, edit: Callable[[int, int, bool], None], keeps: Callable[[int], bool]
    ) -> None:
        """Has the target's rows for a chain edited, one at a time if `edits_in_order`.

        Args:
            num_rows: One more than the drafts.
            edit: Is given the first row, the end, and whether each of them gives a token.
            keeps: Says whether the request keeps that many drafts and then goes on. It reads only
                the rows of those drafts.
        """
        done = 0
        while self.edits_in_order and done < num_rows and (not done or keeps(done)):
            edit(done, done + 1, True)
            done += 1
        if done < num_rows:
            edit(done, num_rows, False)
