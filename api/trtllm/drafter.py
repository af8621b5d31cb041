"""Our drafters as TensorRT-LLM's user-provided drafter."""

import os
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch

from specstep.core.request import LlmRequest
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.core.scheduled import ScheduledRequests
from specstep.core.step import Share
from specstep.core.validation import bad_value, check_int
from specstep.drafter import Drafter, ModelDrafter, NGramDrafter
from specstep.sampler import TorchSampler
from specstep.trtllm.mirror import catch_up, library

_PADDING_TOKEN = 0


class TrtllmDrafter:
    """Both the `drafter` and the `resource_manager` of a `UserProvidedDecodingConfig`.

    It is pickled to each worker, and loads its weights there at the first step. TensorRT-LLM keeps
    a draft only if it equals the token that it has sampled, so drafts are the likeliest tokens.
    Each rank runs the whole draft model, and so drafts alike.

    Args:
        draft: A hub name or folder of a model with the target's tokenizer, `"ngram"`, or a
            picklable function that returns a `Drafter`.
        max_draft_len: The drafts that each request gets, padding included.
        vocab_size: The width of the target's logits, if the draft's are wider.
        kv_cache_tokens: The size of the draft model's cache. A request that does not fit in it
            gets no drafts.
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
    ) -> None:
        if not (isinstance(draft, str | os.PathLike) or callable(draft)):
            raise bad_value("draft", draft, 'a model, "ngram" or a function that makes a Drafter')
        self.max_draft_len = check_int("max_draft_len", max_draft_len, 1, MAX_DRAFT_LEN)
        self._draft = draft
        self._vocab_size = None if vocab_size is None else check_int("vocab_size", vocab_size, 1)
        self._kv_cache_tokens = check_int("kv_cache_tokens", kv_cache_tokens, 1)
        self._drafter: Drafter | None = None
        self._mirrors: dict[int, LlmRequest] = {}
        self._padded: dict[int, list[int]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_drafter": None, "_mirrors": {}, "_padded": {}}

    def decoding_config(self) -> Any:
        """Returns the `speculative_config` for TensorRT-LLM's `LLM`."""
        return library("llmapi").UserProvidedDecodingConfig(
            max_draft_len=self.max_draft_len, drafter=self, resource_manager=self
        )

    def prepare_draft_tokens(self, scheduled_requests: Any, resource_manager: Any = None) -> None:
        """Gives each generation request `max_draft_len` drafts, padding included."""
        requests = list(scheduled_requests.generation_requests)
        mirrors = [self._mirror(request) for request in requests]
        scheduled = ScheduledRequests(generation_requests=list(filter(None, mirrors)))
        self._loaded().prepare_draft_tokens(scheduled)
        for request, mirror in zip(requests, mirrors, strict=True):
            drafts = mirror.py_draft_tokens[: self.max_draft_len] if mirror else []
            request.py_draft_tokens = list(takewhile(self._is_known_to_target, drafts))
        self.pad_draft_tokens_for_cuda_graph(scheduled_requests)

    def pad_draft_tokens_for_cuda_graph(
        self, scheduled_requests: Any, resource_manager: Any = None
    ) -> None:
        """Fills each generation request's drafts up to `max_draft_len`, and notes the real ones."""
        requests = list(scheduled_requests.generation_requests)
        for request in requests:
            drafts = request.py_draft_tokens
            if drafts is not self._padded.get(request.py_request_id):
                request.py_draft_tokens_effective_len = len(drafts)
                drafts += [_PADDING_TOKEN] * (self.max_draft_len - len(drafts))
        self._padded = {request.py_request_id: request.py_draft_tokens for request in requests}

    def should_use_spec_decode(self, *args: Any, **kwargs: Any) -> bool:
        """Always true."""
        return True

    def run_drafter_post(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing."""

    def cleanup_previous_draft_resources(self) -> None:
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
        from specstep.models.loading import EngineOptions, load_checkpoint

        device = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
        options = EngineOptions(device=torch.device(device), kv_cache_tokens=self._kv_cache_tokens)
        engine = load_checkpoint(Checkpoint.open(name), options)
        sampler = TorchSampler(TorchSampler.Args(max_seq_len=2**31 - 1, enable_mixed_sampler=False))
        sampler.vocab_size = self._vocab_size
        return ModelDrafter(engine, sampler, self.max_draft_len)

    def _is_known_to_target(self, token: int) -> bool:
        return self._vocab_size is None or token < self._vocab_size

    def _mirror(self, request: Any) -> LlmRequest | None:
        if request.py_disable_speculative_decoding:
            return None
        known = self._mirrors.get(request.py_request_id)
        try:
            mirror = catch_up(known, request)
        except ValueError:  # It goes on without drafts, and its sampler decides what is wrong.
            return None
        if mirror is not known:
            self.free_resources(request)
            self._mirrors[request.py_request_id] = mirror
        mirror.share = Share(depth=self.max_draft_len)
        return mirror
