"""Draws and the steps of rejection sampling, as functions on tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from specstep.core.sampling_params import SamplingParams
from specstep.core.validation import check_float, check_int
from specstep.ops.sampling import rules, select_sampling_kernels
from specstep.ops.sampling.interface import Entry, Rule, Table
from specstep.sampler.checks import check_generator, check_rows, check_tokens
from specstep.sampler.randomness import draw_key, unused_key
from specstep.sampler.strategy import Strategy, filters_of, strategy_params

_MIN_TEMPERATURE = 1e-5


def sample(
    strategy: Strategy, logits: Tensor, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    """Draws a token from each row.

    Args:
        strategy: From `request_strategy`.
        logits: `[batch, vocab]`, or `[vocab]` for a batch of one. Not changed.
        generator: On the logits' device; PyTorch's default one if `None`. Greedy draws leave it be.

    Returns:
        `[batch]` int64 tokens, and the `[batch, vocab]` float32 probabilities that they were drawn
        from, which are one-hot when greedy.

    Raises:
        ValueError: A row holds NaN or +inf, or nothing but -inf.
    """
    return _draw(strategy_params(strategy), logits, generator)


def top_k_sampling_batch(
    logits: Tensor,
    top_k: int = 50,
    generator: torch.Generator | None = None,
    *,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Is `sample` among the `top_k` likeliest tokens; 0 keeps all."""
    return _draw(SamplingParams(top_k=top_k, temperature=_floored(temperature)), logits, generator)


def top_p_sampling_batch(
    logits: Tensor,
    top_p: float = 0.9,
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Is `sample` among the fewest likeliest tokens whose mass reaches `top_p`.

    The temperature is floored at 1e-5 and applied first; 0 is greedy.
    """
    return _draw(SamplingParams(top_p=top_p, temperature=_floored(temperature)), logits, generator)


def get_rejected_indices(
    draft_probs: Tensor,
    target_probs: Tensor,
    generator: torch.Generator | None,
    draft_tokens: Sequence[int] | Tensor,
) -> Tensor:
    """Runs the ratio test on each of one request's drafts.

    Args:
        draft_probs: `[k, vocab]`, the distributions that the drafts were drawn from.
        target_probs: `[k + 1, vocab]`.
        generator: On their device.
        draft_tokens: `k` token ids.

    Returns:
        `[refused, 1]` int64 positions, rising. The first is the number of drafts to keep.
    """
    q, p = _check_probs(draft_probs, target_probs, generator)
    tokens = check_tokens("draft_tokens", draft_tokens, p.shape[1])
    if len(tokens) != len(q):
        raise ValueError(f"draft_tokens must have {len(q)} ids like draft_probs, not {len(tokens)}")
    index = torch.tensor(tokens, dtype=torch.int64, device=p.device).unsqueeze(1)
    uniforms = torch.rand(len(q), generator=generator, device=p.device).unsqueeze(1)
    # Adding 0 times the row's sum spreads a NaN anywhere in the row to the draft, which then fails.
    q_x = q.gather(1, index).add(q.sum(dim=1, keepdim=True), alpha=0)
    return rules.passes(p.gather(1, index), q_x, uniforms).logical_not().squeeze(1).nonzero()


def sample_rejected(
    draft_probs: Tensor,
    target_probs: Tensor,
    generator: torch.Generator | None,
    num_accepted: int | Tensor,
) -> Tensor:
    """Draws the token that follows the accepted drafts.

    Args:
        draft_probs: `[k, vocab]`, the distributions that the drafts were drawn from.
        target_probs: `[k + 1, vocab]`.
        generator: On their device.
        num_accepted: The first refused position, whose residual is drawn from; or `k`, for the
            bonus token.

    Returns:
        The token, as an int64 tensor without dimensions.
    """
    q, p = _check_probs(draft_probs, target_probs, generator)
    is_scalar = isinstance(num_accepted, Tensor) and num_accepted.numel() == 1
    value = num_accepted.item() if isinstance(num_accepted, Tensor) and is_scalar else num_accepted
    row = check_int("num_accepted", value, high=len(q))
    weights = rules.residual(p[row], q[row]) if row < len(q) else p[row]
    if not 0 < weights.sum().item() < math.inf:
        raise ValueError(f"row {row} of target_probs is not a distribution")
    return torch.multinomial(weights, 1, generator=generator).squeeze(0)


def _floored(temperature: float) -> float:
    return check_float("temperature", temperature, low=0) and max(temperature, _MIN_TEMPERATURE)


def _check_probs(
    draft_probs: Tensor, target_probs: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    q = check_rows("draft_probs", draft_probs, "k")
    p = check_rows("target_probs", target_probs, len(q) + 1, q.shape[1], q.device)
    check_generator("generator", generator, p.device)
    return q.float(), p.float()


def _draw(
    params: SamplingParams, logits: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    is_one_row = isinstance(logits, Tensor) and logits.ndim == 1
    logits = check_rows("logits", logits[None] if is_one_row else logits, "batch")
    device = logits.device
    check_generator("generator", generator, device)
    if not len(logits):
        return logits.new_empty(0, dtype=torch.int64), logits.float()

    filters, rule = filters_of(params), Rule.GREEDY if params.is_greedy else Rule.REJECTION
    entries = [Entry(filters, row, rule, stream=row) for row in range(len(logits))]
    table, kernels = Table.pack(entries, device), select_sampling_kernels(device)
    key = unused_key(device) if params.is_greedy else draw_key(generator, device)
    tokens, confidence = kernels.draw(logits, table, key, key.new_empty(len(logits), 0))
    if not confidence.all():
        row = int(confidence.argmin())
        raise ValueError(f"row {row} of logits holds NaN or +inf, or nothing but -inf")
    return tokens, kernels.probs(logits, table)
