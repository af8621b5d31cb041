"""What `adapter` and `dtype` do to a model's tensors as they are read."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from specstep.core.errors import ModelLoadError
from specstep.models.adapter import Adapter
from specstep.models.weights import LazyWeights, find_spelling
from specstep.ops.formats import Matrix, Stored

_TIED = ("model.embed_tokens.weight", "lm_head.weight")


@dataclass(frozen=True)
class Changes:
    """An adapter to merge and a type to convert to. Either may be `None`."""

    adapter: Adapter | None = None
    dtype: torch.dtype | None = None

    def __bool__(self) -> bool:
        return self.adapter is not None or self.dtype is not None

    def describe(self) -> dict[str, str]:
        """Words those that are set, so that equal words mean equal weights."""
        words = {"adapter": self.adapter.fingerprint} if self.adapter else {}
        return words | ({"dtype": str(self.dtype).removeprefix("torch.")} if self.dtype else {})

    def adapts(self, name: str) -> bool:
        """Says whether the adapter changes a tensor."""
        return self.adapter is not None and name in self.adapter.targets

    def untied(self, names: Iterable[str]) -> tuple[str, ...]:
        """Given the names of a tied matrix, returns them if the adapter splits it in two."""
        names = tuple(dict.fromkeys(names))
        return names if len(names) == 2 and any(map(self.adapts, names)) else ()

    def apply(self, name: str, tensor: Matrix, *, transposed: bool = False) -> Matrix:
        """Converts a tensor and then merges the adapter, as loading it with peft would."""
        tensor = self._converted(name, tensor)
        if self.adapter and self.adapts(name):
            return self.adapter.merge(name, tensor, transposed=transposed)
        return tensor

    def warn_of_memory(self, name: str, stored_format: str | None) -> None:
        """Says so if merging will widen a model's matrices."""
        if self.adapter and stored_format:
            logging.getLogger("specstep").warning(
                "%r is stored as %s; the matrices that the adapter changes are held unquantised, "
                "in several times the memory",
                name,
                stored_format,
            )

    def _converted(self, name: str, tensor: Matrix) -> Matrix:
        if self.dtype in (None, tensor.dtype):
            return tensor
        assert self.dtype is not None
        if isinstance(tensor, Stored):
            return replace(tensor, dtype=self.dtype)
        if not tensor.is_floating_point():
            return tensor
        converted = tensor.to(self.dtype)
        if self.dtype == torch.float16 and (converted.isinf() & tensor.isfinite()).any():
            raise ModelLoadError(f'{name} has values too large for dtype="float16"')
        return converted


class ChangedWeights(LazyWeights):
    """A checkpoint's tensors with the changes, for the native decoder and for heads.

    Args:
        weights: The tensors without them.
        changes: Those to make.
        is_tied: The output layer is the embedding. An adapter may change either alone.
    """

    def __init__(self, weights: Mapping[str, Matrix], changes: Changes, is_tied: bool) -> None:
        self._weights, self._changes = weights, changes
        self._stored_as = {name: name for name in weights}
        vocabulary = [found for name in _TIED if (found := find_spelling(name, weights))]
        if is_tied and len(vocabulary) == 1 and any(map(changes.adapts, _TIED)):
            absent = next(name for name in _TIED if not find_spelling(name, weights))
            self._stored_as[absent] = vocabulary[0]
        super().__init__(self._stored_as)
        targets = changes.adapter.targets if changes.adapter else set()
        self._target_of = {found: name for name in targets if (found := find_spelling(name, self))}

    def check_adapter(self) -> None:
        """Raises `ModelLoadError` if the adapter changes a tensor that is not among these."""
        if self._changes.adapter:
            self._changes.adapter.check_targets(self._target_of.values())

    def __getitem__(self, name: str) -> Matrix:
        tensor = self._weights[self._stored_as[name]]
        return self._changes.apply(self._target_of.get(name, name), tensor)
