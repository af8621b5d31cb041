"""Arguments that a call does not have: TensorRT-LLM's are accepted or refused, slips are named."""

import difflib
import functools
import inspect
import logging
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

C = TypeVar("C", bound=type)

logger = logging.getLogger("specstep")


@dataclass(frozen=True)
class OtherArguments:
    """What TensorRT-LLM's class of the same name takes beside ours. `None` always asks for nothing.

    Attributes:
        tuning: Names that only arrange its runtime. They are accepted, and logged.
        refused: For names that would change the output, the values with which they do not, and
            the advice for any other. A value may be a function of all the arguments.
        level: The log's level.
    """

    tuning: Collection[str] = ()
    refused: Mapping[str, tuple[tuple[Any, ...], str]] = field(default_factory=dict)
    level: int = logging.WARNING

    def check(self, owner: str, given: Mapping[str, Any], own: Collection[str] = ()) -> None:
        """Goes through the arguments that are not among the `own`.

        Raises:
            TypeError: One is unknown.
            ValueError: One asks for what specstep does not do.
        """
        others = {name: value for name, value in given.items() if name not in own}
        for name, value in others.items():
            if name in self.refused:
                harmless, advice = self.refused[name]
                values = [each(given) if callable(each) else each for each in harmless]
                if value is not None and not any(_is_same(value, each) for each in values):
                    raise ValueError(f"{name}={reprlib.repr(value)} is not supported: {advice}")
            elif name not in self.tuning:
                raise unknown_argument(owner, name, own)
        if names := [name for name in others if name in self.tuning and others[name] is not None]:
            message = "%s: no effect in specstep, and none on the output: %s"
            logger.log(self.level, message, owner, ", ".join(names))

    def check_attributes(self, config: object) -> None:
        """Does the same for an object, which may be of TensorRT-LLM's own class."""
        names = (*self.tuning, *self.refused)
        self.check(type(config).__name__, {name: getattr(config, name, None) for name in names})

    def __call__(self, cls: C) -> C:
        """Lets a dataclass be given these arguments too. It does not store them."""
        init = cls.__init__  # type: ignore[misc]
        own = frozenset(inspect.signature(cls).parameters)

        @functools.wraps(init)
        def checking_init(instance: Any, /, *values: Any, **given: Any) -> None:
            if not own.issuperset(given):
                self.check(cls.__name__, given, own)
                given = {name: value for name, value in given.items() if name in own}
            init(instance, *values, **given)

        cls.__init__ = checking_init  # type: ignore[misc]
        return cls


def unknown_argument(owner: str, name: str, own: Collection[str]) -> TypeError:
    """Builds the error for an argument that is none of the `own`."""
    nearest = difflib.get_close_matches(name, own, n=1, cutoff=0)
    advice = f"; the nearest is {nearest[0]!r}" if nearest else ""
    return TypeError(f"{owner} has no argument {name!r}{advice}")


def _is_same(value: Any, harmless: Any) -> bool:
    return (value == harmless) is True  # A tensor's comparison is not a bool.
