"""Mamba2's scan, in a form in which a few more tokens and a rollback cost next to nothing.

The state after token `t` is `S_t = exp(a_t) * S_(t-1) + outer(x_t, B_t)`, and the output is
`S_t @ C_t`. Writing a state for each token would cost more than the model's weights. So the state
is only that of some earlier, settled token, and the tokens since are attended to like cached keys.
A pass then reads the state once, and a rollback shortens a list.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from specstep.models.bridge.cache import BatchCache

_SCAN = "mamba2_scan_forward"
_FOLD_AFTER = 16
_CHUNK = 64


class ScanState:
    """One layer's state for one sequence. A head is indexed by its group and its place in it."""

    def __init__(self) -> None:
        self._folded: Tensor | None = None  # [groups, heads * head_dim, state]
        self._num_folded = 0
        self._recent: list[Tensor] = []  # The `a`, `x` and `b` of later tokens.

    def extend(self, a: Tensor, x: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """Takes in tokens, and returns their outputs in the shape of `x`.

        Args:
            a: `[groups, heads, tokens, 1]` logarithms of the decay.
            x: `[groups, heads, tokens, head_dim]` inputs, times their time steps.
            b: `[groups, 1, tokens, state]` input projections.
            c: `[groups, 1, tokens, state]` output projections.
        """
        count, new = x.shape[2], [a, x, b]
        if self._recent:
            new = [torch.cat(pair, 2) for pair in zip(self._recent, new, strict=True)]
        a, x, b = self._recent = new
        # Differences of float32 running sums would lose the small decays after a large one.
        total = a.cumsum(2, dtype=torch.float64)
        own = total[:, :, -count:]
        decay = (own - total.mT).float().clamp_(max=0).exp_().tril_(x.shape[2] - count)
        out = (decay * (c @ b.mT)) @ x
        if self._folded is None:
            return out
        from_state = (c[:, 0] @ self._folded.mT).unflatten(2, (x.shape[1], -1)).transpose(1, 2)
        return out.addcmul_(from_state, own.float().exp_())

    def settle(self, length: int) -> None:
        """See `Memory.settle`. Settled tokens enter the state once there are enough of them."""
        count = length - self._num_folded
        if count < _FOLD_AFTER:
            return
        a, x, b = (part[:, :, :count] for part in self._recent)
        total = a.cumsum(2, dtype=torch.float64)
        whole = total[:, :, -1:]
        inputs = (x * (whole - total).float().exp_()).mT.flatten(1, 2)
        if self._folded is None:
            self._folded = inputs @ b[:, 0]
        else:
            self._folded.unflatten(1, (x.shape[1], -1)).mul_(whole.float().exp_())
            self._folded.baddbmm_(inputs, b[:, 0])
        self._recent = [part[:, :, count:].clone() for part in self._recent]
        self._num_folded = length

    def truncate(self, length: int) -> None:
        """See `Memory.truncate`."""
        self._recent = [part[:, :, : length - self._num_folded] for part in self._recent]


def install_scan(source: ModuleType) -> None:
    """Takes over the Mamba2 scan of a transformers module, for passes with a `BatchCache` only."""
    original: Callable[..., Tensor] | None = getattr(source, _SCAN, None)
    if original is None or hasattr(original, "takes_batch_cache"):
        return

    @functools.wraps(original, updated=())
    def scan(*args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[-1], BatchCache):
            return _scan(*args)
        return original(*args, **kwargs)

    vars(scan)["takes_batch_cache"] = True
    setattr(source, _SCAN, scan)


def _scan(mixer: Any, x: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: BatchCache) -> Tensor:
    """Scans `[batch, tokens, features]` tensors; the result has the shape of `x`."""
    groups = mixer.n_groups

    def by_head(tensor: Tensor, heads: int = mixer.num_heads // groups) -> Tensor:
        return tensor.unflatten(2, (groups, heads, -1)).permute(0, 2, 3, 1, 4)

    dt = functional.softplus(dt + mixer.dt_bias).clamp_(*mixer.time_step_limit)
    out = (x.unflatten(2, (mixer.num_heads, -1)) * mixer.D[:, None]).flatten(2)
    outputs = by_head(out)
    inputs = (
        by_head(dt * -mixer.A_log.exp()),
        by_head(x) * by_head(dt),
        by_head(b, 1),
        by_head(c, 1),
    )
    states = cache.memories(("scan", mixer.layer_idx), ScanState)
    for index, (row, state) in enumerate(zip(cache.rows, states, strict=True)):
        for start in range(0, len(row.tokens), _CHUNK):
            end = min(start + _CHUNK, len(row.tokens))
            chunk = (index, slice(None), slice(None), slice(start, end))
            outputs[chunk].add_(state.extend(*(tensor[chunk] for tensor in inputs)))
            state.settle(min(row.num_settled, row.state.length + end))
    return out
