"""Finds copies as TensorRT-LLM's n-gram settings describe, in a table of short patterns."""

from collections import OrderedDict
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from specstep.core.request import LlmRequest
from specstep.core.step import Copy
from specstep.drafter.copier import Copier

_Places: TypeAlias = OrderedDict[tuple[object, ...], tuple[list[int], int]]

# The patterns that have gone unseen the longest make way.
_MAX_PATTERNS = 1 << 19


class PoolRule(NamedTuple):
    """Which occurrence is copied from.

    Attributes:
        max_length: The most of a request's last tokens that are matched.
        takes_oldest: Whether a pattern's first occurrence wins, rather than its latest.
        is_public: Whether requests copy from those of the same `cache_salt`, even ended ones.
    """

    max_length: int
    takes_oldest: bool
    is_public: bool


class PatternPool(Copier):
    """Keeps one place for each pattern. Predictions are followed as ever."""

    def __init__(self, rule: PoolRule) -> None:
        super().__init__()
        self._rule = rule
        self._public: _Places = OrderedDict()
        self._progress: WeakKeyDictionary[LlmRequest, tuple[_Places, int]] = WeakKeyDictionary()

    def _in_history(self, request: LlmRequest, limit: int) -> Copy | None:
        rule, pool, tokens = self._rule, request.tenant, request.tokens
        places, done = self._progress.get(
            request, (self._public if rule.is_public else OrderedDict(), 1)
        )
        self._progress[request] = places, len(tokens)
        for end in range(done, len(tokens)):
            for length in range(1, min(rule.max_length, end) + 1):
                key = (pool, *tokens[end - length : end])
                if not (rule.takes_oldest and key in places):
                    places[key] = tokens, end
                places.move_to_end(key)
                if len(places) > _MAX_PATTERNS:
                    places.popitem(last=False)
        for length in range(min(rule.max_length, len(tokens)), 0, -1):
            if place := places.get((pool, *tokens[-length:])):
                text, end = place
                return Copy(text[end : end + limit], length)
        return None
