"""Turns output tokens into text as they come, and finds stop strings in it."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that a request uses."""

    def encode(self, text: str, /, *, add_special_tokens: bool = ...) -> Any:
        """Returns the text's token ids, as a list."""

    def decode(self, token_ids: list[int], /, *, skip_special_tokens: bool = ...) -> Any:
        """Returns the tokens' text, as a string."""


class Detokenizer:
    """Decodes one token at a time, at a cost that does not grow with the text.

    A token's text can depend on its neighbours: on the one before for a leading space, on those
    after for a character split into bytes. So a short window of tokens is decoded again each time.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._length: int
        self._num_given: int
        last = list(context[-1:])
        self._restart([] if _REPLACEMENT in self._decode(last) else last)

    def push(self, token: int) -> str:
        """Adds a token and returns the text that it settles."""
        self._window.append(token)
        text = self._decode(self._window)
        if len(text) == self._length and not self._decode([token, token]):
            self._window.pop()  # A special token has no text, and is no context for the next.
            return ""
        self._length = len(text)
        start = self._num_given
        if not text.endswith(_REPLACEMENT):
            self._restart(self._window[self._num_context :])
            return text[start:]

        end = self._num_given = max(start, len(text.rstrip(_REPLACEMENT)))
        if len(self._window) > 4 * _MAX_CHARACTER_BYTES:
            # A character that began this many bytes ago is either whole or invalid for good.
            end = max(end, len(self._decode(self._window[:-_MAX_CHARACTER_BYTES])))
            self._restart(self._window[-2 * _MAX_CHARACTER_BYTES :], num_held=len(text) - end)
        return text[start:end]

    def fork(self) -> "Detokenizer":
        """Returns a copy that goes on by itself."""
        other = copy.copy(self)
        other._window = self._window.copy()
        return other

    def flush(self) -> str:
        """Returns what is left when no token will follow: an unfinished character, if any."""
        rest = self._decode(self._window)[self._num_given :]
        self._restart([])
        return rest

    def _restart(self, context: list[int], num_held: int = 0) -> None:
        self._window = context
        self._num_context = 0 if num_held else len(context)
        self._length = len(self._decode(context))
        self._num_given = self._length - num_held

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True) if tokens else ""


class OutputText:
    """An output's text, less any end that could still turn out to begin a stop string.

    Attributes:
        pieces: The text that is safe to show: one piece for each token, often empty.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.pieces: list[str] = []
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stops = stops
        self._held = ""

    def push(self, token: int, *, may_stop: bool) -> str | None:
        """Adds a token. Returns the stop string that it completes, if any, and ends the text."""
        text = self._held + self._detokenizer.push(token)
        matches = [
            (index, stop)
            for stop in (self._stops if may_stop else ())
            if (index := text.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            index, stop = min(matches)
            self.pieces.append(text[:index])
            self._held = ""
            self._detokenizer.flush()
            return stop
        cut = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self.pieces.append(text[:cut])
        self._held = text[cut:]
        return None

    def fork(self) -> "OutputText":
        """Returns a copy that goes on by itself, with no pieces yet."""
        other = copy.copy(self)
        other.pieces, other._detokenizer = [], self._detokenizer.fork()
        return other

    def close(self) -> None:
        """Releases what was held back, as one more piece."""
        self.pieces.append(self._held + self._detokenizer.flush())
        self._held = ""


def _partial_match(text: str, stop: str) -> int:
    """Finds where the longest end of `text` that begins `stop` starts."""
    index = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
