"""Carries activations between the CPU ranks of one host through memory that they share."""

import contextlib
import mmap
import os
import secrets
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from specstep.ops.backend import Layers, RaggedBatch
from specstep.ops.cpu import CpuBackend
from specstep.ops.cpu.replay import RecordedCall
from specstep.ops.native import CData, Library, ffi, load_library, pointer
from specstep.ranks.group import RankGroup

_FOLDER = "/dev/shm"


class _Plan(NamedTuple):
    """What is worked out once for each way of sharing columns."""

    native: CData
    total_width: int
    max_rows: int
    owned: CData


class SharedColumns:
    """`Communicator.gather_columns` in one native call, which a pass makes four times a layer."""

    def __init__(self, group: RankGroup, library: Library, memory: mmap.mmap) -> None:
        self._group, self._outboxes = group, ffi().from_buffer(memory)
        self._slot_floats: int = library.slot_floats()
        self._gather = library.gather
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._recorder: CpuBackend | None = None
        self._recorded_max_rows = 0

    @classmethod
    def open(cls, group: RankGroup) -> Self | None:
        """Returns `None`, on every rank, unless all of them can map the same memory."""
        library = load_library("gather")
        if not all(group.all_gather(library is not None and os.path.isdir(_FOLDER))):
            return None
        assert library is not None
        size = group.size * library.outbox_bytes()
        path = f"{_FOLDER}/specstep-{secrets.token_hex(16)}"
        try:
            memory = _map(path, size, creates=True) if group.rank == 0 else None
            shared_path = group.broadcast(path)
            memory = _map(shared_path, size, creates=False) if group.rank else memory
            is_everywhere = all(group.all_gather(memory is not None))
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
        return cls(group, library, memory) if is_everywhere and memory is not None else None

    def __call__(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins each rank's `[rows, widths[rank]]` float32 into `[rows, sum(widths)]`."""
        widths = tuple(widths)
        plan, total_width, max_rows, _ = self._plans.get(widths) or self._plan(widths)
        rows, width = part.shape
        if rows > max_rows:
            return self._group.gather_over_link(part, widths)
        assert part.is_cpu and part.dtype is torch.float32 and width == widths[self._group.rank]
        part, whole = part.contiguous(), part.new_empty((rows, total_width))
        if self._gather(plan, True, pointer(part), rows, pointer(whole)):
            self._finish(plan, pointer(whole), rows)
        if self._recorder:
            fields, finish = {"plan": plan, "gather": self._gather}, partial(self._finish, plan)
            self._recorder.note(RecordedCall("kGather", fields, finish, part, None, whole))
            self._recorded_max_rows = min(self._recorded_max_rows, max_rows)
        return whole

    def record(self, backend: CpuBackend, layers: Layers, inputs: int) -> Layers:
        """Like `CpuBackend.record`, for layers that gather through this object. It is collective.

        A replay gathers exactly as the separate calls do, so the ranks need not all use one.
        """
        self._recorder, self._recorded_max_rows = backend, self._slot_floats
        try:
            with torch.inference_mode(False):  # Which would hide what a slice was taken from.
                replay = backend.record(layers, inputs)
        except ValueError:  # This rank has no share of some matrix.
            return layers
        finally:
            self._recorder = None
        max_rows = self._recorded_max_rows // replay.most_repeats

        def run(x: Tensor, batch: RaggedBatch, wanted: Tensor) -> Tensor:
            fits = max(x.shape[0], wanted.shape[0]) <= max_rows
            return (replay if fits else layers)(x, batch, wanted)

        return run

    def _finish(self, plan: CData, whole: CData, rows: int) -> None:
        """Waits for the ranks that are late, with an ear for one that has failed instead."""

        def look() -> int:
            return self._gather(plan, False, ffi().NULL, rows, whole)

        def has_come() -> bool:
            return look() != status

        while (status := look()) > 0:
            self._group.wait_off_link(status - 1, has_come)
        if status < 0:
            self._group.refuse_batch_of(-1 - status)

    def _plan(self, widths: tuple[int, ...]) -> _Plan:
        assert len(widths) == self._group.size
        shares = ffi().new("int64_t[]", widths)
        plan = ffi().new("GatherPlan *", {"outboxes": self._outboxes, "widths": shares})
        plan.rank, plan.size = self._group.rank, self._group.size
        plan.spin_microseconds = int(self._group.spin_seconds * 1e6)
        self._plans[widths] = _Plan(plan, sum(widths), self._slot_floats // max(*widths, 1), shares)
        return self._plans[widths]


def _map(path: str, size: int, *, creates: bool) -> mmap.mmap | None:
    """Maps a file, or returns `None` on another host or where there is no room."""
    try:
        descriptor = os.open(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if creates else 0), 0o600)
        try:
            if creates:
                os.posix_fallocate(descriptor, 0, size)  # A page that is missing later is a crash.
            return mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
