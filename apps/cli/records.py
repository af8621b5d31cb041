"""Results as JSON."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from specstep.apps.files.input_file import InputLine
from specstep.apps.lines.order import Order, RefusedBody
from specstep.core.outputs import CompletionOutput, RequestOutput
from specstep.core.results import TokenLogprobs


def line_to_json(line: InputLine, outcome: Order | ValueError) -> tuple[dict[str, Any], str | None]:
    """Returns the record of an input's line, and why the line failed if it did."""
    record, error = (_batch_record if line.is_batch else _own_record)(line, outcome)
    return record | ({"metadata": line.metadata} if line.metadata else {}), error


def _own_record(line: InputLine, outcome: Order | ValueError) -> tuple[dict[str, Any], str | None]:
    record: dict[str, Any] = {"id": line.id, "line": line.number}
    if isinstance(outcome, ValueError):
        record |= {"finish_reason": "error", "error": str(outcome)}
    else:
        record |= result_to_json(outcome.results[0])
    if "error" in record:
        record["error"] = f"line {line.number}: {record['error']}"
    return record, record.get("error")


def _batch_record(
    line: InputLine, outcome: Order | ValueError
) -> tuple[dict[str, Any], str | None]:
    """OpenAI parts results from failures by file. In one file, every failure has an `error`."""
    record = {"id": line.id, "custom_id": line.fields.get("custom_id"), "response": None}
    status, body, code, message = 200, None, "invalid_request", None
    try:
        if isinstance(outcome, ValueError):
            raise outcome
        assert outcome.respond
        body = outcome.respond(outcome.results)
    except ValueError as error:
        message = f"line {line.number}: {error}"
        if isinstance(error, RefusedBody):
            status, body = error.status, error.body
            code = body["error"]["code"] or body["error"]["type"]
    if body:
        record["response"] = {"status_code": status, "request_id": f"req_{line.key}", "body": body}
    record["error"] = message and {"code": code, "message": message}
    return record | {"line": line.number}, message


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
