"""The link between ranks that have a socket for each other."""

import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from specstep.ranks.link import Kind, Message

_HEADER = struct.Struct("qq")  # A message's kind and length.
_BUFFER_BYTES = 1 << 22


class _Channel:
    """One end of a socket pair, with the messages that are partly through it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.set_inheritable(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.connection = connection
        self.unsent: deque[memoryview] = deque()
        self._kind: int | None = None  # Known once the header has come.
        self._buffer, self._filled = bytearray(_HEADER.size), 0

    def write(self) -> None:
        unsent = self.unsent
        try:
            while unsent:
                if rest := unsent[0][self.connection.send(unsent[0]) :]:
                    unsent[0] = rest
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # The peer has gone, and reading will tell why.
            unsent.clear()

    def read(self) -> Message | None:
        """Returns the next message if it is whole, or raises `OSError` if the peer has gone."""
        while True:
            if self._filled < len(self._buffer):
                try:
                    count = self.connection.recv_into(memoryview(self._buffer)[self._filled :])
                except BlockingIOError:
                    return None
                if not count:
                    raise ConnectionResetError
                self._filled += count
            elif self._kind is None:
                self._kind, length = _HEADER.unpack(self._buffer)
                self._buffer, self._filled = bytearray(length), 0
            else:
                message = Message(self._kind, self._buffer)
                self._kind, self._buffer, self._filled = None, bytearray(_HEADER.size), 0
                return message


class SocketLink:
    """A `Link` over connected sockets. It needs no MPI.

    Args:
        rank: This process's number.
        connections: A socket for each other rank.
        describe_loss: Words the end of a rank that went without a farewell.
    """

    def __init__(
        self,
        rank: int,
        connections: Mapping[int, socket.socket],
        describe_loss: Callable[[int], str] = "rank {} has died".format,
    ) -> None:
        self.rank, self.size = rank, len(connections) + 1
        self._channels = {peer: _Channel(end) for peer, end in connections.items()}
        self._describe_loss = describe_loss

    def send(self, kind: Kind, payload: Any) -> None:
        """See `Link.send`."""
        frame = memoryview(b"".join((_HEADER.pack(kind, len(payload)), payload)))
        for channel in self._channels.values():
            channel.unsent.append(frame)
            channel.write()

    def has_sent(self) -> bool:
        """See `Link.has_sent`."""
        for channel in self._channels.values():
            channel.write()
        return not any(channel.unsent for channel in self._channels.values())

    def receive(self, peer: int) -> Message | None:
        """See `Link.receive`."""
        try:
            message = self._channels[peer].read()
        except OSError:
            return Message(Kind.FAREWELL, bytearray(self._describe_loss(peer).encode()))
        if message is None:
            self.has_sent()  # The peer may be waiting for the rest of ours.
        return message

    def pause(self, peer: int, seconds: float) -> None:
        """See `Link.pause`."""
        poller = select.poll()
        poller.register(self._channels[peer].connection, select.POLLIN)
        for channel in self._channels.values():
            if channel.unsent:
                poller.register(channel.connection, select.POLLOUT)
        poller.poll(seconds * 1000)

    def abandon(self, cause: str) -> None:
        """Does nothing: whatever started the ranks ends them once this one has failed."""

    def close(self, cause: str) -> None:
        """See `Link.close`."""
        self.send(Kind.FAREWELL, cause.encode())
        for channel in self._channels.values():
            channel.connection.close()
