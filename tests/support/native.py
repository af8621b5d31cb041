"""Short ways to load and run native engines, alone or on ranks that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from specstep.core.feed import Feed
from specstep.models.checkpoint import Checkpoint
from specstep.models.loading import EngineOptions, load_checkpoint
from specstep.ranks.communicator import Communicator

open_checkpoint = cache(Checkpoint.open)


def native_engine(model, **options):
    """Loads a folder that no longer changes, or a hub model."""
    return load_checkpoint(open_checkpoint(model), EngineOptions(backend="native", **options))


def random_tokens(count, seed=0, vocab=256):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(vocab, (count,), generator=generator).tolist()


def fresh_logits(engine, tokens, num_logits=None):
    """Runs a sequence in one pass, using and leaving nothing cached."""
    logits = engine.forward([Feed(-1, tokens, len(tokens), num_logits=num_logits or len(tokens))])
    engine.free(-1)
    return logits


def assert_same_logits(engine, actual, expected):
    """Requires the same bits, except of the reference kernels, which do not promise them."""
    tolerance = 1e-4 if engine.kernels == "reference" else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


class ThreadRank(Communicator):
    """A `Communicator` between the threads of `on_thread_ranks`."""

    # Its gathers pass tensors between threads, which only a CPU's stand-in for a graph repeats.
    can_capture = not torch.cuda.is_available()

    def __init__(self, rank, slots, barrier):
        self.rank, self.size = rank, len(slots)
        self._slots, self._barrier = slots, barrier

    def all_gather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values

    def broadcast(self, value):
        return self.all_gather(value)[0]

    def wait_for_device(self, event):
        event.synchronize()

    def gather_columns(self, part, widths):
        parts = self.all_gather(part)
        assert [part.shape[1] for part in parts] == list(widths)
        whole = part.new_empty((len(part), sum(widths)))
        # As in a real gather, the other ranks' tensors are out of the capture guard's sight.
        with _disable_current_modes():
            return torch.cat(parts, dim=1, out=whole)


def on_thread_ranks(size, work):
    """Calls `work(communicator)` on each of `size` ranks, and returns their results."""
    slots, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def run(rank):
        try:
            return work(ThreadRank(rank, slots, barrier))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    for future in futures:
        if future.exception() and not isinstance(future.exception(), threading.BrokenBarrierError):
            raise future.exception()
    return [future.result() for future in futures]
