"""Captures device work as graphs, and trusts one only once its replay has given the same bits."""

import gc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from specstep.core.errors import RankError
from specstep.models.capture_guard import guarded
from specstep.models.files import one_line
from specstep.ranks.communicator import Communicator

Work: TypeAlias = Callable[[], None]
"""Device work that leaves all its results in tensors that were there before."""


class Recorder(Protocol):
    """A device that can repeat work without the host."""

    def record(self, run: Work) -> Work:
        """Returns what repeats `run`. The device does none of it yet."""

    def mark(self) -> Any:
        """Returns an event, like `torch.cuda.Event`, that follows all work so far."""

    def follow(self, mark: Any) -> None:
        """Puts the caller's later work after a mark, which may be another stream's."""


class CudaRecorder:
    """A `Recorder` of CUDA graphs. They share one memory pool, so only one may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool, self._first = torch.cuda.graph_pool_handle(), list[Work]()

    def record(self, run: Work) -> Work:
        """See `Recorder.record`."""
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # Collecting another model's graphs would break the capture.
        try:
            with torch.cuda.stream(self._stream):
                with torch.inference_mode(False):  # It makes tensors that later captures write.
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    run()
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self._first = self._first or [graph.replay]  # A pool ends with its last graph.
        return graph.replay

    def mark(self) -> torch.cuda.Event:
        """See `Recorder.mark`."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def follow(self, mark: torch.cuda.Event) -> None:
        """See `Recorder.follow`."""
        torch.cuda.current_stream(self._device).wait_event(mark)


def lasting_zeros(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a buffer that later calls may write to, in or out of inference mode."""
    with torch.inference_mode(False):
        return torch.zeros(size, dtype=dtype, device=device)


def recorder_for(device: torch.device) -> Recorder | None:
    """Returns a new recorder, if the device has graphs."""
    return CudaRecorder(device) if device.type == "cuda" else None


class Captures:
    """Captures work on its first use. After one failure on any rank, no rank captures more.

    Args:
        recorder: The device's.
        ranks: Those that run the same work together.

    Attributes:
        has_failed: Whether that has happened.
    """

    def __init__(self, recorder: Recorder, ranks: Communicator) -> None:
        self.recorder, self._ranks, self.has_failed = recorder, ranks, False

    def first_run(self, run: Work, written: Sequence[Tensor]) -> Work:
        """Does `run`'s work once, and returns its replay, or else `run`. It waits for the device.

        Args:
            run: Must give the same again once `written` is as it was.
            written: What it changes, but for caches. Every value that it leaves must be defined.
        """
        if self.has_failed:
            run()
            return run
        before = [tensor.clone() for tensor in written]
        run()  # This also compiles and checks the kernels, which a capture cannot.
        expected = [tensor.clone() for tensor in written]
        replays: list[Work] = []

        def compare() -> None:
            _copy(written, before)
            replays[0]()
            self.wait(self.recorder.mark())
            if not all(map(_same_bits, written, expected)):
                raise RuntimeError("its replay differs from the plain launches")

        # A replay has collectives, so no rank may start one unless all of them have it.
        cause = self._first_failure(lambda: replays.append(self.recorder.record(guarded(run))))
        if not (cause := cause or self._first_failure(compare)):
            return replays[0]
        self.has_failed = True
        message = f"specstep cannot use a CUDA graph, so it runs slower: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        _copy(written, before)
        run()  # A bad replay may have written to a cache.
        return run

    def wait(self, mark: Any) -> None:
        """Waits for the device to reach a mark, or raises `RankError` if a rank is lost."""
        self._ranks.wait_for_device(mark)

    def _first_failure(self, attempt: Work) -> str | None:
        cause = None
        try:
            attempt()
        except RankError:
            raise
        except RuntimeError as error:
            cause = one_line(error) or repr(error)
        causes = self._ranks.all_gather(cause) if self._ranks.size > 1 else [cause]
        return next(filter(None, causes), None)


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if first.dtype == torch.float32:  # NaN is a result like any other.
        first, second = first.view(torch.int32), second.view(torch.int32)
    return torch.equal(first, second)
