"""Trees of drafts, as tokens and `parents` or as paths from the root."""

import reprlib
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from specstep.core.validation import check_int

MAX_TREE_SIZE = 64

Path: TypeAlias = tuple[int, ...]
"""A draft's ancestors from the root down, and then its own token."""


def check_tree_size(size: int | None, depth: int = 1) -> int | None:
    """Returns a `max_total_draft_tokens`, if it has room for a chain of `depth`."""
    if size is not None and check_int("max_total_draft_tokens", size, 1, MAX_TREE_SIZE) < depth:
        raise ValueError(f"max_total_draft_tokens is {size}, below the draft length of {depth}")
    return size


def count_ordered(parents: Sequence[Any]) -> int:
    """Counts the first drafts whose parent is -1 or an earlier draft."""
    for node, parent in enumerate(parents):
        is_int = type(parent) is int or (isinstance(parent, Integral) and type(parent) is not bool)
        if not (is_int and -1 <= parent < node):
            return node
    return len(parents)


def check_parents(request_id: int, parents: Sequence[int], size: int) -> None:
    """Raises `ValueError` unless `parents` make a tree of `size` drafts."""
    if not len(parents) == count_ordered(parents) == size:
        raise ValueError(
            f"py_draft_parents of request {request_id} must give -1 or an earlier draft for each "
            f"of its {size} drafts, not {reprlib.repr(parents)}"
        )


def paths_of(tokens: Iterable[int], parents: Iterable[int]) -> list[Path]:
    """Returns each draft's path."""
    paths: list[Path] = []
    for token, parent in zip(tokens, parents, strict=True):
        paths.append((*paths[parent], token) if parent >= 0 else (token,))
    return paths


def join_paths(chain: Sequence[int], side: Iterable[Path]) -> tuple[list[int], list[int]]:
    """Returns the tokens and `parents` of a chain and of side drafts, given parents first."""
    tokens, parents = list(chain), list(range(-1, len(chain) - 1))
    places = {tuple(chain[:depth]): depth - 1 for depth in range(len(chain) + 1)}
    for path in side:
        places.setdefault(path, len(tokens))
        tokens.append(path[-1])
        parents.append(places[path[:-1]])
    return tokens, parents
