"""What a trainer pays between rollouts: a weight update against a load, and sleep."""

import statistics
import time
from functools import partial
from typing import Any

import psutil
from torch import Tensor

from specstep import LLM, SamplingParams
from specstep.apps.bench.figures import Record
from specstep.apps.bench.run import Run
from specstep.apps.bench.turns import seconds

_CACHE_TOKENS = 256
_NO_DRAFT = dict.fromkeys(("draft", "draft_revision", "draft_layers", "max_total_draft_tokens"))


def measure(run: Run) -> None:
    """Runs the target alone, in this process."""
    for precision in run.selection.precisions:
        if precision not in run.config.shared_ggufs:
            spec = run.own(precision, **_NO_DRAFT, kv_cache_tokens=_CACHE_TOKENS, max_seq_len=None)
            labels = {"suite": "rollouts", "precision": precision}
            run.alone(labels, partial(_figures, dict(spec.arguments), run.config.turns))


def _figures(arguments: dict[str, Any], turns: int) -> Record:
    """Each turn loads the model and then updates it, so that only one copy is ever loaded."""
    weights: dict[str, Tensor] = {}
    taken = []
    for _ in range(turns):
        start = time.perf_counter()
        with LLM(**arguments) as llm:
            figures = {"load_s": time.perf_counter() - start}
            if stored_format := llm.engine.checkpoint.stored_format:
                return {"not updated, since it is stored as": stored_format}
            stored: Any = llm.engine.checkpoint.weights
            # In memory, as a trainer holds them.
            weights = weights or {name: tensor.clone() for name, tensor in stored.items()}
            figures["update_s"] = seconds(partial(llm.update_weights, weights))
            taken.append(figures | _sleep(llm))
        del llm, stored
    medians = {name: statistics.median(each[name] for each in taken) for name in taken[0]}
    return medians | {"ratio": medians["update_s"] / medians["load_s"]}


def _sleep(llm: LLM) -> Record:
    """Fills the cache with one prompt, and compares what `sleep` frees with its size."""
    llm.generate([0] * (llm.max_seq_len - 1), SamplingParams(max_tokens=1))
    model: Any = llm.engine.executor.engine
    cache_bytes = sum(tensor.nbytes for tensor in model.cache_tensors)
    before = psutil.Process().memory_info().rss
    figures = {"sleep_s": seconds(llm.sleep)}
    freed = before - psutil.Process().memory_info().rss
    if cache_bytes and model.device.type == "cpu":
        figures |= {"cache_mib": cache_bytes / 2**20, "share_given_back": freed / cache_bytes}
    return figures | {"wake_up_s": seconds(llm.wake_up)}
