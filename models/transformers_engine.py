"""The engine for any causal model that transformers can run."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from specstep.core.feed import Feed
from specstep.models.bridge.packing import PackedMatrix, pack_model
from specstep.models.bridge.probe import PROBE_LENGTH, SteadyBackend, choose_mode
from specstep.models.bridge.reading import quiet_transformers, read_context_limits, read_model
from specstep.models.bridge.runner import Mode, Runner
from specstep.models.bridge.state import SequenceState
from specstep.models.checkpoint import Checkpoint
from specstep.models.feed_checks import check_feeds
from specstep.models.files import one_line
from specstep.models.memory import (
    DoesNotFitError,
    choose_max_seq_len,
    count_pages,
    explain_full_memory,
)
from specstep.models.options import EngineOptions
from specstep.models.refusals import is_passed_over
from specstep.models.weight_table import WeightTable
from specstep.ops.backend import Backend, Quantization
from specstep.ops.select import select_backend


class TransformersEngine:
    """A `ModelEngine` and `BoundedCache` over a transformers model. `load_checkpoint` makes one.

    Each rank holds and runs the whole model.

    Attributes:
        runner: Calls the model.
        vocab_size: The width of the logits.
        max_seq_len: The longest sequence.
        device: Where the weights, the cache and the logits live.
        kernels: The name of the backend that runs the linear layers.
        weight_bytes: The memory that the weights hold.
        weight_table: Where they are.
        cache_tokens: The most tokens that requests may reserve together.
        stored_format: The format's name, if the weights were stored quantised.
    """

    stored_format: str | None = None

    def __init__(
        self,
        runner: Runner,
        backend: Backend,
        weight_bytes: int,
        weight_table: WeightTable,
        quantization: Quantization,
        max_seq_len: int,
        cache_tokens: int,
    ) -> None:
        self.runner = runner
        self.vocab_size = runner.vocab_size
        self.max_seq_len = min(max_seq_len, cache_tokens)
        self.device = backend.device
        self.kernels = backend.name
        self.weight_bytes, self.is_split = weight_bytes, False
        self.quantization, self.cache_tokens = quantization, cache_tokens
        self.weight_table = weight_table
        self.cache_tensors: Sequence[Tensor] = ()  # Each request has its own, until it is freed.
        self._states: dict[int, SequenceState] = {}
        self._reserved: dict[int, int] = {}

    @property
    def cache_usage(self) -> float:
        """See `BoundedCache.cache_usage`."""
        return sum(self._reserved.values()) / self.cache_tokens

    @property
    def hidden_size(self) -> int:
        """The width of a hidden state. Raises `SpecstepError` if the layers cannot be found."""
        return self.runner.taps.hidden_size

    @property
    def num_layers(self) -> int:
        """The model's depth. Raises as `hidden_size` does."""
        return self.runner.taps.num_layers

    @property
    def output_matrix(self) -> PackedMatrix | None:
        """The output layer's `[rows, hidden]` weight, if that layer is nothing but a product."""
        layer = self.runner.model.get_output_embeddings()
        return cast(Any, layer.weight) if type(layer) is nn.Linear and layer.bias is None else None

    @property
    def output_layer_bytes(self) -> int:
        """What `output_layer` reads."""
        weight = self.runner.model.get_output_embeddings().weight
        return (weight.packed if isinstance(weight, PackedMatrix) else weight).nbytes

    def embed(self, ids: Tensor) -> Tensor:
        """Maps `[rows]` int64 ids to `[rows, hidden]` float32, for a head to borrow."""
        return self.runner.model.get_input_embeddings()(ids)

    def output_layer(self, hidden: Tensor) -> Tensor:
        """Maps `[rows, hidden]` to `[rows, vocab]`, with no norm before and no scaling after."""
        return self.runner.model.get_output_embeddings()(hidden)[:, : self.vocab_size].contiguous()

    def check_hidden_layers(self, layers: Sequence[int]) -> None:
        """Runs two tokens, and raises `SpecstepError` if these layers' states cannot be read."""
        with quiet_transformers(), self.runner.taps.recording(layers, (1, 2)):
            self.runner.whole([0, 0], 1)

    def num_cached(self, request_id: int) -> int:
        """See `ModelEngine.num_cached`."""
        return self._states[request_id].length if request_id in self._states else 0

    def reserve(self, feed: Feed, num_extra: int = 0) -> bool:
        """See `BoundedCache.reserve`. No prefixes are shared."""
        held = self._reserved.get(feed.request_id, 0)
        wanted = max(min(feed.length + num_extra, self.max_seq_len), held)
        total = sum(self._reserved.values()) + wanted - held
        if feed.length > self.max_seq_len or total > self.cache_tokens:
            return False
        self._reserved[feed.request_id] = wanted
        return True

    def forward(self, feeds: Sequence[Feed]) -> Any:
        """See `ModelEngine.forward`. If the model raises, the pass's requests are forgotten.

        Raises:
            RequestError: A sequence is too long or has an id out of range. Nothing has changed.
        """
        check_feeds(self, feeds)
        states = [self._states.setdefault(feed.request_id, SequenceState()) for feed in feeds]
        layers = feeds[0].hidden_layers if feeds else ()
        try:
            output = self.runner.run_tapped(feeds, states, layers)
        except BaseException:
            for feed in feeds:
                del self._states[feed.request_id]
            raise
        return output if layers else output.logits

    def truncate(self, request_id: int, num_tokens: int) -> None:
        """See `ModelEngine.truncate`.

        It is exact for tokens that were fed as drafts. Further back, a sliding window or a
        recurrent state forgets the whole sequence.
        """
        if request_id in self._states:
            self._states[request_id].truncate(num_tokens)
        if request_id in self._reserved:
            self._reserved[request_id] = self.num_cached(request_id)

    def free(self, request_id: int) -> None:
        """See `ModelEngine.free`."""
        self._states.pop(request_id, None)
        self._reserved.pop(request_id, None)


