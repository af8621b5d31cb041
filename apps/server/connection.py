"""A client's connection, which it cannot hold for ever."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """Drops a client that does not finish a request's headers, or does not read its answer.

    uvicorn times neither, and closing a connection waits until its client has read everything.

    Args:
        client_timeout: The seconds that a client has for either.
        **options: uvicorn's own.
    """

    def __init__(self, *, client_timeout: float, **options: Any) -> None:
        super().__init__(**options)
        self._client_timeout = client_timeout
        self._deadlines: dict[str, asyncio.TimerHandle] = {}

    def connection_made(self, transport: Any) -> None:
        """Starts the wait for the first request."""
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So writing pauses whenever a byte is left unsent.
        self._start_waiting("headers")

    def data_received(self, data: bytes) -> None:
        """Waits on, unless the data has begun a request or belongs to one."""
        super().data_received(data)
        if self.cycle is None or self.cycle.response_complete:
            self._start_waiting("headers")
        else:
            self._stop_waiting("headers")

    def pause_writing(self) -> None:
        """Starts the wait for the client to read."""
        super().pause_writing()
        self._start_waiting("reading")

    def resume_writing(self) -> None:
        """Ends that wait."""
        super().resume_writing()
        self._stop_waiting("reading")

    def connection_lost(self, exc: Exception | None) -> None:
        """Ends every wait."""
        super().connection_lost(exc)
        for what in list(self._deadlines):
            self._stop_waiting(what)

    def _start_waiting(self, what: str) -> None:
        if what not in self._deadlines:
            self._deadlines[what] = self.loop.call_later(self._client_timeout, self.transport.abort)

    def _stop_waiting(self, what: str) -> None:
        if deadline := self._deadlines.pop(what, None):
            deadline.cancel()
