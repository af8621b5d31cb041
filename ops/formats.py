"""The forms in which a matrix is stored quantised, and the numbers that each stands for.

`Backend.pack` takes them beside plain tensors. They are small values around tensors, which may be
views of a mapped file.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

# The weights in a block of each GGUF type that has kernels, and the block's bytes.
GGUF_BLOCKS = {
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
}
INT4_GROUP = 32
# A group's largest weight is tried at the lowest level plus each of these. Below it, it is clipped.
_REACHES = (0.0, 1.0, 0.5, -0.5)
# So many weights, with their temporaries, stay in a CPU's cache.
_CPU_WEIGHTS_AT_ONCE = 2**16
_GPU_WEIGHTS_AT_ONCE = 2**24


@dataclass(frozen=True, eq=False, kw_only=True)
class Stored(ABC):
    """A quantised `[outputs, inputs]` matrix. Its 2-D tensors all have a row for each output.

    Attributes:
        dtype: The float type of the model that it is from, for a device that multiplies in one.
    """

    dtype: torch.dtype = torch.bfloat16

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """`[outputs, inputs]`."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Returns the matrix as `[outputs, inputs]` float32, on the device of its tensors."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that are tensors."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def nbytes(self) -> int:
        """The memory that its tensors take."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Takes some outputs. A slice copies nothing."""
        taken: dict[str, Any] = {n: t[rows] for n, t in self.tensors.items() if t.dim() == 2}
        return replace(self, **taken)

    def to(self, device: torch.device | str) -> Self:
        """Moves its tensors."""
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        return replace(self, **moved)


Matrix: TypeAlias = Tensor | Stored


