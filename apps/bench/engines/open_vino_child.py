"""The program that OpenVINO's interpreter runs. specstep is not installed there."""

import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
import openvino
import openvino_genai

# More than any work's prompts together, so that one step gives every first token.
_STEP_TOKENS = 2**20
# The first passes of each shape compile kernels and reorder weights.
_WARM_UP = {"prompts": [list(range(40))], "max_tokens": 10, "temperature": 0.0}
_WARM_UP |= {"top_p": 1.0, "ignore_eos": True, "options": {}}


def _load(model: str, draft: str | None, properties: dict[str, Any]) -> Any:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, _STEP_TOKENS
    if draft:
        assistant = openvino_genai.draft_model(draft, "CPU", **properties)
        properties = properties | {"draft_model": assistant}
    return openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)


def _run(pipeline: Any, stop_token_ids: set[int], work: dict[str, Any]) -> dict[str, Any]:
    """Takes the fields of a `Work`, and returns those of a `Timing`."""
    prompts = work["prompts"]
    sampling = {"do_sample": True, "temperature": work["temperature"], "top_p": work["top_p"]}
    config = openvino_genai.GenerationConfig(
        max_new_tokens=work["max_tokens"],
        ignore_eos=work["ignore_eos"],
        stop_token_ids=stop_token_ids,
        **(sampling if work["temperature"] else {}),
        **work["options"],
    )
    tensors = [openvino.Tensor(numpy.array([prompt], dtype=numpy.int64)) for prompt in prompts]
    results = pipeline.generate(tensors, [config] * len(prompts))
    # Every result has the figures of the whole call.
    raw, drafts = results[0].perf_metrics.raw_metrics, results[0].extended_perf_metrics
    step_ms = raw.m_new_token_times
    new_tokens = sum(len(result.m_generation_ids[0]) for result in results)
    return {
        "prompt_tokens": sum(map(len, prompts)),
        "new_tokens": new_tokens,
        "first_token_seconds": raw.m_times_to_first_token[0] / 1e6,
        "decode_tokens": new_tokens - len(prompts),
        "decode_seconds": (step_ms[-1] - step_ms[0]) / 1e3,
        # In a batch it does not say how many steps each prompt took.
        "steps": len(step_ms) - 1 if len(prompts) == 1 else 0,
        "drafted": drafts.get_num_draft_tokens() if drafts else 0,
        "accepted": drafts.get_num_accepted_tokens() if drafts else 0,
    }


def _serve(connection: Connection) -> None:
    model, draft, properties = connection.recv()
    pipeline = _load(model, draft, properties)
    # A pipeline with a draft does not read the model's stop tokens by itself.
    own = openvino_genai.GenerationConfig(Path(model, "generation_config.json"))
    _run(pipeline, own.stop_token_ids, _WARM_UP)
    connection.send(None)
    while True:
        connection.send(_run(pipeline, own.stop_token_ids, connection.recv()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
