"""Finds out, on a few tokens, how a model can be run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from specstep.core.feed import Feed
from specstep.models.bridge.cache import key_and_value_bytes
from specstep.models.bridge.runner import Mode, Runner
from specstep.models.bridge.state import SequenceState
from specstep.ops.backend import Backend, PackedWeight

PROBE_LENGTH = 8
# The relative error that another order of float32 sums can explain.
_TOLERANCE = 1e-3

_log = logging.getLogger("specstep")


class SteadyBackend:
    """A backend whose rounding can be kept from magnifying the differences between two passes.

    A product may round its input to 8 or 16 bits, so the last bit of a float32 can become a whole
    step, and within a few layers as large an error as a wrong model makes.

    Attributes:
        linear: See `Backend.linear`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.linear: Callable[..., Tensor] = backend.linear

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Replaces each input row by any that its matrix has met within the tolerance."""
        met: dict[int, Tensor] = {}

        def linear(x: Tensor, weight: PackedWeight) -> Tensor:
            earlier = met.get(id(weight), x[:0])
            if len(earlier):
                distances = torch.cdist(x, earlier, compute_mode="donot_use_mm_for_euclid_dist")
                distance, nearest = distances.nan_to_num(torch.inf).min(dim=1)
                is_same = distance < _TOLERANCE * x.norm(dim=1)
                x = torch.where(is_same[:, None], earlier[nearest], x)
            met[id(weight)] = torch.cat((earlier, x))
            return self._backend.linear(x, weight)

        self.linear = linear
        try:
            yield
        finally:
            self.linear = self._backend.linear


def choose_mode(runner: Runner) -> int:
    """Sets the fastest mode in which caching, padding and rollback leave the logits as they are.

    Args:
        runner: Its model must take `PROBE_LENGTH` tokens, on a `SteadyBackend` that is holding.

    Returns:
        The bytes of cache that a token takes.

    Raises:
        ValueError: The model is not causal.
    """
    first = [(11 + 37 * i) % runner.vocab_size for i in range(PROBE_LENGTH)]
    second = [*first[:2], *((token + 1) % runner.vocab_size for token in first[2:])]
    expected = [runner.whole(tokens, PROBE_LENGTH) for tokens in (first, second)]
    if _error(expected[0][:2], expected[1][:2]) > _TOLERANCE:
        raise ValueError("its logits depend on later tokens, so it is not a causal language model")

    for mode in dict.fromkeys((runner.mode, Mode.SINGLY)):
        runner.mode = mode
        states = [SequenceState(), SequenceState()]
        try:
            error = _rehearse(runner, states, first, second, expected)
        except Exception as failure:  # A model with a cache of its own fails in its own way.
            _log.debug("the model cannot run so that %s: %r", mode.value, failure)
            continue
        if error <= _TOLERANCE:
            return key_and_value_bytes(states[0])
    runner.mode = Mode.UNCACHED
    return 0


def _rehearse(
    runner: Runner,
    states: list[SequenceState],
    first: list[int],
    second: list[int],
    expected: list[Tensor],
) -> float:
    """Feeds prompts in chunks, then drafts of which some are refused, and returns the error."""
    runner.run([Feed(0, first, 1), Feed(1, second, 3)], states)
    drafts = [first[4], second[5], second[6]]
    verified = runner.run([Feed(0, first, 4, drafts, 4), Feed(1, second, 6)], states)
    states[0].truncate(5)
    resumed = runner.run([Feed(0, first, 6), Feed(1, second, 7)], states)
    alone = runner.run([Feed(0, first, 8)], states[:1])
    wanted = (
        expected[0][3:5],
        expected[1][5:6],
        expected[0][5:6],
        expected[1][6:7],
        expected[0][7:],
    )
    return _error(torch.cat((verified[[0, 1, 4]], resumed, alone)), torch.cat(wanted))


def _error(logits: Tensor, expected: Tensor) -> float:
    """Returns the worst row's error in `[rows, vocab]` logits, relative to their spread."""
    in_use = expected.abs() < 1e30
    difference = (logits - expected).where(in_use, 0).nan_to_num(1e9)
    spread = expected.where(in_use, 0).std(-1, correction=0).clamp_min(1e-6)
    return float((difference.std(-1, correction=0) / spread).max())
