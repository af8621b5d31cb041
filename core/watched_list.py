"""A list that reports being edited in place."""

from collections.abc import Callable, Iterable
from typing import Any


def _reporting(name: str) -> Any:
    def edit(self: "WatchedList", *arguments: Any) -> Any:
        if on_edit := vars(self).pop("_on_edit", None):
            on_edit(self)
        return getattr(list, name)(self, *arguments)

    return edit


class WatchedList(list[int]):
    """Calls `on_edit` with itself, before its first change. A copy of it is a plain list."""

    def __init__(self, items: Iterable[int], on_edit: Callable[[list[int]], None]) -> None:
        super().__init__(items)
        self._on_edit = on_edit

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    append, extend, insert = map(_reporting, ("append", "extend", "insert"))
    clear, pop, remove = map(_reporting, ("clear", "pop", "remove"))
    __setitem__, __delitem__ = map(_reporting, ("__setitem__", "__delitem__"))
