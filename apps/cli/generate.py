"""`specstep generate`."""

import os
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from specstep.apps.cli.options import (
    ModelFlags,
    ProtocolFlags,
    SamplingFlags,
    read_sampling_flags,
    sampling_fields,
)
from specstep.apps.terminal import say
from specstep.ranks.launch import launched_rank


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
        Path | None,
        Option("--input", help="JSON Lines, an OpenAI batch, a table or text; - is stdin."),
    ] = None,
    input_format: Annotated[str, Option(help="auto, jsonl, batch, csv, tsv or text.")] = "auto",
    encoding: Annotated[str | None, Option(help="The input's, if it is not Unicode.")] = None,
    output_path: Annotated[Path | None, Option("--output", help="Where results go.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on with an existing output.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing one.")] = False,
    protocol: ProtocolFlags,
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
    params = read_sampling_flags(sampling)

    from specstep.apps.lines.requests import LineRequests, as_message, check_batch, uses_chat

    if prompt is not None:
        from specstep.apps.cli.run_prompt import run_prompt

        protocol.refuse()
        if not as_json and (params.logprobs, params.prompt_logprobs) != (None, None):
            say("warning: logprobs are shown only with --json")
        with models.load() as llm:
            encoded = as_message(llm, prompt) if uses_chat(llm, chat) else prompt
            run_prompt(llm, encoded, params, as_json=as_json, trace=trace)
        return
    if launched_rank():  # Rank 0 alone reads and writes the files.
        with models.load() as llm:
            llm.engine.follow()
        return

    from specstep.apps.cli.output_file import OutputFile
    from specstep.apps.cli.run_file import print_results, save_results
    from specstep.apps.files.input_file import read_input, read_source

    assert input_path is not None
    data = read_source(input_path)
    if output_path and _holds_input(output_path, input_path, data):
        raise BadParameter("--output is the input file")
    lines = read_input(input_path, input_format, encoding, data)
    flags = sampling_fields(sampling)
    check_batch(lines, flags, chat, models.model)
    if not lines[0].is_batch:
        protocol.refuse()
    with ExitStack() as stack:
        output = None
        if output_path:
            output = OutputFile(output_path, lines, resume=resume, overwrite=overwrite)
            stack.enter_context(closing(output))
        llm = stack.enter_context(models.load(**protocol.parsers))
        requests = LineRequests(
            llm, flags, uses_chat(llm, chat), models.random_seed, protocol.generation_config
        )
        if output:
            num_failed = save_results(requests, lines, output, models)
        else:
            num_failed = print_results(requests, lines)
        if num_failed:
            raise Exit(1)


def _holds_input(output: Path, source: Path, data: bytes) -> bool:
    """Says whether writing the output would destroy the prompts, which are `data`."""
    if not output.is_file():
        return False
    is_stdin = str(source) == "-"
    if not is_stdin and source.is_file():
        return output.samefile(source)
    with suppress(OSError):  # Python's own streams have no descriptor.
        if is_stdin and os.path.samestat(os.fstat(sys.stdin.fileno()), output.stat()):
            return True
    # A pipe does not say where its bytes came from, and may have brought only some of the lines,
    # or have added to each.
    piped, held = (list(filter(bytes.strip, b.splitlines())) for b in (data, output.read_bytes()))
    is_wrapped = len(held) == len(piped) and all(map(bytes.__contains__, piped, held))
    return bool(piped) and (is_wrapped or set(piped) <= set(held))
