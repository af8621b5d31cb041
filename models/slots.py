"""What a device knows of the running requests, so that a step need not ask the host.

Each request has a *slot*: one row of every array. Nothing here reads a tensor on the host, and all
shapes are fixed by the arguments. A list of tokens is padded with -1.
"""

from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.models.batching import to_device
from specstep.models.capture import lasting_zeros
from specstep.models.graphs import Bucket
from specstep.ops.backend import Branches, RaggedBatch

RECENT = MAX_DRAFT_LEN + 16
"""A slot keeps this many of its last tokens: one step's, and those that a draft is behind."""

State: TypeAlias = Mapping[str, Tensor]
"""The rows of the slots that a step covers, by their array's name."""


class Order(NamedTuple):
    """What the host asks of a slot in one step: numbers there, and `[slots]` int64 in the step.

    Attributes:
        end: The length at which the request stops; 0 if it sits this step out.
        depth: The most drafts in a row.
        num_side: The most side drafts.
        copies_at: If the drafts are copied, the length at which the copy was found; else 0.
        is_reading: Whether the draft model catches up with its tokens.
        num_read: The draft model has cached at least this many of them.
    """

    end: Any = 0
    depth: Any = 0
    num_side: Any = 0
    copies_at: Any = 0
    is_reading: Any = 0
    num_read: Any = 0

    @classmethod
    def of(cls, state: State) -> "Order":
        """Returns the slots' orders."""
        return cls(*state["order"].unbind(1))


