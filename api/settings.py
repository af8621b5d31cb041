"""`LLM`'s arguments, checked."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from specstep.core.feed import FINAL_NORM
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.tree import check_tree_size
from specstep.core.validation import bad_value, check_choice, check_int
from specstep.drafter import Drafter
from specstep.drafter.pattern_pool import PoolRule
from specstep.models.weights import DTYPES

_COUNTS = ("max_seq_len", "kv_cache_tokens", "tensor_parallel_size")
# vLLM's other names.
_DTYPES = {"auto": None, **DTYPES, "half": torch.float16, "float": torch.float32}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `LLM` for each field; configs give the last three. A bad value raises `ValueError`."""

    model: Any
    tokenizer: Any = None
    draft: Any = None
    draft_len: int | Literal["auto"] = "auto"
    draft_layers: Sequence[int | str] | None = None
    max_total_draft_tokens: int | None = None
    verification: Literal["auto", "rejection", "block", "coupled"] = "auto"
    enable_mixed_sampler: bool = True
    quantization: Literal["auto", "int8", "int4"] | None = None
    draft_quantization: Literal["auto", "int8", "int4"] | None = "auto"
    dtype: str | torch.dtype = "auto"
    adapter: str | os.PathLike[str] | None = None
    tensor_parallel_size: int | None = None
    strict_ranks: bool = False
    random_seed: int | None = None
    device: str | torch.device = "auto"
    max_seq_len: int | None = None
    max_batch_size: int = 64
    max_num_tokens: int = 512
    kv_cache_tokens: int | None = None
    enable_prefix_caching: bool = True
    backend: Literal["auto", "native", "transformers"] = "auto"
    revision: str | None = None
    draft_revision: str | None = None
    trust_remote_code: bool = False
    progress: Callable[[str, int, int], None] | None = None
    cache_fraction: float | None = None
    pool_rule: PoolRule | None = None
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike | torch.nn.Module):
            raise bad_value(
                "model", self.model, "a hub name, a folder, a GGUF file or a transformers model"
            )
        is_tokenizer = hasattr(self.tokenizer, "added_tokens_decoder")
        if not (is_tokenizer or isinstance(self.tokenizer, str | os.PathLike | None)):
            raise bad_value(
                "tokenizer", self.tokenizer, "a transformers tokenizer or a model's name"
            )
        if not isinstance(self.draft, str | os.PathLike | torch.nn.Module | Drafter | None):
            raise bad_value("draft", self.draft, 'a model, a head, "mtp", "ngram" or a Drafter')
        if self.draft_len != "auto":
            check_int('draft_len, if not "auto",', self.draft_len, 0, MAX_DRAFT_LEN)
        if not isinstance(self.adapter, str | os.PathLike | None):
            raise bad_value("adapter", self.adapter, "the folder or hub name of a LoRA adapter")
        self.resolve_dtype()
        self.resolve_layers()
        check_tree_size(
            self.max_total_draft_tokens, 1 if self.draft_len == "auto" else self.draft_len
        )
        check_choice("verification", self.verification, ("auto", "rejection", "block", "coupled"))
        check_choice("quantization", self.quantization, ("auto", None, "int8", "int4"))
        check_choice("draft_quantization", self.draft_quantization, ("auto", None, "int8", "int4"))
        check_choice("backend", self.backend, ("auto", "native", "transformers"))
        for name in ("enable_mixed_sampler", "enable_prefix_caching", "trust_remote_code"):
            check_choice(name, getattr(self, name), (False, True))
        check_choice("strict_ranks", self.strict_ranks, (False, True))
        for name in _COUNTS:
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 1)
        check_int("max_batch_size", self.max_batch_size, 1)
        check_int("max_num_tokens", self.max_num_tokens, 1)
        if self.random_seed is not None:
            check_int("random_seed", self.random_seed, -(2**63), 2**64 - 1)

    def resolve_dtype(self) -> torch.dtype | None:
        """Returns the type to convert the weights to, or `None` to keep them as stored."""
        name = str(self.dtype).removeprefix("torch.")
        check_choice("dtype", name, tuple(_DTYPES))
        return _DTYPES[name]

    def resolve_layers(self) -> list[int] | None:
        """Returns `draft_layers` as `Feed.hidden_layers`."""
        layers = self.draft_layers
        if layers is None:
            return None
        if not (isinstance(layers, list | tuple) and layers):
            raise bad_value("draft_layers", layers, 'a list of numbers of layers, or ["norm"]')
        name = 'each of draft_layers, if not "norm",'
        return [FINAL_NORM if layer == "norm" else check_int(name, layer) for layer in layers]

    def resolve_device(self) -> torch.device:
        """Returns the device to run on, which must exist."""
        if self.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        try:
            device = torch.device(self.device)
        except (RuntimeError, TypeError):
            device = None
        if device is None or device.type not in ("cpu", "cuda"):
            raise bad_value("device", self.device, '"auto", "cpu", "cuda" or "cuda:N"')
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device is {device}, but torch sees {torch.cuda.device_count()} GPUs")
        return device
