"""`RowEditor`'s options that need no Python, for the rows of all slots at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.models.slots import Slots, State, count_tokens, steps
from specstep.sampler.fixed_edits import ANY_TOKEN
from specstep.sampler.row_editor import RowEditor, has_penalty, penalise, penalties_of

# A request with more or longer spellings of bad words than this has them banned by the host.
_NUM_WORDS, _WORD_WIDTH = 256, 16


class Edits(NamedTuple):
    """The kinds of options that a request has, or that any in a step has."""

    offsets: bool = False
    bad_words: bool = False
    min_tokens: bool = False
    penalties: bool = False


def seat_edits(slots: Slots, slot: int, request: LlmRequest, editor: RowEditor) -> Edits:
    """Puts a request's options into a slot, in whose arrays zeros change no logit."""
    params, fixed, vocab, words = request.sampling_params, editor.fixed, editor.vocab, None
    if fixed.offsets is not None:
        slots.array("offsets", vocab, dtype=torch.float32)[slot] = fixed.offsets
    if fixed.bad_words is not None:
        count, width = fixed.bad_words.shape
        if count <= _NUM_WORDS and width <= _WORD_WIDTH:
            words = slots.array("bad words", _NUM_WORDS, _WORD_WIDTH)[slot].fill_(ANY_TOKEN)
            words[:count, -width:] = fixed.bad_words
            slots.array("num words")[slot].fill_(count)
    if is_early := request.num_output_tokens < params.min_tokens:
        slots.array("ends", vocab, dtype=torch.bool)[slot].index_fill_(0, fixed.end_tokens, True)
        slots.array("least length")[slot].fill_(request.prompt_len + params.min_tokens)
    if has_penalty(params):
        in_prompt, counts = editor.count_tokens(request)
        slots.array("in prompt", vocab, dtype=torch.bool)[slot] = in_prompt
        slots.array("counts", vocab, dtype=torch.float32)[slot] = counts
        slots.array("penalties", 3, dtype=torch.float32)[slot] = penalties_of(params, slots.device)
    return Edits(fixed.offsets is not None, words is not None, is_early, has_penalty(params))


def edit_rows(state: State, edits: Edits, rows: Tensor, slots: Tensor, paths: Tensor) -> None:
    """Applies the options in place, with the bits that `RowEditor.edit` gives.

    Args:
        state: The slots'.
        edits: The kinds that any of them has.
        rows: `[n, vocab]` float32.
        slots: `[n]`, the slot of each.
        paths: `[n, depth]`, the drafts between its slot's tokens and each row.
    """
    if edits.offsets:
        rows += state["offsets"][slots]
    if edits.bad_words:
        words, width = state["bad words"][slots], _WORD_WIDTH - 1
        history = torch.cat((state["recent"][:, -width:][slots], paths), dim=1)
        before = history.gather(1, count_tokens(paths)[:, None] + steps(width, paths))
        starts = words[..., :-1]
        is_begun = ((before[:, None] == starts) | (starts == ANY_TOKEN)).all(dim=-1)
        is_begun &= steps(_NUM_WORDS, paths) < state["num words"][slots, None]
        bans = rows.new_zeros(is_begun.shape).masked_fill_(is_begun, -math.inf)
        rows.scatter_add_(1, words[..., -1].clamp(min=0), bans)
    if edits.min_tokens:
        is_early = (state["least length"] - state["length"])[slots] > count_tokens(paths)
        torch.where(state["ends"][slots] & is_early[:, None], rows - math.inf, rows, out=rows)
    if edits.penalties:
        counts = state["counts"][slots]
        add_counts(counts, paths)
        repetition, *others = state["penalties"][slots, :, None].unbind(1)
        repetition = repetition.where(repetition > 0, 1)
        penalise(rows, state["in prompt"][slots], counts, repetition, *others)


def add_counts(counts: Tensor, tokens: Tensor) -> None:
    """Adds `[n, k]` tokens to `[n, vocab]` counts."""
    counts.scatter_add_(1, tokens.clamp(min=0), (tokens >= 0).float())
