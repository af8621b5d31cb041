"""The suite's parts, in order. `scripts/gpu_check.sh` runs this module."""

import gc
import json
import statistics
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import torch

from specstep import __version__
from specstep.apps.bench.figures import Row, tabulate
from specstep.apps.bench.report import to_text
from specstep.apps.bench.suites.gpu import baseline, models, sampler, timing, two_cards
from specstep.apps.bench.suites.gpu.decoding import ACCEPTANCE_RATES, DRAFT_LEN, Decoding
from specstep.apps.bench.suites.gpu.timing import Case
from specstep.apps.bench.turns import seconds
from specstep.models.loading import EngineOptions
from specstep.models.native_engine import NativeEngine

FORMAT_VERSION = 1
CASES = (Case(1, 512), Case(1, 8192), Case(8, 512), Case(64, 512))
CACHE_TOKENS, PREFILL_TOKENS = 73728, 2048


def measure_one_card(device: torch.device, rated_gb_per_s: float) -> Row:
    """Times each case with each draft, and one prompt."""
    options = EngineOptions(device=device, kv_cache_tokens=CACHE_TOKENS)
    target, draft = models.load(models.TARGET, options), models.load(models.DRAFT, options)
    int8 = models.load(models.DRAFT, options, quantization="int8")
    head = models.load_random_head(target, options)
    figures: dict[str, list[Row]] = {"decoding": [], "int8_draft": [], "head": []}
    for case in CASES:
        decoding, name = Decoding(target, case, rated_gb_per_s), case._asdict()
        stored, fixed = decoding.fixed(draft), decoding.fixed(int8)
        projected = {str(a): decoding.project(stored["step_ms"], a) for a in ACCEPTANCE_RATES}
        own = {"speculative": stored, "projected_speedup_by_acceptance": projected}
        figures["decoding"].append(name | {"plain": decoding.plain} | own)
        auto = decoding.auto(int8, fixed["draft_pass_ms"])
        figures["int8_draft"].append(name | {"fixed": fixed, "auto": auto})
        figures["head"].append(name | {"fixed": decoding.head(head), "auto": decoding.auto(head)})
    return figures | {"prefill": _measure_prefill(target), "kernels": target.decoder.backend.name}


def _measure_prefill(target: NativeEngine) -> Row:
    def prefill() -> None:
        with timing.generating(target, Case(1, PREFILL_TOKENS)):
            pass

    times = [seconds(prefill) for _ in range(timing.WARM_UP + timing.REPEATS)][timing.WARM_UP :]
    return {"prompt_len": PREFILL_TOKENS, "first_token_ms": 1e3 * statistics.median(times)}


def _parts() -> Iterator[Row]:
    """Each part frees its models. The baseline, which compiles for minutes, comes last."""
    device = torch.device("cuda", torch.cuda.current_device())
    rated = import_module("triton.testing").get_dram_gbps()  # Only Linux has Triton.
    yield {
        "version": FORMAT_VERSION,
        "device": torch.cuda.get_device_name(),
        "rated_bandwidth_gb_per_s": rated,
        "specstep": __version__,
        "torch": torch.__version__,
        "triton": import_module("triton").__version__,
        "models": "random bfloat16 weights in the shapes of Llama-3.1-8B and Llama-3.2-1B",
        "draft_len": DRAFT_LEN,
    }
    yield measure_one_card(device, rated)
    gc.collect()
    torch.cuda.empty_cache()
    yield {"sampler": sampler.measure()}
    if torch.cuda.device_count() > 1:
        yield {"two_cards": two_cards.measure(CACHE_TOKENS, rated)}
    yield {"transformers": baseline.measure(models.TARGET, device, CASES[0].prompt_len)}


def measure() -> Row:
    """Runs the whole suite, which needs about 42 GB of GPU memory."""
    return {name: value for part in _parts() for name, value in part.items()}


def count_tests(junit_file: Path) -> dict[str, int]:
    """Reads the totals from pytest's `--junitxml` report."""
    suite = next(ElementTree.parse(junit_file).iter("testsuite"))
    return {kind: int(suite.attrib[kind]) for kind in ("tests", "failures", "errors", "skipped")}


def main() -> None:
    """Saves the figures after each part, where `specstep bench` may lack its packages."""
    output, junit_file = map(Path, sys.argv[1:])
    figures: Row = {"tests": count_tests(junit_file)}
    for part in _parts():
        figures |= part
        output.write_text(json.dumps(figures, indent=2) + "\n")
    print(to_text(tabulate("gpu", figures)))


if __name__ == "__main__":
    main()
