"""The `Backend` that calls the C++ model kernels."""

import errno
import os
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, float32, get_num_threads

from specstep.core.errors import SpecstepError
from specstep.core.validation import check_choice
from specstep.ops import native
from specstep.ops.backend import (
    AttentionSpec,
    Backend,
    Experts,
    Join,
    KvPages,
    Layers,
    PackedWeight,
    Quantization,
    RaggedBatch,
    RmsNorm,
)
from specstep.ops.cpu import calls
from specstep.ops.cpu.calls import check_tensor
from specstep.ops.cpu.experts import ExpertTable
from specstep.ops.cpu.packing import CpuWeight, Packer
from specstep.ops.cpu.replay import RecordedCall, Replay
from specstep.ops.formats import Matrix
from specstep.ops.native import CData, ffi, pointer

_CPU = torch.device("cpu")
# The weights that a path has kernels of its own for, and the C++ `Dtype` that picks those.
_LAYOUTS = {
    "avx512_bf16": {"kBfloat16": "kPairs"},
    "amx": {"kBfloat16": "kAmxPairs", "kInt8": "kAmxInt8"},
}
_SMALL_STACK = (
    "a thread's signal stack is too small for its registers. Load the model before the library "
    "that calls sigaltstack"
)


class CpuBackend(Backend):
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
        if self.path == "amx" and (error := library.allow_amx()):
            cause = _SMALL_STACK if error == errno.ENOSPC else os.strerror(error)
            raise SpecstepError(
                f"Linux refuses this process the use of AMX: {cause}. Set {native.PATH_VARIABLE} "
                "to another path, or unset it"
            )
        # Paths share a name if they give the same bits. The portable one has no fused multiply-add.
        self.name = "cpu-x86" if library.fuses_multiply_add() else "cpu-portable"
        if self.path in native.OPT_IN_PATHS:
            self.name = f"cpu-{self.path}"
        self._packer = Packer(library, self.path, _LAYOUTS.get(self.path, {}))
        self._recording: list[RecordedCall] | None = None
        self._expert_tables: WeakKeyDictionary[Experts, ExpertTable] = WeakKeyDictionary()
        self._recorded_wanted = torch.empty(0, dtype=torch.int64, device=_CPU)

    def pack(
        self,
        parts: Sequence[Matrix],
        *,
        bias: Tensor | None = None,
        gated: bool = False,
        quantization: Quantization = None,
    ) -> PackedWeight:
        """See `Backend.pack`."""
        check_choice("quantization", quantization, (None, "int8", "int5", "int4"))
        return self._packer.pack(parts, bias, gated, quantization)

    def memory_of(self, weight: PackedWeight) -> list[Tensor]:
        """See `Backend.memory_of`."""
        return self._packer.memory_of(self._matrix(weight))

    def linear(
        self,
        x: Tensor,
        weight: PackedWeight,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """See `Backend.linear`."""
        matrix, x = self._matrix(weight), x.contiguous()
        rows, inputs = check_tensor("x", x, float32, None, matrix.inputs)
        fixed = {"matrix": matrix, "norm": calls.encode_norm(norm, inputs)}
        out = x.new_empty((rows, matrix.outputs))
        call = {**fixed, "x": pointer(x), "out": pointer(out), "rows": rows}
        if residual is not None:
            residual = residual.contiguous()
            check_tensor("residual", residual, float32, rows, matrix.outputs)
            call["residual"] = pointer(residual)
        self._library.linear([call], get_num_threads())
        if self._recording is not None:
            self.note(RecordedCall("kLinear", fixed, (weight, norm), x, residual, out))
        return out

    def experts(
        self,
        x: Tensor,
        layer: Experts,
        *,
        norm: RmsNorm | None = None,
        residual: Tensor | None = None,
        join: Join | None = None,
    ) -> Tensor:
        """See `Backend.experts`."""
        if layer not in self._expert_tables:
            self._expert_tables[layer] = ExpertTable(self._library, layer, self._matrix)
        x = x.contiguous()
        scores = self.linear(x, layer.router, norm=norm)
        return self._expert_tables[layer].run(x, scores, norm, residual, join, self._recording)

    def embed(self, weight: PackedWeight, token_ids: Tensor) -> Tensor:
        """See `Backend.embed`."""
        matrix, ids = self._matrix(weight), token_ids.contiguous()
        if matrix.gated:
            raise ValueError("a gated layer cannot serve as an embedding")
        (rows,) = check_tensor("token_ids", ids, torch.int64, None)
        out = ids.new_empty((rows, matrix.inputs), dtype=float32)
        call = {"matrix": matrix, "token_ids": pointer(ids), "out": pointer(out), "rows": rows}
        if self._library.embed([call], get_num_threads()):
            raise ValueError(f"token ids must lie between 0 and {matrix.outputs - 1}")
        return out

    def select_rows(self, x: Tensor, wanted: Tensor) -> Tensor:
        """See `Backend.select_rows`."""
        out = x.index_select(0, wanted)
        if self._recording is not None:
            if wanted is not self._recorded_wanted:
                raise ValueError("a recorded function may only select the rows that it is given")
            self.note(RecordedCall("kSelectRows", {}, None, x, None, out))
        return out

    def attention(
        self, qkv: Tensor, cache: KvPages, batch: RaggedBatch, spec: AttentionSpec
    ) -> Tensor:
        """See `Backend.attention`."""
        (heads, _), pages = calls.encode_spec(spec), calls.encode_pages(cache)
        held, needed = (pages.kv_heads, pages.head_dim), (heads.kv_heads, heads.head_dim)
        if held != needed:
            raise ValueError(f"the cache holds (KV heads, head_dim) = {held}, not {needed}")
        rows, qkv = calls.encode_batch(batch), qkv.contiguous()
        width = (heads.heads + 2 * heads.kv_heads) * heads.head_dim
        check_tensor("qkv", qkv, float32, rows["rows"], width)
        out = qkv.new_empty((rows["rows"], heads.heads * heads.head_dim))
        call = {"spec": heads, "pages": pages, "batch": rows}
        call |= {"qkv": pointer(qkv), "out": pointer(out)}
        calls.raise_fault(self._library.attention([call], get_num_threads()))
        if self._recording is not None:
            fixed = {"spec": ffi().addressof(heads), "pages": ffi().addressof(pages)}
            self.note(RecordedCall("kAttention", fixed, (spec, cache), qkv, None, out))
        return out

    def record(self, layers: Layers, inputs: int) -> Replay:
        """Returns a faster equivalent of `layers`, which is run once here, on no rows.

        Args:
            layers: Uses nothing but this backend's `linear`, `attention`, `experts` and
                `select_rows`, in the same way every time.
            inputs: The width of its input.
        """
        x = torch.empty((0, inputs), dtype=float32, device=_CPU)
        zero = x.new_zeros(1, dtype=torch.int32)
        batch = RaggedBatch(zero[:0], zero, zero.new_empty((0, 0)), max_rows=0)
        self._recording = []
        try:
            result = layers(x, batch, self._recorded_wanted)
            return Replay(self._library, self._recording, x, result)
        finally:
            self._recording = None

    def note(self, call: RecordedCall) -> None:
        """Adds a call, perhaps one made outside this backend, to the recording in progress."""
        assert self._recording is not None
        self._recording.append(call)

    def _matrix(self, weight: PackedWeight) -> CData:
        if not isinstance(weight, CpuWeight) or weight.path != self.path:
            raise ValueError("the weight was packed by another backend or instruction-set path")
        return weight.matrix
