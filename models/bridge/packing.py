"""Puts a model's matrices in a backend's layout, without changing the code that uses them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from specstep.models.bridge.stored import value_of
from specstep.models.options import EngineOptions
from specstep.models.weight_table import Piece, WeightTable
from specstep.ops.backend import Backend, PackedWeight
from specstep.ops.formats import Matrix, Stored, dense

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


@dataclass(eq=False)
class PackedMatrix:
    """Stands in for a layer's weight.

    Products and look-ups go to the backend. For any other use the matrix is unpacked, once.

    Attributes:
        shape: `[outputs, inputs]`, or the reverse if `transposed`.
        source: The tensor that it was packed from.
    """

    backend: Backend
    packed: PackedWeight
    shape: torch.Size
    transposed: bool
    source: Piece | None = None

    dtype = torch.float32

    @property
    def device(self) -> torch.device:
        """Where the matrix lives."""
        return self.backend.device

    @cached_property
    def dense(self) -> Tensor:
        """The matrix as a float32 tensor."""
        rows = self.look_up(torch.arange(self.shape[self.transposed], device=self.device))
        return rows.T if self.transposed else rows

    def project(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Maps `[..., inputs]` to `[..., outputs]`."""
        out = self.backend.linear(x.reshape(-1, x.shape[-1]).float().contiguous(), self.packed)
        return (out if bias is None else out.add_(bias)).view(*x.shape[:-1], out.shape[-1])

    def look_up(self, ids: Tensor) -> Tensor:
        """Returns `[..., inputs]`, the rows for `[...]` ids."""
        rows = self.backend.embed(self.packed, ids.flatten().long().contiguous())
        return rows.view(*ids.shape, rows.shape[-1])

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        match args:
            case (x, PackedMatrix(transposed=False) as weight, *rest):
                if function is functional.linear:
                    return weight.project(x, *rest, **(kwargs or {}))
                if function is functional.embedding:
                    return weight.look_up(x)
            case (x, PackedMatrix() as weight) if function in _MATMULS:
                return weight.project(x)
            case (bias, x, PackedMatrix(transposed=True) as weight):
                if function is torch.addmm and not kwargs:
                    return weight.project(x, bias)
        named = {name: _unpacked(value) for name, value in (kwargs or {}).items()}
        return function(*map(_unpacked, args), **named)

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name) or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.dense, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dense[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dense @ other


def pack_model(
    model: nn.Module, backend: Backend, options: EngineOptions, table: WeightTable
) -> int:
    """Packs linear layers, experts and a tied embedding, and makes all else float32 on the device.

    The modules are changed, but not the tensors that they held. `table` notes where each of
    those goes, by its name in the model's `state_dict`.

    Returns:
        The bytes that the weights now take.
    """
    modules = list(model.modules())
    # Embeddings come last, to find the output layer that they are tied to.
    modules.sort(key=lambda module: isinstance(module, nn.Embedding))
    ids = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    names = {key: name for name, key in reversed(ids.items())}
    table.aliases |= {name: names[key] for name, key in ids.items() if names[key] != name}
    # A head's module has no output layer.
    output_layer = getattr(model, "get_output_embeddings", lambda: None)()
    packer = _Packer(backend, options, table, names, output_layer)
    for done, module in enumerate(modules, 1):
        packer.convert(module)
        if options.progress:
            options.progress(done, len(modules))
    return packer.nbytes


class _Packer:
    def __init__(
        self,
        backend: Backend,
        options: EngineOptions,
        table: WeightTable,
        names: Mapping[int, str],
        output_layer: nn.Module | None,
    ) -> None:
        self._table, self._names = table, names
        layers = (re.search(r"layers\.(\d+)\.", name) for name in names.values())
        self._depth = max((int(layer[1]) + 1 for layer in layers if layer), default=0)
        self.nbytes = 0
        self._backend = backend
        self._options, self._output_layer = options, output_layer
        # By the id of a parameter. All were alive together, so no two have the same.
        self._packed: dict[int, PackedMatrix] = {}

    def convert(self, module: nn.Module) -> None:
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            replacement = self._replacement(module, name, parameter)
            delattr(module, name)
            setattr(module, name, replacement)
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, self._moved(buffer))

    def _replacement(self, module: nn.Module, name: str, parameter: Tensor) -> Any:
        if name == "weight" and id(parameter) in self._packed:
            return self._packed[id(parameter)]
        if name == "weight" and isinstance(module, nn.Linear | Conv1D):
            transposed, gives_logits = isinstance(module, Conv1D), module is self._output_layer
            pieces = self._piece(parameter, transposed=transposed)
            matrix = self._pack(value_of(parameter), transposed, pieces, gives_logits=gives_logits)
            self._packed[id(parameter)] = matrix
            return matrix
        # transformers stacks a mixture's experts, and marks their module with this attribute.
        if parameter.dim() == 3 and hasattr(module, "is_transposed"):
            experts, transposed = [], bool(module.is_transposed)
            for index, expert in enumerate(parameter.detach()):
                pieces = self._piece(parameter, rows=index, transposed=transposed)
                experts.append(self._pack(expert, transposed, pieces, *map(_one_by_one, pieces)))
            return experts
        moved = self._moved(parameter)
        self.nbytes += moved.nbytes
        return nn.Parameter(moved, requires_grad=False)

    def _pack(
        self, weight: Matrix, transposed: bool, *spellings: list[Piece], gives_logits: bool = False
    ) -> PackedMatrix:
        """Packs a matrix, which an update may give as any of these lists of pieces."""
        part, name = weight, spellings[0][0].name if spellings[0] else ""
        if transposed or not isinstance(weight, Stored):
            matrix = dense(weight)
            matrix = matrix.float() if matrix.dtype == torch.float64 else matrix
            part = matrix.T.contiguous() if transposed else matrix
        rounding = self._options.quantization_of(name, self._depth, gives_logits)
        packed = self._backend.pack([part], quantization=rounding)
        self.nbytes += packed.nbytes
        result = PackedMatrix(self._backend, packed, weight.shape, transposed, *spellings[0])
        for pieces in filter(None, spellings):
            self._table.add_packed(pieces, self._backend, packed, part.dtype, False, rounding)
        self._table.derived.append(partial(vars(result).pop, "dense", None))
        return result

    def _moved(self, tensor: Tensor) -> Tensor:
        """Copies a tensor, so that the file that it may be mapped from can leave memory."""
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        moved = dense(value_of(tensor)).to(self._backend.device, dtype, copy=True)
        for piece in self._piece(tensor):
            self._table.add_tensor(piece, moved)
        return moved

    def _piece(self, tensor: Tensor, **part: Any) -> list[Piece]:
        """Describes a part of a tensor, unless the model does not save that tensor."""
        name = self._names.get(id(tensor))
        dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        return [Piece(name, tuple(tensor.shape), dtype, **part)] if name else []


def _one_by_one(stacked: Piece) -> list[Piece]:
    """Names an expert's matrices as most checkpoints store them."""
    experts, _, kind = stacked.name.rpartition(".")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(kind, ())
    if stacked.transposed or not parts:
        return []
    shape = (stacked.shape[1] // len(parts), stacked.shape[2])
    return [
        Piece(f"{experts}.{stacked.rows}.{part}.weight", shape, stacked.dtype) for part in parts
    ]


def _unpacked(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_unpacked, value))
    return value.dense if isinstance(value, PackedMatrix) else value
