"""Sets each peer up at its fastest, by short sweeps that are saved with the results."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from specstep.apps.bench.config import STORED, LlamaConfig
from specstep.apps.bench.engines.base import EngineSpec, Work
from specstep.apps.bench.engines.hugging_face import TransformersSpec
from specstep.apps.bench.engines.llama_cpp import LlamaSpec, speculation_flags
from specstep.apps.bench.engines.open_vino import OpenVinoSpec
from specstep.apps.bench.figures import Record, Tables, Totals, group
from specstep.apps.bench.prompts import one_for_each_task, shortest
from specstep.apps.bench.run import Case, Run

LLAMA_PLAIN, LLAMA_DRAFT, LLAMA_NGRAM = "llama.cpp plain", "llama.cpp draft", "llama.cpp n-gram"
OPENVINO_PLAIN, OPENVINO_DRAFT = "OpenVINO plain", "OpenVINO draft"
NAMES = ("llama.cpp", "OpenVINO")
"""How the names of each peer's forms start."""

# Room in a llama.cpp slot for drafts beyond the last token.
_SPARE_TOKENS = 64
_TRANSFORMERS_TOKENS = 8
# What a sweep keeps of each end of its long prompt, since every setting must prefill it.
_END_TOKENS = 96

Spec = TypeVar("Spec", bound=EngineSpec, covariant=True)


@dataclasses.dataclass(frozen=True)
class Form(Generic[Spec]):
    """An engine, and the `Work.options` that go with it."""

    spec: Spec
    options: dict[str, Any] = dataclasses.field(default_factory=dict)

    def arm(self, work: Work) -> tuple[Spec, Work]:
        """Pairs the engine with the work, under its options."""
        return self.spec, dataclasses.replace(work, options=self.options)


def llama_files(run: Run, precision: str, num_tokens: int) -> dict[str, LlamaSpec]:
    """Returns a plain server with room for `num_tokens` for each of the user's files."""
    llama = run.config.llama
    if llama is None or not any(name.startswith("llama") for name in run.selection.engines):
        return {}
    if not (paths := llama.ggufs.get(precision, [])):
        run.say(f"llama.cpp is left out: no GGUF file was given for the {precision} weights")
    context = num_tokens + _SPARE_TOKENS
    return {
        path: LlamaSpec(server=llama.server, gguf=path, context=context, flags=(*llama.flags,))
        for path in paths
    }


def llama_engines(run: Run, precision: str) -> dict[str, LlamaSpec]:
    """Returns the selected forms of llama.cpp by name."""
    llama, wanted = run.config.llama, run.selection.engines
    longest = max(len(run.encode(prompt)) for prompt in run.prompts)
    if not (llama and (files := llama_files(run, precision, longest + run.config.max_tokens))):
        return {}
    plain = files[_choose(run, precision, LLAMA_PLAIN, files, _sweep(run, 1, 24))]
    engines = {LLAMA_PLAIN: plain} if "llama-plain" in wanted else {}
    if "llama-draft" in wanted and llama.draft_gguf:
        engines[LLAMA_DRAFT] = _with_draft(run, llama, precision, plain)
    if "llama-ngram" in wanted:
        engines[LLAMA_NGRAM] = _with_ngrams(run, llama, precision, plain)
    return engines


def openvino_plain(run: Run, precision: str) -> dict[str, OpenVinoSpec]:
    """Returns a plain pipeline for each candidate of the properties."""
    peer = run.config.openvino
    if peer is None or not any(name.startswith("openvino") for name in run.selection.engines):
        return {}
    if precision not in peer.models:
        run.say(f"OpenVINO is left out: no export was given for the {precision} weights")
        return {}
    return {
        each: OpenVinoSpec(python=peer.python, model=peer.models[precision], properties=each)
        for each in peer.properties
    }


