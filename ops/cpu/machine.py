"""Measures what this machine can do, to set beside what the kernels achieve."""

import ctypes
import time
from collections.abc import Callable
from functools import partial
from struct import pack

import torch

from specstep.ops.cpu.memory import Arena
from specstep.ops.native import load_library

# Beyond any last-level cache.
_READ_BYTES = 1 << 30
_STREAM_COUNTS = (1, 2, 4, 8)
_ARITHMETIC_ROUNDS = 5_000_000
_REPEATS = 5


def _kernel(name: str) -> Callable[..., int] | None:
    library = load_library("model")
    if library is None:
        return None
    function = getattr(library, name)
    function.restype = ctypes.c_int64
    return function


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
    read = _kernel("read_memory")
    if read is None:
        ones = torch.ones(_READ_BYTES // 4, dtype=torch.float32)
        return _best_rate(lambda: ones.nbytes * ones.sum().numel())
    memory = Arena().allocate(_READ_BYTES)
    # Pages that were never written would all be one page of zeros.
    ctypes.memset(memory.address, 1, _READ_BYTES)
    threads = torch.get_num_threads()
    calls = [pack("P3q", memory.address, _READ_BYTES, count, threads) for count in _STREAM_COUNTS]
    return max(_best_rate(partial(read, call)) for call in calls)


def measure_flops() -> float:
    """Returns the float32 operations a second of PyTorch's current threads, on this path."""
    compute = _kernel("multiply_and_add")
    if compute is None:
        square = torch.ones(1024, 1024, dtype=torch.float32)
        return _best_rate(lambda: 2 * len(square) * (square @ square).numel())
    return _best_rate(partial(compute, pack("2q", _ARITHMETIC_ROUNDS, torch.get_num_threads())))


def native_seconds() -> float:
    """Returns the time that this process has spent inside the current path's model kernels."""
    total = _kernel("native_nanoseconds")
    return total() / 1e9 if total else 0.0
