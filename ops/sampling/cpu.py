"""The fused C++ sampling kernels."""

import functools

import torch
from torch import Tensor

from specstep.ops import native
from specstep.ops.native import FLOAT_TYPES, CData, Library, constant, ffi, pointer
from specstep.ops.sampling.interface import Drafts, DraftSample, Table, TopLogprobs


def _describe(logits: Tensor, table: Table) -> tuple[CData, int]:
    """Returns the C++ `SamplingCall`, and its number of entries."""
    count = table.words.shape[0]
    call = {
        "logits": {
            "data": pointer(logits),
            "dtype": constant("Dtype", FLOAT_TYPES[logits.dtype]),
            "stride": logits.stride(0),
            "vocab": logits.shape[1],
        },
        "entries": pointer(table.words),
        "count": count,
        "max_threads": torch.get_num_threads(),
    }
    return [call], count


class CpuKernels:
    """`SamplingKernels` for CPU tensors, with no sort and no probabilities but those asked for."""

    def __init__(self, library: Library) -> None:
        self.name = ffi().string(library.library_name()).decode()
        self._library = library

    def draw(self, logits: Tensor, table: Table, key: Tensor, earlier: Tensor) -> DraftSample:
        """See `SamplingKernels.draw`."""
        rows, count = _describe(logits, table)
        tokens = logits.new_empty(count, dtype=torch.int64)
        confidence = logits.new_empty(count, dtype=torch.float32)
        call = {
            "key": pointer(key),
            "earlier": pointer(earlier),
            "step": earlier.shape[1],
            "entry_stride": earlier.stride(0),
            "step_stride": earlier.stride(1),
            "tokens": pointer(tokens),
            "confidence": pointer(confidence),
        }
        self._library.sampling_draw(rows, [call])
        return DraftSample(tokens, confidence)

    def verify(self, logits: Tensor, table: Table, key: Tensor, drafts: Drafts) -> Tensor:
        """See `SamplingKernels.verify`."""
        rows, count = _describe(logits, table)
        result = table.words.new_empty(count, 3 + drafts.max_len)
        call = {
            "key": pointer(key),
            "drafts": pointer(drafts.tokens),
            "draft_dtype": constant("Dtype", FLOAT_TYPES[drafts.dtype]),
            "max_drafts": drafts.max_len,
            "out": pointer(result),
        }
        self._library.sampling_verify(rows, [call])
        return result

    def probs(self, logits: Tensor, table: Table) -> Tensor:
        """See `SamplingKernels.probs`."""
        rows, count = _describe(logits, table)
        probs = logits.new_empty(count, logits.shape[1], dtype=torch.float32)
        self._library.sampling_probs(rows, pointer(probs))
        return probs

    def logprobs(self, logits: Tensor, table: Table, tokens: Tensor, n: int) -> TopLogprobs:
        """See `SamplingKernels.logprobs`."""
        rows, count = _describe(logits, table)
        result = TopLogprobs(
            table.words.new_empty(count, 1 + n),
            logits.new_empty(count, 1 + n, dtype=torch.float32),
            table.words.new_empty(count),
        )
        outputs = {name: pointer(tensor) for name, tensor in result._asdict().items()}
        self._library.sampling_logprobs(rows, [{"tokens": pointer(tokens), "n": n, **outputs}])
        return result


_kernels_of = functools.cache(CpuKernels)


def load_cpu_kernels(path: str | None = None) -> CpuKernels | None:
    """Returns the kernels in the library that `native.load_library` opens, if it opens one."""
    library = native.load_library("sampling", path)
    return _kernels_of(library) if library else None
