"""The options that change logits before the temperature: masks, bias, penalties, a processor."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from specstep.core.grammar import Grammar, GrammarLimitError
from specstep.core.processors import LogitsProcessors, each_processor, is_from_transformers
from specstep.core.request import LlmRequest
from specstep.core.sampling_params import SamplingParams
from specstep.ops.sampling.interface import ids_on, to_device
from specstep.sampler.checks import check_tensor
from specstep.sampler.fixed_edits import ANY_TOKEN, fixed_edits_of
from specstep.sampler.strategy import safe_factor


def has_penalty(params: SamplingParams) -> bool:
    """Whether any of the three penalties is set."""
    return params.repetition_penalty != 1 or any(
        (params.presence_penalty, params.frequency_penalty)
    )


def has_edits(request: LlmRequest) -> bool:
    """Whether any option would change the request's next rows."""
    params = request.sampling_params
    return bool(
        params.allowed_token_ids
        or params.logit_bias
        or params.logits_processor is not None
        or request.bad_word_ids
        or request.grammar is not None
        or (params.min_tokens and request.num_output_tokens < params.min_tokens)
        or has_penalty(params)
    )


class RowEditor:
    """Edits one request's rows, the draft's and the target's alike.

    It keeps what it has worked out, so that a step's cost does not grow with the text. Token ids
    beyond the vocabulary cannot be generated, so options that name them are ignored. Tokens are
    banned by adding -inf, which leaves a NaN in sight.
    """

    def __init__(self, request: LlmRequest, vocab: int, device: torch.device) -> None:
        self.vocab, self.device = vocab, device
        self.fixed = fixed_edits_of(request, vocab, device)
        self._in_prompt = self._output_counts = torch.empty(0)
        self._num_counted: int | None = None
        self._penalties = penalties_of(request.sampling_params, device)

    def edit(
        self, request: LlmRequest, rows: Tensor, drafts: Tensor, first: int, calls_processor: bool
    ) -> dict[int, str]:
        """Applies the options in place. Only a grammar or a processor waits for the device.

        Args:
            request: The request that this editor was made for.
            rows: `[n, vocab]` float32. Row `i` follows the request's tokens and
                `drafts[:first + i]`.
            drafts: `[first + n - 1]` int64, on the rows' device.
            first: The number of drafts before row 0.
            calls_processor: Whether the request's `logits_processor` may see these rows.

        Returns:
            By row, why the caller's own code failed on it. Such a row is left without any token,
            so it ends the request only if plain decoding would have come to it too.
        """
        params, fixed = request.sampling_params, self.fixed
        if fixed.offsets is not None:
            rows += fixed.offsets
        self.ban_words(request, rows, drafts, first)
        if (too_early := params.min_tokens - request.num_output_tokens - first) > 0:
            rows[:too_early, fixed.end_tokens] -= math.inf
        if has_penalty(params):
            self._penalise(request, rows, drafts, first)
        return self.run_code(request, rows, drafts, first, calls_processor)

    def ban_words(self, request: LlmRequest, rows: Tensor, drafts: Tensor, first: int) -> None:
        """The part of `edit` for bad words."""
        if (words := self.fixed.bad_words) is not None:
            _ban_bad_words(rows, words, self._history(request, drafts, words.shape[1] - 1), first)

    def run_code(
        self,
        request: LlmRequest,
        rows: Tensor,
        drafts: Tensor | Sequence[int],
        first: int,
        calls_processor: bool,
    ) -> dict[int, str]:
        """The last part of `edit`: the processor and the grammar."""
        processor, failures = request.sampling_params.logits_processor, dict[int, str]()
        processor = processor if calls_processor else None
        if processor is None and request.grammar is None:
            return failures
        tokens = drafts.tolist() if isinstance(drafts, Tensor) else list(drafts)
        if processor is not None:
            failures |= _process(processor, rows, request.tokens + tokens)
        if request.grammar is not None:
            # A mask commutes with the edits above. Last, it is one that no processor can lift.
            failures |= _constrain(request.grammar, rows, tokens, first)
        for row in failures:
            rows[row] = -math.inf
        return failures

    def _ids(self, tokens: Iterable[int]) -> Tensor:
        return ids_on(self.device, [token for token in tokens if token < self.vocab])

    def _history(self, request: LlmRequest, drafts: Tensor, width: int) -> Tensor:
        """The drafts, after the request's last `width` tokens."""
        tail = ([ANY_TOKEN] * width + request.tokens[-width:])[-width:]
        return torch.cat((ids_on(self.device, tail), drafts))

    def _count(self, tokens: Iterable[int]) -> Tensor:
        ids = self._ids(tokens)
        counts = torch.zeros(self.vocab, dtype=torch.float32, device=self.device)
        return counts.index_add_(0, ids, counts.new_ones(len(ids)))

    def count_tokens(self, request: LlmRequest) -> tuple[Tensor, Tensor]:
        """Returns, as two `[vocab]`, which tokens the prompt has and the output's counts."""
        tokens = request.tokens
        if self._num_counted is None or self._num_counted > len(tokens):
            self._in_prompt = self._count(tokens[: request.prompt_len]) > 0
            self._output_counts = self._count(tokens[request.first_counted :])
        elif self._num_counted < len(tokens):
            self._output_counts = self._output_counts + self._count(tokens[self._num_counted :])
        self._num_counted = len(tokens)
        return self._in_prompt, self._output_counts

    def _penalise(self, request: LlmRequest, rows: Tensor, drafts: Tensor, first: int) -> None:
        in_prompt, counts = self.count_tokens(request)
        params, shape = request.sampling_params, (len(rows), len(drafts))
        is_before_row = rows.new_ones(shape).tril(first - 1)
        index = drafts.clamp(0, self.vocab - 1).expand(shape)
        counts = counts.expand_as(rows).scatter_add(1, index, is_before_row)
        is_set = (params.repetition_penalty != 1, params.frequency_penalty, params.presence_penalty)
        used = (each if on else None for each, on in zip(self._penalties, is_set, strict=True))
        penalise(rows, in_prompt, counts, *used)


