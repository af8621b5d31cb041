"""`Backend.experts` in terms of `Backend.linear`: its definition, which waits for the device."""

import torch
from torch import Tensor

from specstep.ops.backend import Backend, Experts, Join, RmsNorm


def route(scores: Tensor, top_k: int, normalizes: bool) -> tuple[Tensor, Tensor]:
    """Turns `[rows, experts]` scores into `[rows, top_k]` int64 choices and their shares."""
    chosen = scores.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    if normalizes:
        return chosen, scores.gather(1, chosen).softmax(1)
    return chosen, scores.softmax(1).gather(1, chosen)


def mix_experts(
    backend: Backend,
    x: Tensor,
    layer: Experts,
    norm: RmsNorm | None,
    residual: Tensor | None,
    join: Join | None,
) -> Tensor:
    """Does `Backend.experts` with two calls of `backend.linear` for each expert that is chosen."""
    scores = backend.linear(x, layer.router, norm=norm)
    chosen, shares = route(scores, layer.top_k, layer.normalizes)
    choices = chosen.flatten()
    # Without rows, an expert still has to show the widths.
    woken = {e: torch.where(choices == e)[0] for e in choices.unique().tolist() or [0]}
    places = torch.cat(list(woken.values())).argsort()

    inner = torch.cat(
        [
            backend.linear(x[at // layer.top_k], layer.gate_up[e], norm=norm)
            for e, at in woken.items()
        ]
    )[places]
    inner = inner if join is None else join(inner)
    outputs = torch.cat([backend.linear(inner[at], layer.down[e]) for e, at in woken.items()])
    terms = outputs[places].unflatten(0, shares.shape) * shares.unsqueeze(2)
    total, *later = terms.unbind(1)
    for term in later:
        total = total + term
    return total if residual is None else total + residual
