"""Checks the C++ kernels' arguments, and fills the structs of `csrc/calls.h` from them."""

import functools
import weakref
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from specstep.ops.backend import AttentionSpec, KvPages, RaggedBatch, RmsNorm
from specstep.ops.native import FLOAT_TYPES, CData, constant, ffi, pointer

_FAULTS = {
    "kRowStarts": "row_starts must rise from 0 to at most the number of rows",
    "kPositions": "a sequence's positions must be consecutive and not negative",
    "kBeforeFirstKey": "a position lies below first_key",
    "kBranches": "a side row's fork and path must lead from cached positions to that row",
    "kSideRowsNotCausal": "attention with is_causal=False cannot have side rows",
    "kPastRotary": "a position lies past the rotary table",
    "kPastTable": "a position lies past its sequence's page table",
    "kPageNumber": "the page table names a page outside the cache",
    "kWantedRow": "a wanted row lies outside the batch",
}

_Source = TypeVar("_Source")


class Encoder(Generic[_Source]):
    """Checks and encodes a frozen description once, for as long as that object lives."""

    def __init__(self, encode: Callable[[_Source], Any]) -> None:
        self.uncached = encode
        self._known: dict[int, tuple[Any, object]] = {}

    def __call__(self, source: _Source) -> Any:
        """Returns the encoding of `source`, whose tensors must stay where they are."""
        key = id(source)
        if key not in self._known:
            # Not a Python function, which a Ctrl-C could cut short and so leave stale pointers.
            forget = functools.partial(self._known.pop, key)
            self._known[key] = self.uncached(source), weakref.ref(source, forget)
        return self._known[key][0]


def new_struct(name: str, **fields: Any) -> CData:
    """Makes one of the header's structs. Fields that are left out are zero."""
    return ffi().new(f"{name} *", fields)[0]


def raise_fault(fault: int) -> None:
    """Raises the error for a C++ `Fault`, if there was one."""
    if fault:
        raise ValueError(_FAULTS[ffi().typeof("Fault").elements[fault]])


def check_tensor(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> torch.Size:
    """Requires a CPU tensor with a dense last dimension, and returns its shape.

    `None` in `shape` allows any size.
    """
    sizes = tensor.shape
    fits = tensor.dtype is dtype and tensor.is_cpu and len(sizes) == len(shape)
    for wanted, size in zip(shape, sizes, strict=False):
        fits = fits and (wanted is None or wanted == size)
    if not fits:
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be a [{expected}] {dtype} CPU tensor, "
            f"not {list(sizes)} {tensor.dtype} on {tensor.device}"
        )
    if not tensor.is_contiguous() and sizes[-1] > 1 and tensor.stride(-1) != 1:
        raise ValueError(f"{name} must be contiguous in its last dimension")
    return sizes


@Encoder
def _encode_norm(norm: RmsNorm) -> CData:
    (size,) = check_tensor("a norm's weight", norm.weight, torch.float32, None)
    return new_struct("Norm", weight=pointer(norm.weight), size=size, eps=norm.eps)


def encode_norm(norm: RmsNorm | None, width: int) -> CData:
    """Gives the `Norm` of an optional norm of `width` features."""
    if norm is None:
        return {}
    encoded = _encode_norm(norm)
    if encoded.size != width:
        raise ValueError(f"a norm of {encoded.size} features cannot apply to {width}")
    return encoded


@Encoder
def encode_spec(spec: AttentionSpec) -> tuple[CData, object]:
    """Gives a `Spec`, and the memory that it points to."""
    kv_head_of, head_dim = list(spec.kv_head_of), spec.head_dim
    if not kv_head_of or kv_head_of[0] < 0 or kv_head_of != sorted(kv_head_of):
        raise ValueError(f"kv_head_of must be head numbers in order, not {spec.kv_head_of}")
    if head_dim < 2 or head_dim % 2:
        raise ValueError(f"head_dim must be even and positive, not {head_dim}")
    if spec.window is not None and spec.window < 1:
        raise ValueError(f"window must be positive or None, not {spec.window}")
    rotary = spec.rotary.contiguous()
    check_tensor("rotary", rotary, torch.float32, None, head_dim)
    edges = [bisect_left(kv_head_of, kv_head) for kv_head in range(spec.num_kv_heads + 1)]
    first_head = ffi().new("int32_t[]", edges)
    encoded = new_struct(
        "Spec",
        first_head=first_head,
        rotary=pointer(rotary),
        max_positions=len(rotary),
        heads=spec.num_heads,
        kv_heads=spec.num_kv_heads,
        head_dim=head_dim,
        behind=spec.reach[0],
        ahead=spec.reach[1],
        first_key=spec.first_key,
        only_caches=spec.only_caches,
        scale=spec.scale,
        q_norm=encode_norm(spec.q_norm, head_dim),
        k_norm=encode_norm(spec.k_norm, head_dim),
    )
    return encoded, (first_head, rotary)


@Encoder
def encode_pages(cache: KvPages) -> CData:
    """Gives a `Pages`."""
    keys, values, page_size = cache.keys, cache.values, cache.page_size
    if keys.dtype not in FLOAT_TYPES:
        raise ValueError(f"the cache must be float32, float16 or bfloat16, not {keys.dtype}")
    count, kv_heads, length = check_tensor("the cache's keys", keys, keys.dtype, None, None, None)
    check_tensor("the cache's values", values, keys.dtype, count, kv_heads, length)
    if keys.stride() != values.stride():
        raise ValueError("the cache's keys and values must have the same strides")
    if page_size < 1 or length % page_size:
        raise ValueError(f"page_size={page_size} does not divide pages of {length} numbers")
    return new_struct(
        "Pages",
        keys=pointer(keys),
        values=pointer(values),
        dtype=constant("Dtype", FLOAT_TYPES[keys.dtype]),
        count=count,
        kv_heads=kv_heads,
        head_dim=length // page_size,
        page_size=page_size,
        page_stride=keys.stride(0),
        head_stride=keys.stride(1),
    )


@Encoder
def encode_batch(batch: RaggedBatch) -> dict[str, Any]:
    """Gives the fields of a `Batch`. C++ checks the tensors' contents before each use."""
    (rows,) = check_tensor("positions", batch.positions, torch.int32, None)
    sequences, width = check_tensor("page_table", batch.page_table, torch.int32, None, None)
    check_tensor("row_starts", batch.row_starts, torch.int32, sequences + 1)
    fields = {
        "positions": pointer(batch.positions),
        "row_starts": pointer(batch.row_starts),
        "page_table": pointer(batch.page_table),
        "rows": rows,
        "sequences": sequences,
        "table_width": width,
        "table_stride": batch.page_table.stride(0),
    }
    if batch.branches is not None:
        forks, paths = batch.branches.forks, batch.branches.paths
        check_tensor("forks", forks, torch.int32, rows)
        _, depth = check_tensor("paths", paths, torch.int32, rows, None)
        if not paths.is_contiguous():
            raise ValueError("paths must be contiguous")
        fields |= {"forks": pointer(forks), "paths": pointer(paths), "path_width": depth}
    return fields
