"""Times other tiles for passes of few rows, on the device, when a shape is first packed.

With few columns, the table's tile leaves most multiprocessors without a program. A rival takes its
place only if it gives the same bits, so timing can change a speed and never a result.
"""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch

from specstep.ops.backend import RmsNorm
from specstep.ops.gpu import linear, trials, weights
from specstep.ops.gpu.launching import architecture
from specstep.ops.gpu.operands import operand
from specstep.ops.gpu.tiles import FEW_ROWS, Tile, choose_tile, narrower_tiles, shape_of, tuned
from specstep.ops.gpu.weights import Weight

# A smaller matrix takes no longer than its launch.
_LEAST_BYTES = 2**20
# A rival must take at most this share of the best time so far.
_MARGIN = 0.97
_REPLAYS, _MOST_COPIES, _TRIAL_COLUMNS = 5, 32, 64
_one_at_a_time = threading.Lock()


def tune(weight: Weight) -> None:
    """Enters the tile for a weight's shape in `tuned`, once. A trial that fails only warns."""
    if weight.nbytes < _LEAST_BYTES or weight.form.dtype == torch.float32:
        return
    device, columns, shape = weight.matrix.device, len(weight.matrix), shape_of(weight)
    with _one_at_a_time:
        if shape in tuned:
            return
        tile = tuned[shape] = choose_tile(FEW_ROWS, columns, weight.form, architecture(device))
        try:
            multiprocessors, milliseconds = _stopwatch(weight)
            rivals = narrower_tiles(tile, columns, multiprocessors)
            times = {each: milliseconds(each) for each in _with_same_bits(weight, tile, rivals)}
            best = min(times, key=times.__getitem__)
            best = best if times[best] < _MARGIN * times[tile] else tile
            early = best._replace(prefetches=True)  # It is the same compiled kernel.
            wins = architecture(device) >= 90 and milliseconds(early) < _MARGIN * times[best]
            tuned[shape] = early if wins else best
        except Exception as error:  # A compiler's failure, or no memory for the copies.
            cause = " ".join(str(error).split())[:300]
            warnings.warn(
                f"specstep could not time its Triton tiles for a {columns} by {weight.inputs} "
                f"matrix, which keeps the default one ({type(error).__name__}: {cause})",
                RuntimeWarning,
                stacklevel=2,
            )


def _with_same_bits(weight: Weight, tile: Tile, rivals: list[Tile]) -> list[Tile]:
    """Returns `tile` and the rivals that round as it does.

    They multiply noise, since the model's own matrix might have sums that any order gets right.
    """
    device, form = weight.matrix.device, weight.form
    matrix = trials.matrix_of(form, _TRIAL_COLUMNS, weight.inputs).to(device)
    trial = replace(weights.pack([matrix]), gated=weight.gated)
    x = operand(trials.noise(FEW_ROWS, weight.inputs).to(device), form.dtype)
    wanted = linear.product(x, trial, None, tile)
    return [tile, *(r for r in rivals if torch.equal(linear.product(x, trial, None, r), wanted))]


def _stopwatch(weight: Weight) -> tuple[int, Callable[[Tile], float]]:
    """Returns the device's multiprocessors, and what times a tile as a model's graph runs it."""
    device = weight.matrix.device
    properties = torch.cuda.get_device_properties(device)
    # No layer of a model finds its weights in the cache.
    count = min(2 * properties.L2_cache_size // weight.matrix.nbytes, _MOST_COPIES)
    layers = [weight, *(replace(weight, matrix=weight.matrix.clone()) for _ in range(count))]
    x = trials.noise(FEW_ROWS // 2, weight.inputs).to(device)
    norm = RmsNorm(torch.ones_like(x[0]), 1e-5)

    def run(tile: Tile) -> None:
        for layer in layers:
            linear.product(operand(x, layer.form.dtype, norm, layer.order), layer, None, tile)

    def milliseconds(tile: Tile) -> float:
        with torch.cuda.device(device):
            run(tile)
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                run(tile)
                run(tile)
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
            for mark in marks:
                graph.replay()
                mark.record()
            marks[-1].synchronize()
        return min(start.elapsed_time(end) for start, end in pairwise(marks))

    return properties.multi_processor_count, milliseconds
