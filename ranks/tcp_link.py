"""The link between ranks that no process of ours watches over, and its heartbeats."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Mapping

from specstep.ranks.link import describe_silence
from specstep.ranks.socket_link import SocketLink

_BEAT_SECONDS = 0.25
_ALIVE, _GONE = b".", b"!"


class TcpLink(SocketLink):
    """A `SocketLink` whose watchdog finds a rank that dies or falls silent, also between calls.

    Args:
        rank: This process's number.
        connections: A socket for the messages of each other rank.
        beats: Another for its heartbeats.
    """

    def __init__(
        self,
        rank: int,
        connections: Mapping[int, socket.socket],
        beats: Mapping[int, socket.socket],
    ) -> None:
        super().__init__(rank, connections)
        self._beats, self._closed, self._pid = beats, threading.Event(), os.getpid()
        for end in beats.values():
            end.setblocking(False)

    def watch(self, timeout: float, report_loss: Callable[[str], None]) -> None:
        """Starts the watchdog. It gives `report_loss` the cause, and never ends the process."""
        threading.Thread(
            target=self._watch, args=(timeout, report_loss), name="specstep-watchdog", daemon=True
        ).start()

    def close(self, cause: str) -> None:
        """See `Link.close`."""
        if self._closed.is_set() or os.getpid() != self._pid:  # A forked child is no rank.
            return
        super().close(cause)
        self._send_beat(_GONE)
        self._closed.set()

    def _watch(self, timeout: float, report_loss: Callable[[str], None]) -> None:
        # Counted in beats, so that time for which the whole job was suspended is not silence.
        silence, cause = dict.fromkeys(self._beats, 0.0), None
        while not self._closed.wait(_BEAT_SECONDS):
            self._send_beat(_ALIVE)
            if cause:  # A beat late, since a rank may exit as soon as its last call has ended.
                report_loss(cause)
            cause = cause or self._listen(silence, timeout)
        for end in self._beats.values():
            end.close()

    def _listen(self, silence: dict[int, float], timeout: float) -> str | None:
        """Counts the silence of each rank that is still there, and words the first loss."""
        for peer in list(silence):
            heard, is_open = _read_all(self._beats[peer])
            silence[peer] = 0.0 if heard else silence[peer] + _BEAT_SECONDS
            if _GONE in heard:
                del silence[peer]
            elif not is_open:
                return self._describe_loss(peer)
            elif silence[peer] > timeout:
                return describe_silence(peer, timeout)
        return None

    def _send_beat(self, beat: bytes) -> None:
        for end in self._beats.values():
            with contextlib.suppress(OSError):
                end.send(beat)


def _read_all(end: socket.socket) -> tuple[bytes, bool]:
    """Returns the bytes that have come, and whether more can."""
    heard = b""
    try:
        while more := end.recv(4096):
            heard += more
    except OSError as error:
        return heard, isinstance(error, BlockingIOError)
    return heard, False
