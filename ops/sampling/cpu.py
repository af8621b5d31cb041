"""The fused C++ sampling kernels."""

import ctypes
import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from specstep.ops import native
from specstep.ops.sampling.interface import Drafts, DraftSample, Table, TopLogprobs

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_pack_call = struct.Struct("=Qqqq Qqq").pack


def _describe(logits: Tensor, table: Table) -> tuple[bytes, int]:
    """Returns the C++ `Call`, and its number of entries."""
    count = table.words.shape[0]
    layout = (_DTYPES[logits.dtype], logits.stride(0), logits.shape[1])
    threads = torch.get_num_threads()
    return _pack_call(logits.data_ptr(), *layout, table.words.data_ptr(), count, threads), count


class CpuKernels:
    """`SamplingKernels` for CPU tensors, with no sort and no probabilities but those asked for."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.name = Path(library._name).name.partition(".")[0].lstrip("_")
        self._library = library
        call, address, number = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int64
        for function, arguments in (
            (library.sampling_draw, (address, address, number, number, number, address, address)),
            (library.sampling_verify, (address, address, number, number, address)),
            (library.sampling_probs, (address,)),
            (library.sampling_logprobs, (address, number, address, address, address)),
        ):
            function.argtypes, function.restype = (call, *arguments), None

    def draw(self, logits: Tensor, table: Table, key: Tensor, earlier: Tensor) -> DraftSample:
        """See `SamplingKernels.draw`."""
        call, count = _describe(logits, table)
        tokens = logits.new_empty(count, dtype=torch.int64)
        confidence = logits.new_empty(count, dtype=torch.float32)
        drafts = (earlier.data_ptr(), earlier.shape[1], *earlier.stride())
        self._library.sampling_draw(
            call, key.data_ptr(), *drafts, tokens.data_ptr(), confidence.data_ptr()
        )
        return DraftSample(tokens, confidence)

    def verify(self, logits: Tensor, table: Table, key: Tensor, drafts: Drafts) -> Tensor:
        """See `SamplingKernels.verify`."""
        call, count = _describe(logits, table)
        result = table.words.new_empty(count, 3 + drafts.max_len)
        self._library.sampling_verify(
            call,
            key.data_ptr(),
            drafts.tokens.data_ptr(),
            _DTYPES[drafts.dtype],
            drafts.max_len,
            result.data_ptr(),
        )
        return result

    def probs(self, logits: Tensor, table: Table) -> Tensor:
        """See `SamplingKernels.probs`."""
        call, count = _describe(logits, table)
        probs = logits.new_empty(count, logits.shape[1], dtype=torch.float32)
        self._library.sampling_probs(call, probs.data_ptr())
        return probs

    def logprobs(self, logits: Tensor, table: Table, tokens: Tensor, n: int) -> TopLogprobs:
        """See `SamplingKernels.logprobs`."""
        call, count = _describe(logits, table)
        result = TopLogprobs(
            table.words.new_empty(count, 1 + n),
            logits.new_empty(count, 1 + n, dtype=torch.float32),
            table.words.new_empty(count),
        )
        outputs = (tensor.data_ptr() for tensor in result)
        self._library.sampling_logprobs(call, tokens.data_ptr(), n, *outputs)
        return result


_kernels_of = functools.cache(CpuKernels)


def load_cpu_kernels(path: str | None = None) -> CpuKernels | None:
    """Returns the kernels in the library that `native.load_library` opens, if it opens one."""
    library = native.load_library("sampling", path)
    return _kernels_of(library) if library else None
