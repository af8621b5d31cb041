"""Hashes a request so that equal ones hash alike in every process."""

import dataclasses
import hashlib
import json
import re
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from specstep.executor.job import Submission

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_UNORDERED = ("stop", "bad_words", "stop_token_ids", "allowed_token_ids")
_INCIDENTAL = ("__module__", "__slotnames__")  # Pickling adds the second.
# A processor may hold a whole model, and only so much of it is read.
_MAX_DEPTH = 16
_MAX_OBJECTS = 50_000
_MAX_ELEMENTS = 1 << 20


class Identity(NamedTuple):
    """What ranks compare to tell that they were given the same request.

    Attributes:
        options: Covers the prompt, the salt and every option, but not which processor it has.
        processor: Covers the code of its `logits_processor` and the values that this holds.
    """

    options: bytes
    processor: bytes


def identify(submissions: Iterable[Submission]) -> list[Identity]:
    """Hashes each submission. A processor that several share is read once."""
    known: dict[int, bytes] = {}
    identities = []
    for submission in submissions:
        processor = submission.params.logits_processor
        if id(processor) not in known:
            known[id(processor)] = _Reader().read(processor, _MAX_DEPTH)
        identities.append(Identity(_hash_options(submission), known[id(processor)]))
    return identities


def _hash_options(submission: Submission) -> bytes:
    params = submission.params
    options = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    options["logits_processor"] = params.logits_processor is not None
    # These may have been made from sets, whose order differs from process to process.
    options |= {name: sorted(options[name] or ()) for name in _UNORDERED}
    options["logit_bias"] = sorted((params.logit_bias or {}).items())
    if guide := params.guided_decoding:
        schema = json.dumps(guide.json, default=dict)  # Its order is the output's.
        choice = sorted(guide.choice or ())
        options["guided_decoding"] = vars(guide) | {"json": schema, "choice": choice}
    return _hash(repr((submission.token_ids, submission.cache_salt, options)).encode())


class _Reader:
    """Hashes an object by its content, never by an address or by the order of a set."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, bytes]] = {}  # Holding an object keeps its id unique.

    def read(self, value: Any, depth: int) -> bytes:
        if type(value) in _PLAIN:
            return _hash(repr(value).encode())
        if id(value) not in self._seen:
            digest = _hash(type(value).__qualname__.encode())
            if not depth or len(self._seen) >= _MAX_OBJECTS:
                return digest
            self._seen[id(value)] = (value, digest)
            digests = [self.read(part, depth - 1) for part in _parts(value)]
            if isinstance(value, Set | Mapping):
                digests.sort()
            self._seen[id(value)] = (value, _hash(b"".join((digest, *digests))))
        return self._seen[id(value)][1]


def _parts(value: Any) -> Iterable[Any]:
    try:
        match value:
            case type() if "<locals>" in value.__qualname__:  # Its name does not say which it is.
                members = {k: v for k, v in vars(value).items() if k not in _INCIDENTAL}
                return (value.__bases__, members)
            case types.ModuleType() | type():
                return (value.__name__,)
            case types.FunctionType():
                defaults = (value.__defaults__, value.__kwdefaults__)
                return (value.__code__, *defaults, value.__closure__, vars(value))
            case types.CodeType():
                return (value.co_qualname, value.co_code, value.co_consts, value.co_names)
            case types.CellType():
                return (value.cell_contents,)
            case types.MethodType():
                return (value.__func__, value.__self__)
            case Tensor():
                flat = value.detach().reshape(-1)[:_MAX_ELEMENTS]
                return (*value.shape, flat.cpu().double().numpy().tobytes())
            case np.ndarray() if not value.dtype.hasobject:
                return (*value.shape, value.reshape(-1)[:_MAX_ELEMENTS].tobytes())
            case re.Pattern():
                return (value.pattern, value.flags)
            case Mapping():
                return list(value.items())
            case list() | tuple() | Set():
                return list(value)
        _, *arguments_and_state = value.__reduce_ex__(4)
        return arguments_and_state
    except Exception:  # It is opaque, like a lock, or its own code has raised.
        return (getattr(value, "__dict__", None),)


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
