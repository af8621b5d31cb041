"""Suites that time one kind of work on a few engines, and compare them."""

import dataclasses
from itertools import cycle, islice

from specstep.apps.bench import peers
from specstep.apps.bench.engines.base import EngineSpec, Work
from specstep.apps.bench.engines.own import OwnEngine
from specstep.apps.bench.figures import Tables, Totals, group, ratio
from specstep.apps.bench.results import Record
from specstep.apps.bench.run import Case, Run
from specstep.apps.bench.suites.decode import PLAIN
from specstep.apps.bench.texts import EDITS, PASSAGE, QUESTIONS

_SPECULATIVE = "specstep speculative"
_PREFILL_TOKENS = 512
_PREFIX_TOKENS = 1000
_SLOTS = 8
_FULL_BATCH = 32

_Arms = dict[str, tuple[EngineSpec, Work]]


def prediction(run: Run) -> None:
    """Rewrites a text with small edits: plainly, with the draft, and with `prediction` too."""
    for precision in run.selection.precisions:
        spec = run.own(precision)
        for turn, edits in enumerate(EDITS[: 1 if run.config.quick else None]):
            ask = f"Change {edits} in this text. Reply with the whole text only.\n\n{PASSAGE}"
            work = Work(prompts=[run.encode(ask)], max_tokens=2 * run.config.max_tokens)
            arms = _plain_and_speculative(run, spec, work)
            arms["with prediction"] = spec, dataclasses.replace(work, prediction=PASSAGE)
            _time(run, "prediction", precision, "a rewrite", turn, arms)


def prefill(run: Run) -> None:
    """Runs a prompt of 512 tokens, here and in llama.cpp."""
    work = Work(prompts=[_passage(run, _PREFILL_TOKENS)], max_tokens=1)
    for precision in run.selection.precisions:
        # The file that decodes fastest need not be the one that prefills fastest.
        servers = peers.llama_files(run, precision, _PREFILL_TOKENS)
        arms: _Arms = {f"llama.cpp {path}": (spec, work) for path, spec in servers.items()}
        arms["specstep"] = run.own(precision), work
        for turn in _turns(run):
            _time(run, "prefill", precision, f"{_PREFILL_TOKENS} tokens", turn, arms)


def prefix(run: Run) -> None:
    """Sends a prompt of 1,000 tokens twice, with prefix caching on."""
    for precision in run.selection.precisions:
        spec = run.own(precision, caches=True)
        work = Work(prompts=[_passage(run, _PREFIX_TOKENS)], max_tokens=1)
        labels = {"suite": "prefix", "precision": precision}
        # One record holds both, since the second time means nothing in another process.
        run.ask(labels, spec, _twice, work)


def worst_case(run: Run) -> None:
    """Compares with plain decoding: the real draft at batch 32, and one that is never right."""
    tokens = run.config.max_tokens
    for precision in run.selection.precisions:
        work = _questions(run, _FULL_BATCH, max(3 * tokens // 8, 2))
        arms = _plain_and_speculative(run, run.own(precision), work)
        _time(run, "worst-case", precision, f"batch {_FULL_BATCH}", 0, arms)

        spec = dataclasses.replace(run.own(precision), misleads=True)
        for turn in _turns(run):
            work = Work(prompts=[run.encode(QUESTIONS[turn])], max_tokens=tokens, ignore_eos=True)
            arms = _plain_and_speculative(run, spec, work)
            _time(run, "worst-case", precision, "a draft that is never right", turn, arms)


def batch(run: Run) -> None:
    """Runs 8 prompts at once, here and in llama.cpp with 8 slots."""
    work = _questions(run, _SLOTS, max(run.config.max_tokens // 2, 2))
    context = max(map(len, work.prompts)) + 2 * run.config.max_tokens
    for precision in run.selection.precisions:
        arms: _Arms = {
            name: (dataclasses.replace(spec, slots=_SLOTS, context=context), work)
            for name, spec in peers.llama_engines(run, precision).items()
        }
        arms[_SPECULATIVE if run.config.drafts else PLAIN] = run.own(precision), work
        _time(run, "batch", precision, f"batch {_SLOTS}", 0, arms)


def compare(figure: str, records: list[Record]) -> Tables:
    """Sets each engine beside the fastest baseline, by the property of `Totals` that is named."""
    rows = []
    for (precision, case), part in group(records, "precision", "case").items():
        engines = {name: Totals.of(own) for name, own in group(part, "engine").items()}
        speeds = {name: getattr(totals, figure) for name, totals in engines.items()}
        baselines = [name for name in engines if name.startswith("llama.cpp")] or [PLAIN]
        against = max(baselines, key=lambda name: speeds.get(name) or 0)
        for name, totals in engines.items():
            row = {"precision": precision, "case": case, "engine": name, "tokens/s": speeds[name]}
            row |= {"against": against, "ratio": ratio(speeds[name], speeds.get(against))}
            if totals["decode_tokens"]:
                row |= {"acceptance": totals.acceptance, "tokens a step": totals.tokens_a_step}
            rows.append(row)
    return {f"{records[0]['suite']}: {figure.replace('_', ' ')}": rows}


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


def _questions(run: Run, count: int, max_tokens: int) -> Work:
    # A chat template would be most of each prompt, and leave little of the time to decoding.
    prompts = [run.tokenizer.encode(f"Task: {ask}\nAnswer:") for ask in QUESTIONS[:count]]
    return Work(prompts=prompts, max_tokens=max_tokens, ignore_eos=True)


def _turns(run: Run) -> range:
    return range(1 if run.config.quick else 3)


def _plain_and_speculative(run: Run, spec: EngineSpec, work: Work) -> _Arms:
    arms: _Arms = {PLAIN: (spec, dataclasses.replace(work, speculates=False))}
    return arms | ({_SPECULATIVE: (spec, work)} if run.config.drafts else {})


def _time(run: Run, suite: str, precision: str, case: str, turn: int, arms: _Arms) -> None:
    labels = {"suite": suite, "precision": precision, "case": case, "turn": turn}
    run.time([Case(labels | {"engine": name}, *arm) for name, arm in arms.items()])
