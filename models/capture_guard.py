"""Refuses work that a graph would record wrongly, on any device."""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_ATEN = torch.ops.aten
# These read a CPU tensor without any operator.
_HOST_READS = frozenset({"tolist", "numpy", "__array__", "__dlpack__"})
_INDEXING = (_ATEN.index, _ATEN.index_put, _ATEN.index_put_)
_NEW_ADDRESS = "a new address: the step reads a tensor that its replays would not find"


class CaptureError(RuntimeError):
    """A step does something that its replay would not repeat."""


def guarded(run: Callable[[], None]) -> Callable[[], None]:
    """Makes `run` raise `CaptureError` on a host read, a data-dependent shape or a new address.

    A replay reads the very addresses that were recorded. So each tensor that `run` uses must be
    one that it has computed, or one that is still there when it has ended.
    """

    @wraps(run)
    def checked() -> None:
        with _Operators() as operators, _Methods(operators.note_read):
            run()
        if any(storage.expired() for storage in operators.given):
            raise CaptureError(_NEW_ADDRESS)

    return checked


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """An operator's arguments and results nest no deeper than a list."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


@cache
def _traits(func: Any) -> tuple[bool, bool, bool]:
    """Says whether an operator reads on the host, takes indices, and may have a dynamic shape."""
    reads = torch.Tag.data_dependent_output in func.tags
    return reads, func.overloadpacket in _INDEXING, torch.Tag.dynamic_output_shape in func.tags


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.given: set[StorageWeakRef] = set()
        self._made: set[StorageWeakRef] = set()

    def note_read(self, tensor: Tensor) -> None:
        if tensor.numel() and (own := StorageWeakRef(tensor.untyped_storage())) not in self._made:
            self.given.add(own)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (reads, takes_indices, is_dynamic) = kwargs or {}, _traits(func)
        inputs = _tensors((*args, *kwargs.values()))
        if reads:
            raise CaptureError(f"a host read: {func}")
        if takes_indices:
            is_dynamic = any(index.dtype == torch.bool for index in _tensors(args[1]))
        if is_dynamic:
            raise CaptureError(f"a data-dependent shape: {func}")
        for tensor in inputs:
            self.note_read(tensor)
        result = func(*args, **kwargs)
        outputs = _tensors([result])
        if any(x.is_cpu for x in outputs) and not all(x.is_cpu for x in inputs):
            raise CaptureError(f"a host read: {func}")
        self._made |= {StorageWeakRef(x.untyped_storage()) for x in outputs} - self.given
        return result


class _Methods(TorchFunctionMode):
    def __init__(self, note_read: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._note_read = note_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _HOST_READS:
            raise CaptureError(f"a host read: {name}")
        if name == "data_ptr":  # This is how a kernel of our own is given a tensor.
            self._note_read(args[0])
        return func(*args, **(kwargs or {}))
