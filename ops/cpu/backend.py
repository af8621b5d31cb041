"""The model operations on the C++ kernels in `csrc/model`."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from struct import Struct, pack

import torch
from torch import Tensor, float32, get_num_threads

from specstep.core.errors import SpecstepError
from specstep.ops import native
from specstep.ops.backend import (
    AttentionSpec,
    KvPages,
    PackedWeight,
    Quantization,
    RaggedBatch,
    RmsNorm,
)
from specstep.ops.cpu import calls as cpu_calls
from specstep.ops.cpu.calls import FLOAT_CODES, check_tensor, dense_rows
from specstep.ops.cpu.memory import Arena
from specstep.ops.cpu.replay import ATTENTION, LINEAR, RecordedCall, Replay

# What follows the shared members in `LinearCall` and `AttentionCall`.
_linear_fields = Struct("3P2q").pack
_attention_fields = Struct("2Pq").pack
_CPU = torch.device("cpu")
# The weights that an opt-in path has kernels of its own for, and the C++ `Dtype` that picks those.
_OPT_IN_CODES = {
    ("avx512_bf16", FLOAT_CODES[torch.bfloat16]): 4,
    ("amx", FLOAT_CODES[torch.bfloat16]): 5,
    ("amx", cpu_calls.INT8_CODE): 6,
}


@dataclass(frozen=True, slots=True)
class _Weight:
    matrix: bytes  # The C++ `Matrix`.
    inputs: int
    outputs: int
    gated: bool
    nbytes: int
    path: str  # Each has its own layout.
    owned: object


class CpuBackend:
    """A `Backend` on one instruction-set path.

    Attributes:
        path: The path that was asked for, or the fastest default one.
    """

    device = _CPU

    def __init__(self, path: str | None = None) -> None:
        """Opens the kernels of one of `native.available_paths()`, other than the reference."""
        library = native.load_library("model", path)
        self.path = path or native.current_path()
        if library is None:
            raise SpecstepError(f"there are no C++ model kernels for the path {self.path!r}")
        self._library = library
        self._library.packed_bytes.restype = ctypes.c_int64
        if self.path == "amx" and not library.allow_amx():
            raise SpecstepError(
                f"Linux refuses this process the use of AMX; set {native.PATH_VARIABLE} to "
                "another path, or unset it"
            )
        # Paths share a name if they give the same bits. The portable one has no fused multiply-add.
        self.name = "cpu-x86" if library.fuses_multiply_add() else "cpu-portable"
        if self.path in native.OPT_IN_PATHS:
            self.name = f"cpu-{self.path}"
        self._arena = Arena()
        self._recording: list[RecordedCall] | None = None

    def pack(
        self,
        parts: Sequence[Tensor],
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        quantization: Quantization = None,
    ) -> PackedWeight:
        """See `Backend.pack`."""
        if quantization not in (None, "int8"):
            raise ValueError(f'quantization must be "int8" or None, not {quantization!r}')
        parts = _packable(parts, gated)
        stacked = torch.cat([_row_addresses(part) for part in parts])
        inputs, outputs = parts[0].shape[1], len(stacked) // 2 if gated else len(stacked)
        if bias is not None:
            bias = bias.detach().to(_CPU, float32, copy=True).contiguous()
            check_tensor("bias", bias, float32, len(stacked))

        source_code = FLOAT_CODES[parts[0].dtype]
        code = cpu_calls.INT8_CODE if quantization else source_code
        code = _OPT_IN_CODES.get((self.path, code), code)
        bias_address = 0 if bias is None else bias.data_ptr()
        shape = pack("P5q", bias_address, code, inputs, outputs, gated, native.prefers_one_stream())
        nbytes = self._library.packed_bytes(pack("P", 0) + shape)
        memory = self._arena.allocate(nbytes)
        matrix = pack("P", memory.address) + shape
        self._library.pack(matrix + pack("P2q", stacked.data_ptr(), source_code, get_num_threads()))
        return _Weight(matrix, inputs, outputs, gated, nbytes, self.path, (memory, bias))

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """See `Backend.linear`."""
        weight = self._own(weight)
        x = dense_rows("x", x, None, weight.inputs)
        rows, outputs, added = x.shape[0], weight.outputs, 0
        if residual is not None:
            residual = dense_rows("residual", residual, rows, outputs)
            added = residual.data_ptr()
        out = x.new_empty((rows, outputs))
        fields = _linear_fields(x.data_ptr(), added, out.data_ptr(), rows, get_num_threads())
        fixed = weight.matrix + cpu_calls.norm_bytes(norm, weight.inputs)
        self._library.linear(fixed + fields)
        if self._recording is not None:
            self._recording.append(RecordedCall(LINEAR, fixed, (weight, norm), x, residual, out))
        return out

    def embed(self, weight: PackedWeight, token_ids: Tensor) -> Tensor:
        """See `Backend.embed`."""
        weight = self._own(weight)
        if weight.gated:
            raise ValueError("a gated layer cannot serve as an embedding")
        token_ids = token_ids.contiguous()
        check_tensor("token_ids", token_ids, torch.int64, None)
        rows = token_ids.shape[0]
        out = token_ids.new_empty((rows, weight.inputs), dtype=float32)
        fields = pack("2P2q", token_ids.data_ptr(), out.data_ptr(), rows, get_num_threads())
        if self._library.embed(weight.matrix + fields):
            raise ValueError(f"token ids must lie between 0 and {weight.outputs - 1}")
        return out

    def attention(
        self, qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
    ) -> Tensor:
        """See `Backend.attention`."""
        spec_bytes, (heads, kv_heads, head_dim), _ = cpu_calls.encode_spec(spec)
        page_bytes, cached_heads, _ = cpu_calls.encode_pages(cache)
        batch_bytes, (rows,), _ = cpu_calls.encode_batch(batch)
        if cached_heads != (kv_heads, head_dim):
            raise ValueError(
                f"the cache holds (KV heads, head_dim) = {cached_heads}, not {kv_heads, head_dim}"
            )
        qkv = dense_rows("qkv", qkv, rows, (heads + 2 * kv_heads) * head_dim)
        out = qkv.new_empty((rows, heads * head_dim))
        fields = _attention_fields(qkv.data_ptr(), out.data_ptr(), get_num_threads())
        fixed = spec_bytes + page_bytes
        cpu_calls.raise_fault(self._library.attention(fixed + batch_bytes + fields))
        if self._recording is not None:
            self._recording.append(RecordedCall(ATTENTION, fixed, (spec, cache), qkv, None, out))
        return out

    def record(self, layers: Callable[[Tensor, RaggedBatch], Tensor], inputs: int) -> Replay:
        """Returns a faster equivalent of `layers`, which is run once here, on no rows.

        Args:
            layers: Maps `[rows, inputs]` float32 and its batch to new activations, through
                nothing but this backend's `linear` and `attention`, in the same way every time.
            inputs: The width of its input.
        """
        x = torch.empty((0, inputs), dtype=float32, device=_CPU)
        zero = x.new_zeros(1, dtype=torch.int32)
        calls: list[RecordedCall] = []
        self._recording = calls
        try:
            result = layers(x, RaggedBatch(zero[:0], zero, zero.new_empty((0, 0)), max_rows=0))
        finally:
            self._recording = None
        return Replay(self._library, calls, x, result)

    def note(self, call: RecordedCall) -> None:
        """Adds a call that was made outside this backend to the recording in progress."""
        assert self._recording is not None
        self._recording.append(call)

    def _own(self, weight: PackedWeight) -> _Weight:
        if not isinstance(weight, _Weight) or weight.path != self.path:
            raise ValueError("the weight was packed by another backend or instruction-set path")
        return weight


def _packable(parts: Sequence[Tensor], gated: bool) -> list[Tensor]:
    """Brings matrices to the CPU in one dtype with dense rows, copying only where it must."""
    shapes = [list(part.shape) for part in parts]
    if not shapes or any(len(shape) != 2 or not 0 < shape[1] == shapes[0][1] for shape in shapes):
        raise ValueError(f"parts must be matrices with the same inputs, not {shapes}")
    if gated and shapes != [shapes[0]] * 2:
        raise ValueError(f"a gated layer needs two parts of one shape, not {shapes}")
    dtypes = {part.dtype for part in parts}
    if unknown := dtypes - FLOAT_CODES.keys():
        raise ValueError(f"weights must be float32, float16 or bfloat16, not {unknown.pop()}")
    dtype = dtypes.pop() if len(dtypes) == 1 else float32
    moved = [part.detach().to(_CPU, dtype) for part in parts]
    return [part if part.stride(1) == 1 else part.contiguous() for part in moved]


def _row_addresses(matrix: Tensor) -> Tensor:
    row_bytes = matrix.stride(0) * matrix.element_size()
    return torch.arange(len(matrix), device=_CPU) * row_bytes + matrix.data_ptr()
