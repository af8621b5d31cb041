"""Times the target split over two devices, with the draft whole on each. `torchrun` starts it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from specstep.apps.bench.figures import Row
from specstep.apps.bench.suites.gpu import models
from specstep.apps.bench.suites.gpu.decoding import Decoding
from specstep.apps.bench.suites.gpu.timing import Case
from specstep.models.loading import EngineOptions
from specstep.ranks.communicator import Communicator, OwnCopy
from specstep.ranks.placement import choose_device
from specstep.ranks.routes import choose_route
from specstep.ranks.torch_world import join_torchrun

CASES = (Case(1, 512), Case(64, 512))


def measure(cache_tokens: int, rated_gb_per_s: float) -> list[Row]:
    """Starts the two ranks, and returns what the first has measured."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "figures.json"
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
        job = ["--local-addr=127.0.0.1", "-m", __name__, output, cache_tokens, rated_gb_per_s]
        subprocess.run([sys.executable, *torchrun, *map(str, job)], check=True)
        return json.loads(output.read_text())


def measure_rank(
    ranks: Communicator, device: torch.device, cache_tokens: int, rated_gb_per_s: float
) -> list[Row]:
    """Runs one rank's part. Its share of the bandwidth is that of its own card."""
    options = EngineOptions(device=device, kv_cache_tokens=cache_tokens, communicator=ranks)
    target = models.load(models.TARGET, options)
    draft = models.load(models.DRAFT, options, quantization="int8", communicator=OwnCopy(ranks))
    rows = []
    for case in CASES:
        decoding = Decoding(target, case, rated_gb_per_s)
        rows.append(case._asdict() | {"plain": decoding.plain, "int8": decoding.fixed(draft)})
    return rows


def _main() -> None:
    group = join_torchrun()
    device = choose_device(torch.device("cuda"), group)
    choose_route(device, group)
    rows = measure_rank(group, device, int(sys.argv[2]), float(sys.argv[3]))
    if group.rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(rows))
    group.close()


if __name__ == "__main__":
    _main()
