"""The whole life of a rank that `LLM(tensor_parallel_size=N)` has started."""

import os
import pickle
import socket
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from specstep.core.errors import RankError, SpecstepError
from specstep.ranks.group import RankGroup
from specstep.ranks.shipping import describe_unsendable
from specstep.ranks.socket_link import SocketLink


def main(rank: int, descriptors: dict[int, int], parent: int, timeout: float) -> NoReturn:
    """Runs the program that rank 0 sends. Rank 0 also reports any failure."""
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    connections = {peer: socket.socket(fileno=fd) for peer, fd in descriptors.items()}
    group = RankGroup(SocketLink(rank, connections), timeout)
    try:
        _receive_program(group)(group)
    except BaseException as error:
        if not isinstance(error, SpecstepError | ValueError):
            traceback.print_exc()
        group.close(error)
        os._exit(1)
    os._exit(0)  # There is nothing to save, and rank 0 is waiting.


def _receive_program(group: RankGroup) -> Callable[[RankGroup], None]:
    packed = group.broadcast(b"")
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise RankError(describe_unsendable("an argument of LLM", error)) from error


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
