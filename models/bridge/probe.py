"""Finds out, on a few tokens, how a model can be run."""

import logging

import torch
from torch import Tensor

from specstep.core.feed import Feed
from specstep.models.bridge.cache import key_and_value_bytes
from specstep.models.bridge.runner import Mode, Runner
from specstep.models.bridge.state import SequenceState

PROBE_LENGTH = 8

_log = logging.getLogger("specstep")


def choose_mode(runner: Runner, tolerance: float) -> int:
    """Sets the fastest mode in which caching, padding and rollback leave the logits as they are.

    Args:
        runner: Its model must take `PROBE_LENGTH` tokens.
        tolerance: The error that rounding can explain, relative to the logits' spread.

    Returns:
        The bytes of cache that a token takes.

    Raises:
        ValueError: The model is not causal.
    """
    first = [(11 + 37 * i) % runner.vocab_size for i in range(PROBE_LENGTH)]
    second = [*first[:2], *((token + 1) % runner.vocab_size for token in first[2:])]
    expected = [runner.whole(tokens, PROBE_LENGTH) for tokens in (first, second)]
    if _error(expected[0][:2], expected[1][:2]) > tolerance:
        raise ValueError("its logits depend on later tokens, so it is not a causal language model")

    for mode in dict.fromkeys((runner.mode, Mode.SINGLY)):
        runner.mode = mode
        states = [SequenceState(), SequenceState()]
        try:
            error = _rehearse(runner, states, first, second, expected)
        except Exception as failure:  # A model with a cache of its own fails in its own way.
            _log.debug("the model cannot run so that %s: %r", mode.value, failure)
            continue
        if error <= tolerance:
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
    """Returns the mean relative error of `[rows, vocab]` logits, over the entries in use."""
    in_use = expected.abs() < 1e30
    difference = (logits - expected).where(in_use, 0).nan_to_num(1e9)
    spread = expected.where(in_use, 0).std(-1, correction=0).clamp_min(1e-6)
    return float((difference.std(-1, correction=0) / spread).mean())
