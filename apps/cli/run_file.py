"""Runs a file of prompts, and reports each result as it finishes."""

from collections.abc import Callable, Sequence
from typing import Any

from specstep.apps.cli.answer_settings import AnswerSettings
from specstep.apps.cli.options import ModelFlags
from specstep.apps.cli.output_file import OutputFile
from specstep.apps.cli.progress import progress_bars
from specstep.apps.cli.records import line_to_json
from specstep.apps.cli.summary import Summary
from specstep.apps.files.input_file import InputLine
from specstep.apps.lines.order import Order, as_finished
from specstep.apps.lines.requests import LineRequests
from specstep.apps.terminal import json_line, say, write

_Report = Callable[[InputLine, dict[str, Any], Order | None], None]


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

    def report(line: InputLine, record: dict[str, Any], order: Order | None) -> None:
        if order:
            record["settings"] = settings.record(line, order)
        output.append(line.key, record)

    return _run_lines(requests, [line for line in lines if line.key not in output.done], report)


def _run_lines(requests: LineRequests, lines: Sequence[InputLine], report: _Report) -> int:
    """Reports each line with its record, and with its order unless it failed."""
    engine, summary, num_failed, num_cut = requests.llm.engine, Summary(), 0, 0
    with progress_bars("Generating") as update:
        update("answers", 0, len(lines))
        # The engine's queue is kept fed, without building every request at once.
        finished = as_finished(engine, lines, requests.order, 2 * engine.limits.max_batch_size)
        for count, (line, outcome) in enumerate(finished, 1):
            record, error = line_to_json(line, outcome)
            order = outcome if isinstance(outcome, Order) else None
            for result in order.results if order else ():
                summary.add(result)
            if order and not error:
                outputs = (one for result in order.results for one in result.outputs)
                num_cut += any(one.finish_reason == "length" and one.token_ids for one in outputs)
            else:
                say(f"error: {error}")
                num_failed += 1
            report(line, record, None if error else order)
            update("answers", count, len(lines))
    cut = f", {num_cut} of them cut by a limit" if num_cut else ""
    say(f"{len(lines) - num_failed} of {len(lines)} lines answered{cut}; {summary}")
    return num_failed
