"""Suites that time one kind of work on a few engines, and compare them."""

import tempfile
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from specstep.apps.bench import peers
from specstep.apps.bench.checkpoints import write_misleading, write_random_head
from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.engines.own import OwnEngine
from specstep.apps.bench.figures import Record, Tables
from specstep.apps.bench.run import Run
from specstep.apps.bench.texts import EDITS, PASSAGE, QUESTIONS
from specstep.models.loaded_model import open_model

_PREFILL_TOKENS = 512
_PREFIX_TOKENS = 1000
_SLOTS = 8
_FULL_BATCH = 32


def prediction(run: Run) -> None:
    """Rewrites a text with small edits: plainly, with the draft, and with `prediction` too."""
    for precision in run.selection.precisions:
        spec, turns = run.own(precision), []
        for edits in EDITS[: 1 if run.config.quick else None]:
            ask = f"Change {edits} in this text. Reply with the whole text only.\n\n{PASSAGE}"
            work = Work(prompts=[run.encode(ask)], max_tokens=2 * run.config.max_tokens)
            predicted = {"with prediction": (spec, replace(work, options={"prediction": PASSAGE}))}
            turns.append(run.plain_and_speculative(spec, work) | predicted)
        run.take_turns("prediction", precision, "a rewrite", turns)


def prefill(run: Run) -> None:
    """Runs a prompt of 512 tokens, here and in the peers."""
    work = Work(prompts=[_passage(run, _PREFILL_TOKENS)], max_tokens=1)
    for precision in run.selection.precisions:
        # The file that decodes fastest need not be the one that prefills fastest.
        servers = peers.llama_files(run, precision, _PREFILL_TOKENS)
        arms: dict[str, Any] = {f"llama.cpp {path}": (spec, work) for path, spec in servers.items()}
        pipelines = peers.openvino_plain(run, precision)
        arms |= {f"OpenVINO {name}": (spec, work) for name, spec in pipelines.items()}
        arms["specstep"] = run.own(precision), work
        turns = [arms] * (1 if run.config.quick else 3)
        run.take_turns("prefill", precision, f"{_PREFILL_TOKENS} tokens", turns)


def prefix(run: Run) -> None:
    """Sends a prompt of 1,000 tokens twice, with prefix caching on."""
    for precision in run.selection.precisions:
        spec = run.own(precision, enable_prefix_caching=True)
        work = Work(prompts=[_passage(run, _PREFIX_TOKENS)], max_tokens=1)
        labels = {"suite": "prefix", "precision": precision}
        # One record holds both, since the second time means nothing in another process.
        run.ask(labels, spec, _twice, work)


def worst_case(run: Run) -> None:
    """Compares with plain decoding: the real draft at batch 32, and one that is never right."""
    config = run.config
    batched = questions(run, _FULL_BATCH, max(3 * config.max_tokens // 8, 2))
    works = [Work([run.encode(ask)], config.max_tokens, ignore_eos=True) for ask in QUESTIONS]
    source = {"revision": config.llm["draft_revision"]}
    source["trust_remote_code"] = config.llm["trust_remote_code"]
    with tempfile.TemporaryDirectory() as folder:
        if run.is_whole_model(config.drafts[0]):
            write_misleading(config.drafts[0], Path(folder), **source)
        else:
            write_random_head(
                open_model(config.llm["model"], revision=config.llm["revision"]).config,
                Path(folder),
            )
        for precision in run.selection.precisions:
            turns = [run.plain_and_speculative(run.own(precision), batched)] * config.turns
            run.take_turns("worst-case", precision, f"batch {_FULL_BATCH}", turns, rehearses=True)

            spec = run.own(precision, draft=folder, draft_revision=None, draft_layers=None)
            turns = [run.plain_and_speculative(spec, work) for work in works[: config.turns]]
            run.take_turns("worst-case", precision, "a draft model that is never right", turns)


def batch(run: Run) -> None:
    """Runs 8 prompts at once: plainly, with the draft, and in each of the peers' forms."""
    work = questions(run, _SLOTS, max(run.config.max_tokens // 2, 2))
    context = max(map(len, work.prompts)) + 2 * run.config.max_tokens
    for precision in run.selection.precisions:
        arms: dict[str, Any] = {
            name: (replace(spec, slots=_SLOTS, context=context), work)
            for name, spec in peers.llama_engines(run, precision).items()
        }
        forms = peers.openvino_engines(run, precision)
        arms |= {name: form.arm(work) for name, form in forms.items()}
        turns = [arms | run.plain_and_speculative(run.own(precision), work)] * run.config.turns
        run.take_turns("batch", precision, f"batch {_SLOTS}", turns, rehearses=True)


def summarize_prefix(records: list[Record]) -> Tables:
    """Sets the second time beside the first."""
    rows = []
    for record in records:
        first, second = record["value"]
        times = {"first, s": first, "repeated, s": second, "repeated / first": second / first}
        rows.append({"precision": record["precision"], **times})
    return {f"prefix: time to the first token after {_PREFIX_TOKENS} tokens": rows}


def _twice(engine: OwnEngine, work: Work) -> list[float]:
    return [engine.run(work).first_token_seconds for _ in range(2)]


def _passage(run: Run, length: int) -> list[int]:
    return list(islice(cycle(run.tokenizer.encode(PASSAGE, add_special_tokens=False)), length))


def questions(run: Run, count: int, max_tokens: int) -> Work:
    """Returns a batch of short prompts, which all run to `max_tokens`."""
    # A chat template would be most of each prompt, and leave little of the time to decoding.
    prompts = [run.tokenizer.encode(f"Task: {ask}\nAnswer:") for ask in QUESTIONS[:count]]
    return Work(prompts=prompts, max_tokens=max_tokens, ignore_eos=True)
