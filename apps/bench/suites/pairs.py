"""The pairs that leave the native path: transformers, two tokenizers, and a hybrid."""

from functools import partial
from typing import Any

import torch

from specstep import Feed
from specstep.apps.bench.checkpoints import random_hybrid
from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.run import Run
from specstep.apps.bench.turns import medians, seconds
from specstep.models.loaded_model import LoadedModel
from specstep.models.loading import EngineOptions, load_checkpoint

FOREIGN_DRAFT = "distilbert/distilgpt2"
# Nemotron-H 8B's proportions and state size at a quarter of its width, with half of its layers.
_KINDS = {"M": "linear_attention", "*": "full_attention", "-": "mlp"}
HYBRID = {
    "layers_block_type": [_KINDS[kind] for kind in "M-M-M-M*-M-M-M-M-M*-M-M-M-"],
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 5376,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 32,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 128,
}

_QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
)
_DRAFT_LEN = 3
_HYBRID_CONTEXT = 64


def measure(run: Run) -> None:
    """Decodes greedily on the CPU, one request at a time."""
    work = partial(Work, max_tokens=run.config.max_tokens // 2 + 1, ignore_eos=True)
    fixed: dict[str, int | None] = {"plain": 0, f"{_DRAFT_LEN} drafts": _DRAFT_LEN}
    for precision in run.selection.precisions:
        own = partial(run.own, precision, device="cpu")
        foreign = own(draft=FOREIGN_DRAFT, draft_revision=None, draft_layers=None)
        for case, spec, lengths in (
            ("through transformers", own(backend="transformers"), fixed),
            (f"with {FOREIGN_DRAFT}", foreign, fixed | {"auto": None}),
        ):
            turns = [
                {n: (spec, work([prompt], options={"draft_len": k})) for n, k in lengths.items()}
                for prompt in map(run.encode, _QUESTIONS)
            ]
            run.take_turns("pairs", precision, case, turns)
    run.alone({"suite": "pairs", "case": "Nemotron-H"}, partial(time_hybrid_passes, HYBRID))


def time_hybrid_passes(shape: dict[str, Any], turns: int = 24) -> dict[str, float]:
    """Times a Nemotron-H with random weights on one row, and on four of which two are refused."""
    checkpoint = LoadedModel(random_hybrid(shape))
    engine = load_checkpoint(checkpoint, EngineOptions(max_batch_size=1))
    tokens = torch.randint(engine.vocab_size, (_HYBRID_CONTEXT + 5 * turns,)).tolist()
    engine.forward([Feed(0, tokens, _HYBRID_CONTEXT)])

    def step(num_drafts: int) -> None:
        length = engine.num_cached(0) + 1
        engine.forward([Feed(0, tokens, length, tokens[length:][:num_drafts], 1 + num_drafts)])
        engine.truncate(0, length + num_drafts // 2)

    times = medians({k: partial(seconds, partial(step, k)) for k in (0, _DRAFT_LEN)}, turns)
    one, four = (1000 * time for time in times.values())
    parameters = checkpoint.model.num_parameters()
    return {"parameters": parameters, "one_row_ms": one, "four_rows_ms": four, "ratio": four / one}
