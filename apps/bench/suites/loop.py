"""A user's own loop against `LLM`, on one rank."""

from dataclasses import replace

from specstep.apps.bench.config import MODES
from specstep.apps.bench.engines.loop import LoopSpec
from specstep.apps.bench.engines.own import OwnSpec
from specstep.apps.bench.run import Arms, Run
from specstep.apps.bench.suites.workloads import questions

_BATCHES = (1, 4)
_TARGET_OPTIONS = (
    "model tokenizer revision trust_remote_code quantization dtype adapter device kv_cache_tokens"
)


def measure(run: Run) -> None:
    """Samples with a new seed in each turn. Both sides draft as `LLM` does by default."""
    for precision in run.selection.precisions:
        given = dict(run.own(precision).arguments)
        target = tuple((name, given[name]) for name in _TARGET_OPTIONS.split() if name in given)
        names = ("draft", "draft_revision", "draft_layers", "enable_prefix_caching")
        llm = OwnSpec(target + tuple((name, given[name]) for name in names))
        draft = {"model": given["draft"], "revision": given["draft_revision"]}
        draft |= {name: given[name] for name in ("trust_remote_code", "draft_layers")}
        loop = LoopSpec(target, tuple(draft.items()))
        for size in _BATCHES:
            work = replace(questions(run, size, run.config.max_tokens), **MODES["sampled"])
            works = [replace(work, options={"seed": seed}) for seed in range(run.config.turns)]
            turns: list[Arms] = [{"LLM": (llm, each), "own loop": (loop, each)} for each in works]
            run.take_turns("loop", precision, f"batch {size}", turns, rehearses=True)
