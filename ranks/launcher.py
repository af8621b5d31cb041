"""Starts the other ranks from a plain process, and ends them."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from itertools import combinations

import psutil

from specstep.core.errors import RankError
from specstep.ranks.group import RankGroup
from specstep.ranks.link import default_timeout, describe_silence
from specstep.ranks.socket_link import SocketLink

FOLLOWER_VARIABLE = "SPECSTEP_FOLLOWER"

_WATCH_SECONDS = 0.25
# A rank that has been told to leave needs no longer, unless it is loading or stuck.
_EXIT_SECONDS = 0.5
# The path comes first, so that specstep is found wherever this process found it.
_BOOTSTRAP = (
    "import pickle, sys; sys.path[:], arguments = pickle.load(sys.stdin.buffer); "
    "from specstep.ranks.follower import main; main(*arguments)"
)


def start_ranks(program: bytes, size: int) -> RankGroup:
    """Starts ranks 1 and up. Each calls `program`, a pickled function, with its group."""
    if FOLLOWER_VARIABLE in os.environ:
        raise RankError("a module that a rank had to import starts ranks of its own when imported")
    timeout = default_timeout()
    ends: list[dict[int, socket.socket]] = [{} for _ in range(size)]
    for a, b in combinations(range(size), 2):
        ends[a][b], ends[b][a] = socket.socketpair()

    followers = _Followers()
    group = RankGroup(SocketLink(0, ends[0], followers.describe_end), timeout)
    group.on_close.append(followers.end)
    try:
        for rank in range(1, size):
            followers.start(rank, ends[rank], timeout)
        threading.Thread(
            target=followers.watch, args=(group,), name="specstep-watchdog", daemon=True
        ).start()
        group.broadcast(program)
    except BaseException as error:
        group.close(error)
        raise
    return group


class _Followers:
    """The processes of ranks 1 and up."""

    def __init__(self) -> None:
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._ending = threading.Event()

    def start(self, rank: int, connections: dict[int, socket.socket], timeout: float) -> None:
        descriptors = {peer: end.fileno() for peer, end in connections.items()}
        process = self._processes[rank] = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=list(descriptors.values()),
            env=os.environ | {FOLLOWER_VARIABLE: str(rank), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            start_new_session=True,  # Ctrl-C is for this process, which then ends the others.
        )
        for end in connections.values():
            end.close()
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:  # The link reports a death.
            pickle.dump((sys.path, (rank, descriptors, os.getpid(), timeout)), process.stdin)

    def watch(self, group: RankGroup) -> None:
        """Notices a rank that is killed or stopped, also while no call is waiting for it."""
        stopped_for = dict.fromkeys(self._processes, 0.0)
        while not (self._ending.wait(_WATCH_SECONDS) or group.failure):
            for rank, process in self._processes.items():
                stopped_for[rank] = (stopped_for[rank] + _WATCH_SECONDS) * _is_stopped(process)
                if stopped_for[rank] > group.timeout:
                    cause = describe_silence(rank, group.timeout)
                elif (process.poll() or 0) < 0 and not self._ending.is_set():
                    cause = self.describe_end(rank)
                else:
                    continue
                group.failure = group.failure or RankError(cause)
                self.end()
                return

    def describe_end(self, rank: int) -> str:
        """Says how a rank ended."""
        try:
            status = self._processes[rank].wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return f"rank {rank} has closed its connection"
        if status < 0:
            return f"rank {rank} was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"rank {rank} exited with status {status}"

    def end(self) -> None:
        """Waits a moment for the processes, and kills those that are left."""
        self._ending.set()
        deadline = time.monotonic() + _EXIT_SECONDS
        try:
            for process in self._processes.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:
            for process in self._processes.values():
                process.kill()
                process.wait()


def _is_stopped(process: subprocess.Popen[bytes]) -> bool:
    try:
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
