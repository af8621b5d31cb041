"""The sampler's random numbers, which every implementation computes alike.

All come from Philox4x32-10 (Salmon et al. 2011), with

    key     = (low word, high word) of the entry's seed, or of the call's key if it has none
    counter = (index, low word of h, high word of h ^ (purpose + 256 * step), stream)

where `h` is the entry's `context`: the hash of the tokens before the round. `COUPLED` noise belongs
to a place in a text rather than to a round, so there `h` goes on over the first `step` drafts, and
the counter has no `256 * step`. `core/token_hash.py` defines the hash.

A uniform is `(word 0 >> 8) * 2**-24`, at index 0.

Gumbel noise is `-log(E)` for independent unit exponentials `E`, made a group of 64 tokens at a
time. The least of 64 exponentials is an exponential divided by 64, it is equally likely to be any
of them, and each of the others exceeds it by a fresh exponential. So for token `64 * g + j`:

    least  = exponential(word 0 at index 2**31 + g) / 64
    holder = (word 1 at index 2**31 + g) >> 26
    E      = least + (0 if j == holder else exponential(word j // 16 at index 16 * g + j % 16))

    exponential(word) = -log1p(-min((float32(word) + 0.5) * 2**-32, 1 - 2**-24))

One Philox call thus bounds a whole group's noise by `-log(least)`, and a kernel can skip each group
whose largest logit cannot win even with that. The noise reaches 27, which resolves probabilities
down to about 2e-12. Implementations differ only in how they round `log` and `log1p`.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from specstep.core.token_hash import MULTIPLIER
from specstep.ops.sampling.interface import Column, Entry, Flag, Table

GROUP_SIZE = 64
GROUP_INDEX = 2**31
_CALLS_PER_GROUP = GROUP_SIZE // 4
_MASK = 2**32 - 1


class Purpose(IntEnum):
    """What a random number is for. No two purposes share any."""

    COUPLED = 0
    DRAFT = 1
    ACCEPT = 2
    REDRAW = 3


def philox(counter: tuple[Tensor, ...], key: tuple[Tensor, ...]) -> Tensor:
    """Runs Philox4x32-10 on four counter words and two key words, each held in an int64.

    Returns:
        `[..., 4]` int64 words, where `...` is the shape that the inputs broadcast to.
    """
    return torch.stack(_rounds(counter, key), dim=-1)


def _rounds(counter: Sequence[Any], key: Sequence[Any]) -> tuple[Any, ...]:
    """The four words, as tensors or arrays like those given."""
    c0, c1, c2, c3 = (word & _MASK for word in counter)
    k0, k1 = key
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c2 = ((second >> 32) ^ c1 ^ k0) & _MASK, ((first >> 32) ^ c3 ^ k1) & _MASK
        c1, c3 = second, first  # Their high words are masked off where they are used.
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1 & _MASK, c2, c3 & _MASK


def _contexts(table: Table, drafts: Tensor) -> Tensor:
    """Returns the `[entries, k + 1]` hashes before and after each of `[entries, k]` drafts."""
    low, high = table.ints(Column.CONTEXT_LOW), table.ints(Column.CONTEXT_HIGH)
    hashes = [high << 32 | low & _MASK]
    for tokens in drafts.unbind(1):
        hashes.append(_next_hashes(hashes[-1], tokens))
    return torch.stack(hashes, dim=1)


def _next_hashes(hashes: Tensor, tokens: Tensor) -> Tensor:
    product = (hashes + tokens + 1) * MULTIPLIER
    return product ^ (product >> 32 & _MASK)


def extend_hashes(hashes: Tensor, tokens: Tensor) -> Tensor:
    """`extend_hash` for `[...]` int64 hashes and `[..., k]` tokens, which end at the first -1."""
    for column, is_token in zip(tokens.unbind(-1), (tokens >= 0).unbind(-1), strict=True):
        hashes = _next_hashes(hashes, column).where(is_token, hashes)
    return hashes


def _words(
    table: Table, key: Tensor, purpose: Tensor, drafts: Tensor, steps: slice, index: Tensor
) -> Tensor:
    """Returns `[entries, steps, indices, 4]` words, for `[entries]` purposes."""

    def field(column: Column) -> Tensor:
        return table.ints(column)[:, None, None]

    seeded, purpose = table.has(Flag.SEEDED)[:, None, None], purpose[:, None, None]
    coupled, hashes = purpose == Purpose.COUPLED, _contexts(table, drafts)[..., None]
    context = hashes[:, steps].where(coupled, hashes[:, :1])
    label = purpose + 256 * torch.arange(hashes.shape[1], device=key.device)[steps, None] * ~coupled
    return philox(
        (index, context, context >> 32 ^ label, field(Column.STREAM)),
        (
            field(Column.SEED_LOW).where(seeded, key),
            field(Column.SEED_HIGH).where(seeded, key >> 32),
        ),
    )


def uniforms(table: Table, key: Tensor, drafts: Tensor) -> Tensor:
    """Returns the `ACCEPT` uniform of each of `[entries, k]` drafts, as float32 in [0, 1)."""
    purpose = torch.full_like(table.ints(Column.RULE), Purpose.ACCEPT)
    words = _words(table, key, purpose, drafts, slice(-1), key.new_zeros(1))
    return (words[..., 0, 0] >> 8).float() * 2**-24


def _exponential(words: Tensor) -> Tensor:
    return -torch.log1p(-((words.float() + 0.5) * 2**-32).clamp(max=1 - 2**-24))


def gumbels(
    table: Table, key: Tensor, purpose: Tensor, drafts: Tensor, steps: slice, vocab: int
) -> Tensor:
    """Returns `[entries, steps, vocab]` float32 Gumbel noise.

    Args:
        table: The entries.
        key: `[1]`, for those without a seed.
        purpose: `[entries]`.
        drafts: `[entries, k]`, the round's drafts so far.
        steps: Which of the `k + 1` steps that they lead to.
        vocab: The number of tokens.
    """
    groups = torch.arange(-(-vocab // GROUP_SIZE), device=key.device)
    members = torch.arange(min(vocab, GROUP_SIZE), device=key.device)
    calls = groups[:, None] * _CALLS_PER_GROUP + members[:_CALLS_PER_GROUP]
    index = torch.cat((GROUP_INDEX + groups[:, None], calls), dim=1)
    words = _words(table, key, purpose, drafts, steps, index.flatten()).unflatten(2, index.shape)

    least = _exponential(words[..., :1, 0]) / GROUP_SIZE
    holder = words[..., :1, 1] >> 26
    excess = _exponential(words[..., 1 + members % _CALLS_PER_GROUP, members // _CALLS_PER_GROUP])
    return -torch.log(least + excess.where(members != holder, 0)).flatten(2)[..., :vocab]


def gumbels_at(table: Table, key: Tensor, tokens: Tensor) -> Tensor:
    """Returns the `COUPLED` noise of step 0 for `[entries, n]` chosen tokens alone."""
    groups, members = tokens // GROUP_SIZE, tokens % GROUP_SIZE
    calls = groups * _CALLS_PER_GROUP + members % _CALLS_PER_GROUP
    purpose = torch.full_like(tokens[:, 0], Purpose.COUPLED)
    index = torch.cat((GROUP_INDEX + groups, calls), dim=1)[:, None]
    shared, own = _words(table, key, purpose, tokens[:, :0], slice(1), index)[:, 0].chunk(2, dim=1)
    excess = _exponential(own.gather(-1, members[..., None] // _CALLS_PER_GROUP)[..., 0])
    least = _exponential(shared[..., 0]) / GROUP_SIZE
    return -torch.log(least + excess.where(members != shared[..., 1] >> 26, 0))


def coupled_gumbels(entries: Sequence[Entry], key: int, tokens: NDArray[Any]) -> NDArray[Any]:
    """`gumbels_at` on the host, where numpy takes a fraction of the time."""
    fields = [
        (entry.context, entry.stream, entry.seed if entry.flags & Flag.SEEDED else key % 2**64)
        for entry in entries
    ]
    context, stream, seed = np.array(fields, dtype=np.uint64).T[:, :, None]
    group, member = np.divmod(tokens.astype(np.uint64), GROUP_SIZE)
    word, call = np.divmod(member, _CALLS_PER_GROUP)
    index = np.stack((GROUP_INDEX + group, group * _CALLS_PER_GROUP + call))
    words = np.stack(_rounds((index, context, context >> 32, stream), (seed, seed >> 32)))
    own = np.choose(word.astype(np.intp), words[:, 1])
    least, excess = -np.log1p(-(np.stack((words[0, 0], own)) + 0.5) * 2**-32)
    return -np.log(least / GROUP_SIZE + excess * (member != words[1, 0] >> 26))
