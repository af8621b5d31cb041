"""Loads the models and puts an executor together from `LLM`'s settings."""

import dataclasses
import secrets
import time
from functools import partial
from typing import Any, TypeAlias

import torch

from specstep.core.sampling_params import MAX_DRAFT_LEN
from specstep.drafter import Drafter, ModelDrafter, NGramDrafter
from specstep.drafter.pattern_pool import PatternPool
from specstep.drafter.translated_engine import TranslatedEngine
from specstep.drafter.vocabulary import Translation
from specstep.executor import DraftBudget, PyExecutor
from specstep.models.checkpoint import Checkpoint
from specstep.models.heads.loading import MTP, check_fit, load_head
from specstep.models.heads.stored import StoredHead
from specstep.models.loaded_model import open_model
from specstep.models.loading import EngineOptions, load_checkpoint
from specstep.ops.backend import Quantization
from specstep.ops.native import current_path
from specstep.pairing import find_translation
from specstep.ranks.agreement import require_same
from specstep.ranks.communicator import Communicator, OwnCopy
from specstep.ranks.routes import shares_memory
from specstep.sampler import TorchSampler
from specstep.settings import Settings

# The target's part of a `cache_fraction` that a draft model must live within too.
_TARGET_PART = 2 / 3
# A narrower draft stays in the processor's caches, where fewer bits save it no time.
_LEAST_INT5_WIDTH = 512
_NEEDS_HEAD = "draft_layers applies only to a draft that is a head"

Draft: TypeAlias = tuple[Checkpoint, Translation | None] | StoredHead | str


def assemble(settings: Settings, ranks: Communicator) -> tuple[Checkpoint, PyExecutor]:
    """Returns the target's checkpoint and an executor that runs it."""
    size = settings.max_total_draft_tokens
    if size and (isinstance(settings.draft, Drafter | None) or settings.draft == "ngram"):
        raise ValueError(
            f"max_total_draft_tokens needs a draft model to grow trees, not {settings.draft!r}"
        )
    target = open_checkpoint(settings, ranks)
    draft, fraction = None, settings.cache_fraction
    if not (isinstance(settings.draft, Drafter | None) or settings.draft == "ngram"):
        own = dataclasses.replace(
            settings,
            model=settings.draft,
            tokenizer=None,
            revision=settings.draft_revision,
            quantization=settings.draft_quantization,
            dtype="auto",
            adapter=None,
            max_seq_len=None,
            backend="auto",
            cache_fraction=fraction and fraction * (1 - _TARGET_PART),
        )
        draft = open_draft(own, ranks, target)
        settings = dataclasses.replace(
            settings, cache_fraction=fraction and fraction * _TARGET_PART
        )

    elif settings.draft_layers is not None:
        raise ValueError(_NEEDS_HEAD)

    engine = load_target(target, settings, ranks)
    seed = secrets.randbits(63) if settings.random_seed is None else settings.random_seed
    args = TorchSampler.Args(
        max_seq_len=engine.max_seq_len,
        max_num_sequences=settings.max_batch_size,
        enable_mixed_sampler=settings.enable_mixed_sampler,
        random_seed=ranks.broadcast(seed),
        verification=settings.verification,
    )
    sampler = TorchSampler(args, ranks, strict_ranks=settings.strict_ranks)
    drafter = settings.draft if isinstance(settings.draft, Drafter) else None
    if draft:
        drafter = ModelDrafter(load_draft(draft, own, engine), sampler, size or MAX_DRAFT_LEN, size)

    length, budget = None if settings.draft_len == "auto" else settings.draft_len, None
    if drafter is None or length is None:
        drafter = NGramDrafter(
            MAX_DRAFT_LEN,
            beside=drafter,
            needs_prediction=isinstance(settings.draft, Drafter | None),
            copier=settings.pool_rule and PatternPool(settings.pool_rule),
        )
    if length is None or settings.draft is None:
        clock = time.perf_counter if settings.random_seed is None else None
        budget = DraftBudget(engine, drafter, sampler, clock=clock)
    return target, PyExecutor(
        engine,
        sampler,
        drafter,
        budget=budget,
        draft_len=length,
        max_num_tokens=settings.max_num_tokens,
    )


