"""Where each of a model's tensors went when it was loaded, so that a new one can follow it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from specstep.ops.backend import Backend, PackedWeight, Quantization
from specstep.ops.repacking import Recipe, Repacker

Write: TypeAlias = Callable[[Sequence[Tensor | None], Repacker], object]


class Piece(NamedTuple):
    """The part of a named tensor that went into one place.

    Attributes:
        shape: The whole tensor's.
        dtype: The type in which it was read.
        rows: An index into its first dimension.
        transposed: Whether that part was then transposed.
        is_targets: Whether it is a head's copy of one of the target's tensors.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Any = ...
    transposed: bool = False
    is_targets: bool = False

    def take(self, tensor: Tensor) -> Tensor:
        """Cuts the piece out of a whole tensor."""
        return tensor[self.rows].T.contiguous() if self.transposed else tensor[self.rows]


@dataclass(eq=False)
class Place:
    """A packed layer or a plain tensor.

    Attributes:
        pieces: What it was made of.
        write: Is given each of them anew, or `None` for one that stays.
        memory: Returns the tensors that hold it.
    """

    pieces: Sequence[Piece]
    write: Write
    memory: Callable[[], Sequence[Tensor]]


@dataclass
class WeightTable:
    """One model's tensors by name, and the places of this rank's share of them.

    Attributes:
        expected: A piece of each tensor, for its shape and type.
        aliases: The other names of tensors that are tied.
        untied: The embedding and the output layer, if only an adapter made them two matrices.
        places: Those of its own tensors.
        copies: A head's places that follow the target's tensors.
        derived: Each renews or drops what was worked out from the weights, or from the target's.
        constants: Tensors that the model's structure depends on, and that must not change.
        prefix: What a name may have before it, or lack.
        passes_over: Whether loading would pass over a name that has no place.
        respell: Turns tensors in any of the layouts that loading reads into the expected ones.
    """

    expected: dict[str, Piece] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    untied: tuple[str, ...] = ()
    places: list[Place] = field(default_factory=list)
    copies: list[Place] = field(default_factory=list)
    derived: list[Callable[[], object]] = field(default_factory=list)
    constants: dict[str, Tensor] = field(default_factory=dict)
    prefix: str = "model."
    passes_over: Callable[[str], bool] = frozenset().__contains__
    respell: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]] = dict

    def expect(self, pieces: Iterable[Piece]) -> None:
        """Notes tensors, of which this rank may hold nothing."""
        self.expected.update((piece.name, piece) for piece in pieces if not piece.is_targets)

    def add(self, place: Place) -> None:
        """Notes a place and its tensors."""
        self.expect(place.pieces)
        (self.copies if place.pieces[0].is_targets else self.places).append(place)

    def add_packed(
        self,
        pieces: Sequence[Piece],
        backend: Backend,
        weight: PackedWeight,
        dtype: torch.dtype,
        gated: bool = False,
        quantization: Quantization = None,
    ) -> None:
        """Notes a layer that was packed from matrices of `dtype`, and then any biases."""
        pieces = tuple(pieces)

        def write(given: Sequence[Tensor | None], repacker: Repacker) -> None:
            shapes = tuple(map(_shape_of, pieces))
            repacker.write(backend, weight, Recipe(shapes, dtype, gated, quantization), given)

        self.add(Place(pieces, write, partial(backend.memory_of, weight)))

    def add_tensor(self, piece: Piece, tensor: Tensor) -> None:
        """Notes a plain copy, on any device and of any type."""
        self.add(
            Place([piece], lambda given, _: tensor.copy_(cast(Tensor, given[0])), lambda: [tensor])
        )

    def rename(self, new_name: Callable[[str], str]) -> None:
        """Changes the names of the model's own tensors so far. Two may be given the same."""
        self.expected = {}
        for place in self.places:
            place.pieces = [piece._replace(name=new_name(piece.name)) for piece in place.pieces]
            self.expect(place.pieces)

    def find(self, name: str) -> str | None:
        """Returns the expected name of which this is a spelling, if it is one."""
        spellings = (name, name.removeprefix(self.prefix), self.prefix + name)
        names = (self.aliases.get(spelling, spelling) for spelling in spellings)
        return next((each for each in names if each in self.expected), None)

    def memory(self) -> list[Tensor]:
        """Lists the tensors that hold the weights."""
        return [tensor for place in (*self.places, *self.copies) for tensor in place.memory()]


def write_all(places: Sequence[Place], names: Sequence[str], read: Callable[[str], Tensor]) -> None:
    """Writes the named tensors into their places, each of which is written once.

    `read` is called once for each name, in order. A tensor is held only until the others of its
    places have come.
    """
    wanted, repacker = set(names), Repacker()
    places_of: defaultdict[str, list[tuple[Place, int]]] = defaultdict(list)
    missing: Counter[Place] = Counter()
    for place in places:
        for index, piece in enumerate(place.pieces):
            if piece.name in wanted:
                places_of[piece.name].append((place, index))
                missing[place] += 1
    gathered: dict[Place, list[Tensor | None]] = {}
    for name in names:
        tensor = read(name)
        for place, index in places_of[name]:
            given = gathered.setdefault(place, [None] * len(place.pieces))
            given[index] = place.pieces[index].take(tensor)
            missing[place] -= 1
            if not missing[place]:
                place.write(gathered.pop(place), repacker)


def _shape_of(piece: Piece) -> tuple[int, ...]:
    rows = torch.empty(piece.shape[0])[piece.rows].shape
    return (*rows, *piece.shape[1:])[:: -1 if piece.transposed else 1]
