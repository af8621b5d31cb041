"""The link between the ranks of an MPI communicator, and its watchdog."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from typing import Any, NoReturn

from mpi4py import MPI

from specstep.core.errors import RankError
from specstep.ranks.launch import let_output_out
from specstep.ranks.link import Kind, Message, describe_silence

_BEAT_SECONDS = 0.25
# While leaving, a rank listens more often, so that it does not hold up the exit.
_LEAVING_SECONDS = 0.02
_ALIVE, _GONE = 1, 2
# No message can wake a rank, so an idle one may answer this much later.
_LONGEST_SLEEP = 0.01
# Time for the other ranks to report a failure themselves, before they are ended.
_GRACE_SECONDS = 2.0

_links: set["MpiLink"] = set()


class MpiLink:
    """A `Link` over private copies of an mpi4py communicator. Making one is a collective call.

    A watchdog thread tells the other ranks that this process is alive, also while the script does
    other things, and aborts the job if one of them falls silent for `timeout` seconds.
    """

    def __init__(self, comm: Any, timeout: float) -> None:
        if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
            raise RankError("MPI must be initialised with THREAD_MULTIPLE, as mpi4py's default is")
        _end_links_before_mpi()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._data, self._beats = _duplicate(comm), _duplicate(comm)
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._sending: list[Any] = []
        self._receiving: dict[int, tuple[Any, Message]] = {}
        self._heard_farewell: set[int] = set()
        self._status = MPI.Status()
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._watchdog = threading.Thread(
            target=self._watch, args=(timeout,), name="specstep-watchdog", daemon=True
        )
        _links.add(self)
        self._watchdog.start()

    def send(self, kind: Kind, payload: Any) -> None:
        """See `Link.send`."""
        if self._closed.is_set():
            raise RankError(f"rank {self.rank} is exiting")
        self._sending += [self._data.Isend(payload, peer, kind) for peer in self._peers]

    def has_sent(self) -> bool:
        """See `Link.has_sent`."""
        if MPI.Request.Testall(self._sending):
            self._sending.clear()
        return not self._sending

    def receive(self, peer: int) -> Message | None:
        """See `Link.receive`."""
        if peer not in self._receiving:
            if not self._data.Iprobe(peer, MPI.ANY_TAG, self._status):
                return None
            message = Message(self._status.Get_tag(), bytearray(self._status.Get_count()))
            self._receiving[peer] = (self._data.Irecv(message.payload, peer, message.kind), message)
        if not self._receiving[peer][0].Test():
            return None
        message = self._receiving.pop(peer)[1]
        if message.kind == Kind.FAREWELL:
            self._heard_farewell.add(peer)
        return message

    def pause(self, peer: int, seconds: float) -> None:
        """See `Link.pause`."""
        time.sleep(min(seconds, _LONGEST_SLEEP))

    def abandon(self, cause: str) -> NoReturn:
        """Aborts the job, since MPI cannot end in order without every rank."""
        _abort(cause)

    def close(self, cause: str) -> None:
        """See `Link.close`. The watchdog stays until the others have left too."""
        if not self._closed.is_set():
            self.send(Kind.FAREWELL, cause.encode())
            self._closed.set()

    def _watch(self, timeout: float) -> None:
        # Counted in beats, so that time for which the whole job was suspended is not silence.
        silence = dict.fromkeys(self._peers, 0.0)
        while not self._closed.wait(_BEAT_SECONDS):
            for peer in silence:
                self._beats.Isend(b"", peer, _ALIVE).Free()
            self._listen(silence, _BEAT_SECONDS, timeout)

        # MPI may end only once every message has been received.
        self._sending += [self._beats.Isend(b"", peer, _GONE) for peer in self._peers]
        while silence or not self._drain():
            time.sleep(_LEAVING_SECONDS)
            self._listen(silence, _LEAVING_SECONDS, timeout)
        self._data.Free()
        self._beats.Free()
        _links.discard(self)

    def _listen(self, silence: dict[int, float], seconds: float, timeout: float) -> None:
        """Adds `seconds` to the silence of each rank that is still there, unless it has beaten."""
        status = MPI.Status()
        for peer in list(silence):
            silence[peer] += seconds
            # A probe that finds nothing may have fetched a message for the next one.
            while peer in silence and any(self._beats.Iprobe(peer) for _ in range(2)):
                self._beats.Recv(bytearray(), peer, MPI.ANY_TAG, status)
                silence[peer] = 0.0
                if status.Get_tag() == _GONE:
                    del silence[peer]
            if silence.get(peer, 0) > timeout:
                _abort(describe_silence(peer, timeout))

    def _drain(self) -> bool:
        for peer in self._peers:
            while peer not in self._heard_farewell and self.receive(peer):
                pass
        return self.has_sent() and len(self._heard_farewell) == len(self._peers)


def abort_after_error(error: BaseException) -> NoReturn:
    """Ends the job because of an uncaught exception, which Python has printed already."""
    _end_links(f"rank {MPI.COMM_WORLD.Get_rank()} failed: {error!r}", _GRACE_SECONDS)
    _abort(None)


def _duplicate(comm: Any) -> Any:
    """Copies a communicator, without spinning while the other ranks are on their way."""
    copy, request = comm.Idup()
    while not request.Test():
        time.sleep(0.001)
    return copy


def _abort(cause: str | None) -> NoReturn:
    if cause:
        with contextlib.suppress(OSError, ValueError):
            print(f"specstep: {cause}; ending the job", file=sys.stderr)
    let_output_out()
    MPI.COMM_WORLD.Abort(1)
    os._exit(1)


def _end_links(cause: str = "", patience: float | None = None) -> None:
    links = [link for link in list(_links) if link._pid == os.getpid()]
    for link in links:
        link.close(cause)
    for link in links:
        link._watchdog.join(patience)


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if error is not None and not MPI.Is_finalized() and MPI.COMM_WORLD.Get_size() > 1:
        abort_after_error(error)
    _end_links()


@functools.cache
def _end_links_before_mpi() -> None:
    atexit.register(_at_exit)
    # A script's own `MPI.Finalize()` first deletes the attributes of `COMM_SELF`.
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: _end_links())
    MPI.COMM_SELF.Set_attr(key, True)
