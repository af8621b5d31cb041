"""Turns the missing tokens of several sequences into the flat tensors of a pass."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from specstep.ops.backend import Branches, RaggedBatch

_CPU = torch.device("cpu")
_DTYPES = {"i": torch.int32, "q": torch.int64}
_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is aligned differently.

PassInputs: TypeAlias = tuple[Tensor, RaggedBatch, Tensor]
"""The token ids, batch and logit rows of `Decoder.forward`."""


class Span(NamedTuple):
    """Consecutive tokens of one sequence.

    Attributes:
        start: The first one's position.
        known: The tokens that the host has.
        unseen: `[k]` int64 drafts that follow them and are only on the device, if any.
        num_logits: How many of the last rows need logits.
        pages: The sequence's pages.
        side_rows: The position, token and parent of each side row. The parent is the index of an
            earlier side row, or -1 for the position before, which is cached or among the
            consecutive tokens. Side rows need logits too.
    """

    start: int
    known: Sequence[int]
    unseen: Tensor | None
    num_logits: int
    pages: "array[int]"
    side_rows: Sequence[tuple[int, int, int]] = ()

    @property
    def num_rows(self) -> int:
        """The number of consecutive tokens."""
        return len(self.known) + (0 if self.unseen is None else len(self.unseen))

    def cut(self, rows: int) -> tuple["Span", "Span"]:
        """Splits the span after its first `rows` tokens."""
        early = late = None
        if self.unseen is not None:
            early, late = self.unseen.tensor_split([max(rows - len(self.known), 0)])
        late_logits = min(self.num_logits, self.num_rows - rows)
        return (
            Span(self.start, self.known[:rows], early, self.num_logits - late_logits, self.pages),
            self._replace(
                start=self.start + rows,
                known=self.known[rows:],
                unseen=late,
                num_logits=late_logits,
            ),
        )


def group_spans(spans: Iterable[Span], max_rows: int) -> Iterator[list[Span]]:
    """Packs spans in order into passes of at most `max_rows` rows, not counting side rows."""
    group: list[Span] = []
    room = max_rows
    for span in spans:
        while span.num_rows > room:
            if room:
                early, span = span.cut(room)
                group.append(early)
            yield group
            group, room = [], max_rows
        if span.num_rows or span.side_rows:
            group.append(span)
            room -= span.num_rows
    if group:
        yield group


def flatten_spans(spans: Sequence[Span], vocab_size: int, device: torch.device) -> PassInputs:
    """Builds a pass's inputs, without waiting."""
    token_ids, logit_rows, unseen_rows = array("q"), array("q"), array("q")
    positions, row_starts, page_table = array("i"), array("i", [0]), array("i")
    table_width = max(len(span.pages) for span in spans)
    unseen, max_rows = [], 0
    for span in spans:
        rows = span.num_rows
        end = row_starts[-1] + rows
        token_ids.extend(span.known)
        if span.unseen is not None:
            unseen.append(span.unseen)
            unseen_rows.extend(range(len(token_ids), end))
            token_ids.extend([0] * len(span.unseen))
        positions.extend(range(span.start, span.start + rows))
        for position, token, _ in span.side_rows:
            positions.append(position)
            token_ids.append(token)
        logit_rows.extend(range(end - span.num_logits, len(positions)))
        row_starts.append(len(positions))
        page_table.extend(span.pages)
        page_table.frombytes(bytes(page_table.itemsize * (table_width - len(span.pages))))
        max_rows = max(max_rows, rows + len(span.side_rows))

    arrays = [token_ids, logit_rows, positions, row_starts, page_table]
    has_side_rows = any(span.side_rows for span in spans)
    if has_side_rows:
        arrays += _trace_branches(spans, positions)
    if unseen:
        arrays.append(unseen_rows)
    ids, wanted, at, starts, table, *rest = to_device(arrays, device)
    if unseen:
        # The host cannot check these ids, so keep them inside the embedding.
        ids.index_copy_(0, rest[-1], torch.cat(unseen).long().clamp_(0, vocab_size - 1))
    branches = Branches(rest[0], rest[1].view(len(at), -1)) if has_side_rows else None
    table = table.view(len(spans), table_width)
    return ids, RaggedBatch(at, starts, table, max_rows, branches), wanted


def join_passes(first: PassInputs, second: PassInputs) -> PassInputs:
    """Makes one pass of two. The first has no padding and no side rows, and no wider a table."""
    (token_ids, a, wanted), (more_ids, b, more_wanted), rows = first, second, len(first[0])
    table = functional.pad(a.page_table, (0, b.page_table.shape[1] - a.page_table.shape[1]))
    branches = b.branches and Branches(
        torch.cat((a.positions + 1, b.branches.forks)),
        functional.pad(b.branches.paths + rows, (0, 0, rows, 0)),
    )
    batch = RaggedBatch(
        torch.cat((a.positions, b.positions)),
        torch.cat((a.row_starts[:-1], b.row_starts + rows)),
        torch.cat((table, b.page_table)),
        max(a.max_rows, b.max_rows),
        branches,
    )
    return torch.cat((token_ids, more_ids)), batch, torch.cat((wanted, more_wanted + rows))


def _trace_branches(spans: Sequence[Span], positions: "array[int]") -> list["array[int]"]:
    """Gives the forks and the flattened paths of `Branches`."""
    forks = array("i", [position + 1 for position in positions])
    path_of: dict[int, list[int]] = {}
    first = 0
    for span in spans:
        first += span.num_rows
        for index, (position, _, parent) in enumerate(span.side_rows):
            if parent == -1:
                fits = 0 <= position <= span.start + span.num_rows
            else:
                fits = 0 <= parent < index and position == positions[first + parent] + 1
            if not fits:
                raise ValueError(f"side row {index} at {position} cannot have the parent {parent}")
            row = first + index
            path_of[row] = [row] if parent == -1 else [*path_of[first + parent], row]
            forks[row] = position + 1 - len(path_of[row])
        first += len(span.side_rows)
    depth = max(map(len, path_of.values()))
    paths = array("i", [0]) * (len(positions) * depth)
    for row, path in path_of.items():
        paths[row * depth : row * depth + len(path)] = array("i", path)
    return [forks, paths]


def to_device(arrays: Sequence["array[int]"], device: torch.device) -> list[Tensor]:
    """Makes a tensor of each int32 or int64 array, without waiting for the device."""
    if device == _CPU:
        return [
            torch.frombuffer(values, dtype=_DTYPES[values.typecode])
            if values
            else torch.empty(0, dtype=_DTYPES[values.typecode])
            for values in arrays
        ]
    return copy_together(arrays, device)


def copy_together(arrays: Sequence["array[int]"], device: torch.device) -> list[Tensor]:
    """Lays the arrays end to end, copies that buffer, and returns a view of each."""
    staged, places = bytearray(), []
    for values in arrays:
        start = len(staged)
        staged += values
        places.append(slice(start, len(staged)))
        staged += bytes(-len(staged) % _ALIGNMENT)
    host = torch.frombuffer(staged, dtype=torch.uint8)
    if device.type == "cuda":
        host = host.pin_memory()
    moved = host.to(device, non_blocking=True)
    return [
        moved[at].view(_DTYPES[values.typecode]) for at, values in zip(places, arrays, strict=True)
    ]
