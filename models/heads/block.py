"""Runs the heads that draft a whole block in one pass: DFlash and DSpark.

The target's state at position `i` becomes a key and a value of every layer, at `i`. The block is
the newest token, its anchor, and then masks. It is written after them, until states replace it.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.models.batching import Span, flatten_spans, to_device
from specstep.models.feed_checks import drafts_on_device
from specstep.models.heads.block_network import BlockNetwork
from specstep.models.heads.engine import HeadEngine
from specstep.models.heads.host import Host
from specstep.models.heads.in_slots import BlockInSlots
from specstep.models.slot_model import SlotModel


@dataclass(slots=True)
class _Round:
    """The block after `length` settled tokens. Row `d` is that of the draft after `d` others.

    Attributes:
        num_likely: How many rows are expected to be asked for.
        states: `[drafts, hidden]`, once the block has run.
        logits: Those of the first rows, each `[1, vocab]`, without the Markov bias.
    """

    length: int
    num_likely: int
    states: Tensor | None = None
    logits: tuple[Tensor, ...] = ()


class BlockEngine(HeadEngine):
    """Runs a request's block for its first draft, and looks the later ones up.

    A block is cut short at `max_seq_len`. A request whose block finds no pages does not draft.
    """

    drafts_in_one_pass = runs_side_drafts = True

    def __init__(self, host: Host, hidden_layers: Sequence[int], network: BlockNetwork) -> None:
        super().__init__(host, hidden_layers, network.weight_bytes)
        self.network, self._first_slot = network, network.parts.first_slot
        self.max_draft_len = len(network.parts.masks) + 1 - self._first_slot

    def reserve(self, feed: Feed, num_extra: int = 0) -> bool:
        """See `HeadEngine.reserve`. It is the whole block that needs room, whatever the drafts."""
        anchor, depth = feed.num_tokens - 1, feed.length - feed.num_tokens
        num_likely = min(depth + num_extra + 1, self.max_draft_len)
        size = self._block_size(feed)
        block = Feed(feed.request_id, feed.tokens, feed.num_tokens, cache_salt=feed.cache_salt)
        if self._first_slot + num_likely > size or not super().reserve(block, size - 1):
            return False
        track = self._tracks[feed.request_id]
        # A caller that has gone back must not put the block where no state could replace it.
        if anchor < max(track.start, self._num_published(feed)):
            return False
        if track.round is None or track.round.length != feed.num_tokens:
            track.round = _Round(feed.num_tokens, num_likely)
        return True

    def forward(self, feeds: Sequence[Feed]) -> Tensor:
        """See `HeadEngine.forward`."""
        rounds, depths = list(map(self._round, feeds)), list(map(_depths, feeds))
        if due := [feed for feed, own in zip(feeds, rounds, strict=True) if own.states is None]:
            self._run_blocks(due)
        self._add_logits(rounds, [max(each, default=-1) + 1 for each in depths])
        rows = [(own, depth) for own, each in zip(rounds, depths, strict=True) for depth in each]
        if not rows:
            return self.network.parts.masks.new_empty((0, self.vocab_size))
        logits = torch.cat([own.logits[depth] for own, depth in rows])
        if markov := self.network.parts.markov:
            states = (own.states[d : d + 1] for own, d in rows if own.states is not None)
            logits += markov.bias(self._preceding_tokens(feeds), states)
        return logits

    def in_slots(self) -> SlotModel | None:
        """See `HeadEngine.in_slots`."""
        return BlockInSlots(self) if self.host.shares_pages else None

    def _read(self, feeds: Sequence[Feed]) -> None:
        self._cache_states(feeds, [feed.num_tokens for feed in feeds])

    def _block_size(self, feed: Feed) -> int:
        return min(self._first_slot + self.max_draft_len, self.max_seq_len - feed.num_tokens + 1)

    def _num_published(self, feed: Feed) -> int:
        return len(self.cache.sequences[feed.request_id].keys) * self.cache.page_size

    def _round(self, feed: Feed) -> _Round:
        track = self._tracks.get(feed.request_id)
        own = track.round if track else None
        has_run = own and own.length == feed.num_tokens and own.states is not None
        if not (has_run or self.reserve(feed)):
            raise SpecstepError(f"the head has no room or states for request {feed.request_id}")
        return self._tracks[feed.request_id].round

    def _cache_states(self, feeds: Sequence[Feed], ends: Sequence[int]) -> None:
        spans, taps = [], []
        for feed, end in zip(feeds, ends, strict=True):
            track = self._tracks[feed.request_id]
            first, track.num_read = max(track.num_read, self._num_published(feed)), end
            if first < end:
                pages = self.cache.sequences[feed.request_id].pages
                spans.append(Span(first, [0] * (end - first), None, 0, pages))
                taps.append(track.between(first, end))
        if spans:
            _, batch, wanted = flatten_spans(spans, self.vocab_size, self.device)
            self.network.cache_context(_joined(taps), batch, wanted)

    def _run_blocks(self, feeds: Sequence[Feed]) -> None:
        self._cache_states(feeds, [feed.num_tokens - 1 for feed in feeds])
        parts, spans = self.network.parts, []
        for feed in feeds:
            anchor, size = feed.num_tokens - 1, self._block_size(feed)
            pages = self.cache.sequences[feed.request_id].pages
            spans.append(
                Span(anchor, [feed.tokens[anchor]] * size, None, size - self._first_slot, pages)
            )
        token_ids, batch, wanted = flatten_spans(spans, self.vocab_size, self.device)
        x = parts.embed(token_ids)
        for span, end in zip(spans, accumulate(span.num_rows for span in spans), strict=True):
            x[end - span.num_rows + 1 : end] = parts.masks[: span.num_rows - 1]
        states = self.network.run_block(x, batch, wanted)
        blocks = states.split([span.num_logits for span in spans]) if spans[1:] else [states]
        for feed, block in zip(feeds, blocks, strict=True):
            self._tracks[feed.request_id].round.states = block

    def _add_logits(self, rounds: Sequence[_Round], counts: Sequence[int]) -> None:
        """Gives each round at least that many rows of logits: the likely ones, or else all."""
        short = []
        for own, count in zip(rounds, counts, strict=True):
            assert own.states is not None
            if count > len(own.states):
                raise ValueError(f"this block holds {len(own.states)} drafts, not {count}")
            if count > len(own.logits):
                end = own.num_likely if count <= own.num_likely else None
                short.append((own, own.states[len(own.logits) : end]))
        if short:
            rows, start = self.network.logits(_joined([each for _, each in short])).split(1), 0
            for own, states in short:
                own.logits += rows[start : start + len(states)]
                start += len(states)

    def _preceding_tokens(self, feeds: Sequence[Feed]) -> Tensor:
        """Gives `[rows]` int64, the token that each row of logits follows."""
        parts, known = list[Tensor](), array("q")
        for feed in feeds:
            skipped = len(feed.drafts) - feed.num_logits
            if skipped < 0:
                known.append(feed.tokens[feed.num_tokens - 1])
            if drafts_on_device(feed):
                assert isinstance(feed.drafts, Tensor)
                parts += to_device([known], self.device) if known else []
                parts.append(feed.drafts[max(skipped, 0) :].long().clamp(0, self.vocab_size - 1))
                known = array("q")
            else:
                known.extend(feed.missing(feed.num_tokens + max(skipped, 0)))
        return _joined(parts + to_device([known], self.device) if known else parts)


def _depths(feed: Feed) -> list[int]:
    """Counts the drafts on the path to each of a feed's rows of logits."""
    end = feed.length - feed.num_tokens + 1
    first = end - (feed.num_logits - feed.num_side_drafts)
    if not 0 <= first <= end:
        raise ValueError("a head gives logits from its newest token on, and for every side draft")
    return [*range(first, end), *(at - feed.num_tokens + 1 for at in feed.side_positions())]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
