"""How far rounding moves the target's distribution from the stored weights'."""

import torch
from torch import Tensor

from specstep.apps.bench.config import INT4, INT8, STORED
from specstep.apps.bench.engines.own import OwnEngine
from specstep.apps.bench.figures import Record, Row, Tables
from specstep.apps.bench.run import Run

_POSITIONS = 768
_POSITIONS_A_PROMPT = 256


def compare(stored: Tensor, quantized: Tensor) -> tuple[Tensor, Tensor]:
    """Compares two `[positions, vocab]` logits.

    Returns:
        `[positions]` KL(stored || quantized) in nats, and `[positions]` whether their likeliest
        tokens agree.
    """
    p, q = (logits.double().log_softmax(-1) for logits in (stored, quantized))
    return (p.exp() * (p - q)).where(p != -torch.inf, 0).sum(-1), p.argmax(-1) == q.argmax(-1)


def summarize(records: list[Record]) -> Tables:
    """Gives the means."""
    int8 = dict(records[0]["value"])
    del int8["token_ids"]
    others = int8.pop("others", {})
    rows = [{"precision": name} | figures for name, figures in ({INT8: int8} | others).items()]
    return {"divergence from the stored weights": rows}


def measure(run: Run) -> Record:
    """Scores the same text at each precision, with one of them in memory at a time."""
    texts = _texts(run)
    run.say(f"Scoring {sum(map(len, texts))} positions at each precision")
    stored = _logits(run, STORED, texts)
    shared = [name for name in run.selection.precisions if name in run.config.shared_ggufs]
    figures = {name: _means(stored, _logits(run, name, texts)) for name in (INT8, INT4, *shared)}
    return figures.pop(INT8) | {"others": figures, "token_ids": texts}


def _means(stored: list[Tensor], quantized: list[Tensor]) -> Row:
    compared = list(map(compare, stored, quantized))
    divergences, agreements = map(torch.cat, zip(*compared, strict=True))
    # The logits after a lone token can be so sensitive to rounding that they make most of the mean.
    later = torch.cat([each[1:] for each, _ in compared])
    return {
        "positions": len(divergences),
        "mean KL, nats": divergences.mean().item(),
        "without first positions": later.mean().item() if len(later) else None,
        "top-1 agreement": agreements.double().mean().item(),
    }


def _texts(run: Run) -> list[list[int]]:
    """Takes the start of each prompt, without the chat template, which all would repeat."""
    texts, room = [], _POSITIONS
    for prompt in run.prompts:
        if tokens := run.tokenizer.encode(prompt.text)[: min(room, _POSITIONS_A_PROMPT)]:
            texts.append(tokens)
            room -= len(tokens)
    return texts


def _logits(run: Run, precision: str, texts: list[list[int]]) -> list[Tensor]:
    return [torch.from_numpy(run.call(run.own(precision), OwnEngine.score, t)) for t in texts]
