"""Memory for packed weights: on huge pages where the system has them, and freed when dropped."""

import contextlib
import mmap
import threading
import weakref

from specstep.ops.native import ffi

_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 128 << 20


class _Slab:
    """An anonymous mapping. Only the part that has been written takes memory."""

    def __init__(self, nbytes: int) -> None:
        self.mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        self.start = ffi().from_buffer(self.mapping)
        self.used = -int(ffi().cast("uintptr_t", self.start)) % _HUGE_PAGE
        with contextlib.suppress(AttributeError, OSError):
            self.mapping.madvise(mmap.MADV_HUGEPAGE)


class Allocation:
    """Page-aligned memory that lasts as long as this object.

    Attributes:
        start: Points to its first byte.
    """

    def __init__(self, slab: _Slab, nbytes: int) -> None:
        self._slab = slab
        self.start = slab.start + slab.used
        release = weakref.finalize(
            self, slab.mapping.madvise, mmap.MADV_DONTNEED, slab.used, nbytes
        )
        # At exit, a daemon thread may still be reading the weights.
        release.atexit = False
        slab.used += nbytes


class Arena:
    """Lays allocations end to end, so that small matrices share huge pages and waste none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._newest: weakref.ref[_Slab] | None = None

    def allocate(self, nbytes: int) -> Allocation:
        """Takes at least `nbytes`. A slab is unmapped with the last of its allocations."""
        nbytes = max(nbytes + -nbytes % mmap.PAGESIZE, mmap.PAGESIZE)
        with self._lock:
            slab = self._newest() if self._newest else None
            if slab is None or slab.used + nbytes > len(slab.mapping):
                slab = _Slab(max(nbytes, _SLAB_BYTES))
                self._newest = weakref.ref(slab)
            return Allocation(slab, nbytes)
