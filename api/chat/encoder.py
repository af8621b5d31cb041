"""Turns a conversation into tokens, of which only the template's own are control tokens."""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from specstep.core.errors import RequestError

# Digits pass unchanged through a template's filters, such as `trim`, `upper` and `tojson`.
_QUOTE = f"{secrets.randbits(96):029d}"
_ALIAS = f"{secrets.randbits(96):029d}"
_MAX_CAUSE_CHARACTERS = 300  # It may quote the whole conversation.


class ChatEncoder:
    """Applies one tokenizer's chat template. It is safe to call from any thread.

    Control tokens are the special ones, and any other added token that the template spells.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        template = self._template = str(tokenizer.chat_template)
        self._controls = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content in template and _is_markup(token.content))
        }
        self._names = {token_id: name for name, token_id in self._controls.items()}
        self._names.pop(tokenizer.unk_token_id, None)  # Plain text may give it too.

    def is_current(self) -> bool:
        """Says whether the tokenizer still has the template that this was made for."""
        return self._template == str(self._tokenizer.chat_template)

    def quote(self, data: Any) -> Any:
        """Marks the control tokens that any string within a caller's data spells, as text."""
        quoted = self._pattern(_strings(data))
        return _quote(data, re.compile(f"(?={quoted})")) if quoted else data

    def apply(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        """Returns the text for `encode`, given quoted data for `apply_chat_template`."""
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # A template is a program, and raises what it likes.
            cause = " ".join(self.as_written(str(error))[:_MAX_CAUSE_CHARACTERS].split())
            raise RequestError(f"the chat template refused the conversation: {cause}") from error

    @staticmethod
    def ends_with(text: str, marker: str) -> bool:
        """Says whether what `apply` returned ends with a marker that is not quoted."""
        text = text.rstrip()
        return text.endswith(marker) and not text.endswith(_QUOTE + marker)

    @staticmethod
    def as_written(text: str) -> str:
        """Takes the marks out of what `apply` returned."""
        return text.replace(_QUOTE, "")

    def encode(self, text: str) -> list[int]:
        """Tokenises what `apply` returned."""
        pattern = self._pattern(text)
        own = re.compile(f"(?<!{_QUOTE})(?:{pattern or '(?!)'})")
        if _QUOTE not in text:
            token_ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            # A normaliser can make a control token out of other characters.
            if sum(token in self._names for token in token_ids) <= len(own.findall(text)):
                return token_ids
        backend, real_ids = self._aliased
        text = self.as_written(own.sub(lambda match: _alias(self._controls[match[0]]), text))
        token_ids = []
        for token in backend.encode(text, add_special_tokens=False).ids:
            if token in real_ids:
                token_ids.append(real_ids[token])
            elif token in self._names:  # The vocabulary has it as a word too.
                letters = map(backend.model.tokenize, self._names[token])
                token_ids.extend(piece.id for pieces in letters for piece in pieces)
            else:
                token_ids.append(token)
        return token_ids

    @cached_property
    def _aliased(self) -> tuple[Any, dict[Any, int]]:
        """A tokenizer that knows control tokens only by secret names, and its ids' real ones."""
        real = getattr(self._tokenizer, "backend_tokenizer", None)
        if real is None:
            raise RequestError(
                f"a message spells a control token, which {type(self._tokenizer).__name__} "
                "cannot encode as text; give the model a tokenizer.json"
            )
        backend = tokenizers.Tokenizer(real.model)
        backend.normalizer, backend.pre_tokenizer = real.normalizer, real.pre_tokenizer
        added = {
            token_id: tokenizers.AddedToken(
                _alias(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if token.content in self._controls
            else token
            for token_id, token in self._tokenizer.added_tokens_decoder.items()
        }
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(t.content): real_id for real_id, t in added.items()}

    def _pattern(self, text: str) -> str:
        """Matches the control tokens that the text spells, the longest first."""
        found = [name for name in self._controls if name in text]
        return "|".join(map(re.escape, sorted(found, key=len, reverse=True)))


def _is_markup(name: str) -> bool:
    """Tells `<tool_call>` from a word or a run of spaces that was added to a vocabulary."""
    return bool(re.fullmatch(r"\s*[^\w\s].*\w.*[^\w\s]\s*", name))


def _alias(token_id: int) -> str:
    return f"<{_ALIAS}:{token_id}>"


def _strings(value: Any) -> str:
    if isinstance(value, Mapping):
        value = list(value.items())
    parts: Iterable[Any] = value if isinstance(value, list | tuple) else ()
    return value if isinstance(value, str) else "\n".join(map(_strings, parts))


def _quote(value: Any, starts: re.Pattern[str]) -> Any:
    """Marks the start of each control token that any string within the value spells."""
    if isinstance(value, Mapping):
        return {_quote(key, starts): _quote(each, starts) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_quote(each, starts) for each in value]
    return starts.sub(_QUOTE, value) if isinstance(value, str) else value
