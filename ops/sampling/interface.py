"""The sampling operations that each device implements, and the table that steers them.

Logits are `[rows, vocab]` float32, float16 or bfloat16, with adjacent columns and any row stride.
They are never changed, and all arithmetic on them is in float32 or wider. A row is *bad* if it
holds NaN or +inf, or nothing but -inf.

Tokens are *in order* by falling logit, and by rising id among equal logits (-0.0 equals 0.0). With
`z = (logit - the row's largest) * scale`, the filters keep a prefix of that order, never empty:

1. the tokens with `z >= log_min_p`;
2. the first `top_k` of those;
3. of those, each token that has less than `top_p` of their total `exp(z)` before it.

The row's distribution is `exp(z)` over that prefix, normalised. A *draw* from weights `w` is the
lowest id with the largest `log(w) + gumbel`, for the noise that `philox.py` defines.

A result depends on its own entry and rows alone, bit for bit: not on their place in the batch, the
threads, or which call computes it. So `verify` finds the very `q` that `draw` drew from. No call
waits for the device, and all that changes from step to step is read from device memory.
"""

import math
import struct
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

PLACEHOLDER_TOKEN_ID = -1
LOGITS_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")


class Rule(IntEnum):
    """How a request's tokens are drawn and its drafts verified."""

    GREEDY = 0
    COUPLED = 1
    REJECTION = 2
    BLOCK = 3


class Flag(IntEnum):
    """The bits of `Entry.flags`."""

    SEEDED = 1
    """The Philox key is `Entry.seed` rather than the call's `key`."""
    FINAL_DRAFTS = 2
    """The draft rows are used as they are: scale 1 and no filter."""
    NO_BONUS = 4
    """There are `num_drafts` target rows, perhaps none, and no token follows the last draft."""


class Status(IntEnum):
    """How a request's verification ended."""

    OK = 0
    NOT_FINITE = 1
    """One of its target rows, whether reached or not, holds NaN or +inf."""
    NO_TOKEN = 2
    """The row that its last token had to come from holds nothing but -inf."""


class Filters(NamedTuple):
    """Temperature and cuts. The defaults change nothing.

    Attributes:
        scale: One over the temperature, from 1e-30 to 1e30.
        log_min_p: At most 0.
        top_p: Above 0; 1 keeps all.
        top_k: 0, or at least the vocabulary's size, keeps all.
    """

    scale: float = 1.0
    log_min_p: float = -math.inf
    top_p: float = 1.0
    top_k: int = 0


class Entry(NamedTuple):
    """One request's share of a call.

    Attributes:
        filters: Applied to its target rows and its draft rows.
        first_row: Its first row of the logits.
        rule: A `Rule`.
        flags: `Flag` bits.
        seed: An unsigned 64-bit Philox key.
        stream: Separates requests that share a key.
        context: The unsigned 64-bit hash of all its tokens before this round's drafts.
        num_drafts: Its drafts. It has one more target row than that.
        first_draft: Where they start in the flat draft tokens.
        draft_stride: The elements from one of its rows of draft logits to the next.
        draft_address: The address of the first such row, or 0 for drafts that were not drawn.
    """

    filters: Filters
    first_row: int
    rule: int = Rule.GREEDY
    flags: int = 0
    seed: int = 0
    stream: int = 0
    context: int = 0
    num_drafts: int = 0
    first_draft: int = 0
    draft_stride: int = 0
    draft_address: int = 0


class Column(IntEnum):
    """Where each field is among an entry's 32-bit words. The first three are float32."""

    SCALE = 0
    LOG_MIN_P = 1
    TOP_P = 2
    TOP_K = 3
    FIRST_ROW = 4
    RULE = 5
    FLAGS = 6
    STREAM = 7
    SEED_LOW = 8
    SEED_HIGH = 9
    CONTEXT_LOW = 10
    CONTEXT_HIGH = 11
    NUM_DRAFTS = 12
    FIRST_DRAFT = 13
    DRAFT_STRIDE = 14
    DRAFT_ADDRESS_LOW = 15
    DRAFT_ADDRESS_HIGH = 16