def open_checkpoint(settings: Settings, ranks: Communicator, role: str = "model") -> Any:
    """Opens `settings.model`, which must have the same content on every rank."""
    checkpoint = open_model(
        settings.model,
        tokenizer=settings.tokenizer,
        revision=settings.revision,
        trust_remote_code=settings.trust_remote_code,
        communicator=ranks,
        may_be_head=role == "draft",
        adapter=settings.adapter,
        dtype=settings.resolve_dtype(),
    )
    if ranks.size > 1:
        require_same(ranks, {f"the {role}": checkpoint.fingerprint})
    return checkpoint


def open_draft(settings: Settings, ranks: Communicator, target: Checkpoint) -> Draft:
    """Opens `settings.model` as a draft model or a head, and refuses one that does not suit."""
    if settings.model == MTP and (settings.adapter is not None or settings.resolve_dtype()):
        raise ValueError('adapter and dtype apply to a whole model, not to "mtp"')
    draft = MTP if settings.model == MTP else open_checkpoint(settings, ranks, "draft")
    if not isinstance(draft, Checkpoint):
        check_fit(draft, target)
        return draft
    if settings.draft_layers is not None:
        raise ValueError(_NEEDS_HEAD)
    translation = find_translation(target, draft)
    draft.drop_tokenizer()
    return draft, translation


def load_target(checkpoint: Checkpoint, settings: Settings, ranks: Communicator) -> Any:
    """Loads a model split over the ranks, as an engine that knows them and its checkpoint."""
    engine: Any = load_checkpoint(checkpoint, _options(settings, ranks, "target", checkpoint))
    require_same(ranks, {"the kernels": engine.kernels})
    engine.checkpoint, engine.communicator = checkpoint, ranks
    engine.tokenizer, engine.eos_token_ids = checkpoint.tokenizer, checkpoint.eos_token_ids
    return engine


def load_draft(draft: Draft, settings: Settings, target: Any) -> Any:
    """Loads what `open_draft` has given, for an engine from `load_target`."""
    if not isinstance(draft, tuple):
        options = _options(settings, OwnCopy(target.communicator), "draft")
        return load_head(draft, target, options, settings.resolve_layers())
    checkpoint, translation = draft
    # Only through shared memory does a small model gain more by a split than it spends on it.
    ranks = target.communicator
    ranks = ranks if shares_memory(ranks) else OwnCopy(ranks)
    options = _options(settings, ranks, "draft", checkpoint)
    # Its tokens may be dearer than the target's, and it has only the memory that is left.
    options = dataclasses.replace(options, max_cache_tokens=target.cache_tokens)
    engine = load_checkpoint(checkpoint, options)
    return TranslatedEngine(engine, translation) if translation else engine


def _cheapest_rounding(draft: Checkpoint | None) -> Quantization:
    """Gives `"auto"` its meaning on a CPU. A head has no checkpoint."""
    if draft and draft.stored_format:
        return None
    width = draft and draft.text_setting("hidden_size")
    is_wide = isinstance(width, int) and width >= _LEAST_INT5_WIDTH
    return "int5" if is_wide and current_path() == "avx2" else "int8"  # Others are unmeasured.


def _options(
    settings: Settings, ranks: Communicator, role: str, checkpoint: Checkpoint | None = None
) -> EngineOptions:
    device, quantization = settings.resolve_device(), settings.quantization
    if device.type == "cuda" and device.index is None:  # Each thread has its own current GPU.
        device = torch.device("cuda", torch.cuda.current_device())
    if quantization == "auto":
        rounding = _cheapest_rounding(checkpoint) if device.type == "cpu" else None
    else:
        rounding = quantization
    return EngineOptions(
        device=device,
        quantization=rounding,
        max_seq_len=settings.max_seq_len,
        kv_cache_tokens=settings.kv_cache_tokens,
        cache_fraction=settings.cache_fraction,
        max_batch_size=settings.max_batch_size,
        communicator=ranks,
        backend=settings.backend,
        cuda_graphs=settings.cuda_graphs,
        progress=settings.progress and partial(settings.progress, role),
    )