def penalties_of(params: SamplingParams, device: torch.device) -> Tensor:
    """Returns `[3]` float32 for `penalise`. A GPU would divide by a plain number another way."""
    values = (safe_factor(params.repetition_penalty), params.frequency_penalty)
    return to_device(torch.tensor([*values, params.presence_penalty], dtype=torch.float32), device)


def penalise(rows: Tensor, in_prompt: Tensor, counts: Tensor, *penalties: Tensor | None) -> None:
    """Applies the repetition, frequency and presence penalties, each a tensor or `None`.

    Args:
        rows: `[n, vocab]` float32, changed in place.
        in_prompt: Marks the prompt's tokens.
        counts: `[n, vocab]`, of the output before each row. It is used up.
        *penalties: One number each, or `[n, 1]`.
    """
    (repetition, frequency, presence), present = penalties, counts.clamp(max=1)
    if repetition is not None:
        lowered = torch.where(rows > 0, rows / repetition, rows * repetition)
        torch.where(in_prompt | present.bool(), lowered, rows, out=rows)
    if frequency is not None:
        rows -= counts.mul_(frequency)
    if presence is not None:
        rows -= present.mul_(presence)


def _ban_bad_words(rows: Tensor, words: Tensor, history: Tensor, first: int) -> None:
    """Bans each word's last token after its others. `words` is padded on the left."""
    starts, last_tokens = words[:, :-1], words[:, -1]
    before_row = history.unfold(0, starts.shape[1], 1)[first:, None]
    is_begun = ((before_row == starts) | (starts == ANY_TOKEN)).all(dim=-1)
    rows.index_add_(
        1, last_tokens, rows.new_zeros(is_begun.shape).masked_fill_(is_begun, -math.inf)
    )


def _describe(source: str, error: Exception) -> str:
    return f"{source} failed: {type(error).__name__}: {' '.join(str(error).split())}"


def _process(processors: LogitsProcessors, rows: Tensor, tokens: list[int]) -> dict[int, str]:
    """Calls the processors on each row. `tokens` are all those before the last row."""
    failures = {}
    for index, row in enumerate(rows):
        try:
            for processor in each_processor(processors):
                row.copy_(_call(processor, tokens[: len(tokens) - len(rows) + 1 + index], row))
        except Exception as error:
            failures[index] = _describe("logits_processor", error)
    return failures


@torch.no_grad()
def _call(processor: Any, tokens: list[int], row: Tensor) -> Tensor:
    # On a copy, since the rows' storage is shared with other requests.
    is_batched = is_from_transformers(processor)
    given = row[None].clone() if is_batched else row.clone()
    result = processor(torch.tensor([tokens], device=row.device) if is_batched else tokens, given)
    result = check_tensor("its result", given if result is None else result, given.shape)
    if not result.is_floating_point():
        raise ValueError(f"its result must hold logits, not {result.dtype}")
    return result.detach().reshape(row.shape)


def _constrain(grammar: Grammar, rows: Tensor, drafts: list[int], first: int) -> dict[int, str]:
    try:
        allowed = to_device(grammar.allowed(drafts, first), rows.device)[:, : rows.shape[1]]
        rows[:, : allowed.shape[1]] += torch.where(allowed, 0.0, -math.inf)
        rows[:, allowed.shape[1] :] -= math.inf
    except GrammarLimitError as error:
        # The rows before it are as good as ever, and the step may never get past them.
        reached = max(error.num_drafts - first, 0)
        if reached:
            _constrain(grammar, rows[:reached], drafts[: error.num_drafts - 1], first)
        return dict.fromkeys(range(reached, len(rows)), str(error))
    except Exception as error:
        return dict.fromkeys(range(len(rows)), _describe("the grammar", error))
    return {}
