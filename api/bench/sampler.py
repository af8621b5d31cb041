"""Times one verification step of the sampler against the usual sorting one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from specstep.core.sampling_params import SamplingParams
from specstep.ops.sampling import rules, select_sampling_kernels
from specstep.ops.sampling.interface import Entry, Filters, Rule, Table

VOCAB_SIZES = (49_152, 151_936)
BATCH_SIZES = (1, 8, 64)
NUM_DRAFTS = 4
SHAPES = ("peaked", "flat")
OPTIONS = {
    "greedy": SamplingParams(temperature=0),
    "temperature": SamplingParams(temperature=0.8),
    "top-p": SamplingParams(temperature=0.8, top_p=0.95),
    "top-k, top-p": SamplingParams(temperature=0.8, top_k=50, top_p=0.95),
}

# Exponential logits with this mean make probabilities fall as rank ** -1.6, much as a model's do.
_ZIPF_EXPONENT = 1.6
# The draft's error on each logit, set so that about 70% of drafts pass at temperature 0.8.
_DRAFT_ERROR = {"peaked": 0.9, "flat": 0.6}


@dataclass(frozen=True)
class Inputs:
    """One step's work.

    Attributes:
        target_logits: `[batch, k + 1, vocab]` float32.
        draft_logits: `[batch, k, vocab]` float32.
        draft_tokens: `[batch, k]` int64, drawn from the draft logits under `params`.
        params: Every request's options.
    """

    target_logits: Tensor
    draft_logits: Tensor
    draft_tokens: Tensor
    params: SamplingParams


def make_logits(
    batch: int, vocab: int, shape: str, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Makes the target's and the draft's logits for `Inputs`, on the generator's device.

    Args:
        batch: The number of requests.
        vocab: The vocabulary's size.
        shape: `"peaked"` follows Zipf's law, and `"flat"` is standard normal.
        generator: The source of all values.
    """
    target = torch.empty(batch, NUM_DRAFTS + 1, vocab, device=generator.device)
    if shape == "peaked":
        target.uniform_(generator=generator).clamp_(min=2**-25).log_().mul_(-_ZIPF_EXPONENT)
    else:
        target.normal_(generator=generator)
    draft = target.new_empty(batch, NUM_DRAFTS, vocab)
    return target, draft.normal_(std=_DRAFT_ERROR[shape], generator=generator).add_(target[:, :-1])


def make_inputs(
    target_logits: Tensor, draft_logits: Tensor, params: SamplingParams, generator: torch.Generator
) -> Inputs:
    """Draws the drafts, with the sampling kernels of the logits' device."""
    device, rows = draft_logits.device, draft_logits.flatten(end_dim=1)
    filters = Filters(
        1 / (params.temperature or 1), top_p=params.top_p or 1, top_k=params.top_k or 0
    )
    rule = Rule.GREEDY if params.is_greedy else Rule.REJECTION
    table = Table.pack([Entry(filters, row, rule, stream=row) for row in range(len(rows))], device)
    key = torch.randint(2**62, (1,), generator=generator, device=device)
    tokens = select_sampling_kernels(device).draw(rows, table, key, 0).tokens
    return Inputs(target_logits, draft_logits, tokens.view(draft_logits.shape[:2]), params)


def _sorting_probs(logits: Tensor, params: SamplingParams) -> Tensor:
    logits = logits / (params.temperature or 1)
    if not (params.top_k or params.top_p):
        return logits.softmax(dim=-1)
    ordered, order = logits.sort(dim=-1, descending=True)
    if params.top_k:
        ordered[..., params.top_k :] = -math.inf
    if params.top_p:
        probs = ordered.softmax(dim=-1)
        ordered.masked_fill_(probs.cumsum(dim=-1).sub_(probs) >= params.top_p, -math.inf)
    return logits.scatter_(-1, order, ordered).softmax(dim=-1)


def baseline_verify(inputs: Inputs, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Rejection sampling the usual way, batched: sort, softmax, cumulative sum, multinomial.

    It sorts only for top-k and top-p, and takes only an argmax for greedy requests.

    Returns:
        The `[batch]` numbers of drafts kept, and the `[batch]` last tokens.
    """
    drafts = inputs.draft_tokens
    if inputs.params.is_greedy:
        return rules.matching(drafts, inputs.target_logits.argmax(dim=-1))
    p = _sorting_probs(inputs.target_logits, inputs.params)
    q = _sorting_probs(inputs.draft_logits, inputs.params)
    uniforms = torch.rand(drafts.shape, generator=generator, device=drafts.device)
    kept = rules.count_leading(rules.passes(*rules.draft_chances(drafts, p, q), uniforms))
    next_q = rules.row_at(q, kept.clamp(max=NUM_DRAFTS - 1)) * (kept < NUM_DRAFTS)[:, None]
    weights = rules.residual(rules.row_at(p, kept), next_q)
    return kept, torch.multinomial(weights, 1, generator=generator)[:, 0]
