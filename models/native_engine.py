"""The engine that runs the native decoder over a paged cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.core.feed import Feed
from specstep.core.step import PassOutput, shared_length
from specstep.models.batching import Span, flatten_spans, group_spans
from specstep.models.capture import recorder_for
from specstep.models.decoder import Decoder
from specstep.models.engine import DENSE, Sparsity
from specstep.models.feed_checks import check_feeds, drafts_on_device
from specstep.models.graphs import GraphedDecoder
from specstep.models.options import EngineOptions
from specstep.models.paged_cache import PagedCache
from specstep.models.weight_table import WeightTable
from specstep.ops.backend import Experts, RaggedBatch

# Enough rows to keep the arithmetic busy; more would only add activations.
_MAX_CPU_ROWS = 512
_MAX_GPU_ROWS = 4096


class NativeEngine:
    """A `ModelEngine` and `BoundedCache` on specstep's own kernels. `load_checkpoint` makes one.

    On several ranks, every rank must make the same calls.

    Attributes:
        vocab_size: The width of the logits.
        max_seq_len: The longest sequence.
        device: Where the weights, the cache and the logits live.
        kernels: The backend's name.
        weight_bytes: The memory that this rank's weights hold.
        sparsity: How much of that is experts, and how many of those a row reads.
        embed, output_layer: The model's own, for a head to borrow. The second applies no norm.
        cache_tokens: The cache's capacity.
        max_rows: A pass with more rows than this runs in parts.
        weight_table, cache_tensors: Where the weights and the cache are.
        cuda_graphs: See `EngineOptions`.
        recorder: Captures its work, if the device and the ranks allow that.
        run_decoder: `decoder.forward`, or its CUDA graphs.
        stored_format: The format's name, if the weights were stored quantised.
        bits_per_weight: About what a weight takes, with its share of the scales.
    """

    stored_format: str | None = None
    bits_per_weight: float = 16

    def __init__(
        self, decoder: Decoder, weight_bytes: int, weight_table: WeightTable, options: EngineOptions
    ) -> None:
        num_pages, page_size = len(decoder.caches[0].keys), decoder.caches[0].page_size
        self.decoder = decoder
        self.cache = PagedCache(num_pages, page_size)
        self.vocab_size = sum(decoder.weights.head.split.widths)
        self.max_seq_len = decoder.max_positions
        self.device = decoder.backend.device
        self.kernels = decoder.backend.name
        self.weight_bytes, self.weight_table = weight_bytes, weight_table
        self.cache_tensors = [t for layer in decoder.caches for t in (layer.keys, layer.values)]
        self.sparsity = _sparsity(decoder.weights.mixtures, weight_bytes)
        self.quantization, self.cuda_graphs = options.quantization, options.cuda_graphs
        self.hidden_size, self.num_layers = decoder.weights.head.num_inputs, len(decoder.caches)
        self.embed, self.output_layer = (
            decoder.weights.embedding.look_up,
            decoder.weights.head.apply,
        )
        self.output_layer_bytes = getattr(decoder.weights.head.weight, "nbytes", 0)
        self.cache_tokens = num_pages * page_size
        self.max_rows = _MAX_CPU_ROWS if self.device.type == "cpu" else _MAX_GPU_ROWS
        self.is_split = decoder.communicator.size > 1
        self.has_spare_rows = self.device.type == "cpu" and not self.sparsity.share
        self.runs_side_drafts = True
        self._branched: dict[int, Feed] = {}
        self.note_new_layout()

    def note_new_layout(self) -> None:
        """Drops all that holds an address, since this model's or its head's tensors move."""
        decoder = self.decoder
        # The reference waits for the device.
        has_graphs = self.cuda_graphs and "reference" not in self.kernels
        is_capturable = has_graphs and getattr(decoder.communicator, "can_capture", False)
        self.recorder = recorder_for(self.device) if is_capturable else None
        self.run_decoder: Callable[[Tensor, RaggedBatch, Tensor], Tensor] = (
            GraphedDecoder(decoder, self.recorder) if self.recorder else decoder.forward
        )

    @property
    def cache_usage(self) -> float:
        """See `BoundedCache.cache_usage`."""
        return self.cache.pool.num_held / self.cache.pool.num_pages

    @property
    def cache_bytes_in_use(self) -> int:
        """The memory of this rank's pages that requests hold."""
        page_bytes = sum(2 * layer.keys[0].nbytes for layer in self.decoder.caches)
        return self.cache.pool.num_held * page_bytes

    def num_cached(self, request_id: int) -> int:
        """See `ModelEngine.num_cached`."""
        return self.cache.num_cached(request_id)

    def reserve(self, feed: Feed, num_extra: int = 0) -> bool:
        """See `BoundedCache.reserve`. No room is kept beyond `max_seq_len`."""
        room = self.max_seq_len - feed.length
        return room >= 0 and self.cache.reserve((feed,), min(num_extra, room))

    def forward(self, feeds: Sequence[Feed]) -> Any:
        """See `ModelEngine.forward`. Pages that were not reserved are taken here.

        Raises:
            RequestError: A sequence is too long or has an id out of range. Nothing has changed.
            SpecstepError: The cache has no room. Nothing has changed.
        """
        return self.forward_through(self.run_pass, feeds)

    def run_pass(
        self, token_ids: Tensor, batch: RaggedBatch, wanted: Tensor, layers: Sequence[int]
    ) -> tuple[Tensor, Mapping[int, Tensor]]:
        """`Decoder.run`, through `run_decoder` where no hidden states are asked for."""
        if layers:
            return self.decoder.forward_tapped(token_ids, batch, wanted, layers)
        return self.run_decoder(token_ids, batch, wanted), {}

    def forward_through(self, run_pass: Callable[..., Any], feeds: Sequence[Feed]) -> Any:
        """`forward`, with another function in place of `run_pass`."""
        check_feeds(self, feeds)
        if not self.cache.reserve(feeds):
            raise SpecstepError(
                f"the KV cache of {self.cache_tokens} tokens has no room for this pass; "
                "free some requests or raise kv_cache_tokens"
            )
        spans, layers = list(map(self._missing, feeds)), feeds[0].hidden_layers if feeds else ()
        logits, states = [], []
        for group in group_spans(spans, self.max_rows):
            rows, tapped = run_pass(*flatten_spans(group, self.vocab_size, self.device), layers)
            logits.append(rows)
            states.append(tapped)
        for feed in feeds:
            self.cache.commit(feed)
            if feed.parents is not None:
                self._branched[feed.request_id] = feed
        if not logits:
            return torch.empty((0, self.vocab_size), dtype=torch.float32, device=self.device)
        if not layers:
            return _joined(logits)
        hidden = {layer: _joined([each[layer] for each in states]) for layer in layers}
        positions = [range(span.start, span.start + span.num_rows) for span in spans]
        return PassOutput(_joined(logits), hidden, positions)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """See `ModelEngine.truncate`. It is exact, except within a page that others share."""
        if feed := self._branched.pop(request_id, None):  # The request may have taken a side draft.
            start, chain = feed.num_tokens, feed.missing(feed.num_tokens)
            num_tokens = min(num_tokens, start + shared_length(chain, feed.tokens[start:]))
        self.cache.truncate(request_id, num_tokens)

    def free(self, request_id: int) -> None:
        """See `ModelEngine.free`."""
        self._branched.pop(request_id, None)
        self.cache.free(request_id)

    def forget_prefixes(self) -> None:
        """Drops the cached prefixes that no running request holds."""
        self.cache.pool.forget_idle()

    def _missing(self, feed: Feed) -> Span:
        sequence = self.cache.sequences[feed.request_id]
        cached = sequence.num_cached
        num_side = feed.num_side_drafts
        if not drafts_on_device(feed):
            tokens, side = feed.missing(cached), []
            if feed.parents is not None:
                depth, first = len(feed.parents) - num_side, len(tokens) - num_side
                parents = [max(parent - depth, -1) for parent in feed.parents[depth:]]
                side = list(zip(feed.side_positions(), tokens[first:], parents, strict=True))
                del tokens[first:]
            return Span(cached, tokens, None, feed.num_logits - num_side, sequence.pages, side)
        assert isinstance(feed.drafts, Tensor)
        unseen = feed.drafts[max(cached - feed.num_tokens, 0) :]
        known = feed.tokens[cached : feed.num_tokens]
        return Span(cached, known, unseen, feed.num_logits, sequence.pages)


def _sparsity(mixtures: Sequence[Experts], weight_bytes: int) -> Sparsity:
    if not mixtures:
        return DENSE
    held = sum(matrix.nbytes for layer in mixtures for matrix in (*layer.gate_up, *layer.down))
    return Sparsity(held / weight_bytes, mixtures[0].top_k / len(mixtures[0].down))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
