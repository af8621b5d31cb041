"""A draft's output layer that scores only the tokens that a request is likely to need."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from specstep.core.feed import Feed
from specstep.models.batching import to_device
from specstep.models.sharding import SplitLinear
from specstep.ops.backend import PackedWeight, RmsNorm


@dataclass(slots=True)
class _OwnTokens:
    """The uncommon tokens that one request has used, and their rows of the output layer.

    Both tensors have spare room after their first `len(seen)` entries.
    """

    ids: Tensor
    rows: Tensor
    seen: set[int] = field(default_factory=set)
    num_scanned: int = 0

    def add(self, tokens: Sequence[int], ids: Tensor, rows: Tensor) -> None:
        start, end = len(self.seen), len(self.seen) + len(tokens)
        if end > len(self.ids):
            self.ids = functional.pad(self.ids, (0, end))
            self.rows = functional.pad(self.rows, (0, 0, 0, end))
        self.ids[start:end] = ids
        self.rows[start:end] = rows
        self.seen.update(tokens)


class TrimmedHead:
    """Scores the first ids, the special tokens and each request's own tokens.

    A BPE vocabulary is in the order of its merges, so its first ids are the commonest tokens.

    Args:
        common: The output layer's first `num_first` rows, then those of `special_ids`.
        num_first: How many ids are always scored.
        special_ids: Later ids that are always scored too.
        full: The whole output layer, from which a request's own rows are read.
        norm: The model's final norm.
    """

    def __init__(
        self,
        common: PackedWeight,
        num_first: int,
        special_ids: Sequence[int],
        full: SplitLinear,
        norm: RmsNorm,
    ) -> None:
        self._common = common
        self._num_first = num_first
        self._special = frozenset(special_ids)
        self._special_ids = torch.tensor(special_ids, dtype=torch.int64, device=full.backend.device)
        self._full = full
        self._norm = norm
        self._vocab_size = sum(full.split.widths)
        self._own: dict[int, _OwnTokens] = {}

    def logits(self, hidden: Tensor, feeds: Sequence[Feed]) -> Tensor:
        """Turns the feeds' `[rows, hidden]` states into `[rows, vocab]`, -inf where not scored."""
        first, norm = self._num_first, self._norm
        scores = self._full.backend.linear(hidden, self._common, norm=norm)
        logits = functional.pad(scores[:, :first], (0, self._vocab_size - first), value=-torch.inf)
        if self._special:
            logits.index_copy_(1, self._special_ids, scores[:, first:])

        normed = functional.rms_norm(hidden, norm.weight.shape, norm.weight, norm.eps)
        end = 0
        for feed in feeds:
            start, end = end, end + feed.num_logits
            own = self._own_tokens(feed) if feed.num_logits else None
            if own and (count := len(own.seen)):
                scores = functional.linear(normed[start:end], own.rows[:count])
                logits[start:end].index_copy_(1, own.ids[:count], scores)
        return logits

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """Forgets a request's own tokens if some of them may have gone."""
        own = self._own.get(request_id)
        if own and num_tokens < own.num_scanned:
            del self._own[request_id]

    def free(self, request_id: int) -> None:
        """Forgets a request."""
        self._own.pop(request_id, None)

    def _own_tokens(self, feed: Feed) -> _OwnTokens:
        own = self._own.get(feed.request_id)
        if own is None:
            no_rows = self._norm.weight.new_empty((0, self._full.num_inputs))
            own = self._own[feed.request_id] = _OwnTokens(self._special_ids[:0], no_rows)
        unscanned = feed.tokens[own.num_scanned : feed.num_tokens]
        own.num_scanned = feed.num_tokens
        new = sorted({t for t in unscanned if t >= self._num_first} - own.seen - self._special)
        if new:
            [ids] = to_device([array("q", new)], self._special_ids.device)
            own.add(new, ids, self._full.look_up(ids))
        return own
