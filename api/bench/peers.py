"""Sets each peer up at its fastest, by short sweeps that are saved with the results."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from specstep.bench.config import STORED
from specstep.bench.engines.base import EngineSpec, Work
from specstep.bench.engines.hugging_face import TransformersSpec
from specstep.bench.engines.llama_cpp import LlamaSpec, draft_flags, ngram_flags
from specstep.bench.figures import Tables, Totals, group
from specstep.bench.prompts import shortest
from specstep.bench.results import Record
from specstep.bench.run import Case, Run

LLAMA_PLAIN, LLAMA_DRAFT, LLAMA_NGRAM = "llama.cpp plain", "llama.cpp draft", "llama.cpp n-gram"

# Room in a llama.cpp slot for drafts beyond the last token.
_SPARE_TOKENS = 64
_TRANSFORMERS_TOKENS = 8

Spec = TypeVar("Spec", bound=EngineSpec)


def llama_files(run: Run, precision: str, num_tokens: int) -> dict[str, LlamaSpec]:
    """Returns a plain server with room for `num_tokens` for each of the user's files."""
    llama = run.config.llama
    if llama is None or not any(name.startswith("llama") for name in run.selection.engines):
        return {}
    if not llama.ggufs[precision]:
        run.say(f"llama.cpp is left out: no GGUF file was given for the {precision} weights")
    context = num_tokens + _SPARE_TOKENS
    return {
        path: LlamaSpec(server=llama.server, gguf=path, context=context, flags=(*llama.flags,))
        for path in llama.ggufs[precision]
    }


def llama_engines(run: Run, precision: str) -> dict[str, LlamaSpec]:
    """Returns the selected forms of llama.cpp by name."""
    llama, wanted = run.config.llama, run.selection.engines
    longest = max(len(run.encode(prompt)) for prompt in run.prompts)
    if not (llama and (files := llama_files(run, precision, longest + run.config.max_tokens))):
        return {}
    plain = _fastest(run, precision, LLAMA_PLAIN, files, _sweep(run, 1, 24))
    candidates: dict[str, dict[str, tuple[str, ...]]] = {}
    if "llama-plain" in wanted:
        candidates[LLAMA_PLAIN] = {"": ()}
    if "llama-draft" in wanted and llama.draft_gguf:
        candidates[LLAMA_DRAFT] = {
            f"{length},{p_min}": draft_flags(llama.draft_gguf, length, p_min)
            for length, p_min in llama.draft_settings[precision]
        }
    if "llama-ngram" in wanted:
        candidates[LLAMA_NGRAM] = {f"{n},{m}": ngram_flags(n, m) for n, m in llama.ngram_settings}
    works = _sweep(run, 2, 32) if run.config.quick else _sweep(run, 3, 64)
    engines = {}
    for name, settings in candidates.items():
        specs = {
            setting: dataclasses.replace(plain, flags=(*flags, *plain.flags))
            for setting, flags in settings.items()
        }
        engines[name] = _fastest(run, precision, name, specs, works)
    return engines


def transformers_engine(run: Run) -> TransformersSpec:
    """Returns transformers in its faster dtype, assisted by the first draft that is a model."""
    llm = run.config.llm
    names = ("model", "device", "revision", "draft_revision", "trust_remote_code")
    draft = next((draft for draft in run.config.drafts if draft != "ngram"), None)
    specs = {
        dtype: TransformersSpec(draft=draft, dtype=dtype, **{name: llm[name] for name in names})
        for dtype in run.config.transformers_dtypes
    }
    works = _sweep(run, 1, _TRANSFORMERS_TOKENS, speculates=False)
    return _fastest(run, STORED, "transformers", specs, works)


def summarize(records: list[Record]) -> Tables:
    """Lists each setting that a sweep tried."""
    rows = [
        {"precision": precision, "engine": engine, "setting": setting}
        | {"tokens/s": Totals.of(timings).decode_speed}
        for (precision, engine, setting), timings in group(
            records, "precision", "engine", "setting"
        ).items()
    ]
    return {"Sweeps of the peers' settings; the fastest is used": rows}


def _sweep(run: Run, num_prompts: int, max_tokens: int, speculates: bool = True) -> dict[str, Work]:
    max_tokens = min(max_tokens, run.config.max_tokens)
    return {
        prompt.key: Work(prompts=[run.encode(prompt)], max_tokens=max_tokens, speculates=speculates)
        for prompt in shortest(run.prompts, num_prompts)
    }


def _fastest(
    run: Run, precision: str, engine: str, specs: Mapping[str, Spec], works: dict[str, Work]
) -> Spec:
    labels = {"precision": precision, "engine": engine}

    def speed(setting: str) -> float:
        own = {"suite": "tuning", **labels, "setting": setting}
        run.time([Case(own | {"prompt": key}, specs[setting], works[key]) for key in works])
        return Totals.of(run.results.select(**own)).decode_speed or 0.0

    if len(specs) == 1:
        return next(iter(specs.values()))
    # The choice is saved, so that a run resumed on more prompts keeps to it.
    return specs[run.results.once({"suite": "choice", **labels}, lambda: max(specs, key=speed))]
