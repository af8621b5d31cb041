"""How ranks talk to each other."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")


class Communicator(Protocol):
    """Collective calls, which every rank makes in the same order.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
    """

    rank: int
    size: int

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value on every rank."""

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in order, on every rank."""

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Joins each rank's `[rows, widths[rank]]` float32 into `[rows, sum(widths)]`."""


class SingleRank:
    """The `Communicator` of a process that works alone."""

    rank = 0
    size = 1

    def broadcast(self, value: T) -> T:
        """Returns `value`."""
        return value

    def all_gather(self, value: T) -> list[T]:
        """Returns `[value]`."""
        return [value]

    def gather_columns(self, part: Tensor, widths: Sequence[int]) -> Tensor:
        """Returns `part`."""
        return part
