"""Times transformers with a static cache, under which it decodes through `torch.compile`."""

import statistics
import time
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import torch
import transformers

from specstep.apps.bench.figures import Row
from specstep.apps.bench.suites.gpu import timing


class _Arrivals(list[float]):
    """A streamer. transformers has waited for a token by the time that it hands it over."""

    def put(self, _: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(config: Mapping[str, Any], device: torch.device, prompt_len: int) -> Row:
    """Times greedy steps, its cheapest, at batch 1."""
    with device:
        model: Any = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config, eos_token_id=None), dtype=torch.bfloat16
        )
        prompt, arrivals = torch.randint(config["vocab_size"], (1, prompt_len)), _Arrivals()
    model.eval().generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=timing.WARM_UP + timing.REPEATS,
        cache_implementation="static",
        streamer=arrivals,
    )
    times = [end - start for start, end in pairwise(arrivals)][timing.WARM_UP :]
    return {
        "version": transformers.__version__,
        "is_compiled": hasattr(model, "_compiled_call"),
        "batch": 1,
        "prompt_len": prompt_len,
        "step_ms": 1e3 * statistics.median(times),
    }
