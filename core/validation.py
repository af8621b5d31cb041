"""Checks on arguments, which raise a `ValueError` that names the argument and its value."""

import math
import numbers
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

from specstep.core.errors import RequestError


def bad_value(name: str, value: Any, wanted: str) -> ValueError:
    """Builds the error for a value that is not what is `wanted`."""
    return ValueError(f"{name} must be {wanted}, not {reprlib.repr(value)}")


def _span(low: float, high: float) -> str:
    if high == math.inf:
        return "" if low == -math.inf else f" of at least {low}"
    return f" from {low} to {high}"


def check_int(name: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    """Returns `value` as an `int` if it is a whole number from `low` to `high`."""
    is_int = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_int and low <= value <= high):
        raise bad_value(name, value, f"an integer{_span(low, high)}")
    return int(value)


def check_float(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Returns `value` as a `float` if it is from `low` to `high` and finite in float32."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and low <= value <= high and abs(value) < 3e38):
        raise bad_value(name, value, f"a finite number{_span(low, high)}")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Checks that `value` is one of `choices`."""
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise bad_value(name, value, "one of " + ", ".join(map(repr, choices)))


def check_text(name: str, value: Any) -> str:
    """Returns `value` if it is a string that can be encoded, so has no lone surrogate."""
    try:
        value.encode()
    except (AttributeError, UnicodeError):
        raise bad_value(name, value, "valid Unicode text") from None
    return value


def check_strings(name: str, value: Any) -> tuple[str, ...]:
    """Returns one non-empty string, or several, as a tuple."""
    strings = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    if not all(isinstance(string, str) and check_text(name, string) for string in strings):
        raise bad_value(name, value, "a non-empty string or a list of them")
    return strings


def check_token_ids(name: str, value: Any) -> tuple[int, ...]:
    """Returns a list, array or tensor of token ids as a tuple."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise bad_value(name, value, "a list of token ids")
    label = f"each token id in {name}"
    return tuple(i if type(i) is int and i >= 0 else check_int(label, i) for i in value)


def check_vocabulary(name: str, token_ids: Collection[int] | None, vocab_size: int) -> None:
    """Raises `RequestError` if a token id is beyond the vocabulary."""
    if token_ids and (last := max(token_ids)) >= vocab_size:
        raise RequestError(
            f"token id {reprlib.repr(last)} in {name} is out of range: "
            f"the vocabulary has ids 0 to {vocab_size - 1}"
        )
