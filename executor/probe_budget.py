"""Paces the single drafts that find out whether an idle draft model pays again."""

from specstep.core.step import Prices

# The share of time that may go to probes.
_SHARE = 0.01
# As a share of a step. A probe that looked free would run every step, and never be found dear.
_MIN_PRICE = 0.08
# One more row costs a mixture of experts most of a step, so its savings buy a probe too seldom to
# find that a draft is good. It starts with this many steps to spend.
_ADVANCE = 12.0
# A draft's first runs may mislead, and once it is idle, the price of catching up may grow faster
# than the savings. So until it has run for this many requests, this many steps are advanced.
_FIRST_RUNS, _FIRST_ADVANCE = 10, 6.0


class ProbeBudget:
    """Saves up a share of each step.

    The draft may be idle only because its last passes were slowed by something else. So the first
    probe after it has been in use is priced as if it were cheap, and the next waits until that one
    is paid for.

    Args:
        is_mixture: Whether the target is a mixture of experts.
    """

    def __init__(self, is_mixture: bool) -> None:
        self._is_mixture, self._num_runs = is_mixture, 0
        self._advance = _ADVANCE if is_mixture else _FIRST_ADVANCE
        self._seconds = 0.0
        self._has_probed = False

    def note_use(self) -> None:
        """Records that the draft runs because it pays."""
        self._num_runs += 1
        self._has_probed = False

    def allows(self, prices: Prices, lag: int, may_borrow: bool) -> bool:
        """Adds a step's share, and spends the savings if they cover a probe.

        Args:
            prices: The step's, without any drafts.
            lag: The tokens that the draft would have to catch up on.
            may_borrow: Whether the advance may pay. It would take every step, so it must
                wait until plain decoding has been timed.
        """
        step = prices.verify(prices.rows)
        self._seconds += _SHARE * step
        price = prices.draft(lag)
        if not self._has_probed:
            price *= min(_MIN_PRICE * step / prices.draft(1), 1)
        price += max(prices.verify(prices.rows + 1) - step, 0)
        price = max(price, _MIN_PRICE * step)
        has_advance = self._is_mixture or 0 < self._num_runs * prices.rows < _FIRST_RUNS
        if may_borrow and has_advance and price < self._advance * step:
            self._advance -= price / step
        elif self._seconds < price:
            return False
        self._seconds, self._has_probed = 0.0, True
        self._num_runs += 1
        return True
