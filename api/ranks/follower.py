"""The whole life of a rank that `LLM(tensor_parallel_size=N)` has started."""

import os
import pickle
import socket
import threading
import time
import traceback
from typing import NoReturn

from specstep.core.errors import RankError, SpecstepError
from specstep.core.ranks.group import RankGroup
from specstep.core.ranks.socket_link import SocketLink
from specstep.ranks.shipping import describe_unsendable
from specstep.ranks.startup import start_in_group
from specstep.settings import Settings


def main(rank: int, descriptors: dict[int, int], parent: int, timeout: float) -> NoReturn:
    """Loads this rank's share and follows rank 0, which also reports any failure."""
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    connections = {peer: socket.socket(fileno=fd) for peer, fd in descriptors.items()}
    group = RankGroup(SocketLink(rank, connections), timeout)
    try:
        _, _, driver = start_in_group(_receive_settings(group), group)
        driver.follow()
    except BaseException as error:
        if not isinstance(error, SpecstepError | ValueError):
            traceback.print_exc()
        group.close(error)
        os._exit(1)
    os._exit(0)  # There is nothing to save, and rank 0 is waiting.


def _receive_settings(group: RankGroup) -> Settings:
    packed = group.broadcast(b"")
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise RankError(describe_unsendable("an argument of LLM", error)) from error


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
