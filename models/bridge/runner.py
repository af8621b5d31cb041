"""Runs passes of a transformers model, in the fastest way that gives its own logits."""

import enum
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeAlias

import torch
from torch import Tensor

from specstep.core.feed import Feed
from specstep.core.step import PassOutput
from specstep.models.bridge.cache import BatchCache
from specstep.models.bridge.mamba2 import install_scan
from specstep.models.bridge.reading import context_limit
from specstep.models.bridge.state import Row, SequenceState
from specstep.models.bridge.taps import Taps

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")
# A pass has about this many rows of arithmetic to spare while it reads the weights.
_FREE_ROWS = 12
_SHORT_PAST = 1023

_Result: TypeAlias = tuple[Tensor, dict[int, Tensor]]
"""One row's logits, and its new tokens' hidden states by layer."""


class Mode(enum.Enum):
    """How a model is run, from the fastest way down."""

    BATCHED = "requests share passes"
    SINGLY = "each request has its own pass"
    UNCACHED = "each pass runs a request's whole sequence again"


class Runner:
    """Calls a causal model.

    Attributes:
        model: With its weights packed.
        mode: How; see `probe.choose_mode`.
        vocab_size: The width of the logits that it returns.
    """

    def __init__(self, model: Any, device: torch.device, vocab_size: int) -> None:
        # Llama 4 scales queries by the padded length, but only far beyond what a probe can see.
        reads_padded_length = getattr(model.config, "attn_temperature_tuning", False)
        self.mode = Mode.SINGLY if reads_padded_length else Mode.BATCHED
        self.vocab_size = vocab_size
        self.model, self._device = model, device
        self._limit = context_limit(model.config)
        self._arguments = inspect.signature(model.forward).parameters
        self._cache: BatchCache | None = None

    @cached_property
    def taps(self) -> Taps:
        """The model's layers, which are looked for only once their states are wanted."""
        return Taps(self.model)

    def whole(self, tokens: Sequence[int], num_logits: int) -> Tensor:
        """Returns the last `[num_logits, vocab]` logits of a sequence, without any cache."""
        return self._call([list(tokens)], num_logits, use_cache=False)[0]

    def run(self, feeds: Sequence[Feed], states: Sequence[SequenceState]) -> Tensor:
        """Brings each state up to its feed, and returns `[sum of num_logits, vocab]` logits."""
        return self.run_tapped(feeds, states, ()).logits

    def run_tapped(
        self, feeds: Sequence[Feed], states: Sequence[SequenceState], layers: Sequence[int]
    ) -> PassOutput:
        """Does as `run`, and also returns what `layers` give for the tokens that were missing."""
        positions = [range(s.length, feed.length) for feed, s in zip(feeds, states, strict=True)]
        rows = {
            index: Row(state, feed.missing(state.length), feed.num_tokens, feed.num_logits)
            for index, (feed, state) in enumerate(zip(feeds, states, strict=True))
            if feed.length > state.length
        }
        if self.mode is Mode.UNCACHED:
            results = [
                self._again(feeds[index].missing(0), row, layers)
                for index, row in rows.items()
                if row.num_logits or layers
            ]
        else:
            results = self._passes(rows, layers)
        for row in rows.values():
            row.advance()
        hidden = {
            layer: self._joined([own[layer] for _, own in results], self.taps.hidden_size)
            for layer in layers
        }
        logits = self._joined([own for own, _ in results], self.vocab_size)
        return PassOutput(logits, hidden, positions)

    def _joined(self, parts: list[Tensor], width: int) -> Tensor:
        if parts:
            return torch.cat(parts)
        return torch.empty((0, width), dtype=torch.float32, device=self._device)

    def _again(self, tokens: list[int], row: Row, layers: Sequence[int]) -> _Result:
        with self._recording(layers, (1, len(tokens))) as hidden:
            logits = self.whole(tokens, max(row.num_logits, 1))[: row.num_logits]
        return logits, {layer: all_[0, row.state.length :] for layer, all_ in hidden.items()}

    def _recording(
        self, layers: Sequence[int], shape: tuple[int, int]
    ) -> AbstractContextManager[dict[int, Tensor]]:
        return self.taps.recording(layers, shape) if layers else nullcontext({})

    def _passes(self, rows: dict[int, Row], layers: Sequence[int]) -> list[_Result]:
        results: dict[int, _Result] = {}
        for group in self._groups(rows):
            results.update(zip(group, self._pass([rows[i] for i in group], layers), strict=True))
        return [results[index] for index in rows]

    def _groups(self, rows: dict[int, Row]) -> Iterator[list[int]]:
        """Puts rows together for as long as their padding costs less than another pass."""
        groups: dict[int, list[int]] = {}
        for index in sorted(rows, key=lambda index: len(rows[index].tokens)):
            # Pasts within a factor of four, so that one long one cannot multiply the cache.
            scale = (max(rows[index].state.length, _SHORT_PAST).bit_length() + 1) // 2
            group = groups.setdefault(scale, [])
            if group and not self._may_join([rows[other] for other in group], rows[index]):
                yield group
                group = groups[scale] = []
            group.append(index)
        yield from groups.values()

    def _may_join(self, group: list[Row], widest: Row) -> bool:
        width = len(widest.tokens)
        padding = sum(width - len(row.tokens) for row in group)
        # Some models' masks and biases end at the context limit, and padding counts towards it.
        fits = max(row.state.length for row in group) + width <= self._limit
        return self.mode is Mode.BATCHED and fits and padding <= _FREE_ROWS + len(group)

    def _pass(self, rows: list[Row], layers: Sequence[int]) -> list[_Result]:
        if self._cache is None:
            self._cache = self._new_cache()
        cache = self._cache
        name = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), "cache")
        cache.show(rows)
        width = cache.width
        first = min(len(row.tokens) - max(row.num_logits, 1) for row in rows)
        ids = [row.tokens + row.tokens[-1:] * (width - len(row.tokens)) for row in rows]
        try:
            extras = {name: cache, **self._padding(cache)}
            with self._recording(layers, (len(rows), width)) as hidden:
                logits = self._call(ids, width - first, use_cache=True, **extras)
        finally:
            cache.show(())
        return [
            (
                logits[index, : len(row.tokens) - first][
                    len(row.tokens) - first - row.num_logits :
                ],
                {layer: all_[index, : len(row.tokens)] for layer, all_ in hidden.items()},
            )
            for index, row in enumerate(rows)
        ]

    def _padding(self, cache: BatchCache) -> dict[str, Tensor]:
        """Tells the model where each row's real tokens are. Some count from 0 unless told."""
        if self.mode is Mode.SINGLY:
            return {}
        device = self._device
        sizes = [(row.state.length, len(row.tokens)) for row in cache.rows]
        pasts, counts = torch.tensor(sizes, device=device).split(1, dim=1)
        arguments = {}
        if "position_ids" in self._arguments:
            steps = torch.arange(cache.width, device=device).minimum(counts - 1)
            arguments["position_ids"] = pasts + steps
        if len(cache.rows) > 1 and cache.has_attention:
            columns = torch.arange(-cache.past, cache.width, device=device)
            arguments["attention_mask"] = (columns >= -pasts).long()
        return arguments

    def _new_cache(self) -> BatchCache:
        names = {type(module).__module__ for module in self.model.modules()}
        sources = [sys.modules[name] for name in names if name.startswith("transformers.")]
        for source in sources:
            install_scan(source)
        has_mamba1 = any(hasattr(source, "mamba_selective_scan") for source in sources)
        # A config can name a window that the model's code never reads, as converted ones do.
        has_windows = any(hasattr(sys.modules.get(n), m) for n in names for m in _WINDOW_MASKS)
        return BatchCache(self.model.config, scans_from_zero=has_mamba1, has_windows=has_windows)

    @torch.no_grad()
    def _call(self, ids: list[list[int]], num_logits: int, **arguments: Any) -> Tensor:
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = num_logits
        input_ids = torch.tensor(ids, device=self._device)
        logits = self.model(input_ids=input_ids, return_dict=True, **arguments).logits
        return logits[:, -num_logits:, : self.vocab_size].float()
