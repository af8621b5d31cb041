"""Runs a file of prompts, and reports each result as it finishes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from specstep.cli.input_file import InputLine
from specstep.cli.progress import progress_bars
from specstep.cli.records import params_from_json, result_to_json
from specstep.cli.summary import Summary
from specstep.cli.terminal import say
from specstep.core.sampling_params import SamplingParams
from specstep.job import Job
from specstep.llm import LLM
from specstep.outputs import RequestOutput
from specstep.prompts import Prompt


def run_lines(
    llm: LLM,
    lines: Sequence[InputLine],
    defaults: SamplingParams,
    to_prompt: Callable[[str], Prompt],
    report: Callable[[str, dict[str, Any]], None],
) -> int:
    """Runs the lines, and returns how many failed.

    Args:
        llm: The models.
        lines: The input.
        defaults: The options that a line does not set.
        to_prompt: Makes a prompt of a line's text.
        report: Takes each line's key and record.
    """

    def create_job(line: InputLine) -> Job:
        if line.error:
            raise ValueError(line.error)
        prompt: Any = line.fields.get("prompt")
        if prompt is None:
            prompt = llm.encode_chat(line.fields["messages"])
        elif isinstance(prompt, str):
            prompt = to_prompt(prompt)
        return llm._builder.create(prompt, params_from_json(defaults, line.options), streams=False)

    summary, num_failed = Summary(), 0
    with progress_bars("Generating") as update:
        update("answers", 0, len(lines))
        for count, (line, result) in enumerate(_as_finished(llm, lines, create_job), 1):
            record: dict[str, Any] = {"id": line.id, "line": line.number}
            if isinstance(result, ValueError):
                record |= {"finish_reason": "error", "error": str(result)}
            else:
                record |= result_to_json(result)
                summary.add(result)
            if "error" in record:
                record["error"] = f"line {line.number}: {record['error']}"
                say(f"error: {record['error']}")
                num_failed += 1
            report(line.key, record | ({"metadata": line.metadata} if line.metadata else {}))
            update("answers", count, len(lines))
    say(f"{len(lines) - num_failed} of {len(lines)} lines answered; {summary}")
    return num_failed


def _as_finished(
    llm: LLM, lines: Sequence[InputLine], create_job: Callable[[InputLine], Job]
) -> Iterator[tuple[InputLine, RequestOutput | ValueError]]:
    """Keeps the executor's queue fed, without building every request at once."""
    driver, unread = llm._driver, iter(lines)
    window = 2 * driver.executor.scheduler.limits.max_batch_size
    running: dict[Job, InputLine] = {}
    while (new_lines := list(islice(unread, window - len(running)))) or running:
        jobs = {}
        for line in new_lines:
            try:
                jobs[create_job(line)] = line
            except ValueError as error:
                yield line, error
        running.update(jobs)
        driver.submit(jobs)
        driver.run_until(lambda: not running or any(job.is_finished for job in running))
        for job in [job for job in running if job.is_finished]:
            yield running.pop(job), next(driver.take_parts(job))
