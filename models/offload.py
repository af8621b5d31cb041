"""Gives a device's memory back while a model sleeps. Its tensors stay the same objects."""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """What has been taken off a device. If bringing it back fails, that can be tried again.

    On a CPU nothing moves: a cache's pages go back to the system, and return when they are used.

    Attributes:
        moves: Whether addresses change.
    """

    def __init__(self, device: torch.device) -> None:
        self.moves = has_own_memory(device)
        self._weights: list[tuple[UntypedStorage, UntypedStorage]] = []
        self._caches: list[tuple[UntypedStorage, int]] = []

    def drop_caches(self, tensors: Iterable[Tensor]) -> None:
        """Frees tensors whose content will not be read again."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if not self.moves:
                _release_pages(storage.data_ptr(), storage.nbytes())
            elif storage.nbytes():
                self._caches.append((storage, storage.nbytes()))
                storage.resize_(0)

    def move_weights(self, tensors: Iterable[Tensor]) -> None:
        """Copies tensors to the host, and frees them on the device."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if self.moves and storage.nbytes():  # One that tensors share is empty the second time.
                copy = UntypedStorage(storage.nbytes(), device="cpu")
                copy.copy_(storage)
                self._weights.append((storage, copy))
                storage.resize_(0)

    def restore_weights(self) -> None:
        """Brings the weights back, to new addresses."""
        while self._weights:
            storage, copy = self._weights[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._weights.pop()

    def restore_caches(self) -> None:
        """Gives the caches memory again, which holds anything."""
        while self._caches:
            storage, nbytes = self._caches[-1]
            storage.resize_(nbytes)
            self._caches.pop()


def has_own_memory(device: torch.device) -> bool:
    """Says whether a device's memory is another than the host's."""
    return device.type != "cpu"


def _release_pages(address: int, nbytes: int) -> None:
    """Gives back the whole pages within a range, which keeps its addresses for the replays."""
    first = address + -address % mmap.PAGESIZE
    length = (address + nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    if length > 0 and madvise(ctypes.c_void_p(first), ctypes.c_size_t(length), mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "the system does not take the KV cache's memory back")
