"""Tries whether a head drafts better from the neighbours of the layers that it reads."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from specstep.audit.report import Finding
from specstep.core.feed import FINAL_NORM, Feed, name_layers
from specstep.core.sampling_params import SamplingParams
from specstep.core.step import PassOutput
from specstep.drafter.head_watch import FAR_TOO_FEW
from specstep.executor import PyExecutor
from specstep.executor.admission import Prompt
from specstep.llm import LLM

_NAME = "the layers that the head reads"
_TOKENS_A_PROMPT = 64
_OWN_REQUEST = -1
# Another setting must win by this many standard errors, and by this share of the drafts.
_CLEAR_LEAD, _LEAST_GAIN = 3, 0.005


def check_head(llm: LLM, prompts: Sequence[Prompt]) -> list[Finding]:
    """Scores the head's first draft along the target's own text. Without a head, finds nothing."""
    if not llm.engine.call(_has_head):
        return []
    params = SamplingParams(max_tokens=_TOKENS_A_PROMPT, draft_len=0, ignore_eos=True)
    results = llm.generate(list(prompts), params)
    texts = [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]
    texts = [(prompt, output) for prompt, output in texts if len(output) > 2]
    if not texts:
        return [Finding(_NAME, True, "the prompts leave no room to score it", is_advice=True)]
    scores = llm.engine.call(partial(_score_settings, texts=texts))
    own, best = next(iter(scores)), max(scores, key=lambda layers: scores[layers].mean())
    gains = scores[best] - scores[own]
    is_beaten = gains.mean() > max(_CLEAR_LEAD * gains.std() / len(gains) ** 0.5, _LEAST_GAIN)
    is_hopeless = scores[best].mean() < FAR_TOO_FEW
    advice = f"pass --draft-layers {best}" if is_beaten else f"{own} does best, or as well as any"
    if is_hopeless:
        advice = f"{best} does best, but none does well, so it may be a head for another model"
    kept = ", ".join(f"{score.mean():.1%} from {layers}" for layers, score in scores.items())
    detail = f"first drafts kept at temperature 1: {kept}; {advice}"
    return [Finding(_NAME, True, detail, is_advice=bool(is_beaten or is_hopeless))]


def _has_head(executor: PyExecutor) -> bool:
    return any(hasattr(engine, "observe") for engine in executor.engines[1:])


def _neighbours(layers: list[int], depth: int) -> list[list[int]]:
    """Lists a setting, and those that another way of counting or of taking the last state gives."""
    plain = [depth if layer == FINAL_NORM else layer for layer in layers]
    normed = [FINAL_NORM if layer == depth else layer for layer in layers]
    shifted = [[layer + shift for layer in plain] for shift in (-1, 1)]
    return [
        layers,
        plain,
        normed,
        *(each for each in shifted if 0 <= min(each) <= max(each) <= depth),
    ]


def _score_settings(
    executor: PyExecutor, texts: Sequence[tuple[list[int], list[int]]]
) -> dict[str, Tensor]:
    """Gives each setting's chance of a kept draft at each position, the present setting's first."""
    target, head = engines = list[Any](executor.engines)
    own = list(head.hidden_layers)
    settings = {name_layers(each): each for each in _neighbours(own, target.num_layers)}
    layers = sorted({layer for each in settings.values() for layer in each})
    scores: dict[str, list[Tensor]] = {name: [] for name in settings}
    try:
        for prompt, output in texts:
            tokens = prompt + output[:-1]
            feed = Feed(_OWN_REQUEST, tokens, len(tokens), (), len(output), hidden_layers=layers)
            outputs = target.forward([feed])
            for name, setting in settings.items():
                head.hidden_layers[:] = setting
                scores[name] += _score(head, tokens, outputs)
            target.free(_OWN_REQUEST)
    finally:
        head.hidden_layers[:] = own
        for engine in engines:
            engine.free(_OWN_REQUEST)
    return {name: torch.stack(chances).cpu() for name, chances in scores.items()}


def _score(head: Any, tokens: list[int], outputs: PassOutput) -> list[Tensor]:
    """Shows the head one pass piece by piece, as if the tokens came one at a time."""
    chances, seen, probs = [], 0, outputs.logits[1:].softmax(-1)
    for length, p in enumerate(probs, len(tokens) - len(probs)):
        states = {layer: rows[seen:length] for layer, rows in outputs.hidden_states.items()}
        piece = PassOutput(outputs.logits[:0], states, [range(seen, length)])
        head.observe([Feed(_OWN_REQUEST, tokens, length)], piece)
        q = head.forward([Feed(_OWN_REQUEST, tokens, length + 1)])[0].softmax(-1)
        chances.append(torch.minimum(p, q).sum())
        seen = length
    return chances
