"""Our drafters as TensorRT-LLM's user-provided drafter."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specstep.core.request import LlmRequest, ScheduledRequests
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.validation import bad_value, check_int
from specstep.drafter import Drafter, ModelDrafter, NGramDrafter
from specstep.sampler import TorchSampler
from specstep.sampler.row_editor import has_edits
from specstep.trtllm.mirror import catch_up, library

_PADDING_TOKEN = 0


class TrtllmDrafter:
    """Both the `drafter` and the `resource_manager` of a `UserProvidedDecodingConfig`.

    It is pickled to each worker, and loads its weights there at the first step. Each rank runs the
    whole draft model with the same seed, and so drafts alike.

    Args:
        draft: A hub name or folder of a model with the target's tokenizer, `"ngram"`, or a
            picklable function that returns a `Drafter`.
        max_draft_len: The drafts that each request gets, padding included.
        vocab_size: The width of the target's logits, if not the `vocab_size` of the draft's config.
        kv_cache_tokens: The size of the draft model's cache. A request that does not fit in it
            gets no drafts.
        random_seed: Seeds the draft model's draws.
    """

    max_concurrency = None
    draft_len_schedule = None

    def __init__(
        self,
        draft: str | os.PathLike[str] | Callable[[], Drafter],
        max_draft_len: int = 4,
        *,
        vocab_size: int | None = None,
        kv_cache_tokens: int = 32768,
        random_seed: int = 0,
    ) -> None:
        if not (isinstance(draft, str | os.PathLike) or callable(draft)):
            raise bad_value("draft", draft, 'a model, "ngram" or a function that makes a Drafter')
        self.max_draft_len = check_int("max_draft_len", max_draft_len, 1, MAX_DRAFT_LEN)
        self._draft = draft
        self._vocab_size = None if vocab_size is None else check_int("vocab_size", vocab_size, 1)
        self._kv_cache_tokens = check_int("kv_cache_tokens", kv_cache_tokens, 1)
        self._sampler_args = TorchSampler.Args(max_seq_len=2**31 - 1, random_seed=random_seed)
        self._drafter: Drafter | None = None
        self._mirrors: dict[int, LlmRequest] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_drafter": None, "_mirrors": {}}

    def decoding_config(self) -> Any:
        """Returns the `speculative_config` for TensorRT-LLM's `LLM`."""
        return library("llmapi").UserProvidedDecodingConfig(
            max_draft_len=self.max_draft_len, drafter=self, resource_manager=self
        )

    def prepare_draft_tokens(self, scheduled_requests: Any, resource_manager: Any = None) -> None:
        """Gives each generation request `max_draft_len` drafts, and as many logit rows or none."""
        requests = list(scheduled_requests.generation_requests)
        mirrors = [self._mirror(request) for request in requests]
        scheduled = ScheduledRequests(generation_requests=list(filter(None, mirrors)))
        self._loaded().prepare_draft_tokens(scheduled)
        for request, mirror in zip(requests, mirrors, strict=True):
            request.py_draft_tokens = mirror.py_draft_tokens[: self.max_draft_len] if mirror else []
            request.py_draft_logits = self._draft_logits(mirror) if mirror else None
        self.pad_draft_tokens_for_cuda_graph(scheduled_requests)

    def pad_draft_tokens_for_cuda_graph(
        self, scheduled_requests: Any, resource_manager: Any = None
    ) -> None:
        """Fills each generation request's drafts up to `max_draft_len`."""
        for request in scheduled_requests.generation_requests:
            missing = self.max_draft_len - len(request.py_draft_tokens)
            request.py_draft_tokens += [_PADDING_TOKEN] * missing

    def should_use_spec_decode(self, *args: Any, **kwargs: Any) -> bool:
        """Always true."""
        return True

    def run_drafter_post(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing."""

    def prepare_resources(self, scheduled_batch: Any) -> None:
        """Loads the draft at the first step of any kind, so that memory estimates count it."""
        self._loaded()

    def free_resources(self, request: Any) -> None:
        """Forgets a request that has ended or been paused."""
        if self._mirrors.pop(request.py_request_id, None):
            self._loaded().free(request.py_request_id)

    def shutdown(self) -> None:
        """Frees the draft model. The next step loads it again."""
        self._drafter, self._mirrors = None, {}

    def get_max_resource_count(self) -> int:
        """0: the scheduler need not plan for the draft's cache."""
        return 0

    def get_needed_resource_to_completion(self, request: Any) -> int:
        """0, likewise."""
        return 0

    def add_dummy_requests(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing."""

    def update_resources(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: refused drafts are forgotten when the next ones are made."""

    def _loaded(self) -> Drafter:
        if self._drafter is None:
            if callable(self._draft):
                self._drafter = self._draft()
            elif self._draft == "ngram":
                self._drafter = NGramDrafter(self.max_draft_len)
            else:
                self._drafter = self._load_model(self._draft)
        return self._drafter

    def _load_model(self, name: str | os.PathLike[str]) -> Drafter:
        from specstep.models.checkpoint import Checkpoint
        from specstep.models.loading import EngineOptions, load_engine

        device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
        options = EngineOptions(device=torch.device(device), kv_cache_tokens=self._kv_cache_tokens)
        checkpoint = Checkpoint.open(name)
        self._vocab_size = self._vocab_size or checkpoint.config.get("vocab_size")
        sampler = TorchSampler(self._sampler_args)
        return ModelDrafter(load_engine(checkpoint, options), sampler, self.max_draft_len)

    def _mirror(self, request: Any) -> LlmRequest | None:
        known = self._mirrors.get(request.py_request_id)
        start = len(known.tokens) if known else 0
        try:
            mirror = catch_up(known, request)
        except ValueError:  # It goes on without drafts, and its sampler decides what is wrong.
            return None
        # The target may know ids that the draft lacks: padding rows, or an image's placeholders.
        engine = getattr(self._loaded(), "draft_engine", None)
        if engine is not None and max(mirror.tokens) >= engine.vocab_size:
            self.free_resources(request)
            return None
        if mirror is not known:
            self.free_resources(request)
            self._mirrors[request.py_request_id] = mirror
        # The request's own count includes padding, and steps that ran without drafts.
        new_tokens = mirror.tokens[start:]
        mirror.py_num_accepted_draft_tokens = _shared_length(mirror.py_draft_tokens, new_tokens)
        mirror.max_drafts = self.max_draft_len
        return mirror

    def _draft_logits(self, mirror: LlmRequest) -> Tensor | None:
        """Returns `[max_draft_len, vocab]` logits from which any sampler finds the true `q`.

        TensorRT-LLM's applies only temperature, top-k and top-p to them. Under other options the
        drafts go without logits, which is exact too. Padding needs rows of its own: without one it
        is accepted untested, and dropping the logits of drafts that happened to end early is
        biased.
        """
        logits, params = mirror.py_draft_logits, mirror.sampling_params
        has_other_options = has_edits(mirror) or params.min_p or params.seed is not None
        if logits is None or params.is_greedy or has_other_options:
            return None
        logits = logits[: self.max_draft_len]
        count, width = logits.shape
        vocab = self._vocab_size or width
        if width > vocab:
            return None
        padded = logits.new_full((self.max_draft_len, vocab), -math.inf)
        padded[:count, :width] = logits
        padded[count:, _PADDING_TOKEN] = 0
        return padded


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
