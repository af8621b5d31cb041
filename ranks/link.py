"""What carries messages between ranks."""

import os
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from specstep.core.validation import bad_value

TIMEOUT_VARIABLE = "SPECSTEP_RANK_TIMEOUT"
DEFAULT_TIMEOUT = 30.0
# No heartbeat can be heard before the ranks have met, and a script may have much to do before then.
START_TIMEOUTS = 10


class Kind(IntEnum):
    """What a message is for. Ranks that send different kinds are out of step."""

    BROADCAST = 1
    ALL_GATHER = 2
    GATHER_COLUMNS = 3
    FAREWELL = 4


class Message(NamedTuple):
    """A message. A farewell is its sender's last, and holds the cause if it has failed."""

    kind: int
    payload: bytearray


class Link(Protocol):
    """Ordered messages between every two ranks. No call waits for another rank.

    Attributes:
        rank: This process's number.
        size: The number of ranks.
    """

    rank: int
    size: int

    def send(self, kind: Kind, payload: Any) -> None:
        """Starts sending a buffer of bytes to all other ranks. Leave it unchanged until sent."""

    def has_sent(self) -> bool:
        """Goes on sending, and says whether all has gone."""

    def receive(self, peer: int) -> Message | None:
        """Returns a rank's next message, if all of it has come."""

    def pause(self, peer: int, seconds: float) -> None:
        """Sleeps for at most so long, and not far beyond the coming of a rank's message."""

    def abandon(self, cause: str) -> None:
        """Ends the ranks by force, because one of them does not answer."""

    def close(self, cause: str) -> None:
        """Says farewell, with an empty `cause` unless this rank has failed."""


def default_timeout() -> float:
    """Returns the seconds for which a rank may be silent."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        seconds = float(text) if text else DEFAULT_TIMEOUT
    except ValueError:
        seconds = 0
    if not 1 <= seconds <= 1e6:
        raise bad_value(TIMEOUT_VARIABLE, text, "a number of seconds from 1 to 1000000")
    return seconds


def describe_silence(rank: int | None, timeout: float) -> str:
    """Words the loss of a rank that does not answer. A wait for the device cannot tell which."""
    who = "the device, or a rank that it waits for," if rank is None else f"rank {rank}"
    return f"{who} has not answered for {timeout:g} s (the limit is {TIMEOUT_VARIABLE})"
