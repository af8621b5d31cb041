"""Paces the single drafts that find out whether an idle draft model pays again."""

from specstep.drafter.length_policy import Cost

# The share of time that may go to probes.
_SHARE = 0.01
# As a share of a step. A probe that looked free would run every step, and never be found dear.
_MIN_PRICE = 0.08


class ProbeBudget:
    """Saves up a share of each step.

    The draft may be idle only because its last passes were slowed by something else. So the first
    probe after it has been in use is priced as if it were cheap, and the next waits until that one
    is paid for.

    Args:
        verify: The seconds of a target pass, by rows.
        draft: The seconds of a draft pass, by rows.
    """

    def __init__(self, verify: Cost, draft: Cost) -> None:
        self._verify, self._draft = verify, draft
        self._seconds = 0.0
        self._has_probed = False

    def note_use(self) -> None:
        """Records that the draft runs because it pays."""
        self._has_probed = False

    def allows(self, rows: int, lag: int) -> bool:
        """Adds a step's share, and spends the savings if they cover a probe.

        Args:
            rows: The rows of the step's target pass.
            lag: The tokens that the draft would have to catch up on.
        """
        step = self._verify(rows)
        self._seconds += _SHARE * step
        price = self._draft(lag)
        if not self._has_probed:
            price *= min(_MIN_PRICE * step / self._draft(1), 1)
        price += max(self._verify(rows + 1) - step, 0)
        if self._seconds < max(price, _MIN_PRICE * step):
            return False
        self._seconds, self._has_probed = 0.0, True
        return True