@dataclass(frozen=True, eq=False)
class GgufBlocks(Stored):
    """GGUF's blocks, byte for byte as a file holds them.

    Attributes:
        kind: One of `GGUF_BLOCKS`.
        blocks: `[outputs, blocks in a row * bytes in a block]` uint8.
    """

    kind: str
    blocks: Tensor

    @property
    def shape(self) -> torch.Size:
        """See `Stored.shape`."""
        weights, size = GGUF_BLOCKS[self.kind]
        return torch.Size((len(self.blocks), self.blocks.shape[1] // size * weights))

    def dequantize(self) -> Tensor:
        """See `Stored.dequantize`. The `gguf` package defines the numbers."""
        import gguf

        if not len(self):
            return self.blocks.new_empty(self.shape, dtype=torch.float32)
        values = gguf.dequantize(self.blocks.cpu().numpy(), gguf.GGMLQuantizationType[self.kind])
        return torch.from_numpy(values).to(self.blocks.device)


@dataclass(frozen=True, eq=False)
class GroupedInts(Stored):
    """Unsigned integers in groups along a row. A weight is `(level - zero) * scale`.

    Attributes:
        bits: Of a level.
        inputs: The matrix's width.
        group_size: The adjacent levels that share a scale. A row's last group may be short.
        levels: `[outputs, ceil(inputs * bits / 8)]` uint8. With 4 bits, byte `i` has level `2 i`
            in its low half and level `2 i + 1` in its high half.
        scales: `[outputs, groups]` float16, bfloat16 or float32. They may be negative.
        zeros: `[outputs, groups]` uint8, each below `2 ** bits`; `None` for `2 ** (bits - 1)`.
        order: `[inputs]` int32, a permutation: level `j` multiplies input `order[j]`. `None` if
            that is input `j`.
    """

    bits: Literal[4, 8]
    inputs: int
    group_size: int
    levels: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    order: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        """See `Stored.shape`."""
        return torch.Size((len(self.levels), self.inputs))

    def dequantize(self) -> Tensor:
        """See `Stored.dequantize`."""
        levels = unpack_nibbles(self.levels) if self.bits == 4 else self.levels
        values = levels[:, : self.inputs].float()
        values -= 2 ** (self.bits - 1) if self.zeros is None else self._spread(self.zeros)
        values *= self._spread(self.scales)
        return values if self.order is None else values[:, self.order.argsort()]

    def _spread(self, by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(self.group_size, dim=1)[:, : self.inputs]


@dataclass(frozen=True, eq=False)
class Float8(Stored):
    """8-bit floats in groups along a row. A weight is `value * scale`.

    A scale that a file gives for a whole tensor, or for a block of rows, is repeated for each row.

    Attributes:
        group_size: The adjacent values that share a scale: a block's width, or all the inputs. A
            row's last group may be short.
        values: `[outputs, inputs]` float8_e4m3fn.
        scales: `[outputs, groups]` float32.
    """

    group_size: int
    values: Tensor
    scales: Tensor

    @property
    def shape(self) -> torch.Size:
        """See `Stored.shape`."""
        return self.values.shape

    def dequantize(self) -> Tensor:
        """See `Stored.dequantize`."""
        scales = self.scales.repeat_interleave(self.group_size, dim=1)[:, : self.shape[1]]
        return self.values.float() * scales


def pack_nibbles(levels: Tensor) -> Tensor:
    """Packs `[rows, count]` uint8 below 16 into `[rows, ceil(count / 2)]`, low half first."""
    levels = functional.pad(levels, (0, 1)) if levels.shape[1] % 2 else levels
    return levels[:, 0::2] | levels[:, 1::2] << 4


def unpack_nibbles(packed: Tensor) -> Tensor:
    """Undoes `pack_nibbles`: `[rows, bytes]` uint8 gives `[rows, 2 * bytes]`."""
    return torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1)


def dense(matrix: Matrix) -> Tensor:
    """Returns a tensor as it is, and a stored matrix as float32."""
    return matrix.dequantize() if isinstance(matrix, Stored) else matrix


def round_to_int4(matrix: Tensor) -> GroupedInts:
    """Gives `round_to_ints` of 4 bits, which has the form of GGUF's Q4_0."""
    return round_to_ints(matrix, 4)


def round_to_ints(matrix: Tensor, bits: Literal[4, 5]) -> GroupedInts:
    """Rounds `[outputs, inputs]` on its device. A row's result depends on that row alone.

    The result has a float16 scale for each 32 weights, and no zeros. Each group is rounded in a few
    ways, and keeps the levels and scale with the least squared error. 5 bits are held in 8.
    """
    held: Literal[4, 8] = 4 if bits == 4 else 8
    outputs, inputs = matrix.shape
    groups = -(-inputs // INT4_GROUP)
    levels = matrix.new_empty((outputs, -(-inputs * held // 8)), dtype=torch.uint8)
    scales = matrix.new_empty((outputs, groups), dtype=torch.float16)
    at_once = _CPU_WEIGHTS_AT_ONCE if matrix.is_cpu else _GPU_WEIGHTS_AT_ONCE
    step = max(at_once // inputs, 1)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        padded = functional.pad(matrix[rows].detach().float(), (0, -inputs % INT4_GROUP))
        chosen, scale = _round_groups(padded.reshape(-1, INT4_GROUP), -(2 ** (bits - 1)))
        chosen = chosen.add_(2 ** (held - 1)).to(torch.uint8).view(len(padded), -1)[:, :inputs]
        levels[rows] = pack_nibbles(chosen) if held == 4 else chosen
        scales[rows] = scale.view(-1, groups)
    return GroupedInts(held, inputs, INT4_GROUP, levels, scales, dtype=matrix.dtype)


def _round_groups(groups: Tensor, lowest: int) -> tuple[Tensor, Tensor]:
    """Gives `[groups, size]` signed levels, as floats, and `[groups, 1]` float16 scales."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    largest = torch.where(high > -low, high, low)
    unit = groups / largest.masked_fill(largest == 0, 1)
    best, best_gain = torch.zeros_like(largest), torch.zeros_like(largest)
    for reach in _REACHES:
        levels = (unit * (lowest + reach)).round_().clamp_(lowest, -1 - lowest)
        overlap = (levels * groups).sum(1, keepdim=True)
        scale = overlap / levels.square_().sum(1, keepdim=True).clamp_min_(1)
        gain = scale * overlap  # By how much the squared error is below the squared weights.
        best, best_gain = torch.where(gain > best_gain, scale, best), gain.maximum(best_gain)
    scales = (best + 0 * largest).half()  # A NaN or an infinity must not pass for zeros.
    levels = groups / scales.float().masked_fill_(scales == 0, torch.inf)
    return levels.round_().clamp_(lowest, -1 - lowest), scales
