"""Gathers and checks the tensors of a weight update, before any of them is written."""

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from specstep.core.errors import RequestError
from specstep.core.validation import bad_value
from specstep.models.weight_table import Piece, WeightTable
from specstep.models.weights import FLOAT_DTYPES

_WANTED = "a mapping from names to tensors, or an iterable of (name, tensor)"


def gather_tensors(weights: Any) -> dict[str, Tensor]:
    """Reads all of a mapping or an iterable. Whatever that raises is passed on.

    An iterator may hand every tensor over in the same buffer, so its tensors are copied to the
    host, unless they are a model's parameters.
    """
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if not isinstance(pairs, Iterable) or isinstance(pairs, str | Tensor):
        raise bad_value("weights", weights, _WANTED)
    tensors: dict[str, Tensor] = {}
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise bad_value("each of weights", pair, "(name, tensor)")
        name, tensor = pair
        _check_plain(name, tensor)
        if name in tensors:
            raise RequestError(f"{name!r} is given twice")
        lasts = isinstance(weights, Collection) or isinstance(tensor, nn.Parameter)
        tensors[name] = tensor.detach() if lasts else tensor.detach().to("cpu", copy=True)
    if not (tensors or isinstance(weights, Collection)):
        raise RequestError("weights gave no tensors; an iterator can be read only once")
    return tensors


def match_tensors(
    tensors: Mapping[str, Tensor], tables: Sequence[WeightTable], role: str
) -> dict[str, Tensor]:
    """Returns the tensors under the names that the tables expect.

    Raises:
        RequestError: A name, a shape or a type is wrong, or one of two untied matrices is missing.
    """
    matched: dict[str, Tensor] = {}
    given_as: dict[str, str] = {}
    for name, tensor in tables[0].respell(tensors).items():
        piece = next((t.expected[own] for t in tables if (own := t.find(name))), None)
        if piece is None:
            _check_placeless(name, tensor, tables, role)
            continue
        _check_fit(name, tensor, piece)
        if not _are_equal(matched.setdefault(piece.name, tensor), tensor):
            raise RequestError(
                f"{given_as[piece.name]!r} and {name!r} differ, but are one tensor in the {role}"
            )
        given_as[piece.name] = name
    untied = tables[0].untied
    if len(absent := set(untied) - matched.keys()) == 1:
        raise RequestError(
            f"the adapter has untied {untied[0]!r} and {untied[1]!r}, so an update needs both or "
            f"neither; {absent.pop()!r} is missing"
        )
    return matched


def _check_plain(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise bad_value(repr(name), tensor, "a tensor")
    if type(tensor.detach()) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
        raise RequestError(
            f"{name!r} must be a whole, dense tensor that holds its values, not a "
            f"{type(tensor).__name__} of {tensor.layout} on {tensor.device}"
        )


def _check_placeless(name: str, tensor: Tensor, tables: Sequence[WeightTable], role: str) -> None:
    constant = tables[0].constants.get(name)
    if constant is not None and not _are_equal(constant, tensor):
        raise RequestError(f"the {role}'s {name!r} cannot change; load it again")
    if not any(table.passes_over(name) for table in tables):
        names = [own for table in tables for own in (*table.expected, *table.aliases)]
        [nearest] = difflib.get_close_matches(name[:200], names, n=1, cutoff=0)
        raise RequestError(f"the {role} has no tensor {name[:200]!r}; the nearest is {nearest!r}")


def _check_fit(name: str, tensor: Tensor, piece: Piece) -> None:
    if tensor.shape != piece.shape:
        raise RequestError(
            f"{name!r} must have the shape {list(piece.shape)}, not {list(tensor.shape)}"
        )
    allowed = (*FLOAT_DTYPES, torch.float64) if piece.dtype.is_floating_point else (piece.dtype,)
    if tensor.dtype not in allowed:
        raise RequestError(f"{name!r} must be {' or '.join(map(str, allowed))}, not {tensor.dtype}")


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.device == second.device and first.dtype == second.dtype and first.is_set_to(second):
        return True
    return torch.equal(first, second.to(first.device, first.dtype))
