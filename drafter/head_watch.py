"""Drafts with a head that reads the target's hidden states."""

import warnings
from collections.abc import Sequence
from typing import Any

from specstep.core.errors import SpecstepError
from specstep.core.feed import name_layers
from specstep.core.request import LlmRequest
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import PassOutput

# Published heads keep half or more of their first drafts, and one that reads wrongly a tenth.
_ENOUGH_DRAFTS, FAR_TOO_FEW = 40, 0.15


class HeadWatch:
    """Shows a head the target's passes, and warns once if it is hardly ever right.

    No test of the output can tell: a head that reads the wrong layers costs speed alone.

    Args:
        engine: A `HeadEngine`.
        is_quiet: Whether another rank gives the warning.
    """

    def __init__(self, engine: Any, is_quiet: bool) -> None:
        self._engine, self._is_done = engine, is_quiet
        self._drafted: list[LlmRequest] = []
        self._num_drafted = self._num_kept = 0

    @property
    def needs_drafts(self) -> bool:
        """Whether it has seen too few to judge."""
        return not self._is_done and self._num_drafted < _ENOUGH_DRAFTS

    def observe(self, scheduled: ScheduledRequests, outputs: PassOutput) -> None:
        """Takes in a pass, before its drafts' fate is known."""
        layers = self._engine.hidden_layers
        if not (isinstance(outputs, PassOutput) and outputs.hidden_states.keys() >= set(layers)):
            raise SpecstepError(
                "a head needs the target's hidden states: "
                "run the target on scheduled.feeds(drafter.hidden_layers), and pass on its result"
            )
        self._engine.observe(scheduled.feeds(), outputs)
        self.count(self._drafted)
        if not self._is_done:
            self._drafted = [
                r for r in scheduled.generation_requests if len(r.draft.tokens) and not r.share.copy
            ]

    def count(self, requests: Sequence[LlmRequest]) -> None:
        """Takes in requests whose last step had drafts of the head's."""
        if self._is_done:
            return
        self._num_drafted += len(requests)
        self._num_kept += sum(request.last.num_accepted > 0 for request in requests)
        if self._num_drafted >= _ENOUGH_DRAFTS and self._num_kept < FAR_TOO_FEW * self._num_drafted:
            self._is_done, self._drafted, layers = True, [], self._engine.hidden_layers
            warnings.warn(
                f"the target has kept {self._num_kept} of the head's {self._num_drafted} first "
                f"drafts. It reads draft_layers={name_layers(layers)}, which may be wrong, or was "
                "trained for another model; `specstep check` tries the neighbouring layers.",
                RuntimeWarning,
                stacklevel=2,
            )
