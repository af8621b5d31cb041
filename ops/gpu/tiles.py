"""The matmul's tile sizes: a fixed table, measured on an H100.

Every quantised format takes the tiles that were measured for int8, which are untuned for the rest.
`tuning.py` may find a faster tile with the same bits for a pass of few rows.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
import triton

from specstep.ops.gpu.weights import Form, Weight

FEW_ROWS = 16
_SHARED_BYTES_EVERYWHERE = 96 * 1024


class Tile(NamedTuple):
    """One program's share of a product.

    Attributes:
        rows: Of the input.
        columns: Of the output.
        depth: The inputs summed in one turn of the loop.
        stages: The turns whose loads are in flight.
        warps: The program's size.
        swap: Computes the transpose, since Hopper's fastest instruction needs 64 rows.
        prefetches: Asks for its first weights while the kernel before it still runs.
    """

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 4
    swap: bool = False
    prefetches: bool = False


# For passes of at most `FEW_ROWS` rows, by `shape_of`.
tuned: dict[Hashable, Tile] = {}


def shape_of(weight: Weight) -> Hashable:
    """Returns all of a weight that its product's speed depends on."""
    return weight.matrix.device, weight.matrix.shape, weight.form, weight.gated


def _hopper_tile(rows: int, columns: int, form: Form) -> Tile:
    if form.dtype == torch.float32:
        return Tile(16, 32, 32, 3)
    if form.bits:
        # Triton feeds widened int8 to the 64-row instruction in another order, so none uses it.
        return Tile(16, 32, 256, 4) if rows <= 16 else Tile(32, 128, 64, 4)
    if rows <= 32:
        return Tile(16 if rows <= 16 else 32, 64, 128, 6, swap=True)
    # The largest tile that still gives most multiprocessors a program.
    for tile in (Tile(128, 256, 64, 3, warps=8), Tile(64, 128, 64, 4)):
        if rows >= tile.rows and triton.cdiv(rows, tile.rows) * (columns // tile.columns) >= 128:
            return tile
    return Tile(64, 64, 128, 4)


def choose_tile(rows: int, columns: int, form: Form, architecture: int) -> Tile:
    """Picks the tile for a product's shape, its weights' form and a compute capability."""
    if not architecture:  # The interpreter's sums do follow the tile.
        return Tile(32, 128, 128, 1)
    tile = _hopper_tile(rows, columns, form)
    if architecture == 90:
        return tile
    stage_bytes = (tile.rows + tile.columns) * tile.depth * form.dtype.itemsize
    return tile._replace(stages=min(tile.stages, _SHARED_BYTES_EVERYWHERE // stage_bytes))


def narrower_tiles(tile: Tile, columns: int, multiprocessors: int) -> list[Tile]:
    """Lists the tiles worth timing for `FEW_ROWS` rows, if `tile` makes too few programs."""
    if columns >= 2 * multiprocessors * tile.columns:
        return []
    return [Tile(FEW_ROWS, n, 256, 4, warps=n // 8) for n in (32, 16) if n < tile.columns]
