"""Rejection sampling on tensors alone, for loops in vLLM's style."""

import itertools
import math
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from specstep.core.validation import check_int
from specstep.ops.sampling import select_sampling_kernels
from specstep.ops.sampling.interface import (
    PLACEHOLDER_TOKEN_ID,
    Drafts,
    Entry,
    Flag,
    Rule,
    Status,
    Table,
)
from specstep.sampler.checks import check_generator, check_rows, check_tensor, check_tokens
from specstep.sampler.metadata import SamplingMetadata, SpecDecodeMetadata, request_params
from specstep.sampler.randomness import GlobalGenerator, draw_key, unused_key
from specstep.sampler.strategy import NO_FILTERS, filters_of


class RejectionSampler(torch.nn.Module):
    """Verifies a ragged batch of drafts, with the same kernels as `TorchSampler`.

    Args:
        generator: For requests without their own. By default one is made on first use, on the
            logits' device, and seeded as `TorchSampler`'s is.
    """

    def __init__(self, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self._generator = generator
        self._own_generator = GlobalGenerator()

    def forward(
        self,
        metadata: SpecDecodeMetadata,
        draft_probs: Tensor | None,
        target_logits: Tensor,
        bonus_token_ids: Tensor,
        sampling_metadata: SamplingMetadata,
    ) -> Tensor:
        """Keeps a prefix of each request's drafts and adds one token. No input is changed.

        Args:
            metadata: The drafts.
            draft_probs: `[total drafts, vocab]`, the distributions that the drafts were drawn
                from, or `None` for drafts that were not drawn.
            target_logits: `[total drafts, vocab]` raw logits.
            bonus_token_ids: `[batch]` or `[batch, 1]`, each added if all its drafts are kept.
            sampling_metadata: The options, which are applied to the target's rows.

        Returns:
            `[batch, most drafts + 1]` int32, padded with `PLACEHOLDER_TOKEN_ID`. A request whose
            target rows hold NaN or +inf, or leave no token, gets only padding, with a warning.
        """
        counts = [check_int("each of num_draft_tokens", n) for n in metadata.num_draft_tokens]
        logits = check_rows("target_logits", target_logits, sum(counts))
        (total, vocab), device = logits.shape, logits.device
        tokens = _check_ids("draft_token_ids", metadata.draft_token_ids, total, logits)
        is_column = isinstance(bonus_token_ids, Tensor) and bonus_token_ids.shape[1:] == (1,)
        bonus = bonus_token_ids[:, 0] if is_column else bonus_token_ids
        bonus = _check_ids("bonus_token_ids", bonus, len(counts), logits).int()[:, None]
        if draft_probs is not None:
            draft_probs = check_rows("draft_probs", draft_probs, total, vocab, device)
        check_generator("generator", self._generator, device)

        entries, draft_rows = _plan(counts, draft_probs, sampling_metadata, device)
        if not total:
            return bonus.clone()
        table, key = Table.pack(entries, device), self._key(entries, device)
        drafts = Drafts(tokens.long().contiguous(), max(counts), draft_rows)
        result = select_sampling_kernels(device).verify(logits, table, key, drafts)
        return _add_bonus(result, bonus)

    def _key(self, entries: list[Entry], device: torch.device) -> Tensor:
        if all(entry.rule == Rule.GREEDY or entry.flags & Flag.SEEDED for entry in entries):
            return unused_key(device)
        return draw_key(self._generator or self._own_generator.on(device), device)


def _check_ids(name: str, value: Tensor, count: int, logits: Tensor) -> Tensor:
    check_tokens(name, check_tensor(name, value, (count,), logits.device), logits.shape[1])
    return value


def _check_generators(
    generators: Mapping[int, torch.Generator], batch_size: int, device: torch.device
) -> None:
    for index, generator in generators.items():
        check_int("each batch index in generators", index, high=batch_size - 1)
        check_generator(f"generators[{index}]", generator, device)


def _log(probs: Tensor) -> Tensor:
    """Is `probs.log()`, which a CPU takes ten times longer over when most of them are 0."""
    floor = torch.finfo(torch.float32).tiny
    logs = probs.float().clamp(min=floor).contiguous().log_()
    return torch.threshold_(logs, math.log(2 * floor), -math.inf)


def _plan(
    counts: list[int], draft_probs: Tensor | None, options: SamplingMetadata, device: torch.device
) -> tuple[list[Entry], list[Tensor | None]]:
    """Returns each request's entry and its rows of draft log-probabilities."""
    generators, all_params = options.generators or {}, request_params(options, len(counts))
    _check_generators(generators, len(counts), device)
    if draft_probs is None or all(params.is_greedy for params in all_params):
        draft_rows: list[Tensor | None] = [None] * len(counts)
    else:
        draft_rows = list(_log(draft_probs).split(counts))

    entries, first, streams = [], 0, itertools.count()
    for index, (count, params, rows) in enumerate(zip(counts, all_params, draft_rows, strict=True)):
        filters, rule, flags = NO_FILTERS, Rule.GREEDY, Flag.NO_BONUS | Flag.FINAL_DRAFTS
        seed = stream = 0
        if count and not params.is_greedy:
            filters, rule = filters_of(params), Rule.REJECTION
            if generator := generators.get(index):
                flags |= Flag.SEEDED
                seed = int(draw_key(generator, device)) % 2**64
            else:
                stream = next(streams)
        place = () if rows is None else (rows.stride(0), rows.data_ptr())
        entries.append(Entry(filters, first, rule, flags, seed, stream, 0, count, first, *place))
        first += count
    return entries, draft_rows


def _add_bonus(result: Tensor, bonus: Tensor) -> Tensor:
    failed, kept, output = result[:, :1] != Status.OK, result[:, 1:2].long(), result[:, 2:]
    last = output.gather(1, kept)
    output = output.scatter(1, kept, last.where(last != PLACEHOLDER_TOKEN_ID, bonus))
    if indices := failed[:, 0].nonzero()[:, 0].tolist():
        warnings.warn(
            f"requests {indices} get no token: their target_logits hold NaN or +inf, or only -inf",
            RuntimeWarning,
            stacklevel=2,
        )
    return output.masked_fill(failed, PLACEHOLDER_TOKEN_ID)
