"""Runs one prompt and shows its output."""

import os
from collections import Counter
from collections.abc import Callable

from specstep.apps.cli.records import first_error, result_to_json
from specstep.apps.cli.summary import Summary
from specstep.apps.terminal import json_line, printable, say, write
from specstep.core.errors import SpecstepError
from specstep.core.outputs import CompletionOutput
from specstep.core.sampling_params import SamplingParams
from specstep.core.text import Detokenizer
from specstep.executor.admission import Prompt
from specstep.llm import LLM

_COLOURS = {
    "accepted": "\x1b[32m",
    "corrected": "\x1b[31m",
    "bonus": "\x1b[34m",
    "plain": "\x1b[39m",
}
_MARKS = {"accepted": "[{}]", "corrected": "<{}>", "bonus": "{{{}}}", "plain": "{}"}


def run_prompt(
    llm: LLM, prompt: Prompt, params: SamplingParams, *, as_json: bool, trace: bool
) -> None:
    """Streams the text to stdout, or prints the whole result as JSON."""
    summary = Summary()
    # Several samples would interleave, so they are shown once they are whole.
    streams = params.n == 1 and not as_json
    results = llm.stream(prompt, params) if streams else llm.generate([prompt], params)
    render = _tracer(llm, params) if trace else lambda output: printable(output.text)
    error = None
    lengths: Counter[int] = Counter()
    cut: list[int] = []
    try:
        for result in results:
            summary.add(result)
            error = error or first_error(result)
            lengths.update({output.index: len(output.token_ids) for output in result.outputs})
            cut += [output.index for output in result.outputs if output.finish_reason == "length"]
            if as_json:
                write(json_line(result_to_json(result)))
                continue
            for output in result.outputs:
                write(("\n\n" if output.index else "") + render(output))
    finally:
        if not as_json:
            write("\n")
    if error:
        raise SpecstepError(error)
    if cut and params.max_tokens != 0:
        what = "the answer was" if params.n == 1 else f"{len(cut)} of {params.n} answers were"
        limit = f"the context limit of {llm.max_seq_len} tokens (--max-seq-len)"
        if lengths[cut[0]] == params.max_tokens:
            limit = f"the limit of {params.max_tokens} tokens (--max-tokens)"
        say(f"warning: {what} cut short by {limit}")
    say(str(summary))


def _tracer(llm: LLM, params: SamplingParams) -> Callable[[CompletionOutput], str]:
    """Shows the key, and returns a function that marks each token by how it came about."""
    use_marks = bool(os.environ.get("NO_COLOR"))
    detokenizers: dict[int, Detokenizer] = {}

    def mark(source: str, text: str) -> str:
        if not text:
            return ""
        return _MARKS[source].format(text) if use_marks else f"{_COLOURS[source]}{text}\x1b[0m"

    def render(output: CompletionOutput) -> str:
        fresh = Detokenizer(llm.tokenizer, (), params.skip_special_tokens)
        detokenizer = detokenizers.setdefault(output.index, fresh)
        return "".join(
            mark(source, printable(detokenizer.push(token)))
            for token, source in zip(output.token_ids, output.token_sources, strict=True)
        )

    styles = _MARKS if use_marks else {"accepted": "green", "corrected": "red", "bonus": "blue"}
    say(", ".join(f"{source}: {style.format('so')}" for source, style in styles.items()))
    return render
