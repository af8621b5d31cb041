"""Packs a layer again at the same address, whole or in part, whatever the backend's layout.

Replays and graphs hold addresses, so the new layer is packed beside the old and copied over it.
Where only some parts are new, the others cannot be packed again: their numbers may have been
rounded. But a row is packed by itself, into bytes of its own, and packing noise shows which.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specstep.core.errors import SpecstepError
from specstep.ops.backend import Backend, PackedWeight, Quantization

# Noise leaves a byte as it was a few times in a hundred, so a handful of trials finds them all.
_MAX_TRIALS = 64


@dataclass(frozen=True)
class Recipe:
    """How a layer was packed.

    Attributes:
        shapes: Those of its pieces: the matrices, and then their biases if they have any.
        dtype: The matrices'.
    """

    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    gated: bool = False
    quantization: Quantization = None

    def pack(self, backend: Backend, pieces: Sequence[Tensor | None]) -> PackedWeight:
        """Packs the pieces, with zeros for those that are `None`."""
        matrices, biases = [], []
        for piece, shape in zip(pieces, self.shapes, strict=True):
            piece = torch.zeros(shape[-1], dtype=self.dtype) if piece is None else piece
            if len(shape) == 1:
                biases.append(piece.to(backend.device, torch.float32))
            else:
                matrices.append(piece.to(backend.device, self.dtype).expand(shape))
        bias = torch.cat(biases) if biases else None
        return backend.pack(matrices, bias=bias, gated=self.gated, quantization=self.quantization)


class Repacker:
    """Writes new pieces into packed layers. It remembers what it learns of their layouts."""

    def __init__(self) -> None:
        self._owners: dict[object, _Owners] = {}

    def write(
        self,
        backend: Backend,
        weight: PackedWeight,
        recipe: Recipe,
        pieces: Sequence[Tensor | None],
    ) -> None:
        """Gives `weight` the bits that it would have if it had been packed from these pieces.

        Args:
            backend: The one that packed it.
            weight: Changed in place.
            recipe: How it was packed.
            pieces: One for each of the recipe's shapes; `None` keeps what is there.
        """
        fresh = recipe.pack(backend, pieces)
        pairs = list(zip(backend.memory_of(weight), backend.memory_of(fresh), strict=True))
        is_new = tuple(piece is not None for piece in pieces)
        if all(is_new):
            for old, new in pairs:
                old.copy_(new)
            return
        key = (backend.name, recipe, is_new)
        if key not in self._owners:
            self._owners[key] = _Owners(backend, recipe, is_new)
        pairs = [(_bytes(old), _bytes(new)) for old, new in pairs]
        masks = self._owners[key].tell([old != new for old, new in pairs])
        for (old, new), mask in zip(pairs, masks, strict=True):
            torch.where(mask, new, old, out=old)


class _Owners:
    """Finds out which of a layer's bytes belong to its new pieces, and which to those that stay."""

    def __init__(self, backend: Backend, recipe: Recipe, is_new: Sequence[bool]) -> None:
        self._backend, self._recipe, self._is_new = backend, recipe, is_new
        self._blank = self._packed([None] * len(is_new))
        self._new = [torch.zeros_like(each, dtype=torch.bool) for each in self._blank]
        self._kept = [each.clone() for each in self._new]
        self._noise = torch.Generator().manual_seed(0)

    def tell(self, wanted: Sequence[Tensor]) -> list[Tensor]:
        """Returns masks of the new pieces' bytes, which are right at least for the `wanted`."""
        for _ in range(_MAX_TRIALS):
            known = zip(wanted, self._new, self._kept, strict=True)
            if not any((each > (new ^ kept)).any() for each, new, kept in known):
                return self._new
            self._try_noise(self._new, in_new=True)
            self._try_noise(self._kept, in_new=False)
        raise SpecstepError(f"the {self._backend.name} kernels need a layer's tensors together")

    def _try_noise(self, masks: list[Tensor], in_new: bool) -> None:
        pieces = [
            torch.randn(shape[-1], generator=self._noise) if is_new == in_new else None
            for shape, is_new in zip(self._recipe.shapes, self._is_new, strict=True)
        ]
        for mask, noisy, blank in zip(masks, self._packed(pieces), self._blank, strict=True):
            mask |= noisy != blank

    def _packed(self, pieces: Sequence[Tensor | None]) -> list[Tensor]:
        weight = self._recipe.pack(self._backend, pieces)
        return [_bytes(each).clone() for each in self._backend.memory_of(weight)]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