def openvino_engines(run: Run, precision: str) -> dict[str, Form[OpenVinoSpec]]:
    """Returns the selected forms of OpenVINO by name."""
    peer, wanted, forms = run.config.openvino, run.selection.engines, {}
    if not (peer and (plain := openvino_plain(run, precision))):
        return {}
    if "openvino-plain" in wanted:
        best = _choose(run, precision, OPENVINO_PLAIN, plain, _sweep(run, 1, 24))
        forms[OPENVINO_PLAIN] = Form(plain[best])
    if "openvino-draft" in wanted and peer.draft:
        # A pass of several rows may favour other properties than a pass of one.
        drafting = {
            f"{length} drafts, {name}": Form(
                dataclasses.replace(spec, draft=peer.draft), {"num_assistant_tokens": length}
            )
            for name, spec in plain.items()
            for length in peer.draft_lengths
        }
        best = _choose(run, precision, OPENVINO_DRAFT, drafting, _short_sweep(run))
        forms[OPENVINO_DRAFT] = drafting[best]
    return forms


def transformers_engine(run: Run) -> TransformersSpec:
    """Returns transformers in its faster dtype, assisted by the first draft that is a model."""
    llm = run.config.llm
    if llm.get("adapter"):
        raise ValueError("transformers would run without --adapter; leave it out of --engines")
    names = ("model", "device", "revision", "draft_revision", "trust_remote_code")
    draft = next(filter(run.is_whole_model, run.config.drafts), None)
    specs = {
        dtype: TransformersSpec(draft=draft, dtype=dtype, **{name: llm[name] for name in names})
        for dtype in run.config.transformers_dtypes
    }
    works = _sweep(run, 1, _TRANSFORMERS_TOKENS, speculates=False)
    return specs[_choose(run, STORED, "transformers", specs, works)]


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


def _short_sweep(run: Run) -> dict[str, Work]:
    return _sweep(run, 1, 40) if run.config.quick else _sweep(run, 2, 64)


def _speculation_sweep(run: Run) -> dict[str, Work]:
    """Returns short prompts and the ends of a long one, which gives n-grams something to copy."""
    works = _short_sweep(run)
    longest = max(one_for_each_task(run.prompts), key=lambda prompt: prompt.length)
    tokens = run.encode(longest)
    del tokens[_END_TOKENS:-_END_TOKENS]
    return works | {longest.key: dataclasses.replace(next(iter(works.values())), prompts=[tokens])}


def _with_draft(run: Run, llama: LlamaConfig, precision: str, plain: LlamaSpec) -> LlamaSpec:
    """Picks the draft's setting, and then whether n-gram copies should go before it."""
    drafts = {
        f"{length},{p_min}": (str(llama.draft_gguf), length, p_min)
        for length, p_min in llama.draft_settings[precision]
    }
    works = _speculation_sweep(run)
    specs = {name: _speculating(plain, draft=draft) for name, draft in drafts.items()}
    best = _choose(run, precision, LLAMA_DRAFT, specs, works)
    specs = {best: specs[best]} | {
        f"{best} with n-gram {n},{m}": _speculating(plain, draft=drafts[best], ngram=(n, m))
        for n, m in llama.ngram_settings
    }
    return specs[_choose(run, precision, LLAMA_DRAFT, specs, works)]


def _with_ngrams(run: Run, llama: LlamaConfig, precision: str, plain: LlamaSpec) -> LlamaSpec:
    specs = {f"{n},{m}": _speculating(plain, ngram=(n, m)) for n, m in llama.ngram_settings}
    return specs[_choose(run, precision, LLAMA_NGRAM, specs, _speculation_sweep(run))]


def _speculating(plain: LlamaSpec, **kinds: Any) -> LlamaSpec:
    return dataclasses.replace(plain, flags=(*speculation_flags(**kinds), *plain.flags))


def _choose(
    run: Run,
    precision: str,
    engine: str,
    specs: Mapping[str, EngineSpec | Form[EngineSpec]],
    works: dict[str, Work],
) -> str:
    """Returns the name of the fastest setting."""
    labels = {"precision": precision, "engine": engine}

    def speed(setting: str) -> float:
        own = {"suite": "tuning", **labels, "setting": setting}
        given = specs[setting]
        form = given if isinstance(given, Form) else Form(given)
        run.time([Case(own | {"prompt": key}, *form.arm(works[key])) for key in works])
        return Totals.of(run.results.select(**own)).decode_speed or 0.0

    if len(specs) == 1:
        return next(iter(specs))
    # The choice is saved, so that a run resumed on more prompts keeps to it.
    choice = {"suite": "choice", **labels, "among": [*specs]}
    return run.results.once(choice, lambda: max(specs, key=speed))
