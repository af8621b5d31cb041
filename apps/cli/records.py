"""Results as JSON."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from specstep.core.outputs import CompletionOutput, RequestOutput
from specstep.core.results import TokenLogprobs


def result_to_json(result: RequestOutput) -> dict[str, Any]:
    """Returns the first sample's fields, with all samples under `outputs` if there are several."""
    record = _output_to_json(result.outputs[0])
    record["speculation"] = dataclasses.asdict(result.speculation)
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = _logprobs_to_json(result.prompt_logprobs)
    if len(result.outputs) > 1:
        record["outputs"] = [_output_to_json(output) for output in result.outputs]
    if error := first_error(result):
        record["error"] = error
    return record


def first_error(result: RequestOutput) -> str | None:
    """Returns the cause of the first sample that failed, if one did."""
    return next((output.error for output in result.outputs if output.error), None)


def _output_to_json(output: CompletionOutput) -> dict[str, Any]:
    record: dict[str, Any] = {
        "text": output.text,
        "token_ids": output.token_ids,
        "finish_reason": output.finish_reason,
    }
    if output.logprobs is not None:
        record["logprobs"] = _logprobs_to_json(output.logprobs)
    return record


def _logprobs_to_json(positions: Sequence[TokenLogprobs | None]) -> list[Any]:
    # JSON has no infinity, so a token that the filters drop is left out.
    return [
        position
        and {
            token: dataclasses.asdict(entry)
            for token, entry in position.items()
            if math.isfinite(entry.logprob)
        }
        for position in positions
    ]
