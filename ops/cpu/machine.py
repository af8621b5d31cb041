"""Measures what this machine can do, to set beside what the kernels achieve."""

import time
from collections.abc import Callable
from functools import partial

import torch

from specstep.ops.cpu.memory import Arena
from specstep.ops.native import ffi, load_library

# Beyond any last-level cache.
_READ_BYTES = 1 << 30
_STREAM_COUNTS = (1, 2, 4, 8)
_ARITHMETIC_ROUNDS = 5_000_000
_REPEATS = 5


def _best_rate(work: Callable[[], int]) -> float:
    """Repeats `work`, which returns how much it did, and gives the most done in a second."""
    rates = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        amount = work()
        rates.append(amount / (time.perf_counter() - start))
    return max(rates)


def measure_read_bandwidth() -> float:
    """Returns the bytes a second that PyTorch's current threads can read from main memory.

    It is the best of several access patterns, with prefetching and huge pages, over 1 GiB.
    """
    library = load_library("model")
    if library is None:
        ones = torch.ones(_READ_BYTES // 4, dtype=torch.float32)
        return _best_rate(lambda: ones.nbytes * ones.sum().numel())
    memory = Arena().allocate(_READ_BYTES)
    # Pages that were never written would all be one page of zeros.
    torch.frombuffer(ffi().buffer(memory.start, _READ_BYTES), dtype=torch.uint8).fill_(1)
    read, threads = partial(library.read_memory, memory.start, _READ_BYTES), torch.get_num_threads()
    return max(_best_rate(partial(read, streams, threads)) for streams in _STREAM_COUNTS)


def measure_flops() -> float:
    """Returns the float32 operations a second of PyTorch's current threads, on this path."""
    library = load_library("model")
    if library is None:
        square = torch.ones(1024, 1024, dtype=torch.float32)
        return _best_rate(lambda: 2 * len(square) * (square @ square).numel())
    return _best_rate(
        partial(library.multiply_and_add, _ARITHMETIC_ROUNDS, torch.get_num_threads())
    )


def native_seconds() -> float:
    """Returns the time that this process has spent in the current path's C++ kernels.

    It counts the model's operations and the sampler's. A gather between ranks, which is mostly
    waiting, counts only as part of a replay.
    """
    libraries = filter(None, map(load_library, ("model", "sampling")))
    return sum(library.native_nanoseconds() for library in libraries) / 1e9
