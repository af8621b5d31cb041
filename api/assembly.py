"""Loads the models and puts an executor together from `LLM`'s settings."""

import dataclasses
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from specstep.core.request import LlmRequest
from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.drafter import Drafter, ModelDrafter, NGramDrafter
from specstep.drafter.auto_drafter import AUTO_DRAFT_LEN, AutoDrafter
from specstep.drafter.lookahead_drafter import LookaheadDrafter
from specstep.drafter.pass_cost import PassCost
from specstep.drafter.translated_engine import TranslatedEngine
from specstep.executor import PyExecutor
from specstep.models import ModelEngine
from specstep.models.checkpoint import Checkpoint
from specstep.models.loaded_model import open_model
from specstep.models.loading import EngineOptions, load_engine
from specstep.models.native_engine import NativeEngine
from specstep.pairing import find_translation
from specstep.ranks.communicator import Communicator
from specstep.sampler import TorchSampler
from specstep.settings import Settings


def assemble(
    settings: Settings,
    communicator: Communicator,
    *,
    draft_communicator: Communicator | None = None,
    check_models: Callable[[Checkpoint, Checkpoint | None], None] | None = None,
) -> tuple[Checkpoint, PyExecutor]:
    """Returns the target's checkpoint and an executor that runs it.

    Args:
        settings: What to load.
        communicator: The ranks.
        draft_communicator: What the draft is split over, if not those ranks.
        check_models: Is given the target and the draft before their weights are loaded.
    """
    device = settings.resolve_device()
    if device.type == "cuda" and device.index is None:  # Each thread has its own current GPU.
        device = torch.device("cuda", torch.cuda.current_device())
    open_checkpoint = partial(
        open_model, trust_remote_code=settings.trust_remote_code, communicator=communicator
    )
    target = open_checkpoint(
        settings.model, tokenizer=settings.tokenizer, revision=settings.revision
    )
    draft = translation = None
    if not (isinstance(settings.draft, Drafter | None) or settings.draft == "ngram"):
        draft = open_checkpoint(settings.draft, revision=settings.draft_revision)
        translation = find_translation(target, draft)
    if check_models:
        check_models(target, draft)

    options = EngineOptions(
        device=device,
        quantization=settings.quantization,
        max_seq_len=settings.max_seq_len,
        kv_cache_tokens=settings.kv_cache_tokens,
        max_batch_size=settings.max_batch_size,
        communicator=communicator,
        backend=settings.backend,
        progress=settings.progress and partial(settings.progress, "target"),
    )
    engine = load_engine(target, options)
    sampler = _make_sampler(settings, engine, communicator)
    model: Drafter | None = settings.draft if isinstance(settings.draft, Drafter) else None
    if draft:
        options = dataclasses.replace(options, communicator=draft_communicator or communicator)
        draft_engine = load_engine(draft, _draft_options(settings, options, engine))
        if translation:
            draft_engine = TranslatedEngine(draft_engine, translation)
        looks_ahead = isinstance(draft_engine, NativeEngine) and device.type == "cpu"
        drafter_type = LookaheadDrafter if looks_ahead else ModelDrafter
        model = drafter_type(draft_engine, sampler, MAX_DRAFT_LEN)
    executor = PyExecutor(
        engine,
        sampler,
        _make_drafter(settings, model, engine, communicator),
        draft_len=AUTO_DRAFT_LEN if settings.draft_len == "auto" else settings.draft_len,
        max_num_tokens=settings.max_num_tokens,
    )
    return target, executor


def _make_sampler(
    settings: Settings, engine: ModelEngine, communicator: Communicator
) -> TorchSampler:
    seed = secrets.randbits(63) if settings.random_seed is None else settings.random_seed
    args = TorchSampler.Args(
        max_seq_len=engine.max_seq_len,
        max_draft_len=MAX_DRAFT_LEN,
        max_num_sequences=settings.max_batch_size,
        max_beam_width=1,
        enable_mixed_sampler=settings.enable_mixed_sampler,
        random_seed=communicator.broadcast(seed),
        verification=settings.verification,
    )
    sampler = TorchSampler(args, communicator, strict_ranks=settings.strict_ranks)
    if sampler.guard:
        sampler.guard.compares_each_draft = True
    return sampler


def _draft_options(settings: Settings, target: EngineOptions, engine: Any) -> EngineOptions:
    is_int8_by_default = settings.draft_quantization == "auto" and target.device.type == "cpu"
    is_int8 = is_int8_by_default or settings.draft_quantization == "int8"
    return dataclasses.replace(
        target,
        quantization="int8" if is_int8 else None,
        max_seq_len=None,
        # Its tokens may be dearer than the target's, and it has only the memory that is left.
        max_cache_tokens=getattr(engine, "cache_tokens", None),
        backend="auto",
        progress=settings.progress and partial(settings.progress, "draft"),
    )


def _make_drafter(
    settings: Settings, model: Drafter | None, engine: ModelEngine, communicator: Communicator
) -> Drafter:
    if settings.draft_len != "auto" and settings.draft is not None:
        return model or NGramDrafter(MAX_DRAFT_LEN)
    copies_freely = settings.draft is not None and not isinstance(settings.draft, Drafter)

    def may_copy(request: LlmRequest) -> bool:
        return copies_freely or bool(request.prediction_ids)

    verify_cost = _guess_cost(engine)
    if isinstance(model, ModelDrafter) and hasattr(model.draft_engine, "weight_bytes"):
        draft_cost = _guess_cost(model.draft_engine)
    else:
        draft_cost = PassCost(verify_cost(1) / 20, free_rows=16)
    return AutoDrafter(
        model,
        verify_cost,
        draft_cost,
        may_copy=may_copy,
        clock=time.perf_counter if settings.random_seed is None else None,
        communicator=communicator,
        adds_alternates=getattr(engine, "runs_alternates", False),
    )


def _guess_cost(engine: Any) -> PassCost:
    """Guesses a pass's time from the weights it reads. Timings correct it, if they are taken."""
    on_gpu = torch.device(engine.device).type == "cuda"
    bytes_per_second, free_rows = (2e12, 128) if on_gpu else (2e10, 10)
    return PassCost(engine.weight_bytes / bytes_per_second, free_rows)
