"""Checks on tensor arguments, so that nothing malformed reaches a kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specstep.core.validation import bad_value, check_token_ids
from specstep.ops.sampling.interface import LOGITS_DTYPES


def check_device(name: str, found: torch.device, device: torch.device) -> None:
    """Checks that an argument is on `device`. A device without an index matches any of its type."""
    indices = (found.index, device.index)
    if found.type != device.type or (None not in indices and found.index != device.index):
        raise ValueError(f"{name} must be on {device}, not {found}")


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, wanted in zip(sizes, shape, strict=True):
        if size != wanted and not isinstance(wanted, str):
            return False
    return True


def check_tensor(
    name: str, value: Any, shape: Sequence[int | str], device: torch.device | None = None
) -> Tensor:
    """Returns `value` if it is a dense tensor of `shape`, where a named size matches any."""
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        raise bad_value(name, value, "a dense tensor")
    if value.shape != shape and not _fits(value.shape, shape):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(value.shape)}")
    if device is not None and value.device != device:
        check_device(name, value.device, device)
    return value


def check_rows(
    name: str,
    value: Any,
    rows: int | str = "rows",
    vocab: int | str = "vocab",
    device: torch.device | None = None,
) -> Tensor:
    """Returns `[rows, vocab]` values as the kernels take them, copied only if need be."""
    tensor = check_tensor(name, value, (rows, vocab), device)
    if tensor.is_meta or not tensor.shape[1]:
        raise ValueError(f"{name} must hold a value for at least one token")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype not in LOGITS_DTYPES:
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must hold floating-point numbers, not {tensor.dtype}")
        tensor = tensor.float()
    if tensor.stride(1) != 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def check_tokens(name: str, value: Any, vocab: int) -> Sequence[int]:
    """Returns the token ids of a list or tensor, if all are inside the vocabulary."""
    is_plain = isinstance(value, list) and set(map(type, value)) == {int} and min(value) >= 0
    tokens = value if is_plain else check_token_ids(name, value)
    if tokens and max(tokens) >= vocab:
        raise bad_value(f"each token id in {name}", max(tokens), f"below {vocab}")
    return tokens


def check_generator(name: str, value: Any, device: torch.device) -> None:
    """Checks that `value` is `None` or a generator on `device`."""
    if value is not None:
        if not isinstance(value, torch.Generator):
            raise bad_value(name, value, "a torch.Generator")
        check_device(name, value.device, device)
