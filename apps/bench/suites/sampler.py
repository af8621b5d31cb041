"""Times one verification step of the sampler against the usual sorting one."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from specstep.apps.bench.turns import seconds
from specstep.core.request import LlmRequest
from specstep.core.sampling_params import SamplingParams
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import PassOutput
from specstep.ops.sampling import rules, select_sampling_kernels
from specstep.ops.sampling.interface import Drafts, Entry, Rule, Table
from specstep.sampler.strategy import filters_of
from specstep.sampler.torch_sampler import TorchSampler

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
    """Makes both logits of `Inputs`. The shape `"peaked"` follows Zipf, and `"flat"` is normal."""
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
    key = torch.randint(2**62, (1,), generator=generator, device=draft_logits.device)
    tokens = draw_step(draft_logits.flatten(end_dim=1), params, key)().tokens
    return Inputs(target_logits, draft_logits, tokens.view(draft_logits.shape[:2]), params)


def draw_step(logits: Tensor, params: SamplingParams, key: Tensor) -> Callable[[], Any]:
    """Returns a call of the drawing kernel on `[rows, vocab]` logits, under a `[1]` int64 key."""
    filters, rule = filters_of(params), _rule(params)
    entries = [Entry(filters, row, rule, stream=row) for row in range(len(logits))]
    kernels, table = select_sampling_kernels(logits.device), Table.pack(entries, logits.device)
    earlier = key.new_empty(len(logits), 0)
    return lambda: kernels.draw(logits, table, key, earlier)


def _rule(params: SamplingParams) -> Rule:
    return Rule.GREEDY if params.is_greedy else Rule.REJECTION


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


# A step is called untimed, to choose its input, and returns the work to time.
Step = Callable[[Inputs], Callable[[], object]]


class _SamplerStep:
    """A step through `TorchSampler`, on requests that live on from one step to the next."""

    def __init__(self, batch: int, params: SamplingParams) -> None:
        self._sampler = TorchSampler(TorchSampler.Args(max_seq_len=2**30))
        self._requests = [LlmRequest(index, [0], params) for index in range(batch)]

    def __call__(self, inputs: Inputs) -> Callable[[], None]:
        for index, request in enumerate(self._requests):
            request.py_draft_tokens = inputs.draft_tokens[index]
            request.py_draft_logits = inputs.draft_logits[index]
        scheduled = ScheduledRequests(generation_requests=self._requests)
        sampler = self._sampler
        outputs = PassOutput(inputs.target_logits.flatten(end_dim=1))
        return lambda: sampler.update_requests(sampler.sample_async(scheduled, outputs))

    def acceptance(self) -> float:
        """The share that passed of the drafts that were put to the test."""
        sources = [s for request in self._requests for s in request.py_result.token_sources]
        return sources.count("accepted") / (len(sources) - sources.count("bonus"))


def kernel_step(inputs: Inputs) -> Callable[[], Tensor]:
    """Returns a call of the verifying kernel alone, with its table already on the device."""
    logits, params = inputs.target_logits.flatten(end_dim=1), inputs.params
    entries = [
        Entry(
            filters_of(params),
            first_row=index * (NUM_DRAFTS + 1),
            rule=_rule(params),
            stream=index,
            num_drafts=NUM_DRAFTS,
            first_draft=index * NUM_DRAFTS,
            draft_stride=rows.stride(0),
            draft_address=rows.data_ptr(),
        )
        for index, rows in enumerate(inputs.draft_logits)
    ]
    kernels, table = select_sampling_kernels(logits.device), Table.pack(entries, logits.device)
    drafts = Drafts(inputs.draft_tokens.flatten(), NUM_DRAFTS, list(inputs.draft_logits))
    key = torch.tensor([int(inputs.draft_tokens.sum())], device=logits.device)
    return lambda: kernels.verify(logits, table, key, drafts)


def _milliseconds(step: Step, pool: list[Inputs], budget: float, least: int = 5) -> float:
    """Averages over the pool, since a step's time depends on how many of its drafts pass.

    Returns:
        The median of such averages, from as many passes as fit in `budget` seconds, or `least`.
    """
    passes: list[float] = []
    deadline = time.perf_counter() + budget
    while len(passes) < least or time.perf_counter() < deadline:
        passes.append(1000 * statistics.mean(seconds(step(inputs)) for inputs in pool))
    return statistics.median(passes)


def _measure(whole: Inputs, batch: int, budget: float) -> dict[str, float]:
    """Times one case on successive batches of `whole`."""
    tensors = (whole.target_logits, whole.draft_logits, whole.draft_tokens)
    parts = zip(*(tensor.split(batch) for tensor in tensors), strict=True)
    pool = [Inputs(target, draft, tokens, whole.params) for target, draft, tokens in parts]
    sampler, generator = _SamplerStep(batch, whole.params), torch.Generator()
    return {
        "sampler_ms": _milliseconds(sampler, pool, budget),
        "kernel_ms": _milliseconds(kernel_step, pool, budget),
        "amax_ms": _milliseconds(lambda x: lambda: x.target_logits.amax(dim=-1), pool, budget),
        "baseline_ms": _milliseconds(
            lambda x: lambda: baseline_verify(x, generator), pool[:1], budget, least=1
        ),
        "acceptance": sampler.acceptance(),
    }


def measure(quick: bool) -> dict[str, Any]:
    """Times rejection sampling of `NUM_DRAFTS` drafts a request on the CPU.

    Args:
        quick: Takes only the smaller vocabulary and batches, and fewer repeats.

    Returns:
        Plain data. Each of its `"cases"` has the milliseconds for a step through `TorchSampler`,
        for its kernel alone, for the baseline, and for `torch.amax` of the target's logits alone.
        `"speedup"` and `"times_amax"` compare the first of those with the last two, and
        `"acceptance"` is the share of tested drafts that passed.
    """
    vocabs, batches = (VOCAB_SIZES[:1], BATCH_SIZES[:2]) if quick else (VOCAB_SIZES, BATCH_SIZES)
    generator, cases = torch.Generator().manual_seed(0), []
    for vocab, shape in itertools.product(vocabs, SHAPES):
        logits = make_logits(max(batches), vocab, shape, generator)
        for options, params in OPTIONS.items():
            whole = make_inputs(*logits, params, generator)
            for batch in batches:
                case = {"vocab": vocab, "logits": shape, "options": options, "batch": batch}
                times = _measure(whole, batch, 0.02 if quick else 0.1)
                times["speedup"] = times["baseline_ms"] / times["sampler_ms"]
                times["times_amax"] = times["sampler_ms"] / times["amax_ms"]
                cases.append(case | times)
    return {
        "kernels": select_sampling_kernels(generator.device).name,
        "threads": torch.get_num_threads(),
        "drafts": NUM_DRAFTS,
        "cases": cases,
    }
