"""Times decoding on a GPU, with random weights in real shapes. `scripts/gpu_check.sh` runs it.

Random models do not agree, so a step's time is measured and each speed-up is only projected.
"""

import json
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from specstep import LlmRequest, SamplingParams, __version__
from specstep.apps.bench.figures import tabulate
from specstep.apps.bench.report import to_text
from specstep.apps.bench.suites import gpu_sampler
from specstep.apps.bench.turns import seconds
from specstep.drafter import ModelDrafter
from specstep.executor import PyExecutor
from specstep.models.batching import Span, flatten_spans
from specstep.models.graphs import CudaRecorder
from specstep.models.loading import EngineOptions, random_engine
from specstep.models.native_engine import NativeEngine
from specstep.sampler import TorchSampler

FORMAT_VERSION = 1
DRAFT_LEN = 4
_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
TARGET = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
DRAFT = _LLAMA_3 | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
# Each is a batch size and a prompt length.
CASES = ((1, 512), (1, 8192), (8, 512), (64, 512))
ACCEPTANCE_RATES = (0.6, 0.7, 0.8)
# Random logits are flat. This temperature makes them about as peaked as a real model's.
_PARAMS = SamplingParams(temperature=0.2, top_p=0.9, ignore_eos=True)
_CACHE_TOKENS = 49152
_WARM_UP, _REPEATS = 5, 30


def _rated_gb_per_s() -> float:
    return import_module("triton.testing").get_dram_gbps()  # Only Linux has Triton.


def _wall_ms(step: Callable[[], object]) -> float:
    """Returns the median time of a call that waits for its own device work."""
    times = [seconds(step) for _ in range(_WARM_UP + _REPEATS)]
    return 1e3 * statistics.median(times[_WARM_UP:])


def _pass_ms(engine: NativeEngine, requests: list[LlmRequest], rows: int) -> float:
    """Returns the device time of the requests' last `rows` cached positions, as one bare graph."""
    spans = []
    for request in requests:
        cached = min(engine.num_cached(request.request_id), len(request.tokens) - 1)
        pages = engine.cache.sequences[request.request_id].pages
        spans.append(Span(cached - rows, request.tokens[cached - rows : cached], None, rows, pages))
    inputs = flatten_spans(spans, engine.vocab_size, engine.device)

    def run() -> torch.Tensor:
        return engine.decoder.logits(engine.decoder.hidden_states(*inputs))

    run()
    replay = CudaRecorder(engine.device)(run)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPEATS + 1)]
    for event in events:
        replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


@contextmanager
def generating(
    target: NativeEngine, draft: NativeEngine | None, batch: int, prompt_len: int
) -> Iterator[tuple[PyExecutor, list[LlmRequest]]]:
    """Gives an executor whose requests have all just had their first token."""
    args = TorchSampler.Args(
        max_seq_len=target.max_seq_len,
        max_num_sequences=batch,
        max_draft_len=DRAFT_LEN,
        verification="auto",
    )
    sampler = TorchSampler(args)
    drafter = ModelDrafter(draft, sampler, DRAFT_LEN) if draft else None
    executor = PyExecutor(target, sampler, drafter, max_num_tokens=batch * prompt_len)
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(target.vocab_size, (batch, prompt_len), generator=generator).tolist()
    requests = [LlmRequest(index, prompt, _PARAMS) for index, prompt in enumerate(prompts)]
    for request in requests:
        executor.add_request(request)
    executor.step()
    yield executor, requests
    for request in requests:
        if request.is_finished:
            raise RuntimeError(f"a timed request ended early: {request.error}")
        executor.abort(request.request_id)


def _bytes_read(engine: NativeEngine) -> int:
    """Counts what a decoding pass must read: the weights but for the embedding, and the cache."""
    weights = engine.decoder.weights
    unread = weights.embedding.weight if weights.embedding is not weights.head else None
    return engine.weight_bytes - (unread.nbytes if unread else 0) + engine.cache_bytes_in_use


def measure_case(
    target: NativeEngine, draft: NativeEngine, batch: int, prompt_len: int
) -> dict[str, Any]:
    """Times whole steps, plain and speculative, and the device time of their passes alone."""
    with generating(target, None, batch, prompt_len) as (executor, requests):
        num_bytes, plain_ms = _bytes_read(target), _wall_ms(executor.step)
        plain = {"step_ms": plain_ms, "pass_ms": _pass_ms(target, requests, 1)}
    plain["tokens_per_s"] = 1e3 * batch / plain_ms
    plain["bandwidth_share"] = num_bytes / plain_ms / 1e6 / _rated_gb_per_s()
    with generating(target, draft, batch, prompt_len) as (executor, requests):
        step_ms, draft_ms = _wall_ms(executor.step), _pass_ms(draft, requests, 1)
        verify_ms = _pass_ms(target, requests, 1 + DRAFT_LEN)
    speculative = {"step_ms": step_ms, "draft_pass_ms": draft_ms, "verify_pass_ms": verify_ms}
    speculative["step_over_passes"] = step_ms / (DRAFT_LEN * draft_ms + verify_ms)
    # As if each draft were accepted with the same, independent probability.
    projected = {
        str(rate): sum(rate**kept for kept in range(DRAFT_LEN + 1)) * plain_ms / step_ms
        for rate in ACCEPTANCE_RATES
    }
    case = {"batch": batch, "prompt_len": prompt_len, "plain": plain, "speculative": speculative}
    return case | {"projected_speedup_by_acceptance": projected}


def measure_prefill(target: NativeEngine, prompt_len: int = 2048) -> dict[str, float]:
    """Times one prompt, from its arrival to its first token."""

    def prefill() -> None:
        with generating(target, None, 1, prompt_len):
            pass

    return {"prompt_len": prompt_len, "first_token_ms": _wall_ms(prefill)}


def measure() -> dict[str, Any]:
    """Runs the whole benchmark, which needs about 36 GB of GPU memory."""
    options = EngineOptions(device=torch.device("cuda"), kv_cache_tokens=_CACHE_TOKENS)
    target = random_engine(TARGET, options)
    draft = random_engine(DRAFT | {"tie_word_embeddings": True}, options, seed=1)
    return {
        "version": FORMAT_VERSION,
        "device": torch.cuda.get_device_name(),
        "rated_bandwidth_gb_per_s": _rated_gb_per_s(),
        "specstep": __version__,
        "torch": torch.__version__,
        "triton": import_module("triton").__version__,
        "models": "random bfloat16 weights in the shapes of Llama-3.1-8B and Llama-3.2-1B",
        "draft_len": DRAFT_LEN,
        "decoding": [measure_case(target, draft, *case) for case in CASES],
        "prefill": measure_prefill(target),
        "kernels": target.decoder.backend.name,
        "sampler": gpu_sampler.measure(),
    }


def count_tests(junit_file: Path) -> dict[str, int]:
    """Reads the totals from pytest's `--junitxml` report."""
    suite = next(ElementTree.parse(junit_file).iter("testsuite"))
    return {kind: int(suite.attrib[kind]) for kind in ("tests", "failures", "errors", "skipped")}


def main() -> None:
    """Writes the figures, with the tests' totals, where `specstep bench` may lack its packages."""
    output, junit_file = map(Path, sys.argv[1:])
    figures = measure() | {"tests": count_tests(junit_file)}
    output.write_text(json.dumps(figures, indent=2) + "\n")
    print(to_text(tabulate("gpu", figures)))


if __name__ == "__main__":
    main()
