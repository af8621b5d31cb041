"""What every head does: it keeps up with the target's states, and caches under its pages."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.core.step import PassOutput
from specstep.models.heads.host import Host
from specstep.models.slot_model import SlotModel


@dataclass(slots=True)
class Track:
    """The target's states for one request, from the first that the head may yet need.

    Attributes:
        start: The position of the first.
        states: `[positions, taps * hidden]`, of tokens that are settled.
        num_read: The positions whose states are in the head's cache.
        drafts: The last pass's feed, and the states of its drafts, until it is known which stay.
        round: Whatever the head keeps while it drafts after the same tokens.
    """

    start: int
    states: Tensor
    num_read: int
    drafts: tuple[Feed, Tensor] | None = None
    round: Any = None

    @property
    def end(self) -> int:
        """The position after the last state."""
        return self.start + len(self.states)

    def between(self, first: int, end: int) -> Tensor:
        """Returns the states of some positions."""
        return self.states[first - self.start : end - self.start]


class HeadEngine(ABC):
    """A `ModelEngine` and `BoundedCache` over the target's vocabulary, once it has seen its pass.

    States are read when a draft needs them, or a page is full, so a step without drafts costs next
    to nothing. The target's page is published only then, with the state of its last position. A
    prefix hit therefore covers the head, and computes nothing again.

    Attributes:
        hidden_layers: The target's layers whose input it reads.
        max_draft_len: The most drafts that it can give in a step.
        shift: The state of position `i` is cached at `i + shift`.
        weight_bytes: What a pass reads.
        weight_table, cache_tensors: Where its weights and its cache are.
        is_stored_in_target: Whether its tensors are among the target's.
        last_states: The target's state at each page's last position, and then a spare row.
    """

    max_draft_len, shift = 64, 0
    runs_side_drafts = is_split = is_stored_in_target = False

    def __init__(self, host: Host, hidden_layers: Sequence[int], weight_bytes: int) -> None:
        self.host, self.hidden_layers, self.weight_bytes = host, list(hidden_layers), weight_bytes
        self.vocab_size, self.max_seq_len = host.target.vocab_size, host.target.max_seq_len
        self.device, self.kernels, self.cache = host.backend.device, host.backend.name, host.cache
        self._tracks: dict[int, Track] = {}
        self._left_out: set[int] = set()
        shape = (host.cache.pool.num_pages + 1, len(hidden_layers) * host.hidden_size)
        self.last_states = torch.empty(shape, dtype=torch.float32, device=self.device)
        self.weight_table = host.weight_table
        self.cache_tensors = [*host.cache_tensors, self.last_states]
        self._mark = host.cache.publisher = object()
        host.cache.pool.forget_idle()

    @property
    def cache_usage(self) -> float:
        """See `BoundedCache.cache_usage`."""
        return self.cache.pool.num_held / self.cache.pool.num_pages

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """See `ModelEngine.forward`. It gives logits from a feed's last settled token on."""

    @abstractmethod
    def _read(self, feeds: Sequence[Feed]) -> None:
        """Caches all that each feed's settled tokens allow, and sets `num_read`."""

    def observe(self, feeds: Sequence[Feed], outputs: PassOutput) -> None:
        """Takes in a pass of the target, before any of its drafts is known to stay."""
        if self.cache.publisher is not self._mark:
            raise SpecstepError("another head has since been loaded for this target's pages")
        taps = torch.cat([outputs.hidden_states[layer] for layer in self.hidden_layers], dim=1)
        row, due, size = 0, [], self.cache.page_size
        for feed, positions in zip(feeds, outputs.positions, strict=True):
            if not self._admit(feed, positions.start):
                row += len(positions) + feed.num_side_drafts
                continue
            track, first = self._track(feed, positions.start, taps), row - positions.start
            middle, end = first + feed.num_tokens, row + len(positions) + feed.num_side_drafts
            self._extend(feed.request_id, track, taps[first + track.end : middle])
            track.drafts = (feed, taps[middle:end]) if end > middle else None
            track.round, row = None, end
            if (track.num_read + self.shift) // size < feed.num_tokens // size:
                due.append(feed)
        if due:
            self._read(due)
        if self.host.shares_pages:
            for feed in feeds:
                self.cache.publish(feed)

    def num_cached(self, request_id: int) -> int:
        """Counts the tokens whose states it has read."""
        return self._tracks[request_id].num_read if request_id in self._tracks else 0

    def reserve(self, feed: Feed, num_extra: int = 0) -> bool:
        """See `BoundedCache.reserve`. There is no room before the target's first pass."""
        if feed.request_id in self._left_out:
            return False
        track = self._tracks.get(feed.request_id)
        if track:
            self._settle(track, feed)
        if track is None or track.end < feed.num_tokens - 1:
            if self.host.target.num_cached(feed.request_id) > (track.end if track else 0):
                raise SpecstepError(
                    "a head must see every pass of the target: call drafter.observe"
                )
            return False
        return feed.num_tokens > 1 and self._hold(feed, feed.length + num_extra)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets all drafts, kept ones too: the target's own states take their place."""
        if track := self._tracks.get(request_id):
            track.round = None

    def free(self, request_id: int) -> None:
        """See `ModelEngine.free`."""
        self._tracks.pop(request_id, None)
        self._left_out.discard(request_id)
        if not self.host.shares_pages:
            self.cache.free(request_id)

    def in_slots(self) -> SlotModel | None:
        """Returns the same head for captured steps, if it can run in them."""
        return None

    def hand_over(self, feed: Feed) -> Tensor:
        """Caches all positions before a request's newest token, and returns the last one's state.

        The state is `[1, taps * hidden]`. Only `commit` and `free` apply to the request afterwards.
        """
        track, count = self._tracks[feed.request_id], feed.num_tokens - 1
        if track.num_read + self.shift < count:
            self._read([replace(feed, num_tokens=count)])
        last = track.between(count - 1, count)
        track.start, track.states = count, last.new_empty((0, last.shape[1]))
        return last

    def commit(self, feed: Feed, num_cached: int) -> None:
        """Records the positions that a captured step has cached, and publishes a feed's pages."""
        track = self._tracks[feed.request_id]
        track.num_read = max(track.num_read, num_cached - self.shift)
        self.cache.publish(feed)

    def _admit(self, feed: Feed, first: int) -> bool:
        """Makes room for a pass's states. Without any, the request has no drafts from then on."""
        if (first and feed.request_id in self._left_out) or not self._hold(feed, feed.num_tokens):
            self.free(feed.request_id)
            self._left_out.add(feed.request_id)
            return False
        self._left_out.discard(feed.request_id)
        return True

    def _hold(self, feed: Feed, length: int) -> bool:
        """Reserves pages as the target's pass will, so that no prefix hit replaces them later."""
        salt = feed.cache_salt if self.host.shares_pages else None
        settled = Feed(feed.request_id, feed.tokens, feed.num_tokens, cache_salt=salt)
        return self.cache.reserve([settled], min(length, self.max_seq_len) - feed.num_tokens)

    def _track(self, feed: Feed, first: int, like: Tensor) -> Track:
        """Returns a request's track, which reaches the `first` position that has just run."""
        if track := self._tracks.get(feed.request_id) if first else None:
            self._settle(track, feed)
        if track is None or track.end < first:
            track = self._tracks[feed.request_id] = Track(0, like[:0], 0)
            if first:  # A prefix hit.
                page, rest = divmod(first, self.cache.page_size)
                sequence = self.cache.sequences[feed.request_id]
                if rest or page > len(sequence.keys):
                    raise SpecstepError("a head must see every pass of the target, from the first")
                track.start = track.num_read = first - 1
                track.states = self.last_states[sequence.pages[page - 1]][None].clone()
        return track

    def _settle(self, track: Track, feed: Feed) -> None:
        """Adds the states of the last pass's drafts that the request has kept."""
        if track.drafts is None:
            return
        (last, states), track.drafts = track.drafts, None
        kept = feed.tokens[last.num_tokens : feed.num_tokens - 1]
        if last.parents is None:
            states = states[: len(kept)]
        else:
            child = dict(zip(zip(last.parents, last.drafts, strict=True), count()))
            path = [-1]
            for token in kept:
                if (path[-1], token) not in child:
                    break
                path.append(child[path[-1], token])
            states = states[path[1:]]
        self._hold(feed, feed.num_tokens)
        self._extend(feed.request_id, track, states)

    def _extend(self, request_id: int, track: Track, states: Tensor) -> None:
        pages, size, end = self.cache.sequences[request_id].pages, self.cache.page_size, track.end
        for page in range(end // size, min((end + len(states)) // size, len(pages))):
            self.last_states[pages[page]] = states[(page + 1) * size - 1 - end]
        # One that has been read is kept, in case the same tokens are drafted after again.
        start = min(max(track.num_read - 1, track.start), end)
        track.states, track.start = torch.cat((track.between(start, end), states)), start