def load_transformers_engine(checkpoint: Checkpoint, options: EngineOptions) -> TransformersEngine:
    """Loads a causal model through transformers, and checks that it rolls back exactly.

    Raises:
        ModelLoadError: The model cannot be read or run, or does not fit the options or the memory.
    """
    try:
        return _build(read_model(checkpoint), checkpoint, options)
    except DoesNotFitError as error:
        raise checkpoint.files.error(str(error)) from error


def _build(model: Any, checkpoint: Checkpoint, options: EngineOptions) -> TransformersEngine:
    limits = read_context_limits(model.config)
    max_seq_len = choose_max_seq_len(limits, options)
    backend = select_backend(options.device)
    steady = SteadyBackend(backend)
    passes_over = partial(is_passed_over, config=checkpoint.config)
    table = WeightTable(prefix=f"{model.base_model_prefix}.", passes_over=passes_over)
    for pair in getattr(model, "all_tied_weights_keys", {}).items():
        table.untied = table.untied or checkpoint.changes.untied(reversed(pair))
    with explain_full_memory(options.device, "the weights", 'use quantization="int8"'):
        weight_bytes = pack_model(model, cast(Backend, steady), options, table)
    runner = Runner(model, backend.device, checkpoint.vocab_size)
    with steady.holding():
        token_bytes = _probe(runner, checkpoint, limits[1])
    cache_tokens = count_pages(token_bytes, max_seq_len, options) * options.page_size
    return TransformersEngine(
        runner, backend, weight_bytes, table, options.quantization, max_seq_len, cache_tokens
    )


def _probe(runner: Runner, checkpoint: Checkpoint, limit: int) -> int:
    """Sets the runner's mode, and returns the bytes of cache that a token takes."""
    if limit < PROBE_LENGTH:
        runner.mode = Mode.UNCACHED
        return 0
    try:
        with quiet_transformers():
            token_bytes = choose_mode(runner)
    except Exception as error:  # This is the first time that the model's own code runs.
        raise checkpoint.files.error(f"it cannot run: {one_line(error)}") from error
    if runner.mode is Mode.UNCACHED:
        logging.getLogger("specstep").warning(
            "%r cannot roll its state back, so %s", checkpoint.name, runner.mode.value
        )
    return token_bytes
