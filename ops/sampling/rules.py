"""The verification rules, as functions of probabilities and random numbers.

`p` is the target's distribution, `[batch, k + 1, vocab]`, and `q` the draft's, `[batch, k, vocab]`.
Drafts are `[batch, k]` int64, padded at the end with `PLACEHOLDER_TOKEN_ID`. Uniforms are
`[batch, k]` in [0, 1).
"""

import torch
from torch import Tensor

from specstep.ops.sampling.interface import PLACEHOLDER_TOKEN_ID


def total(values: Tensor) -> Tensor:
    """Sums the last dimension in an order that no batch size or thread count changes."""
    return values.cumsum(dim=-1, dtype=torch.float64)[..., -1]


def count_leading(passed: Tensor) -> Tensor:
    """Counts each row's true values before its first false one."""
    return passed.cumprod(dim=-1).sum(dim=-1)


def row_at(rows: Tensor, index: Tensor) -> Tensor:
    """Picks `rows[i, index[i]]` for each `i`."""
    return rows[torch.arange(len(rows), device=rows.device), index]


def draft_chances(drafts: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each draft's `[batch, k]` probability under `p` and `q`; 0 for padding."""
    index, is_draft = drafts.clamp(min=0).unsqueeze(-1), drafts != PLACEHOLDER_TOKEN_ID
    p_x, q_x = (probs.gather(-1, index).squeeze(-1).where(is_draft, 0) for probs in (p, q))
    return p_x, q_x


def passes(p_x: Tensor, q_x: Tensor, uniforms: Tensor) -> Tensor:
    """The ratio test. It is strict, so that `p = 0` fails even on a uniform of exactly 0."""
    return (q_x > 0) & (uniforms * q_x < p_x)


def residual(p: Tensor, q: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    """Returns `max(weight * p - q, 0)`, not normalised, or `p` where rounding leaves nothing."""
    excess = (weight * p - q).clamp(min=0)
    return excess.where(excess.amax(dim=-1, keepdim=True) > 0, p)


def _last_weights(drafts: Tensor, p: Tensor, q: Tensor, kept: Tensor, weight: Tensor) -> Tensor:
    """The residual after `kept` drafts, or `p` itself after all of them."""
    refused = kept < (drafts != PLACEHOLDER_TOKEN_ID).sum(dim=-1)
    next_p, next_q = row_at(p, kept), row_at(torch.cat((q, p[:, :1]), dim=1), kept)
    return residual(next_p, next_q, weight[:, None]).where(refused[:, None], next_p)


def rejection(drafts: Tensor, p: Tensor, q: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps drafts up to the first that fails the ratio test (Leviathan et al. 2023).

    Returns:
        The `[batch]` numbers kept, and `[batch, vocab]` weights to draw the last token from.
    """
    kept = count_leading(passes(*draft_chances(drafts, p, q), uniforms))
    return kept, _last_weights(drafts, p, q, kept, p.new_ones(len(p)))


def block_thresholds(drafts: Tensor, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Returns block verification's weights `w_0..w_k` and thresholds `h_1..h_k`."""
    p_x, q_x = draft_chances(drafts, p, q)
    weights = [p.new_ones(len(p))]
    for p_i, q_i in zip(p_x.T, q_x.T, strict=True):
        weights.append((weights[-1] * p_i / q_i).clamp(max=1).where(q_i > 0, 0))
    w = torch.stack(weights, dim=1)

    r = total((w[:, 1:-1, None] * p[:, 1:-1] - q[:, 1:]).clamp(min=0)).to(p.dtype)
    inner = (r / (r + (1 - w[:, 1:-1]))).where(r > 0, 0)
    h = w[:, 1:].clone()
    h[:, :-1] = inner.where(drafts[:, 1:] != PLACEHOLDER_TOKEN_ID, h[:, :-1])
    return w, h


def block(drafts: Tensor, p: Tensor, q: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps drafts up to the last that passes its threshold (Sun et al. 2024).

    Returns:
        The same as `rejection`.
    """
    w, h = block_thresholds(drafts, p, q)
    kept = drafts.shape[1] - count_leading((uniforms < h).logical_not().flip(-1))
    return kept, _last_weights(drafts, p, q, kept, row_at(w, kept))


def matching(drafts: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps drafts while they equal the target's `[batch, k + 1]` choices: greedy and coupled.

    Returns:
        The `[batch]` numbers kept, and the `[batch]` last tokens.
    """
    kept = count_leading(drafts == choices[:, :-1])
    return kept, row_at(choices, kept)
