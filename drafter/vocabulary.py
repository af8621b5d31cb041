"""Relates two models' tokens by the bytes that they stand for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")
# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
# It merges with nothing, and takes the space that some tokenizers put before every text.
_ANCHOR = "\x01"
_MAX_WORD_TOKENS = 16
_MAX_CONTINUATION_BYTES = 3
_NEARLY_ALL = 0.99

UNMAPPED = -1


class Vocabulary:
    """What each of a tokenizer's ids stands for in the middle of a text.

    Args:
        tokenizer: A transformers tokenizer.
        size: The number of ids that the model takes.
        eos_ids: The model's end tokens.

    Attributes:
        spellings: Each id's bytes; empty for an id without a token.
        ids: The reverse.
        special: The ids that stand for no text.
        opening: The special tokens that a text starts with.
    """

    def __init__(self, tokenizer: Any, size: int, eos_ids: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self.eos_ids = eos_ids
        self.spellings = _spell(tokenizer, size)
        # The later of two equal spellings wins, since byte fallbacks come first.
        self.ids = {spelling: token for token, spelling in enumerate(self.spellings) if spelling}
        added = tokenizer.added_tokens_decoder
        self.special = {token for token in added if added[token].special}
        self._longest = max(map(len, self.ids), default=0)
        self._anchor = self._encode(_ANCHOR)
        bos = tokenizer.bos_token_id
        self.opening = [bos] if bos in tokenizer.encode("a")[:1] and bos < size else []

    def encode(self, data: bytes) -> list[int]:
        """Tokenises part of a text, which may start or end inside a character."""
        if data in self.ids:
            return [self.ids[data]]
        tokens: list[int] = []
        for place, run in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            if place % 2:
                tokens += self._cover(run.encode(errors="surrogateescape"))
            elif run:
                anchored, skip = self._encode(_ANCHOR + run), len(self._anchor)
                tokens += anchored[skip:] if anchored[:skip] == self._anchor else self._encode(run)
        return [token for token in tokens if token < len(self.spellings)]

    def longest_prefix(self, data: bytes) -> int:
        """Returns the longest token that `data` starts with, or `UNMAPPED`."""
        for end in range(min(len(data), self._longest), 0, -1):
            if data[:end] in self.ids:
                return self.ids[data[:end]]
        return UNMAPPED

    def _cover(self, data: bytes) -> Iterator[int]:
        while data:
            token = self.longest_prefix(data)
            if token != UNMAPPED:
                yield token
            data = data[1 if token == UNMAPPED else len(self.spellings[token]) :]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


class Translation:
    """Carries a context from the target's ids to a draft's, and guesses back.

    This one is for models that number their tokens alike, and differ in how many they have.

    Attributes:
        target_size: The target's number of ids.
        to_target: For each of the draft's ids, the target's next token if that one comes next.
        opening: What the draft's context starts with.
    """

    def __init__(self, target_size: int, draft_size: int) -> None:
        self.target_size = target_size
        self.to_target = [token if token < target_size else UNMAPPED for token in range(draft_size)]
        self.opening: list[int] = []

    def ends_word(self, word_length: int, next_token: int) -> bool:
        """Says whether the tokens before `next_token` can be translated without those after."""
        return True

    def to_draft(self, word: Sequence[int]) -> list[int]:
        """Translates a few of the target's tokens."""
        return [token for token in word if token < len(self.to_target)]


class TextTranslation(Translation):
    """The `Translation` between two tokenizers, by way of the text.

    The draft reads each word as its own tokenizer would write it. A token that it proposes counts
    for the longest of the target's that begins it, which is the same token where both have it.
    """

    def __init__(self, target: Vocabulary, draft: Vocabulary) -> None:
        self._target, self._draft = target, draft
        self.target_size = len(target.spellings)
        self.to_target = [self._guess(token) for token in range(len(draft.spellings))]
        self.opening = draft.opening
        shared = len(target.ids.keys() & draft.ids.keys())
        self._is_renumbering = shared >= _NEARLY_ALL * max(len(target.ids), len(draft.ids))

    def ends_word(self, word_length: int, next_token: int) -> bool:
        """See `Translation.ends_word`. A long word is cut between characters, to bound its cost."""
        first = self._target.spellings[next_token][:1]
        if self._is_renumbering or first.isspace():
            return True
        is_mid_character = b"\x80" <= first < b"\xc0"
        return word_length >= _MAX_WORD_TOKENS + is_mid_character * _MAX_CONTINUATION_BYTES

    def to_draft(self, word: Sequence[int]) -> list[int]:
        """See `Translation.to_draft`. A special token that the draft lacks is left out."""
        target, draft = self._target, self._draft
        tokens: list[int] = []
        text = b""
        for token in word:
            spelling = target.spellings[token]
            if token not in target.special:
                text += spelling
            elif spelling in draft.ids:
                tokens += [*draft.encode(text), draft.ids[spelling]]
                text = b""
        return tokens + draft.encode(text)

    def _guess(self, token: int) -> int:
        target, draft = self._target, self._draft
        same = target.ids.get(draft.spellings[token], UNMAPPED)
        if token in draft.eos_ids and target.eos_ids and same not in target.eos_ids:
            return target.eos_ids[0]
        return same if token in draft.special else target.longest_prefix(draft.spellings[token])


def _spell(tokenizer: Any, size: int) -> list[bytes]:
    """Finds each token's bytes as what it adds after another token, here after itself."""
    names = {token: name for name, token in tokenizer.get_vocab().items() if token < size}
    texts = [[token] * count for token in names for count in (1, 2)]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        decoded = backend.decode_batch(texts, skip_special_tokens=False)
    else:
        decoded = [tokenizer.decode(text) for text in texts]
    spellings = [b""] * size
    for (token, name), once, twice in zip(names.items(), decoded[::2], decoded[1::2], strict=True):
        if "\ufffd" in once and (byte := _BYTE_TOKEN.fullmatch(name)):
            spellings[token] = bytes.fromhex(byte[1])
        elif "\ufffd" in once and all(symbol in _BYTE_OF for symbol in name):
            spellings[token] = bytes(_BYTE_OF[symbol] for symbol in name)
        else:
            spellings[token] = twice[len(once) :].encode()
    return spellings