class Slots:
    """Arrays by slot, at fixed addresses.

    These are always there, all int64:

    - `length`: the request's tokens, and `cached`: those of them that the target has run;
    - `recent`: `[RECENT]`, its last tokens, padded on the left;
    - `order`: this step's `Order`.

    Attributes:
        capacity: The rows of each array.
    """

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.device, self.capacity = device, capacity
        self._arrays: dict[str, Tensor] = {}
        self.array("length"), self.array("cached"), self.array("recent", RECENT)
        self.array("order", len(Order._fields))

    def array(self, name: str, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Returns a `[capacity, *shape]` array, which starts as zeros."""
        if name not in self._arrays:
            self._arrays[name] = lasting_zeros((self.capacity, *shape), dtype, self.device)
        return self._arrays[name]

    def first(self, count: int) -> State:
        """Returns views of the first slots."""
        return {name: values[:count] for name, values in self._arrays.items()}

    def write(self, name: str, slot: int, values: Sequence[int]) -> None:
        """Sets a slot's row of an int64 array, without waiting."""
        [moved] = to_device([array("q", values)], self.device)
        self._arrays[name][slot : slot + 1].view(-1).copy_(moved)

    def write_rows(self, name: str, rows: Sequence[Sequence[int]], padding: int = 0) -> None:
        """Sets the start of the first slots' rows of an integer array, without waiting."""
        target, width = self._arrays[name], max(map(len, rows))
        values = array("i" if target.dtype == torch.int32 else "q")
        for row in rows:
            values.extend(row)
            values.extend([padding] * (width - len(row)))
        if width:
            [moved] = to_device([values], self.device)
            target[: len(rows), :width] = moved.view(len(rows), width)

    def move(self, source: int, slot: int) -> None:
        """Copies one slot over another."""
        for values in self._arrays.values():
            values[slot] = values[source]

    def clear(self, slot: int) -> None:
        """Sets a slot's rows to zeros."""
        for values in self._arrays.values():
            values[slot].zero_()

    def double(self) -> None:
        """Doubles the capacity, which moves every array, or changes nothing if memory is short."""
        larger = Slots(self.device, 2 * self.capacity)
        for name, values in self._arrays.items():
            larger.array(name, *values.shape[1:], dtype=values.dtype)[: len(values)] = values
        self.capacity, self._arrays = larger.capacity, larger._arrays


def count_tokens(padded: Tensor) -> Tensor:
    """Counts the tokens along the last dimension."""
    return (padded >= 0).sum(-1)


def steps(count: int, like: Tensor) -> Tensor:
    """Returns `[count]` int64 from 0 up, on another tensor's device. It must not be changed."""
    return _steps(count, like.device)


@cache  # Each is one launch fewer in a graph, which must find it at the same address.
def _steps(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device)


class SideDrafts(NamedTuple):
    """The side drafts of every slot, parents first and unused ones last.

    Attributes:
        paths: `[slots, nodes, depth]`, each one's tokens from the root to itself.
        depths: `[slots, nodes]`, the length of that path; 0 if unused.
        forks: `[slots, nodes]`, how much of it the chain shares.
        lines: `[slots, nodes, depth]`, from its fork on, which side draft each of its tokens is.
    """

    paths: Tensor
    depths: Tensor
    forks: Tensor
    lines: Tensor

    @classmethod
    def of(cls, chain: Tensor, paths: Tensor) -> "SideDrafts":
        """Works out how `paths` hang on a `[slots, depth]` chain."""
        depths = count_tokens(paths)
        forks = ((paths == chain[:, None]) & (paths >= 0)).cumprod(-1).sum(-1)
        is_prefix = (paths[:, :, None] == paths[:, None]).cumprod(-1)
        ends_here = depths[:, None, :, None] == 1 + steps(paths.shape[2], paths)
        return cls(paths, depths, forks, (is_prefix * ends_here).argmax(2))


class Rows(NamedTuple):
    """A pass over the slots. Rows after the last slot's are padding.

    Attributes:
        token_ids: `[rows]`, never negative.
        batch: Their positions and pages.
        starts: `[slots]`, each one's first row.
        slots: `[rows]`, the slot of each.
        depths: `[rows]`, the drafts up to and with each; 0 or less for the request's own tokens.
        is_real: `[rows]` bool, false for padding.
        nodes: `[rows]`, which side draft each is, or less than 0; `None` without side drafts.
    """

    token_ids: Tensor
    batch: RaggedBatch
    starts: Tensor
    slots: Tensor
    depths: Tensor
    is_real: Tensor
    nodes: Tensor | None

    def pick(self, rows: Tensor) -> Tensor:
        """Keeps row numbers inside the pass, for slots that have no rows."""
        return rows.clamp(0, len(self.token_ids) - 1).flatten()


def lay_out(
    state: State,
    pages: str,
    bucket: Bucket,
    first: Tensor,
    counts: Tensor,
    chain: Tensor | None = None,
    side: SideDrafts | None = None,
) -> Rows:
    """Gives each slot consecutive rows, and then its side rows.

    Args:
        state: The slots'.
        pages: The name of the page table.
        bucket: At least as many rows as there can be.
        first: `[slots]`, the position of each one's first row.
        counts: `[slots]`, its consecutive rows; with none it has no side rows either.
        chain: `[slots, depth]`, the drafts that follow its tokens.
        side: The side drafts on that chain.
    """
    sizes = counts if side is None else counts + (side.depths > 0).sum(1) * (counts > 0)
    starts, rows = functional.pad(sizes.cumsum(0), (1, 0)), steps(bucket.rows, counts)
    slots = torch.searchsorted(starts[1:], rows, right=True)
    is_real, slots = slots < len(counts), slots.clamp(max=len(counts) - 1)
    offsets, newest = rows - starts[slots], state["length"][slots] - 1
    positions = first[slots] + offsets
    depths = positions - newest
    line = state["recent"] if chain is None else torch.cat((state["recent"], chain), dim=1)
    token_ids = line[slots, (depths + (RECENT - 1)).clamp(0, line.shape[1] - 1)]

    nodes = branches = None
    if side is not None:
        nodes = (offsets - counts[slots]).where(is_real, -1)
        is_side, at = nodes >= 0, (slots, nodes.clamp(0, side.paths.shape[1] - 1))
        depths, forks = side.depths[at].where(is_side, depths), side.forks[at]
        last = side.paths.shape[2] - 1
        token_ids = side.paths[(*at, (depths - 1).clamp(0, last))].where(is_side, token_ids)
        positions = newest + depths
        line = side.lines[at].gather(1, (forks[:, None] + steps(last + 1, rows)).clamp(max=last))
        paths = line + (rows - nodes)[:, None]
        branches = Branches((newest + forks).where(is_side, positions).int() + 1, paths.int())
    positions = positions.where(is_real, 0).int()
    batch = RaggedBatch(positions, starts.int(), state[pages], bucket.max_rows, branches)
    return Rows(token_ids.clamp(min=0), batch, starts[:-1], slots, depths, is_real, nodes)
