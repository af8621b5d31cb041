"""Log-probabilities in the forms of OpenAI's two routes."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from specstep.core.errors import RequestError
from specstep.core.results import Logprob, TokenLogprobs
from specstep.core.text import Detokenizer
from specstep.llm import LLM

# JSON has no infinity. This is the value that OpenAI gives a token that cannot occur.
_LOWEST = -9999.0


class LogprobWriter:
    """Spells one model's tokens and their log-probabilities.

    Whatever has an item for each token is an iterator, which `writing` encodes in batches.
    """

    def __init__(self, llm: LLM) -> None:
        self.tokenizer = llm.tokenizer
        self.text = functools.cache(self._text)
        self._bytes = functools.cache(self._read_bytes)
        self._vocabulary = None
        # It knows the bytes of a token that is only part of a character.
        with contextlib.suppress(RequestError):
            self._vocabulary = llm.engine.jobs.grammars.vocabulary()

    def for_chat(
        self, tokens: Sequence[int], positions: Sequence[TokenLogprobs], num_top: int
    ) -> dict[str, Any]:
        """Returns a chat choice's `logprobs`."""
        content = (
            self._entry(token, position[token])
            | {"top_logprobs": [self._entry(*item) for item in _ranked(position)[:num_top]]}
            for token, position in zip(tokens, positions, strict=True)
        )
        return {"content": content, "refusal": None}

    def for_completion(
        self,
        tokens: Sequence[int],
        positions: Sequence[TokenLogprobs | None],
        offsets: list[int],
        num_top: int,
    ) -> dict[str, Any]:
        """Returns a completion's `logprobs`. The top ones always include the token itself."""
        pairs = functools.partial(zip, tokens, positions, strict=True)
        return {
            "tokens": map(self.text, tokens),
            "token_logprobs": (
                position and _finite(position[token]) for token, position in pairs()
            ),
            "top_logprobs": (
                position and self._top(token, position, num_top) for token, position in pairs()
            ),
            "text_offset": iter(offsets),
        }

    def by_token_id(self, positions: Sequence[TokenLogprobs | None]) -> Iterator[Any]:
        """Returns `prompt_logprobs` as vLLM does."""
        return (
            position
            and {
                token: {
                    "logprob": _finite(entry),
                    "rank": entry.rank,
                    "decoded_token": self.text(token),
                }
                for token, entry in position.items()
            }
            for position in positions
        )

    def prompt_offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """Finds where each token of a prompt starts in its text."""
        detokenizer, offsets, length = Detokenizer(self.tokenizer), [], 0
        for token in tokens:
            offsets.append(min(length, len(text)))
            piece = detokenizer.push(token)
            # A special token is in the text only if the client wrote it there.
            if not piece and text.startswith(self.text(token), length):
                piece = self.text(token)
            length += len(piece)
        return offsets

    def _text(self, token: int) -> str:
        """Returns a token's text, or spells its bytes if they are not whole characters."""
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _read_bytes(self, token: int) -> bytes:
        if self._vocabulary is None:
            return self.tokenizer.decode([token]).encode()
        return self._vocabulary.decode_bytes([token])

    def _entry(self, token: int, entry: Logprob) -> dict[str, Any]:
        data = list(self._bytes(token))
        return {"token": self.text(token), "logprob": _finite(entry), "bytes": data}

    def _top(self, token: int, position: TokenLogprobs, num_top: int) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, entry in [*_ranked(position)[:num_top], (token, position[token])]:
            top.setdefault(self.text(other), _finite(entry))
        return top


def _ranked(position: TokenLogprobs) -> list[tuple[int, Logprob]]:
    return sorted(position.items(), key=lambda item: item[1].rank)


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LOWEST else _LOWEST
