"""Reads a `Table`'s entries inside a kernel. An `entry` points to the first of its words."""

import triton
import triton.language as tl

from specstep.ops.sampling.interface import PLACEHOLDER_TOKEN_ID, Column, Flag, Rule, Status

_WORDS = tl.constexpr(len(Column))
_SCALE = tl.constexpr(Column.SCALE.value)
_LOG_MIN_P = tl.constexpr(Column.LOG_MIN_P.value)
_TOP_P = tl.constexpr(Column.TOP_P.value)
_TOP_K = tl.constexpr(Column.TOP_K.value)
_FLAGS = tl.constexpr(Column.FLAGS.value)

FIRST_ROW = tl.constexpr(Column.FIRST_ROW.value)
RULE = tl.constexpr(Column.RULE.value)
STREAM = tl.constexpr(Column.STREAM.value)
SEED = tl.constexpr(Column.SEED_LOW.value)
CONTEXT = tl.constexpr(Column.CONTEXT_LOW.value)
NUM_DRAFTS = tl.constexpr(Column.NUM_DRAFTS.value)
FIRST_DRAFT = tl.constexpr(Column.FIRST_DRAFT.value)
DRAFT_STRIDE = tl.constexpr(Column.DRAFT_STRIDE.value)
DRAFT_ADDRESS = tl.constexpr(Column.DRAFT_ADDRESS_LOW.value)

SEEDED = tl.constexpr(Flag.SEEDED.value)
FINAL_DRAFTS = tl.constexpr(Flag.FINAL_DRAFTS.value)
NO_BONUS = tl.constexpr(Flag.NO_BONUS.value)

GREEDY = tl.constexpr(Rule.GREEDY.value)
COUPLED = tl.constexpr(Rule.COUPLED.value)
REJECTION = tl.constexpr(Rule.REJECTION.value)
BLOCK = tl.constexpr(Rule.BLOCK.value)

PLACEHOLDER = tl.constexpr(PLACEHOLDER_TOKEN_ID)
OK = tl.constexpr(Status.OK.value)
NOT_FINITE = tl.constexpr(Status.NOT_FINITE.value)
NO_TOKEN = tl.constexpr(Status.NO_TOKEN.value)


@triton.jit
def entry_at(table_ptr, index):
    """Points to an entry."""
    return table_ptr + index * _WORDS


@triton.jit
def has_flag(entry, flag: tl.constexpr):
    """Says whether the entry sets a flag."""
    return (tl.load(entry + _FLAGS) & flag) != 0


@triton.jit
def count_target_rows(entry):
    """Returns how many rows of logits the entry has when it is verified."""
    return tl.load(entry + NUM_DRAFTS) + tl.where(has_flag(entry, NO_BONUS), 0, 1)


@triton.jit
def wide_field(entry, column: tl.constexpr):
    """Joins a low word and the high word after it."""
    low, high = tl.load(entry + column).to(tl.int64), tl.load(entry + column + 1).to(tl.int64)
    return (high << 32) | (low & 0xFFFFFFFF)


@triton.jit
def filters_of(entry, vocab, is_unfiltered):
    """Returns the scale, `log_min_p`, `top_p`, and `top_k` or 0 where that keeps all."""
    floats = entry.to(tl.pointer_type(tl.float32))
    top_k = tl.load(entry + _TOP_K)
    return (
        tl.where(is_unfiltered, 1.0, tl.load(floats + _SCALE)),
        tl.where(is_unfiltered, -float("inf"), tl.load(floats + _LOG_MIN_P)),
        tl.where(is_unfiltered, 1.0, tl.load(floats + _TOP_P)),
        tl.where(is_unfiltered | (top_k >= vocab), 0, top_k),
    )
