"""The edits that stay the same from step to step, shared by requests with the same options."""

import math
from collections.abc import Iterable
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from specstep.core.request import LlmRequest
from specstep.ops.sampling.interface import to_device

ANY_TOKEN = -1


class FixedEdits:
    """A request's lists of tokens, as tensors. Ids beyond the vocabulary are left out.

    Attributes:
        offsets: The allowed ids and the bias as one `[vocab]` addend, or `None`.
        bad_words: `[words, width]` int64, padded on the left with `ANY_TOKEN`, or `None`.
        end_tokens: `[tokens]` int64.
    """

    def __init__(self, request: LlmRequest, vocab: int, device: torch.device) -> None:
        params = self._params = request.sampling_params  # While it lives, no other has its id.
        self.offsets = self.bad_words = None
        if params.allowed_token_ids or params.logit_bias:
            # Ids beyond the vocabulary all go to one more place, which is then cut off.
            offsets = torch.zeros(vocab + 1, dtype=torch.float32)
            if params.allowed_token_ids:
                offsets.fill_(-math.inf)[_clipped(params.allowed_token_ids, vocab)] = 0
            if bias := params.logit_bias:
                offsets[_clipped(bias, vocab)] += offsets.new_tensor(list(bias.values()))
            self.offsets = to_device(offsets[:vocab], device)
        if words := [word for word in request.bad_word_ids if max(word) < vocab]:
            width = max([2, *map(len, words)])
            padded = [(ANY_TOKEN,) * (width - len(word)) + word for word in words]
            self.bad_words = to_device(torch.tensor(padded), device)
        ends = _clipped(request.end_token_ids, vocab)
        self.end_tokens = to_device(ends[ends < vocab], device)


_in_use: WeakValueDictionary[tuple[object, ...], FixedEdits] = WeakValueDictionary()


def fixed_edits_of(request: LlmRequest, vocab: int, device: torch.device) -> FixedEdits:
    """Returns the request's edits, which it shares with running requests of the same options."""
    key = (id(request.sampling_params), request.bad_word_ids, request.end_token_ids, vocab, device)
    if (edits := _in_use.get(key)) is None:
        edits = _in_use[key] = FixedEdits(request, vocab, device)
    return edits


def _clipped(tokens: Iterable[int], vocab: int) -> Tensor:
    return torch.tensor([token if token < vocab else vocab for token in tokens], dtype=torch.int64)
