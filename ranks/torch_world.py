"""Joins the ranks that `torchrun` started, or those of a script's `torch.distributed` group.

The ranks only meet through the group's store, and then talk over connections of their own. So no
call of ours is ever among the script's collectives, and no failure of ours breaks its group.
"""

import functools
import sys
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from specstep.core.errors import RankError
from specstep.ranks.group import RankGroup, describe_failure
from specstep.ranks.link import START_TIMEOUTS, default_timeout
from specstep.ranks.meeting import meet
from specstep.ranks.tcp_link import TcpLink


def join_torchrun() -> RankGroup:
    """Makes a group of all of `torchrun`'s ranks, which ends when dropped. All make this call."""
    try:
        store, rank, size = _torchrun_store()
    except (ValueError, RuntimeError) as error:
        raise RankError(f"torchrun's store cannot be reached: {_first_line(error)}") from error
    return join_store(store, rank, size)


def join_store(store: Any, rank: int, size: int) -> RankGroup:
    """The same for the ranks that share a `torch.distributed.Store`."""
    timeout = default_timeout()
    try:
        link = TcpLink(rank, *meet(store, rank, size, START_TIMEOUTS * timeout))
    except (dist.DistError, OSError) as error:
        raise RankError(f"the ranks could not meet: {_first_line(error)}") from error
    group = RankGroup(link, timeout)
    link.watch(timeout, functools.partial(_note_loss, weakref.ref(group)))
    weakref.finalize(group, _leave, link, getattr(sys, "last_value", None))
    group.all_gather(None)  # Nobody begins another meeting before all have left this one.
    return group


@functools.cache  # Rank 0 may be its host, and the others could find it closing.
def _torchrun_store() -> tuple[Any, int, int]:
    patience = timedelta(seconds=START_TIMEOUTS * default_timeout())
    return next(dist.rendezvous("env://", timeout=patience))


def _note_loss(reference: "weakref.ref[RankGroup]", cause: str) -> None:
    if group := reference():
        group.failure = group.failure or RankError(cause)


def _leave(link: TcpLink, earlier_error: BaseException | None) -> None:
    """Says farewell for a group that was dropped, with any uncaught error that ends the script."""
    error = getattr(sys, "last_value", None)
    link.close(
        "" if error is None or error is earlier_error else describe_failure(link.rank, error)
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
