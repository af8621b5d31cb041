"""Carries activations between GPUs through `torch.distributed`."""

import os
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions
from torch.nn import functional

from specstep.core.errors import RankError
from specstep.ranks.group import RankGroup
from specstep.ranks.meeting import listen

_NCCL_VARIABLES = {
    # By default torch's watchdog aborts the process when a rank is lost. With these it aborts only
    # the communicator, so the device goes on and the ranks' next exchange raises.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    # A script may have set these for its own groups. The first makes the host poll the device,
    # which breaks a capture, and the second would stop at a graph's padding rows.
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_NAN_CHECK": "0",
}
_ABORT_SECONDS = 2.0


class DistributedColumns:
    """A process group of the ranks, apart from any default group that the script has.

    Args:
        group: The ranks, which all make this call. It passes on where to meet.
        backend: `"nccl"` or `"gloo"`.
        device: This rank's.
    """

    def __init__(self, group: RankGroup, backend: str, device: torch.device) -> None:
        is_one_host = len(set(group.all_gather(socket.gethostname()))) == 1
        timeout = timedelta(seconds=group.timeout)
        store = _share_store(group, is_one_host, timeout)
        variables = dict(_NCCL_VARIABLES) if backend == "nccl" else {}
        if is_one_host and (loopback := _loopback_interface()):
            name = f"{backend.upper()}_SOCKET_IFNAME"
            variables[name] = os.environ.get(name, loopback)
        self._backend, self._uses_host = backend, backend == "gloo"
        self._process_group: Any
        self._in_order = AllgatherOptions()
        self._in_order.asyncOp = False  # On the caller's stream, so that a graph stays one chain.
        with _environment(variables):
            if backend == "gloo":
                self._process_group = dist.ProcessGroupGloo(store, group.rank, group.size, timeout)
                return
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout  # As `init_process_group` sets it.
            self._process_group = dist.ProcessGroupNCCL(store, group.rank, group.size, options)
            self(torch.zeros(1, 1, device=device), [1] * group.size)  # NCCL connects on first use.

    def __call__(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """See `Communicator.gather_columns`. NCCL only queues work, which a graph can hold."""
        if self._process_group is None:
            raise RankError("this rank has left its group")
        sent, (rows, width), widest = (
            part.cpu() if self._uses_host else part,
            part.shape,
            max(widths),
        )
        if not rows:
            return part.new_empty((0, sum(widths)))
        if width < widest:  # The parts of an all-gather must have one shape.
            sent = functional.pad(sent, (0, widest - width))
        stacked = sent.new_empty((len(widths) * rows, widest))
        try:
            work = self._process_group._allgather_base(stacked, sent.contiguous(), self._in_order)
            if work is not None:
                work.wait()
        except RuntimeError as error:
            if part.is_cuda and torch.cuda.is_current_stream_capturing():
                raise  # The capture has failed, and no rank.
            cause = str(error).strip().splitlines()[0]
            raise RankError(f"{self._backend} has lost a rank: {cause}") from error
        if rows == 1 and min(widths) == widest:
            return stacked.view(1, -1).to(part.device)
        parts = zip(stacked.split(rows), widths, strict=True)
        return torch.cat([each[:, :width] for each, width in parts], dim=1).to(part.device)

    def close(self) -> None:
        """Drops the connections without waiting for the other ranks."""
        process_group, self._process_group = self._process_group, None
        # NCCL frees a stuck device at once, but returns only when no graph holds its gathers.
        aborting = threading.Thread(target=process_group.abort, name="specstep-abort", daemon=True)
        aborting.start()
        aborting.join(_ABORT_SECONDS)


def _share_store(group: RankGroup, is_one_host: bool, timeout: timedelta) -> Any:
    """Opens a store on a free port of rank 0."""
    store, host, port = None, "", 0
    if group.rank == 0:
        listener, host = listen(is_one_host)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    host, port = group.broadcast((host, port))
    return dist.TCPStore(host, port, timeout=timeout) if store is None else store


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
