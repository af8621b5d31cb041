"""Collects the parts of an answer as a parser finds them."""

from collections.abc import Callable

from specstep.chat.options import ChatOptions
from specstep.core.outputs import FunctionCall

SPACES = " \t\r\n"


class Reply:
    """An answer's reasoning, text and calls, without the spacing that only sets them apart.

    What it gives does not depend on how its input is cut.

    Args:
        options: The request's.
        unmark: Gives the text to show for a marked one.
    """

    def __init__(self, options: ChatOptions, unmark: Callable[[str], str]) -> None:
        self.num_calls = 0
        self._options, self._unmark = options, unmark
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[FunctionCall] = []
        self._held_text = self._held_reasoning = ""
        self._has_text = self._has_reasoning = self._follows_reasoning = False

    def think(self, text: str) -> None:
        """Adds reasoning."""
        text = self._held_reasoning + self._unmark(text)
        if not self._has_reasoning:
            text = text.lstrip(SPACES)
        shown = text.rstrip(SPACES)
        self._reasoning.append(shown)
        self._held_reasoning, self._follows_reasoning = text[len(shown) :], True
        self._has_reasoning |= bool(shown)

    def say(self, text: str) -> None:
        """Adds text."""
        text = self._held_text + self._unmark(text)
        if self._follows_reasoning and not self._has_text:
            text = text.lstrip("\n")
        shown = text.rstrip(SPACES) if self._options.functions else text
        self._text.append(shown)
        self._held_text = text[len(shown) :]
        self._has_text |= bool(text)

    def call(self, function: FunctionCall) -> None:
        """Adds a call, unless only one is wanted and it is a later one."""
        if self._options.is_parallel or not self.num_calls:
            self._calls.append(function)
            self.num_calls += 1

    def close(self) -> None:
        """Ends the answer."""
        if not self.num_calls:
            self._text.append(self._held_text)

    def take(self) -> tuple[str, str, list[FunctionCall]]:
        """Returns the reasoning, the text and the calls that are new since the last time."""
        taken = "".join(self._reasoning), "".join(self._text), self._calls
        self._reasoning, self._text, self._calls = [], [], []
        return taken
