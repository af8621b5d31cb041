"""Refuses ranks that were started differently."""

from collections.abc import Mapping
from typing import Any

from specstep.core.errors import RankError
from specstep.ranks.communicator import Communicator


def require_same(ranks: Communicator, facts: Mapping[str, Any]) -> None:
    """Raises `RankError`, on every rank, for the first fact in which one differs from rank 0."""
    first, *others = ranks.all_gather(facts)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other.get(name) != value:
                raise RankError(
                    f"the ranks differ in {name}: "
                    f"rank 0 has {value!r} and rank {rank} has {other.get(name)!r}"
                )
