"""Several ranks against one, with the same threads in all."""

from dataclasses import replace

from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.prompts import shortest
from specstep.apps.bench.run import Run

_DRAFT_LEN = 4
_CACHE_TOKENS = 4096


def measure(run: Run) -> None:
    """Decodes short prompts greedily. Both copies of the models are in memory at once."""
    config = run.config
    size = max(config.llm["tensor_parallel_size"] or 0, 2)
    threads = max(config.threads // size, 1)
    lengths = {"plain": 0} | ({f"{_DRAFT_LEN} drafts": _DRAFT_LEN} if config.drafts else {})
    prompts = [run.encode(prompt) for prompt in shortest(run.prompts, 1 if config.quick else 3)]
    for precision in run.selection.precisions:
        specs = {
            f"{ranks} rank(s) of {each} thread(s)": replace(
                run.own(precision, tensor_parallel_size=ranks, kv_cache_tokens=_CACHE_TOKENS),
                threads=each,
            )
            for ranks, each in ((1, size * threads), (size, threads))
        }
        for case, length in lengths.items():
            options = {"draft_len": length}
            works = [
                Work([p], config.max_tokens, ignore_eos=True, options=options) for p in prompts
            ]
            turns = [{name: (spec, work) for name, spec in specs.items()} for work in works]
            run.take_turns("ranks", precision, case, turns)
