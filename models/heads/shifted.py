"""Runs the heads that draft a token a pass: EAGLE's, and a model's own MTP layer.

Row `i` pairs token `i` with the state before it, and gives the logits after it. It is cached at
position `i`, so a page depends on no token after its own, and position 0 stays empty.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.models.batching import Span
from specstep.models.feed_checks import drafts_on_device
from specstep.models.heads.engine import HeadEngine
from specstep.models.heads.host import Host
from specstep.models.heads.in_slots import ShiftedInSlots
from specstep.models.slot_model import SlotModel


class ShiftedNetwork(Protocol):
    """A head's weights, and the tensors of its cache.

    Attributes:
        runs_side_drafts: Whether a span may have side rows.
        weight_bytes: What a pass reads.
    """

    runs_side_drafts: bool
    weight_bytes: int

    def read(self, taps: Tensor) -> Tensor:
        """Turns the target's `[rows, taps * hidden]` into `[rows, width]` states."""

    def run(
        self, request_ids: Sequence[int], spans: Sequence[Span], states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Runs and caches a span of each request, in place of all that was cached from there on.

        Args:
            request_ids: One for each span.
            spans: Each starts at position 1 or later.
            states: `[rows, width]`, the state before each row's token.

        Returns:
            For the rows that want logits, `[wanted, vocab]` logits and `[wanted, width]` states.
        """

    def free(self, request_id: int) -> None:
        """Forgets anything that it keeps outside the pages."""


@dataclass(slots=True)
class _Round:
    """The head's own states, each `[1, width]`, since the last of `length` settled tokens.

    Attributes:
        chain: After that token, and after each draft of the chain.
        side: By the depth at which a path leaves the chain, and its tokens from there.
    """

    length: int
    chain: list[Tensor] = field(default_factory=list)
    side: dict[tuple[int, ...], Tensor] = field(default_factory=dict)


class ShiftedEngine(HeadEngine):
    """Feeds a network the target's states for settled tokens, and its own for drafts."""

    shift = 1

    def __init__(self, host: Host, hidden_layers: Sequence[int], network: ShiftedNetwork) -> None:
        super().__init__(host, hidden_layers, network.weight_bytes)
        self.network, self.runs_side_drafts = network, network.runs_side_drafts

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """See `HeadEngine.forward`. A draft's parent must have run since the last truncation."""
        spans, inputs, keys = [], list[Tensor](), []
        taps: dict[int, Tensor] = {}
        for feed in feeds:
            if not self.reserve(feed):
                raise SpecstepError(f"the head has no room or states for request {feed.request_id}")
            track, length = self._tracks[feed.request_id], feed.num_tokens
            if track.round is None or track.round.length != length:
                track.round = _Round(length)
            own, num_logits = track.round, feed.num_logits - feed.num_side_drafts
            cached = length - 1 + len(own.chain) if own.chain else track.num_read + 1
            first = min(cached, feed.length - num_logits)
            if feed.length - num_logits < length - 1 or feed.length > length + len(own.chain):
                raise ValueError("a head gives logits after its newest token, one draft at a time")
            if first < length:
                taps[len(inputs)] = track.between(first - 1, length - 1)
                inputs.append(taps[len(inputs)])
                track.num_read = length - 1
            inputs += own.chain[max(first - length, 0) : feed.length - length]
            keys.append(_side_keys(feed))
            inputs += [own.side[key[:-1]] if key[2:] else own.chain[key[0]] for key in keys[-1]]
            spans.append(self._span(feed, first, num_logits, keys[-1]))
        if taps:
            read = self.network.read(_joined(list(taps.values())))
            parts = read.split(list(map(len, taps.values()))) if len(taps) > 1 else [read]
            for place, part in zip(taps, parts, strict=True):
                inputs[place] = part
        logits, states = self.network.run([f.request_id for f in feeds], spans, _joined(inputs))

        rows = iter(states.split(1) if len(states) > 1 else [states])
        for feed, span, paths in zip(feeds, spans, keys, strict=True):
            own = self._tracks[feed.request_id].round
            depth = feed.length - span.num_logits - (feed.num_tokens - 1)
            own.chain[depth:] = [next(rows) for _ in range(span.num_logits)]
            own.side.update(zip(paths, rows, strict=False))
        return logits

    def in_slots(self) -> SlotModel | None:
        """See `HeadEngine.in_slots`."""
        is_native = self.host.shares_pages and hasattr(self.network, "run_rows")
        return ShiftedInSlots(self) if is_native else None

    def free(self, request_id: int) -> None:
        """See `ModelEngine.free`."""
        super().free(request_id)
        self.network.free(request_id)

    def _read(self, feeds: Sequence[Feed]) -> None:
        spans, taps = [], []
        for feed in feeds:
            track, end = self._tracks[feed.request_id], feed.num_tokens
            pages = self.cache.sequences[feed.request_id].pages
            spans.append(
                Span(track.num_read + 1, feed.tokens[track.num_read + 1 : end], None, 0, pages)
            )
            taps.append(track.between(track.num_read, end - 1))
            track.num_read = end - 1
        self.network.run([f.request_id for f in feeds], spans, self.network.read(_joined(taps)))

    def _span(self, feed: Feed, first: int, num_logits: int, keys: list[tuple[int, ...]]) -> Span:
        pages, length = self.cache.sequences[feed.request_id].pages, feed.num_tokens
        if drafts_on_device(feed):
            assert isinstance(feed.drafts, Tensor)
            unseen = feed.drafts[max(first - length, 0) :]
            return Span(first, feed.tokens[first:length], unseen, num_logits, pages)
        tokens = feed.missing(first)[: feed.length - first]
        side = [
            (length + key[0] + len(key) - 2, key[-1], keys.index(key[:-1]) if key[2:] else -1)
            for key in keys
        ]
        return Span(first, tokens, None, num_logits, pages, side)


def _side_keys(feed: Feed) -> list[tuple[int, ...]]:
    """Names each side draft as `_Round.side` does."""
    keys: list[tuple[int, ...]] = []
    depth = feed.length - feed.num_tokens
    for node, parent in enumerate((feed.parents or ())[depth:], depth):
        before = (parent + 1,) if parent < depth else keys[parent - depth]
        keys.append((*before, int(feed.drafts[node])))
    return keys


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
