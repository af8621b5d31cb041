"""Learns the chance that a draft token is accepted."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from specstep.core.request import LlmRequest
from specstep.core.step import Copy, Odds
from specstep.drafter.tree import USUAL_ODDS

_MAX_CHANCE = 0.98
_MATCH_EDGES = (2, 3, 4, 6, 10, 20)
_HISTORY_GUESSES = (0.15, 0.35, 0.5, 0.6, 0.75, 0.85, 0.92)
_PREDICTION_GUESSES = (0.5, 0.7, 0.85, 0.9, 0.92, 0.95, 0.95)


class Kind(NamedTuple):
    """A class of draft tokens that are accepted about equally often.

    Attributes:
        source: Where they come from.
        level: How sure that source was.
        guess: Their chance, until it has been measured.
    """

    source: str
    level: int
    guess: float


UNDRAFTED = Kind("model", -1, USUAL_ODDS.undrafted)
"""A token that the model is yet to draft."""


def _levels(source: str, guesses: Sequence[float]) -> list[Kind]:
    return [Kind(source, level, guess) for level, guess in enumerate(guesses)]


DRAWN, SIDE = _levels("model", USUAL_ODDS.drawn), _levels("side", USUAL_ODDS.side)
"""The kinds of `Odds`, by level."""
_HISTORY = _levels("history", _HISTORY_GUESSES)
_PREDICTION = _levels("prediction", _PREDICTION_GUESSES)


def copy_kinds(copy: Copy) -> list[Kind]:
    """Classes each copied token by the number of matching tokens before it."""
    kinds = _PREDICTION if copy.is_prediction else _HISTORY
    return [kinds[bisect(_MATCH_EDGES, copy.length + i)] for i in range(len(copy.tokens))]


@dataclass(slots=True)
class _Ratio:
    """A ratio of two sums that fade, drawn towards a guess while they are small."""

    guess: float
    guess_weight: float
    fade: float
    above: float = 0.0
    below: float = 0.0

    @property
    def value(self) -> float:
        return (self.above + self.guess * self.guess_weight) / (self.below + self.guess_weight)

    def add(self, above: float, below: float) -> None:
        self.above = self.above * self.fade + above
        self.below = self.below * self.fade + below


class AcceptanceModel:
    """Each kind's rate over all requests, times how a request has lately done against those."""

    def __init__(self) -> None:
        self._rates: dict[Kind, _Ratio] = {}
        self._requests: WeakKeyDictionary[LlmRequest, dict[Kind | str, _Ratio]] = (
            WeakKeyDictionary()
        )
        self._side_share = _Ratio(0, guess_weight=6, fade=0.97)

    @property
    def side_share(self) -> float:
        """The share of the latest tokens that side drafts have added."""
        return self._side_share.value

    def record_step(self, num_tokens: int, num_side_drafts: int) -> None:
        """Takes in the tokens that a request has got, and the side drafts among them."""
        self._side_share.add(num_side_drafts, num_tokens)

    def chance(self, request: LlmRequest, kind: Kind) -> float:
        """Returns the chance that a token is accepted if those before it are."""
        return min(self._rate(kind).value * self._form(request, kind).value, _MAX_CHANCE)

    def record(self, request: LlmRequest, kinds: Sequence[Kind], num_accepted: int) -> None:
        """Takes in a draft's outcome. Tokens after the first refusal say nothing."""
        for index, kind in enumerate(kinds[: num_accepted + 1]):
            accepted = float(index < num_accepted)
            self._form(request, kind).add(accepted, self._rate(kind).value)
            self._rate(kind).add(accepted, 1)

    def odds(self, request: LlmRequest) -> Odds:
        """Returns the chances of all that a model may draft for a request."""
        tables = []
        for kinds in (DRAWN, SIDE):
            form = self._form(request, kinds[0]).value
            tables.append([min(self._rate(kind).value * form, _MAX_CHANCE) for kind in kinds])
        return Odds(self.chance(request, UNDRAFTED), *tables)

    def _rate(self, kind: Kind) -> _Ratio:
        if kind not in self._rates:
            self._rates[kind] = _Ratio(kind.guess, guess_weight=2, fade=0.99)
        return self._rates[kind]

    def _form(self, request: LlmRequest, kind: Kind) -> _Ratio:
        forms = self._requests.setdefault(request, {})
        key = kind if kind is UNDRAFTED else kind.source
        if key not in forms:
            forms[key] = _Ratio(1, guess_weight=self._guess_weight(kind), fade=0.93)
        return forms[key]

    def _guess_weight(self, kind: Kind) -> float:
        """Says in tokens how much a request must show before it counts as unlike the others."""
        if kind is UNDRAFTED:
            return 6 * max(self._rate(kind).value, 0.05)  # Less where drafts rarely pass.
        # A model's own probabilities already say most of what a request's record could.
        return 40 if kind.source in ("model", "side") else 6
