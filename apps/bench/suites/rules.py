"""Tokens a step under each verification rule.

The rules differ by a few percent, which counting accepted tokens would take hours to show. So each
block that the real pair verifies is scored under all three, by the chance that each draft is kept.
"""

import torch
from torch import Tensor

from specstep.apps.bench.config import MODES
from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.engines.own import OwnEngine
from specstep.apps.bench.figures import Record, Tables
from specstep.apps.bench.run import Run
from specstep.apps.bench.texts import QUESTIONS
from specstep.sampler import request_strategy, sample

DRAFT_LEN = 4
RULES = ("rejection", "block", "coupled")

_BATCH = 8


def measure(run: Run) -> None:
    """Scores the blocks of a batch of sampled answers."""
    questions = QUESTIONS[:_BATCH] if run.config.quick else QUESTIONS
    prompts = [run.encode(question) for question in questions]
    for precision in run.selection.precisions:
        labels = {"suite": "rules", "precision": precision}
        run.ask(labels, run.own(precision), _score_blocks, prompts, run.config.max_tokens * 3 // 2)


def expected_tokens(drafts: Tensor, q: Tensor, p: Tensor) -> Tensor:
    """Scores a block under each of `RULES`. The mean over drafts drawn from `q` is tokens a step.

    Args:
        drafts: `[k]` int64.
        q: `[k, vocab]`, the distributions that they were drawn from.
        p: `[k, vocab]`, the target's at the same positions.

    Returns:
        `[3]`: one token, and the sum of the chances that each draft is kept.
    """
    q, p = q.double(), p.double()
    q_x, p_x = q.gather(-1, drafts[:, None]), p.gather(-1, drafts[:, None])
    odds = (p_x / q_x).flatten()
    rejection = odds.clamp(max=1).cumprod(0)
    weight, block = 1.0, odds.new_empty(len(odds))
    for index, value in enumerate(odds.tolist()):
        block[index] = weight = min(weight * value, 1.0)
    # With shared Gumbel noise, both pick x with chance 1 / sum_j max(p_j / p_x, q_j / q_x).
    agreement = p_x.flatten() / torch.maximum(p * q_x, q * p_x).sum(-1)
    return 1 + torch.stack([rejection, block, agreement.cumprod(0)]).sum(-1)


def summarize(records: list[Record]) -> Tables:
    """Gives each rule's ratio to rejection, with its standard error."""
    rows = []
    for record in records:
        scores = torch.tensor(record["value"]["scores"], dtype=torch.float64)
        if len(scores) < 2:
            continue
        columns = dict(zip((*RULES, "counted in the run"), scores.T, strict=True))
        base = columns["rejection"]
        for rule, column in columns.items():
            gain = column.mean() / base.mean()
            error = (column - gain * base).std() / base.mean() / len(base) ** 0.5
            row = {"precision": record["precision"], "rule": rule, "blocks": len(base)}
            row |= {"tokens a step": column.mean().item(), "ratio to rejection": gain.item()}
            rows.append(row | {"standard error": error.item()})
    return {f"rules: {DRAFT_LEN} drafts, temperature 0.8, top-p 0.95": rows}


def _score_blocks(engine: OwnEngine, prompts: list[list[int]], max_tokens: int) -> Record:
    work = Work(prompts, max_tokens, options={"draft_len": DRAFT_LEN}, **MODES["sampled"])
    scores, scored = [], set()
    for requests in engine.steps(work):
        for index, request in enumerate(requests):
            step = (index, request.speculation.steps)
            logits, p = request.py_draft_logits, request.py_target_probs
            if step in scored or logits is None or p is None:
                continue
            scored.add(step)
            if len(logits) == DRAFT_LEN:
                _, q = sample(request_strategy(request), logits)
                drafts = torch.tensor(request.py_draft_tokens, device=p.device)
                counted = 1 + request.py_num_accepted_draft_tokens
                scores.append([*expected_tokens(drafts, q, p[:DRAFT_LEN]).tolist(), counted])
    return {"scores": [[round(score, 5) for score in block] for block in scores]}
