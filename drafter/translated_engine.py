"""Lets a draft model with other token ids speak the target's."""

import dataclasses
import operator
import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specstep.core.feed import Feed
from specstep.drafter.vocabulary import UNMAPPED, Translation
from specstep.models.engine import DENSE


class _Transcript:
    """One request's sequence in the draft's ids. Only its last words are ever translated again.

    Attributes:
        tokens: In the draft's ids.
        length: How many of the target's tokens they are known to stand for.
        num_cached: How many of those have been through a pass.
    """

    def __init__(self, translation: Translation) -> None:
        self.tokens = list(translation.opening)
        self.length = self.num_cached = 0
        self._translation = translation
        # Where each word starts, among the target's tokens and among the draft's.
        self._target_starts, self._draft_starts = [0], [len(self.tokens)]

    def follow(self, feed: Feed) -> int:
        """Catches up with a feed, and counts the draft's tokens that have stayed as they were."""
        place = self._word_before(self.length)
        start, kept = self._target_starts[place], self._draft_starts[place]
        old = self.tokens[kept:]
        del self.tokens[kept:], self._target_starts[place + 1 :], self._draft_starts[place + 1 :]
        word: list[int] = []
        for position, token in enumerate(feed.missing(start), start):
            if word and self._translation.ends_word(len(word), token):
                self._add(word)
                self._target_starts.append(position)
                self._draft_starts.append(len(self.tokens))
                word = []
            word.append(token)
        self._add(word)
        self.length = feed.length
        return kept + [*map(operator.eq, old, self.tokens[kept:]), False].index(False)

    def num_final(self, num_tokens: int) -> int:
        """Counts the draft's tokens that no token after the target's first so many can change."""
        return self._draft_starts[self._word_before(num_tokens)]

    def _word_before(self, position: int) -> int:
        return max(bisect_left(self._target_starts, position) - 1, 0)

    def _add(self, word: list[int]) -> None:
        tokens = self._translation.to_draft(word)
        repeats_opening = tokens[:1] == self.tokens == self._translation.opening
        self.tokens += tokens[repeats_opening:]


class TranslatedEngine:
    """A `ModelEngine` over the target's vocabulary, made of a draft engine over another.

    Its logits are a distribution over the target's tokens like any other draft's, so drafts are
    drawn and verified as usual, and no fault in a translation can change the output. It gives
    logits for a sequence's last position only.

    Args:
        engine: The draft, as `load_engine` makes it.
        translation: Between its ids and the target's.
    """

    # The draft's own limit is in its own tokens, so `reserve` applies it.
    max_seq_len = sys.maxsize

    def __init__(self, engine: Any, translation: Translation) -> None:
        self.engine = engine
        self.vocab_size = translation.target_size
        self.device, self.kernels = engine.device, engine.kernels
        self.weight_bytes, self.is_split = engine.weight_bytes, engine.is_split
        self.sparsity = getattr(engine, "sparsity", DENSE)
        self._translation = translation
        columns = torch.tensor(translation.to_target, device=self.device)
        self._columns = columns.where(columns != UNMAPPED, self.vocab_size)
        self._transcripts: dict[int, _Transcript] = {}

    @property
    def cache_usage(self) -> float:
        """See `BoundedCache.cache_usage`."""
        return self.engine.cache_usage

    def num_cached(self, request_id: int) -> int:
        """See `ModelEngine.num_cached`."""
        transcript = self._transcripts.get(request_id)
        return transcript.num_cached if transcript else 0

    def reserve(self, feed: Feed, num_extra: int = 0) -> bool:
        """See `BoundedCache.reserve`. The extra tokens are taken to be as many for the draft."""
        return self._prepare(feed, num_extra) is not None

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """See `ModelEngine.forward`. A sequence that has outgrown the draft gets flat logits."""
        if any(feed.num_logits != 1 for feed in feeds):
            raise ValueError("a translated draft gives one row of logits for each feed")
        fitting = {row: own for row, feed in enumerate(feeds) if (own := self._prepare(feed))}
        logits = self._map_logits(self.engine.forward(list(fitting.values())))
        for feed in feeds:
            self._transcripts[feed.request_id].num_cached = feed.length
        if len(fitting) == len(feeds):
            return logits
        padded = logits.new_zeros((len(feeds), self.vocab_size))
        padded[list(fitting)] = logits
        return padded

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """See `ModelEngine.truncate`. The draft follows once it is known what comes instead."""
        if transcript := self._transcripts.get(request_id):
            transcript.length = min(transcript.length, num_tokens)
            transcript.num_cached = min(transcript.num_cached, num_tokens)
            self.engine.truncate(request_id, self.engine.num_cached(request_id))

    def free(self, request_id: int) -> None:
        """See `ModelEngine.free`."""
        self._transcripts.pop(request_id, None)
        self.engine.free(request_id)

    def _prepare(self, feed: Feed, num_extra: int = 0) -> Feed | None:
        """Translates a feed, and readies the draft's cache for it if it has room."""
        request_id = feed.request_id
        if request_id not in self._transcripts:
            self._transcripts[request_id] = _Transcript(self._translation)
        transcript = self._transcripts[request_id]
        tokens = transcript.tokens
        # A new token may add nothing for the draft, whose last one must then run again.
        num_valid = max(min(transcript.follow(feed), len(tokens) - 1), 0)
        if num_valid < self.engine.num_cached(request_id):
            self.engine.truncate(request_id, num_valid)
        final = max(transcript.num_final(feed.num_tokens) - 1, 0)
        own = dataclasses.replace(feed, tokens=tokens, num_tokens=final, drafts=tokens[final:])
        return own if tokens and self.engine.reserve(own, num_extra) else None

    def _map_logits(self, logits: Tensor) -> Tensor:
        """Gives each of the target's tokens the highest logit of those that count for it."""
        mapped = logits.new_full((len(logits), self.vocab_size + 1), -torch.inf)
        mapped.scatter_reduce_(1, self._columns.expand_as(logits), logits, "amax")
        return mapped[:, :-1].contiguous()
