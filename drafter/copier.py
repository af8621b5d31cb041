"""Finds what to copy from the prompt, the output, or the caller's prediction."""

from collections.abc import Sequence
from itertools import cycle, islice
from weakref import WeakValueDictionary

from specstep.core.request import LlmRequest
from specstep.core.step import Copy
from specstep.drafter.suffix_automaton import SuffixAutomaton

_EDIT_SPAN = 32
_SURE_MATCH = 3


class _PredictionCursor:
    """Follows the output through a prediction, and finds its place again after an edit."""

    def __init__(self, prediction: Sequence[int], automaton: SuffixAutomaton) -> None:
        self._prediction = prediction
        self._automaton = automaton
        self._state, self._longest = 0, 0
        self._anchor = 0  # The last place that was matched beyond doubt.
        self._position, self._length = 0, _SURE_MATCH
        self.num_seen = 0

    def advance(self, token: int) -> None:
        self.num_seen += 1
        prediction, position = self._prediction, self._position
        self._state, self._longest = self._automaton.follow(self._state, self._longest, token)
        if self._length and position < len(prediction) and prediction[position] == token:
            self._position, self._length = position + 1, self._length + 1
        elif token in (nearby := prediction[self._anchor : self._anchor + _EDIT_SPAN]):
            # Edits are mostly small, so a nearby token says more than a short match far away.
            self._position, self._length = self._anchor + nearby.index(token) + 1, 1
        else:
            self._length = 0
        if self._longest > max(self._length, 1):
            self._position, self._length = self._automaton.end(self._state), self._longest
        if self._length >= _SURE_MATCH:
            self._anchor = self._position

    def match(self, limit: int) -> Copy | None:
        tokens = list(self._prediction[self._position : self._position + limit])
        return Copy(tokens, self._length, is_prediction=True) if tokens and self._length else None


class Copier:
    """Keeps an index of each request's tokens, and its place in its prediction."""

    def __init__(self) -> None:
        self._owners: dict[int, LlmRequest] = {}
        self._histories: dict[int, SuffixAutomaton] = {}
        self._cursors: dict[int, _PredictionCursor] = {}
        self._shared: WeakValueDictionary[tuple[int, ...], SuffixAutomaton] = WeakValueDictionary()

    def find_match(self, request: LlmRequest, limit: int) -> Copy | None:
        """Returns the best match, with at most `limit` tokens to copy."""
        repeated, predicted = self._in_history(request, limit), self._in_prediction(request, limit)
        if repeated and predicted:
            # A rewritten text is usually in the prompt too, without the edits that are predicted.
            is_better = predicted.length >= min(repeated.length, _SURE_MATCH)
            return predicted if is_better else repeated
        return predicted or repeated

    def guess_after(self, request: LlmRequest, drafts: list[int], limit: int) -> list[int]:
        """Copies up to `limit` tokens that may follow `drafts`; fewer after a short match."""
        history = self._history(request)
        state, (length, end) = history.repeat_state, history.repeat
        for token in drafts:
            state, length = history.follow(state, length, token)
            end = history.end(state)
        return request.tokens[end : end + min(1 + length, limit)] if length else []

    def free(self, request_id: int) -> None:
        """Drops a request's indexes."""
        self._owners.pop(request_id, None)
        self._histories.pop(request_id, None)
        self._cursors.pop(request_id, None)

    def _history(self, request: LlmRequest) -> SuffixAutomaton:
        if self._owners.get(request.request_id) is not request:  # An id may be used again.
            self.free(request.request_id)
            self._owners[request.request_id] = request
            prompt = request.prompt_token_ids if request.sampling_params.n > 1 else ()
            self._histories[request.request_id] = self._index(tuple(prompt)).fork()
        history = self._histories[request.request_id]
        for token in request.tokens[len(history) :]:
            history.append(token)
        return history

    def _index(self, tokens: tuple[int, ...]) -> SuffixAutomaton:
        """Builds an index once for all the samples that use it."""
        if (index := self._shared.get(tokens)) is None:
            index = self._shared[tokens] = SuffixAutomaton(tokens)
        return index

    def _in_history(self, request: LlmRequest, limit: int) -> Copy | None:
        length, end = self._history(request).repeat
        if not length:
            return None
        # A copy that runs into the end of the text is in a loop, so it goes round again.
        return Copy(list(islice(cycle(request.tokens[end : end + limit]), limit)), length)

    def _in_prediction(self, request: LlmRequest, limit: int) -> Copy | None:
        if not request.prediction_ids:
            return None
        if request.request_id not in self._cursors:
            prediction = request.prediction_ids
            self._cursors[request.request_id] = _PredictionCursor(
                prediction, self._index(prediction)
            )
        cursor = self._cursors[request.request_id]
        for token in request.tokens[request.prompt_len + cursor.num_seen :]:
            cursor.advance(token)
        return cursor.match(limit)
