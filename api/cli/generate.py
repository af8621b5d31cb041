"""`specstep generate`."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from specstep.cli.options import ModelFlags, SamplingFlags
from specstep.cli.terminal import json_line, say, write
from specstep.core.launch import launched_rank

if TYPE_CHECKING:
    from specstep import LLM, SamplingParams
    from specstep.cli.input_file import InputLine
    from specstep.cli.output_file import OutputFile
    from specstep.prompts import Prompt


def generate(
    prompt: Annotated[str | None, Argument(help="The prompt.", show_default=False)] = None,
    *,
    models: ModelFlags,
    sampling: SamplingFlags,
    chat: Annotated[
        bool | None,
        Option(help="Send text as a user's message. The default where there is a chat template."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print each result as JSON.")] = False,
    trace: Annotated[bool, Option("--trace", help="Colour tokens by their source.")] = False,
    input_path: Annotated[
        Path | None, Option("--input", help="JSON Lines, or one prompt a line; - is stdin.")
    ] = None,
    input_format: Annotated[str, Option(help="auto, jsonl or text.")] = "auto",
    encoding: Annotated[str | None, Option(help="The input's, if it is not Unicode.")] = None,
    output_path: Annotated[Path | None, Option("--output", help="Where results go.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an existing output.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing one.")] = False,
) -> None:
    """Answers a prompt, or a file of them."""
    for is_wrong, message in (
        ((prompt is None) == (input_path is None), "give either a prompt or --input FILE"),
        (prompt == "", "the prompt is empty"),
        (output_path and not input_path, "--output needs --input"),
        ((resume or overwrite) and not output_path, "--resume and --overwrite need --output"),
        (resume and overwrite, "--resume and --overwrite exclude each other"),
        (trace and (as_json or input_path), "--trace is for one prompt, without --json"),
    ):
        if is_wrong:
            raise BadParameter(message)
    params = sampling.params()
    if input_path is None:
        from specstep.cli.run_prompt import run_prompt

        with models.load() as llm:
            encoded = _to_prompt(llm, chat, prompt or "")
            run_prompt(llm, encoded, params, as_json=as_json, trace=trace)
        return
    if launched_rank():  # Rank 0 alone reads and writes the files.
        with models.load() as llm:
            llm._driver.follow()
        return

    from specstep.cli.input_file import read_input
    from specstep.cli.output_file import OutputFile

    lines = read_input(input_path, input_format, encoding)
    with ExitStack() as stack:
        output = None
        if output_path:
            if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
                raise BadParameter("--output is the input file")
            keys = {line.key for line in lines}
            output = OutputFile(output_path, keys, resume=resume, overwrite=overwrite)
            stack.enter_context(closing(output))
        if _run_file(stack.enter_context(models.load()), lines, params, chat, output):
            raise Exit(1)


def _run_file(
    llm: "LLM",
    lines: "list[InputLine]",
    params: "SamplingParams",
    chat: bool | None,
    output: "OutputFile | None",
) -> int:
    from specstep.cli.run_file import run_lines

    report: Callable[[str, dict[str, Any]], None] = output.append if output else _print_record
    if output:
        output.start()
        if output.done:
            say(f"Resuming: {len(output.done)} of {len(lines)} lines have their results")
        lines = [line for line in lines if line.key not in output.done]
    return run_lines(llm, lines, params, partial(_to_prompt, llm, chat), report)


def _print_record(key: str, record: dict[str, Any]) -> None:
    write(json_line(record))


def _to_prompt(llm: "LLM", chat: bool | None, text: str) -> "Prompt":
    if chat is None:
        chat = bool(getattr(llm.tokenizer, "chat_template", None))
    return llm.encode_chat([{"role": "user", "content": text}]) if chat and text else text
