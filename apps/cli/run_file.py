"""Runs a file of prompts, and reports each result as it finishes."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

from specstep.apps.cli.answer_settings import AnswerSettings
from specstep.apps.cli.line_requests import LineRequests
from specstep.apps.cli.options import ModelFlags
from specstep.apps.cli.output_file import OutputFile
from specstep.apps.cli.progress import progress_bars
from specstep.apps.cli.records import result_to_json
from specstep.apps.cli.summary import Summary
from specstep.apps.files.input_file import InputLine
from specstep.apps.terminal import json_line, say, write
from specstep.core.outputs import RequestOutput
from specstep.executor.job import Job
from specstep.llm import LLM

_Report = Callable[[InputLine, dict[str, Any], RequestOutput | None], None]


def print_results(requests: LineRequests, lines: Sequence[InputLine]) -> int:
    """Answers the lines on stdout, and returns how many failed."""
    return _run_lines(requests, lines, lambda _, record, __: write(json_line(record)))


def save_results(
    requests: LineRequests, lines: Sequence[InputLine], output: OutputFile, flags: ModelFlags
) -> int:
    """Answers the lines that the output lacks, and returns how many failed."""
    settings = AnswerSettings(requests.llm, flags, requests)
    if num_unchecked := output.start(settings.find_change):
        say(f"warning: {num_unchecked} results have no record of their settings to check")
    if output.done:
        say(f"Resuming: {len(output.done)} of {len(lines)} lines have their results")

    def report(line: InputLine, record: dict[str, Any], result: RequestOutput | None) -> None:
        if result:
            record["settings"] = settings.record(line, result)
        output.append(line.key, record)

    return _run_lines(requests, [line for line in lines if line.key not in output.done], report)


def _run_lines(requests: LineRequests, lines: Sequence[InputLine], report: _Report) -> int:
    """Reports each line with its record, and with its result unless it failed."""
    summary, num_failed, num_cut = Summary(), 0, 0
    with progress_bars("Generating") as update:
        update("answers", 0, len(lines))
        finished = _as_finished(requests.llm, lines, requests.create_job)
        for count, (line, result) in enumerate(finished, 1):
            record: dict[str, Any] = {"id": line.id, "line": line.number}
            answer = None
            if isinstance(result, ValueError):
                record |= {"finish_reason": "error", "error": str(result)}
            else:
                record |= result_to_json(result)
                summary.add(result)
                answer = None if "error" in record else result
            if answer:
                outputs = answer.outputs
                num_cut += any(one.finish_reason == "length" and one.token_ids for one in outputs)
            else:
                record["error"] = f"line {line.number}: {record['error']}"
                say(f"error: {record['error']}")
                num_failed += 1
            report(line, record | ({"metadata": line.metadata} if line.metadata else {}), answer)
            update("answers", count, len(lines))
    cut = f", {num_cut} of them cut by a limit" if num_cut else ""
    say(f"{len(lines) - num_failed} of {len(lines)} lines answered{cut}; {summary}")
    return num_failed


def _as_finished(
    llm: LLM, lines: Sequence[InputLine], create_job: Callable[[InputLine], Job]
) -> Iterator[tuple[InputLine, RequestOutput | ValueError]]:
    """Keeps the engine's queue fed, without building every request at once."""
    engine, unread = llm.engine, iter(lines)
    window = 2 * engine.limits.max_batch_size
    running: dict[Job, InputLine] = {}
    while (new_lines := list(islice(unread, window - len(running)))) or running:
        jobs = {}
        for line in new_lines:
            try:
                jobs[create_job(line)] = line
            except ValueError as error:
                yield line, error
        running.update(jobs)
        engine.submit(jobs)
        engine.run_until(lambda: not running or any(job.is_finished for job in running))
        for job in [job for job in running if job.is_finished]:
            yield running.pop(job), next(engine.take_parts(job))
