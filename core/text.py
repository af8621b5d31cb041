"""Turns output tokens into text as they come, and finds stop strings in it."""

import copy
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from specstep.core.sampling_params import SamplingParams

_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4


class Tokenizer(Protocol):
    """The part of a transformers tokenizer that a request uses."""

    def encode(self, text: str, /, *, add_special_tokens: bool = ...) -> Any:
        """Returns the text's token ids, as a list."""

    def decode(self, token_ids: list[int], /, *, skip_special_tokens: bool = ...) -> Any:
        """Returns the tokens' text, as a string."""


def own_eos(tokenizer: Tokenizer | None) -> tuple[int, ...]:
    """Returns the id of the tokenizer's EOS, if it has one."""
    token = getattr(tokenizer, "eos_token_id", None)
    return () if token is None else (token,)


class Detokenizer:
    """Decodes one token at a time, at a cost that does not grow with the text.

    A token's text can depend on its neighbours: on the one before for a leading space, on those
    after for a character split into bytes. So a short window of tokens is decoded again each time.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer, self._skips = tokenizer, skip_special_tokens
        self._length: int
        self._num_given: int
        last = next(([token] for token in reversed(context) if self.has_text(token)), [])
        if context and (not last or _REPLACEMENT in self._decode(last)):  # Any character will do.
            last = list(tokenizer.encode("a", add_special_tokens=False))
        self._restart(last)

    def has_text(self, token: int) -> bool:
        """Says whether it is not skipped. One is too few to tell: a first space is dropped."""
        return bool(self._decode([token, token]))

    def push(self, token: int) -> str:
        """Adds a token and returns the text that it settles."""
        self._window.append(token)
        text = self._decode(self._window)
        if len(text) == self._length and not self.has_text(token):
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
        return self._tokenizer.decode(tokens, skip_special_tokens=self._skips) if tokens else ""


class _Special(NamedTuple):
    place: int
    name: str


class OutputText:
    """An output's text, less any end that could still turn out to begin a stop string.

    A special token that is skipped has no text, but a stop string that spells it in full matches.

    Attributes:
        pieces: The text that is safe to show: one piece for each token, often empty.
        lengths: The characters that each token has added, whether or not they are shown yet.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams) -> None:
        self.pieces: list[str] = []
        self.lengths: list[int] = []
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt, params.skip_special_tokens)
        self._stops, self._shows_stop = params.stop or (), params.include_stop_str_in_output
        self._held = ""
        self._specials: tuple[_Special, ...] = ()  # Those within the held text that stops spell.

    def push(self, token: int, *, may_stop: bool) -> str | None:
        """Adds a token. Returns the stop string that it completes, if any, and ends the text."""
        new = self._detokenizer.push(token)
        self.lengths.append(len(new))
        if not self._stops:
            self.pieces.append(new)
            return None
        text, specials = self._held + new, self._specials
        found, cut = _search(text, len(new), self._stops)
        matches = [(index, stop, index + len(stop)) for index, stop in found]
        if not new and (new := self._spelling(token)):
            specials += (_Special(len(text), new),)
        if specials:
            stops = [stop for stop in self._stops if any(each.name in stop for each in specials)]
            spelt, places, starts = _spell_out(text, specials)
            more, start = _search(spelt, len(new), stops)
            matches += [(places[index], stop, places[index + len(stop)]) for index, stop in more]
            cut = min(cut, places[start])
            specials = specials[bisect_left(starts, start) :]
        if matches and may_stop:
            index, stop, end = min(matches)
            self.pieces.append(text[: end if self._shows_stop else index])
            self._held, self._specials = "", ()
            self._detokenizer.flush()
            return stop
        self.pieces.append(text[:cut])
        self._held = text[cut:]
        self._specials = tuple(_Special(place - cut, name) for place, name in specials)
        return None

    def fork(self) -> "OutputText":
        """Returns a copy that goes on by itself, with no pieces yet."""
        other = copy.copy(self)
        other.pieces, other.lengths, other._detokenizer = [], [], self._detokenizer.fork()
        return other

    def close(self) -> None:
        """Releases what was held back, as one more piece."""
        self.pieces.append(self._held + self._detokenizer.flush())
        self._held = ""

    def _spelling(self, token: int) -> str:
        """Returns a special token's name if a stop string holds it, and otherwise nothing."""
        if self._detokenizer.has_text(token):
            return ""
        name = self._tokenizer.decode([token], skip_special_tokens=False)
        return name if any(name in stop for stop in self._stops) else ""


def _search(text: str, num_new: int, stops: Sequence[str]) -> tuple[list[tuple[int, str]], int]:
    """Finds the stops that end in the new characters, and where one may yet turn out to start."""
    matches = [
        (index, stop)
        for stop in stops
        if (index := text.find(stop, max(len(text) - num_new - len(stop) + 1, 0))) >= 0
    ]
    return matches, min((partial_match(text, stop) for stop in stops), default=len(text))


def _spell_out(text: str, specials: Sequence[_Special]) -> tuple[str, list[int], list[int]]:
    """Returns the text with the names in it, each character's old place, and the names' starts."""
    spelt, done = "", 0
    places: list[int] = []
    starts = []
    for place, name in specials:
        spelt += text[done:place]
        starts.append(len(spelt))
        spelt += name
        places += [*range(done, place), *[place] * len(name)]
        done = place
    return spelt + text[done:], [*places, *range(done, len(text) + 1)], starts


def partial_match(text: str, stop: str) -> int:
    """Finds where the longest end of `text` that begins `stop` starts."""
    index = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while index >= 0 and not stop.startswith(text[index:]):
        index = text.find(stop[0], index + 1)
    return index if index >= 0 else len(text)
