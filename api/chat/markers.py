"""Tells a marker's own token from text that only spells it."""

from collections.abc import Iterable, Mapping

import tokenizers

# No decoded text holds a lone surrogate, so each can stand for a token.
_FIRST_SIGN = 0xD800


class Markers:
    """Gives each marker that is a token a sign, one character that no text can forge.

    A model that quotes `<tool_call>` from a web page, letter by letter, then makes no call. A
    marker that the vocabulary lacks stands for itself.

    Args:
        added_tokens: A tokenizer's, by id.
        names: The markers.

    Attributes:
        ids: The token of each marker that has one.
        names: The reverse.
    """

    def __init__(
        self, added_tokens: Mapping[int, tokenizers.AddedToken], names: Iterable[str]
    ) -> None:
        wanted = set(names)
        self.names = {i: each.content for i, each in added_tokens.items() if each.content in wanted}
        self.ids = {name: token for token, name in self.names.items()}
        self._signs = {name: chr(_FIRST_SIGN + place) for place, name in enumerate(self.ids)}
        self._spelt = {ord(sign): name for name, sign in self._signs.items()}
        self._shown = {
            sign: "" if added_tokens[self.ids[name]].special else name
            for sign, name in self._spelt.items()
        }

    def sign(self, name: str) -> str:
        """Returns what stands for a marker in a marked text."""
        return self._signs.get(name, name)

    def mark(self, token: int, text: str) -> str:
        """Returns a token's marked text, given its text in the output."""
        name = self.names.get(token)
        return text if name is None else text.removesuffix(name) + self._signs[name]

    def unmark(self, text: str, skip_special_tokens: bool = False) -> str:
        """Returns the plain text of a marked one."""
        return (
            text
            if text.isascii()
            else text.translate(self._shown if skip_special_tokens else self._spelt)
        )