# Triton reads a table too, so this needs no cffi. A test holds it to `Entry` in `csrc/calls.h`.
_pack_entry = struct.Struct("<fffi iiiI QQ iiiQ").pack


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a host tensor to `device` without waiting for the work queued there."""
    if device == _CPU:  # Reading `device.type` is slow with cold caches.
        return tensor
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def ids_on(device: torch.device, values: Iterable[int]) -> Tensor:
    """Makes `[n]` int64 on a device, without waiting. `torch.tensor` is slow with cold caches."""
    data = array("q", values)
    host = torch.frombuffer(data, dtype=torch.int64) if data else torch.empty(0, dtype=torch.int64)
    return to_device(host, device)


@dataclass(frozen=True, slots=True)
class Table:
    """A call's entries, on the logits' device.

    Attributes:
        words: `[entries, 17]` contiguous int32, laid out by `Column`.
        has_cut: False promises that no entry sets `top_k` or `top_p`.
        is_greedy: True promises that every entry's rule is `GREEDY`.
    """

    words: Tensor
    has_cut: bool = True
    is_greedy: bool = False

    @classmethod
    def pack(cls, entries: Sequence[Entry], device: torch.device) -> "Table":
        """Lays out at least one entry, with one copy to the device."""
        data, has_cut, is_greedy = bytearray(), False, True
        for filters, first_row, rule, flags, seed, stream, *rest in entries:
            data += _pack_entry(*filters, first_row, rule, flags, stream, seed, *rest)
            has_cut = has_cut or filters.top_k > 0 or filters.top_p < 1
            is_greedy = is_greedy and rule == Rule.GREEDY
        words = torch.frombuffer(data, dtype=torch.int32).view(len(entries), -1)
        return cls(to_device(words, device), has_cut, is_greedy)

    def ints(self, column: Column) -> Tensor:
        """Reads one signed word of each entry, as `[entries]` int64."""
        return self.words[:, column].long()

    def floats(self, column: Column) -> Tensor:
        """Reads one float32 field of each entry, as `[entries]`."""
        return self.words.view(torch.float32)[:, column]

    def has(self, flag: Flag) -> Tensor:
        """Marks the entries that set a flag, as `[entries]` bool."""
        return (self.words[:, Column.FLAGS] & flag) != 0


@dataclass(frozen=True, slots=True)
class Drafts:
    """The drafts of a batch.

    Attributes:
        tokens: `[total drafts]` contiguous int64; may be empty.
        max_len: No entry has more drafts than this.
        logits: For each entry, the `[num_drafts, vocab]` tensor at its `draft_address`, or `None`.
            Fused kernels follow the addresses; this keeps them valid, and serves the reference.
        dtype: The type of all those tensors, which need not be the target's.
    """

    tokens: Tensor
    max_len: int
    logits: Sequence[Tensor | None]
    dtype: torch.dtype = torch.float32


class DraftSample(NamedTuple):
    """One token for each entry.

    Attributes:
        tokens: `[entries]` int64, always inside the vocabulary.
        confidence: `[entries]` float32, the largest probability of the row's distribution.
    """

    tokens: Tensor
    confidence: Tensor


class TopLogprobs(NamedTuple):
    """The log-probabilities of one given token, in column 0, and of the first `n` in order.

    Attributes:
        token_ids: `[entries, 1 + n]` int32.
        logprobs: `[entries, 1 + n]` float32; -inf for a token that the filters drop.
        ranks: `[entries]` int32, the given token's place in the order, from 1.
    """

    token_ids: Tensor
    logprobs: Tensor
    ranks: Tensor


class SamplingKernels(Protocol):
    """A device's sampling kernels. Callers check shapes, devices and every field of the table.

    `key` is a `[1]` int64 tensor on the device: the Philox key of entries without a seed.

    Attributes:
        name: Kernels of one name round alike.
    """

    name: str

    def draw(self, logits: Tensor, table: Table, key: Tensor, earlier: Tensor) -> DraftSample:
        """Draws each entry's next draft from its `first_row`.

        `earlier` is `[entries, step]` int64 with any strides: the round's drafts so far.

        `GREEDY` takes the first token in order, `COUPLED` draws with the `COUPLED` noise of
        `step`, and the other rules with its `DRAFT` noise. A bad row gives token 0 and
        confidence 0.
        """

    def verify(self, logits: Tensor, table: Table, key: Tensor, drafts: Drafts) -> Tensor:
        """Keeps a prefix of each entry's drafts, and adds one token of the target's.

        First the drafts are cut short at the first one whose id is outside the vocabulary, whose
        target row is bad or, for `REJECTION` and `BLOCK`, whose draft row is bad. The rule then
        runs on those that are left, as `reference.py` defines it:

        - `GREEDY` and `COUPLED` read no draft logits. Row `i`'s token is the first in order, or
          the draw with the `COUPLED` noise of step `i`; drafts are kept while they equal it.
        - `REJECTION` and `BLOCK` test draft `i` with the `ACCEPT` uniform of step `i`, and draw
          the last token with the `REDRAW` noise of step 0. A draft that was not drawn has `q = 1`.

        The last token is left out if its row is bad, or is absent under `NO_BONUS`.

        Returns:
            `[entries, 3 + drafts.max_len]` int32: the `Status`, the number of drafts kept, and
            then those drafts and the last token, padded with `PLACEHOLDER_TOKEN_ID`.
        """

    def probs(self, logits: Tensor, table: Table) -> Tensor:
        """Returns each entry's `first_row` after its filters, whatever its rule.

        Returns:
            `[entries, vocab]` float32 probabilities; zeros for a bad row.
        """

    def logprobs(self, logits: Tensor, table: Table, tokens: Tensor, n: int) -> TopLogprobs:
        """Scores each entry's `first_row` after its filters, whatever its rule.

        Args:
            logits: `[rows, vocab]`.
            table: One entry for each row to score.
            tokens: `[entries]` contiguous int64. Where one is outside the vocabulary, or its row
                is bad, the entry's rank is 0 and the rest of its result is undefined.
            n: From 0 to the vocabulary's size. It has no effect on any value.
        """
