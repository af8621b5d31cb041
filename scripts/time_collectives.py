"""Compares a layer's four gathers with two summing collectives: their bits, and their times.

The layer has SmolLM2-1.7B's matrices, drawn at random, and nothing in place of attention. The two
forms with sums split `o_proj` and `down_proj` by their inputs: one into a part for each rank, and
one into eight parts on any number of ranks. Both add neighbouring parts in pairs.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from specstep.ops.cpu import CpuBackend
from specstep.ranks.communicator import Communicator, as_communicator
from specstep.ranks.routes import ROUTE_VARIABLE, choose_route

HIDDEN, INNER, FIXED_PARTS = 2048, 8192, 8
ROWS, TURNS = (1, 5), 60
SHAPES = {"qkv": (3 * HIDDEN, HIDDEN), "o": (HIDDEN, HIDDEN), "down": (HIDDEN, INNER)}
SHAPES |= dict.fromkeys(("gate", "up"), (INNER, HIDDEN))


def add_in_pairs(terms: Sequence[Tensor]) -> Tensor:
    """Sums a power of two of them, so that a rank's own terms are a subtree."""
    half = len(terms) // 2
    return add_in_pairs(terms[:half]) + add_in_pairs(terms[half:]) if half else terms[0]


def build_layer(
    weights: dict[str, Tensor], ranks: Communicator, parts: int | None
) -> Callable[[Tensor], Tensor]:
    """Returns a layer that sums `parts` partial products, or that only gathers if it is `None`."""
    backend, size, rank = CpuBackend(), ranks.size, ranks.rank

    def gather(part: Tensor) -> Tensor:
        return ranks.gather_columns(part, [part.shape[1]] * size)

    def by_outputs(*names: str) -> Callable[[Tensor], Tensor]:
        mine = [weights[name].chunk(size)[rank] for name in names]
        return partial(backend.linear, weight=backend.pack(mine, gated=len(names) == 2))

    def finisher(name: str) -> Callable[[Tensor], Tensor]:
        if parts is None:
            product = by_outputs(name)
            return lambda x: gather(product(gather(x)))
        mine = weights[name].chunk(size, 1)[rank].chunk(parts // size, 1)
        packed = [backend.pack([each]) for each in mine]

        def summed(x: Tensor) -> Tensor:
            terms = list(map(backend.linear, x.chunk(len(packed), 1), packed))
            return add_in_pairs(gather(add_in_pairs(terms)).chunk(size, 1))

        return summed

    qkv, output = by_outputs("qkv"), finisher("o")
    gate_up, down = by_outputs("gate", "up"), finisher("down")

    def layer(x: Tensor) -> Tensor:
        x = x + output(qkv(x)[:, ::3].contiguous())
        return x + down(gate_up(x))

    return layer


def time_in_turns(layers: dict[str, Callable[[Tensor], Tensor]], x: Tensor) -> str:
    """Words each form's median time, and its median ratio to the first."""
    seconds: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(TURNS):
        for name, layer in layers.items():
            start = time.perf_counter()
            layer(x)
            seconds[name].append(time.perf_counter() - start)
    first, words = next(iter(seconds.values())), []
    for name, times in seconds.items():
        ratio = statistics.median(own / base for own, base in zip(times, first, strict=True))
        words.append(f"{name} {1e3 * statistics.median(times):.2f} ms ({ratio:.2f})")
    return ", ".join(words)


def run_rank(rank: int, size: int, folder: str, weights: dict[str, Tensor], x: Tensor) -> None:
    """Has rank 0 print the times on up to two ranks, and save each form's output."""
    torch.set_num_threads(max(2 // size, 1))
    dist.init_process_group("gloo", f"file://{folder}/store-{size}", rank=rank, world_size=size)
    ranks: Any = as_communicator(dist.group.WORLD)
    forms = {"four gathers": None, "a part for each rank": size, "eight parts": FIXED_PARTS}
    layers = {name: build_layer(weights, ranks, parts) for name, parts in forms.items()}
    for route in {1: ["auto"], 2: ["auto", "messages", "gloo"]}.get(size, []):
        if size > 1:
            os.environ[ROUTE_VARIABLE], ranks.carry_columns = route, ranks.gather_over_link
            choose_route(torch.device("cpu"), ranks)
        for rows in ROWS:
            times = time_in_turns(layers, x[:rows])
            if rank == 0:
                print(f"{size} rank(s), route {route}, {rows} row(s): {times}", flush=True)
    outputs = {name: layer(x) for name, layer in layers.items()}
    if rank == 0:
        torch.save(outputs, f"{folder}/outputs-{size}")
    dist.barrier()


def main() -> None:
    """Runs on 1, 2 and 4 ranks, with two threads in all where it times them."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # A pool of threads would not survive the forks.
    torch.manual_seed(0)
    weights = {name: (torch.randn(s) * s[1] ** -0.5).bfloat16() for name, s in SHAPES.items()}
    x, context, results = torch.randn(max(ROWS), HIDDEN), multiprocessing.get_context("fork"), {}
    with tempfile.TemporaryDirectory() as folder:
        for size in (1, 2, 4):
            work = partial(run_rank, size=size, folder=folder, weights=weights, x=x)
            processes = [context.Process(target=work, args=(rank,)) for rank in range(size)]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            results[size] = torch.load(f"{folder}/outputs-{size}")

    def changed(first: Tensor, second: Tensor) -> str:
        return f"{(first != second).float().mean():.0%}"

    for name, alone in results[1].items():
        split = " and ".join(changed(results[size][name], alone) for size in (2, 4))
        unsplit = changed(alone, results[1]["four gathers"])
        print(f"{name}: {split} of outputs change on 2 and 4 ranks; {unsplit} on one rank")


if __name__ == "__main__":
    main()
