"""Checks the C++ kernels' arguments and writes them as the bytes of its structs.

A call passes one `bytes` object, which costs ctypes far less than a dozen numbers would. Every
field is eight bytes wide, so a struct's bytes are its members' bytes joined.
"""

import weakref
from array import array
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from struct import pack
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from specstep.ops.backend import AttentionSpec, KvPages, RaggedBatch, RmsNorm

FLOAT_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
INT8_CODE = 3
NO_NORM = pack("Pd", 0, 0.0)
_BATCH_FAULTS = (
    "row_starts must rise from 0 to at most the number of rows",
    "a sequence's positions must be consecutive and not negative, with no side row beyond them",
    "a position lies past the rotary table",
    "a position lies past its sequence's page table",
    "the page table names a page outside the cache",
)

_Source = TypeVar("_Source")


class Encoded(NamedTuple):
    """A struct's bytes, the sizes that must suit the rest of a call, and memory it points to."""

    data: bytes
    sizes: tuple[int, ...]
    owned: object = None


class Encoder(Generic[_Source]):
    """Checks and encodes a frozen description once, for as long as that object lives."""

    def __init__(self, encode: Callable[[_Source], Encoded]) -> None:
        self._encode = encode
        self._known: dict[int, tuple[Encoded, object]] = {}

    def __call__(self, source: _Source) -> Encoded:
        """Returns the encoding of `source`, whose tensors must stay where they are."""
        key = id(source)
        if key not in self._known:
            # Not a Python function, which a Ctrl-C could cut short and so leave stale pointers.
            forget = partial(self._known.pop, key)
            self._known[key] = self._encode(source), weakref.ref(source, forget)
        return self._known[key][0]


def raise_fault(fault: int) -> None:
    """Raises the error for a C++ `Fault`, if there was one."""
    if fault:
        raise ValueError(_BATCH_FAULTS[fault - 1])


def check_tensor(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int | None) -> None:
    """Requires a CPU tensor with a dense last dimension. `None` in `shape` allows any size."""
    sizes = tensor.shape
    if (
        tensor.dtype != dtype
        or not tensor.is_cpu
        or len(sizes) != len(shape)
        or any(wanted not in (None, size) for wanted, size in zip(shape, sizes, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be a [{wanted}] {dtype} CPU tensor, "
            f"not {list(sizes)} {tensor.dtype} on {tensor.device}"
        )
    if sizes[-1] > 1 and tensor.stride(-1) != 1 and tensor.numel():
        raise ValueError(f"{name} must be contiguous in its last dimension")


def dense_rows(name: str, tensor: Tensor, rows: int | None, width: int) -> Tensor:
    """Returns `[rows, width]` float32 activations, copied only if they are not contiguous."""
    tensor = tensor.contiguous()
    shape = tensor.shape
    # This runs for every call, so the usual case is told apart without `check_tensor`.
    is_usual = tensor.dtype is torch.float32 and tensor.is_cpu and len(shape) == 2
    if not (is_usual and shape[1] == width and (rows is None or shape[0] == rows)):
        check_tensor(name, tensor, torch.float32, rows, width)
    return tensor


@Encoder
def encode_norm(norm: RmsNorm) -> Encoded:
    """Encodes `Norm`; the size is its width."""
    check_tensor("a norm's weight", norm.weight, torch.float32, None)
    return Encoded(pack("Pd", norm.weight.data_ptr(), norm.eps), (len(norm.weight),))


def norm_bytes(norm: RmsNorm | None, width: int) -> bytes:
    """Encodes an optional norm of `width` features."""
    if norm is None:
        return NO_NORM
    data, (features,), _ = encode_norm(norm)
    if features != width:
        raise ValueError(f"a norm of {features} features cannot apply to {width}")
    return data


@Encoder
def encode_spec(spec: AttentionSpec) -> Encoded:
    """Encodes `Spec`; the sizes are the heads, the KV heads and the head size."""
    kv_head_of, head_dim = list(spec.kv_head_of), spec.head_dim
    if not kv_head_of or kv_head_of[0] < 0 or kv_head_of != sorted(kv_head_of):
        raise ValueError(f"kv_head_of must be head numbers in order, not {spec.kv_head_of}")
    if head_dim < 2 or head_dim % 2:
        raise ValueError(f"head_dim must be even and positive, not {head_dim}")
    if spec.window is not None and spec.window < 1:
        raise ValueError(f"window must be positive or None, not {spec.window}")
    rotary = spec.rotary.contiguous()
    check_tensor("rotary", rotary, torch.float32, None, head_dim)
    first_head = array("i", (bisect_left(kv_head_of, kv) for kv in range(spec.num_kv_heads + 1)))
    sizes = spec.num_heads, spec.num_kv_heads, head_dim
    tables = first_head.buffer_info()[0], rotary.data_ptr(), len(rotary)
    data = pack("2P5qd", *tables, *sizes, spec.window or 0, spec.scale)
    norms = norm_bytes(spec.q_norm, head_dim) + norm_bytes(spec.k_norm, head_dim)
    return Encoded(data + norms, sizes, (first_head, rotary))


@Encoder
def encode_pages(cache: KvPages) -> Encoded:
    """Encodes `Pages`; the sizes are the KV heads and the head size."""
    keys, values, page_size = cache.keys, cache.values, cache.page_size
    if keys.dtype not in FLOAT_CODES:
        raise ValueError(f"the cache must be float32, float16 or bfloat16, not {keys.dtype}")
    check_tensor("the cache's keys", keys, keys.dtype, None, None, None)
    check_tensor("the cache's values", values, keys.dtype, *keys.shape)
    count, kv_heads, page_length = keys.shape
    if keys.stride() != values.stride():
        raise ValueError("the cache's keys and values must have the same strides")
    if page_size < 1 or page_length % page_size:
        raise ValueError(f"page_size={page_size} does not divide pages of {page_length} numbers")
    tensors = keys.data_ptr(), values.data_ptr(), FLOAT_CODES[keys.dtype]
    data = pack("2P5q", *tensors, count, page_size, *keys.stride()[:2])
    return Encoded(data, (kv_heads, page_length // page_size))


@Encoder
def encode_batch(batch: RaggedBatch) -> Encoded:
    """Encodes `Batch`; the size is its rows. C++ checks the contents before each use."""
    positions, starts, table = batch.positions, batch.row_starts, batch.page_table
    check_tensor("positions", positions, torch.int32, None)
    check_tensor("page_table", table, torch.int32, None, None)
    check_tensor("row_starts", starts, torch.int32, table.shape[0] + 1)
    rows = positions.shape[0]
    tensors = positions.data_ptr(), starts.data_ptr(), table.data_ptr()
    return Encoded(pack("3P4q", *tensors, rows, *table.shape, table.stride(0)), (rows,))
