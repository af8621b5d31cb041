"""How a model is to be loaded."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch

from specstep.core.validation import check_choice, check_int
from specstep.ops.backend import Quantization
from specstep.ranks.communicator import Communicator, SingleRank

_DOWN_PROJECTION = re.compile(r"layers\.(\d+)\.mlp\.down_proj\.")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The settings of one engine. A bad value raises `ValueError`.

    Attributes:
        device: Where the weights and the cache live.
        quantization: `"int8"` or `"int4"` rounds the weights; `None` keeps them as stored.
            A CPU also has `"int5"`, for drafts.
        max_seq_len: The longest sequence, within the model's own limit.
        kv_cache_tokens: The cache's capacity, rounded up to whole pages. By default it is what
            `max_batch_size` full sequences need, or a share of the free memory if that is less.
        max_cache_tokens: Lowers that default.
        cache_fraction: Replaces that share, and bounds `kv_cache_tokens` too.
        max_batch_size: The most requests that will run at once.
        page_size: Tokens in a page of the cache.
        communicator: The ranks that the model is split over.
        backend: `"auto"` is the native decoder where it covers the model, else transformers.
        cuda_graphs: Whether a GPU may replay its work as graphs.
        progress: Called with the steps done and their total while the weights load.
    """

    device: torch.device = field(default=torch.device("cpu"))
    quantization: Quantization = None
    max_seq_len: int | None = None
    kv_cache_tokens: int | None = None
    max_cache_tokens: int | None = None
    cache_fraction: float | None = None
    max_batch_size: int = 64
    page_size: int = 16
    communicator: Communicator = field(default_factory=SingleRank)
    backend: Literal["auto", "native", "transformers"] = "auto"
    cuda_graphs: bool = True
    progress: Callable[[int, int], None] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", torch.device(self.device))
        for_drafts = ("int5",) if self.device.type == "cpu" else ()
        check_choice("quantization", self.quantization, (None, "int8", "int4", *for_drafts))
        check_choice("backend", self.backend, ("auto", "native", "transformers"))
        check_int("max_batch_size", self.max_batch_size, 1)
        check_int("page_size", self.page_size, 1)
        for name in ("max_seq_len", "kv_cache_tokens", "max_cache_tokens"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), 1)

    def quantization_of(self, name: str, depth: int, gives_logits: bool) -> Quantization:
        """Says how a matrix of a model of `depth` layers is rounded.

        Below 8 bits, those that would lose the most keep 8: the output layer, and the down
        projections of the first third of the layers and of the last, whose inputs have huge
        outliers. The choice ignores the values, so that all ranks and any update agree on it.
        """
        down = _DOWN_PROJECTION.search(name)
        is_delicate = gives_logits or (down and not depth / 3 <= int(down[1]) < depth - 1)
        return "int8" if self.quantization and is_delicate else self.quantization
