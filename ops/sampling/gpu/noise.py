"""The random numbers that `philox.py` defines, inside a kernel."""

import triton
import triton.language as tl

from specstep.core.token_hash import MULTIPLIER
from specstep.ops.sampling import philox
from specstep.ops.sampling.gpu.entries import CONTEXT, SEED, SEEDED, STREAM, has_flag, wide_field
from specstep.ops.sampling.gpu.records import TILE

COUPLED_NOISE = tl.constexpr(philox.Purpose.COUPLED.value)
DRAFT_NOISE = tl.constexpr(philox.Purpose.DRAFT.value)
REDRAW_NOISE = tl.constexpr(philox.Purpose.REDRAW.value)
_ACCEPT_NOISE = tl.constexpr(philox.Purpose.ACCEPT.value)
_GROUP_SIZE = tl.constexpr(philox.GROUP_SIZE)
_GROUP_INDEX = tl.constexpr(philox.GROUP_INDEX)
_CALLS_PER_GROUP = tl.constexpr(philox.GROUP_SIZE // 4)
_GROUPS = tl.constexpr(TILE.value // philox.GROUP_SIZE)
_MULTIPLIER = tl.constexpr(MULTIPLIER)


@triton.jit
def _labelled(context, purpose, step):
    return context ^ ((purpose + 256 * step).to(tl.int64) << 32)


@triton.jit
def _context(entry, purpose, step, drafts_ptr, stride):
    """Returns the counter's two middle words, as one int64."""
    context, is_coupled = wide_field(entry, CONTEXT), purpose == COUPLED_NOISE
    done, count = tl.zeros((), tl.int32), tl.where(is_coupled, step, 0)
    while done < count:
        product = (context + tl.load(drafts_ptr + done * stride) + 1) * _MULTIPLIER
        context = product ^ ((product >> 32) & 0xFFFFFFFF)
        done += 1
    return _labelled(context, purpose, tl.where(is_coupled, 0, step))


@triton.jit
def _words(entry, key_ptr, context, index):
    """Returns four uint32 tensors of `index`'s shape."""
    seed = tl.where(has_flag(entry, SEEDED), wide_field(entry, SEED), tl.load(key_ptr))
    low, high = context.to(tl.int32), (context >> 32).to(tl.int32)
    return tl.philox(seed, index, low, high, tl.load(entry + STREAM))


@triton.jit
def _exponential(words):
    uniform = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The interpreter has no log1p. The quotient undoes the rounding of `1 - uniform`.
    rest = 1 - uniform
    return tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / (1 - rest)))


@triton.jit
def accept_uniform(entry, key_ptr, step):
    """Returns the uniform that tests a draft."""
    zero = tl.zeros((), tl.int32)
    context = _labelled(wide_field(entry, CONTEXT), zero + _ACCEPT_NOISE, step)
    word, _, _, _ = _words(entry, key_ptr, context, zero)
    return (word >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def tile_gumbels(entry, key_ptr, purpose, step, drafts_ptr, stride):
    """Returns the `[TILE]` Gumbel noise of this program's tokens, after `step` drafts."""
    context = _context(entry, purpose, step, drafts_ptr, stride)
    groups = tl.program_id(1) * _GROUPS + tl.arange(0, _GROUPS)
    group_index = groups.to(tl.uint32) + _GROUP_INDEX
    least_word, holder_word, _, _ = _words(entry, key_ptr, context, group_index)
    least = _exponential(least_word) * (1 / _GROUP_SIZE)
    holder = (holder_word >> 26).to(tl.int32)

    calls = groups[:, None] * _CALLS_PER_GROUP + tl.arange(0, _CALLS_PER_GROUP)[None, :]
    w0, w1, w2, w3 = _words(entry, key_ptr, context, calls)
    words = tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (_GROUPS, _CALLS_PER_GROUP, 4))
    words = tl.reshape(tl.permute(words, (0, 2, 1)), (_GROUPS, _GROUP_SIZE))
    is_holder = tl.arange(0, _GROUP_SIZE)[None, :] == holder[:, None]
    exponentials = least[:, None] + tl.where(is_holder, 0.0, _exponential(words))
    return tl.reshape(-tl.log(exponentials), (TILE,))
