"""How ranks talk to each other."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor

from specstep.core.validation import bad_value

T = TypeVar("T")


class DeviceEvent(Protocol):
    """A point in a device's work, such as a `torch.cuda.Event` that has been recorded."""

    def query(self) -> bool:
        """Says whether the device has come that far."""

    def synchronize(self) -> None:
        """Waits until it has."""


class Communicator(Protocol):
    """Collective calls, which every rank makes in the same order.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
        can_capture: Whether a CUDA graph may hold `gather_columns`. It is the same on every rank.
    """

    rank: int
    size: int
    can_capture: bool = False

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in order, on every rank."""

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins each rank's `[rows, widths[rank]]` float32 into `[rows, sum(widths)]`."""

    def wait_for_device(self, event: DeviceEvent) -> None:
        """Waits for work that may hold gathers, or raises `RankError`. It is not collective.

        Nothing times a gather in a graph, so any other wait for it outlasts a lost rank for ever.
        """
        event.synchronize()


class SingleRank(Communicator):
    """The `Communicator` of a process that works alone."""

    rank = 0
    size = 1
    can_capture = True

    def broadcast(self, value: T) -> T:
        """Returns `value`."""
        return value

    def all_gather(self, value: T) -> list[T]:
        """Returns `[value]`."""
        return [value]

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Returns `part`."""
        return part


class OwnCopy(SingleRank):
    """Lets each rank hold a whole model, whose cache is still sized with the other ranks."""

    def __init__(self, ranks: Communicator) -> None:
        self._ranks = ranks

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value."""
        return self._ranks.all_gather(value)

    def wait_for_device(self, event: DeviceEvent) -> None:
        """Waits as the ranks do, since a split model's gathers may come first."""
        self._ranks.wait_for_device(event)


class _Completed(Communicator):
    """A user's own communicator, with the defaults for what it need not have."""

    def __init__(self, own: Any) -> None:
        self.rank, self.size, self._own = own.rank, own.size, own
        self.can_capture = getattr(own, "can_capture", False)

    def broadcast(self, value: T) -> T:
        return self._own.broadcast(value)

    def all_gather(self, value: T) -> list[T]:
        return self._own.all_gather(value)

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        return self._own.gather_columns(part, widths)


def as_communicator(value: Any) -> Communicator:
    """Accepts a `Communicator`, `None` for one rank, or a group for `join`."""
    if value is None:
        return SingleRank()
    if _is_torch_group(value) or not hasattr(value, "all_gather"):
        return join(value)
    is_complete = hasattr(value, "can_capture") and hasattr(value, "wait_for_device")
    return value if is_complete else _Completed(value)


def join(group: Any) -> Communicator:
    """Links the ranks of a `torch.distributed` group or an mpi4py communicator, which all call it.

    The group itself is left as it is, and may be used or destroyed meanwhile.
    """
    if _is_torch_group(group):
        from specstep.ranks.torch_world import join_store

        if group.size() == 1:
            return SingleRank()
        return join_store(group.get_group_store(), group.rank(), group.size())
    if not hasattr(group, "Idup"):  # For a rank outside the group, `new_group` returns a number.
        kinds = "a torch.distributed group that this rank is in, or an mpi4py communicator"
        raise bad_value("communicator", group, kinds)
    return SingleRank() if group.Get_size() == 1 else join_mpi(group)


def _is_torch_group(value: Any) -> bool:
    return hasattr(value, "get_group_store")


def join_mpi(comm: Any) -> Any:
    """Returns a `RankGroup` over a copy of an mpi4py communicator."""
    from specstep.ranks.group import RankGroup
    from specstep.ranks.link import default_timeout
    from specstep.ranks.mpi_link import MpiLink

    timeout = default_timeout()
    link = MpiLink(comm, timeout)
    group = RankGroup(link, timeout)
    weakref.finalize(group, link.close, "").atexit = False  # At exit, the link knows the cause.
    return group
