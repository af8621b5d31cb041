"""Times the Triton sampler on a CUDA device, against the usual sorting one."""

import statistics
from collections.abc import Callable
from typing import Any

import torch

from specstep.apps.bench.suites.sampler import (
    NUM_DRAFTS,
    OPTIONS,
    baseline_verify,
    draw_step,
    kernel_step,
    make_inputs,
    make_logits,
)
from specstep.apps.bench.turns import seconds
from specstep.ops.sampling import select_sampling_kernels

VOCAB = 128_256
BATCH_SIZES = (1, 8, 64)
CASES = (*(("peaked", options) for options in OPTIONS), ("flat", "top-p"))
_INPUTS_PER_CASE, _REPEATS = 8, 9

Work = Callable[[], object]


def _device_microseconds(work: Work) -> float:
    """The median time between two events around `work`."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(_REPEATS):
        torch.cuda._sleep(200_000)  # So that the host has queued the work before it is due.
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end))
    return statistics.median(times)


def _replay_microseconds(work: Work) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        work()
        graph.capture_end()
    return _device_microseconds(graph.replay)


def _host_microseconds(work: Work) -> float:
    """The median time that `work` takes to queue."""
    times = []
    for _ in range(_REPEATS):
        torch.cuda.synchronize()
        times.append(1e6 * seconds(work))
    return statistics.median(times)


def _measure(shape: str, options: str, batch: int, generator: torch.Generator) -> dict[str, Any]:
    """Averages over several inputs, since the work depends on the logits."""
    samples = []
    for _ in range(_INPUTS_PER_CASE):
        logits = make_logits(batch, VOCAB, shape, generator)
        inputs = make_inputs(*logits, OPTIONS[options], generator)
        verify = kernel_step(inputs)
        draw = draw_step(inputs.draft_logits[:, 0], inputs.params, inputs.draft_tokens[0, :1])
        steps = {"verify": verify, "draw": draw}
        sample = {f"{name}_host_us": _host_microseconds(step) for name, step in steps.items()}
        samples.append(sample | {f"{n}_us": _replay_microseconds(s) for n, s in steps.items()})
    times = {name: statistics.mean(sample[name] for sample in samples) for name in samples[0]}
    times["baseline_us"] = _device_microseconds(lambda: baseline_verify(inputs, generator))
    times["speedup"] = times["baseline_us"] / times["verify_us"]
    rounded = {name: round(value, 1) for name, value in times.items()}
    return {"logits": shape, "options": options, "batch": batch, **rounded}


def measure() -> dict[str, Any]:
    """Times rejection sampling of `NUM_DRAFTS` drafts a request, with their float32 logits.

    Returns:
        Plain data. Each of its `"cases"` has the microseconds of device time to verify a batch and
        to draw one draft for it, both in a graph replay; the host's time to queue those calls
        without a graph; and the device time of the baseline, which runs without a graph.
    """
    device = torch.device("cuda", torch.cuda.current_device())
    generator = torch.Generator(device).manual_seed(0)
    return {
        "kernels": select_sampling_kernels(device).name,
        "vocab": VOCAB,
        "drafts": NUM_DRAFTS,
        "cases": [_measure(*case, batch, generator) for case in CASES for batch in BATCH_SIZES],
    }
