"""Splits an answer into its reasoning, its text and its calls, as it comes."""

from collections.abc import Callable, Generator, Mapping
from typing import TypeAlias, TypeVar

from specstep.chat import calls
from specstep.chat.formats import ARGS, CALL_ID, CallFormat, ReasoningFormat
from specstep.chat.markers import Markers
from specstep.chat.options import NAME, Function
from specstep.chat.reply import SPACES, Reply
from specstep.core.outputs import FunctionCall
from specstep.core.text import partial_match

T = TypeVar("T")
# It yields whenever it needs more text.
Reading: TypeAlias = Generator[None, None, T]

_OUTSIDE_STRINGS = frozenset(SPACES + "[],:+-.0123456789Etruefalsn")
_FUNCTION, _FUNCTION_END = "<function=", "</function>"


class Parser:
    """Reads one answer, in time that is linear in its length.

    It decides nothing until it has seen the text that settles it, so where that is cut cannot
    matter. A call is held until it is whole, since one that does not parse must become text.

    Args:
        reply: Gets what is found.
        markers: For the signs in the text.
        functions: Those that may be called.
        call_format: How they are, or `None` to seek no calls.
        reasoning: How the answer may begin, or `None` if it cannot reason.
        is_reasoning: Whether the prompt has opened the reasoning.
    """

    def __init__(
        self,
        reply: Reply,
        markers: Markers,
        functions: Mapping[str, Function],
        call_format: CallFormat | None,
        reasoning: ReasoningFormat | None,
        is_reasoning: bool,
    ) -> None:
        self.is_reasoning = is_reasoning
        self._reply, self._markers, self._functions = reply, markers, functions
        self._text, self._has_ended = "", False
        self._taken: list[str] = []  # Since the last call that parsed.
        self._reading = self._read(call_format, reasoning)

    def feed(self, text: str) -> None:
        """Reads on in the marked text."""
        self._text += text
        next(self._reading, None)

    def close(self, is_cut: bool) -> None:
        """Ends the answer. An unfinished call is text, whether or not a limit has cut it."""
        self._has_ended = True
        next(self._reading, None)

    def _read(self, form: CallFormat | None, reasoning: ReasoningFormat | None) -> Reading[None]:
        sign, reply = self._markers.sign, self._reply
        if reasoning and (self.is_reasoning or (yield from self._skip(sign(reasoning.start)))):
            self.is_reasoning = True
            reply.think("")
            yield from self._until(sign(reasoning.end), reply.think)
            self.is_reasoning = False
        if form is None:
            while (yield from self._has_more()):
                reply.say(self._text)
                self._text = ""
            return
        self._taken = []
        if form.is_bare and (yield from self._is_next("{")):
            yield from self._read_calls(form)
        while (yield from self._until(sign(form.marker), reply.say)):
            self._taken = [sign(form.marker)]
            yield from self._read_calls(form)

    def _read_calls(self, form: CallFormat) -> Reading[None]:
        """Reads what follows one marker: a call, a list of them, or several in a row."""
        is_list = yield from self._skip("[")
        has_more = not (is_list and (yield from self._is_next("]")))
        while has_more:
            function = yield from self._read_call()
            if function is None:
                self._reply.say("".join(self._taken))
                return
            self._reply.call(function)
            yield from self._skip("," if is_list else ";")
            self._taken = []
            has_more = yield from self._is_next("{")
        if is_list:
            yield from self._skip("]")
        if form.end:
            yield from self._skip(self._markers.sign(form.end))

    def _read_call(self) -> Reading[FunctionCall | None]:
        sign, functions = self._markers.sign, self._functions
        if (yield from self._is_next("{")):
            return calls.from_json((yield from self._read_object()), functions)
        if (yield from self._skip(_FUNCTION)):
            start = len(self._taken)
            if not (yield from self._until(_FUNCTION_END, self._taken.append)):
                return None
            tags = self._markers.unmark("".join(self._taken[start:]))
            self._taken.append(_FUNCTION_END)
            return calls.from_tags(tags, functions)
        yield from self._skip("")
        name = yield from self._read_word()
        if (yield from self._skip(sign(CALL_ID))):
            yield from self._read_word()
        yield from self._skip(sign(ARGS))
        if not (yield from self._is_next("{")):
            return None
        return calls.from_parts(name, (yield from self._read_object()), functions)

    def _read_word(self) -> Reading[str]:
        word = ""
        while (yield from self._has_more()) and NAME.match(self._text[0]):
            word += self._take(1)
        return word

    def _read_object(self) -> Reading[str]:
        """Takes a JSON object. It stops early, with nothing, at a character that none may hold."""
        yield from self._skip("")
        start, depth, is_quoted, is_escaped = len(self._taken), 0, False, False
        while (yield from self._has_more()):
            for place, character in enumerate(self._text):
                if is_escaped:
                    is_escaped = False
                elif is_quoted:
                    is_escaped, is_quoted = character == "\\", character != '"'
                elif character == '"':
                    is_quoted = True
                elif character in "{}":
                    depth += 1 if character == "{" else -1
                    if not depth:
                        self._take(place + 1)
                        return self._markers.unmark("".join(self._taken[start:]))
                elif character not in _OUTSIDE_STRINGS:
                    self._take(place)
                    return ""
            self._take(len(self._text))
        return ""

    def _has_more(self) -> Reading[bool]:
        while not (self._text or self._has_ended):
            yield
        return bool(self._text)

    def _is_next(self, word: str) -> Reading[bool]:
        """Says whether a word follows after any spaces, and takes nothing."""
        while True:
            ahead = self._text.lstrip(SPACES)
            is_open = len(ahead) < max(len(word), 1) and word.startswith(ahead)
            if self._has_ended or not is_open:
                return ahead.startswith(word)
            yield

    def _skip(self, word: str) -> Reading[bool]:
        """Takes a word and the spaces before it, if it is next."""
        if is_next := (yield from self._is_next(word)):
            self._take(len(self._text) - len(self._text.lstrip(SPACES)) + len(word))
        return is_next

    def _until(self, marker: str, give: Callable[[str], None]) -> Reading[bool]:
        """Gives all text up to a marker, which it drops. Says whether there was one."""
        while (place := self._text.find(marker)) < 0 and not self._has_ended:
            safe = partial_match(self._text, marker)
            give(self._text[:safe])
            self._text = self._text[safe:]
            yield
        before, _, self._text = self._text.partition(marker)
        give(before)
        return place >= 0

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        self._taken.append(taken)
        return taken
