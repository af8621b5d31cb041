"""The declaration of an option, from which its check and its form in each front end follow."""

import dataclasses
from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from specstep.core import validation

FrontEnd = Literal["flags", "server", "files"]

_CHECKS: dict[Any, Callable[..., Any]] = {
    int: validation.check_int,
    float: validation.check_float,
    str: validation.check_text,
    Sequence[int]: validation.check_token_ids,
    Sequence[str]: validation.check_strings,
}


@dataclasses.dataclass(frozen=True)
class Option:
    """One field of a dataclass of options.

    Attributes:
        help: One line, for `help`, `--help` and the OpenAPI description.
        default: What `None` stands for.
        low: A number's least value.
        high: Its greatest.
        check: Given the name and a value, returns what to store. A plain `kind` needs none: a
            number, a bool, a string, a `Literal`, or a sequence of token ids or of strings.
        offered_in: The front ends that take it.
        kind: The field's type, or the first of a union. `declared_options` fills it in.
    """

    help: str
    default: Any = None
    low: float | None = None
    high: float | None = None
    check: Callable[[str, Any], Any] | None = None
    offered_in: tuple[FrontEnd, ...] = get_args(FrontEnd)
    kind: Any = None

    def checked(self, name: str, value: Any) -> Any:
        """Returns the value to store, or raises `ValueError`."""
        if value is None:  # Always "not set", so that options can be passed on as they came.
            return self.default
        if check := self.check or _CHECKS.get(self.kind):
            bounds = {"low": self.low, "high": self.high}
            return check(name, value, **{k: v for k, v in bounds.items() if v is not None})
        validation.check_choice(name, value, get_args(self.kind) or (False, True))
        return value


def option(help: str, default: Any = None, **declared: Any) -> Any:
    """Declares a dataclass's field. The arguments are `Option`'s."""
    metadata = {"option": Option(help, default, **declared)}
    return dataclasses.field(default=default, metadata=metadata)


def declared_options(cls: Any) -> dict[str, Option]:
    """Returns a dataclass's options by name."""
    options = {}
    for field in dataclasses.fields(cls):
        is_union = get_origin(field.type) in (Union, UnionType)
        kind = get_args(field.type)[0] if is_union else field.type
        options[field.name] = dataclasses.replace(field.metadata["option"], kind=kind)
    return options
