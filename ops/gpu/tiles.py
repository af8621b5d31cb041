"""The matmul's tile sizes: a fixed table, measured on an H100."""

from typing import NamedTuple

import torch
import triton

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
    """

    rows: int
    columns: int
    depth: int
    stages: int
    warps: int = 4
    swap: bool = False


def _hopper_tile(rows: int, columns: int, dtype: torch.dtype) -> Tile:
    if dtype == torch.float32:
        return Tile(16, 32, 32, 3)
    if dtype == torch.int8:
        # Triton feeds widened int8 to the 64-row instruction in another order, so none uses it.
        return Tile(16, 32, 256, 4) if rows <= 16 else Tile(32, 128, 64, 4)
    if rows <= 32:
        return Tile(16 if rows <= 16 else 32, 64, 128, 6, swap=True)
    # The largest tile that still gives most multiprocessors a program.
    for tile in (Tile(128, 256, 64, 3, warps=8), Tile(64, 128, 64, 4)):
        if rows >= tile.rows and triton.cdiv(rows, tile.rows) * (columns // tile.columns) >= 128:
            return tile
    return Tile(64, 64, 128, 4)


def choose_tile(rows: int, columns: int, dtype: torch.dtype, architecture: int) -> Tile:
    """Picks the tile for a product's shape, its weights' type and a compute capability."""
    if not architecture:  # The interpreter's sums do follow the tile.
        return Tile(32, 128, 128, 1)
    tile = _hopper_tile(rows, columns, dtype)
    if architecture == 90:
        return tile
    stage_bytes = (tile.rows + tile.columns) * tile.depth * max(dtype.itemsize, 2)
    return tile._replace(stages=min(tile.stages, _SHARED_BYTES_EVERYWHERE // stage_bytes))
