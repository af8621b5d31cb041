"""Loads an `LLM`'s parts on one rank or several, once the ranks agree on what to load."""

import dataclasses
import platform
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from specstep import __version__
from specstep.assembly import assemble
from specstep.core.errors import RankError
from specstep.drafter import Drafter
from specstep.executor.engine import Engine
from specstep.executor.lockstep import LockstepEngine
from specstep.models.checkpoint import Checkpoint
from specstep.ranks.communicator import SingleRank, T
from specstep.ranks.group import RankGroup
from specstep.ranks.launch import launched_size, refuse_copies
from specstep.ranks.launcher import start_ranks
from specstep.ranks.mpi_world import join_world
from specstep.ranks.placement import agree_on_cpu_path, choose_device, divide_cores
from specstep.ranks.routes import choose_route, shares_memory
from specstep.ranks.shipping import pack
from specstep.settings import Settings

# Hosts may keep a model in different places, so models are compared by content instead.
_MODEL_SETTINGS = ("model", "tokenizer", "revision", "draft_revision")
_LOCAL_SETTINGS = (*_MODEL_SETTINGS, "tensor_parallel_size", "progress")


class _OwnCopy(SingleRank):
    """Lets each rank hold a whole model, whose cache is still sized with the other ranks."""

    def __init__(self, group: RankGroup) -> None:
        self._group = group

    def all_gather(self, value: T) -> list[T]:
        return self._group.all_gather(value)


def start(settings: Settings) -> Engine:
    """Works alone, joins `mpirun`'s ranks or starts others, and loads the models."""
    refuse_copies(settings.tensor_parallel_size)
    size = settings.tensor_parallel_size or launched_size()
    if size == 1:
        checkpoint, executor = assemble(settings, SingleRank())
        return Engine(executor, checkpoint, settings.enable_prefix_caching)
    if launched_size() == 1:
        follow = partial(_follow, dataclasses.replace(settings, progress=None))
        group = start_ranks(pack("an argument of LLM", follow), size)
        return start_in_group(settings, group, has_followers=True)
    if size != launched_size():
        raise ValueError(f"tensor_parallel_size is {size}, but mpirun has {launched_size()} ranks")
    return start_in_group(settings, join_world())


def _follow(settings: Settings, group: RankGroup) -> None:
    start_in_group(settings, group).follow()


def start_in_group(settings: Settings, group: RankGroup, *, has_followers: bool = False) -> Engine:
    """Loads this rank's share. If that fails, the other ranks raise `RankError` with the cause."""
    try:
        _require_same(group, {"specstep's version": __version__})
        device = choose_device(settings.resolve_device(), group)
        _require_same(group, _describe(settings, device))
        agree_on_cpu_path(group)
        divide_cores(group)
        choose_route(device, group)
        # Only through shared memory does a small model gain more by a split than it spends on it.
        splits_draft = shares_memory(group)
        checkpoint, executor = assemble(
            dataclasses.replace(settings, device=device),
            group,
            draft_communicator=group if splits_draft else _OwnCopy(group),
            check_models=partial(_require_same_models, group),
        )
        _require_same(group, {"the kernels": getattr(executor.engine, "kernels", None)})
    except BaseException as error:
        group.close(error)
        raise
    shares_prefixes = settings.enable_prefix_caching
    return LockstepEngine(executor, checkpoint, shares_prefixes, group, has_followers)


def _describe(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Lists what must be equal for ranks to take the same steps and round alike."""
    names = [field.name for field in dataclasses.fields(settings)]
    facts = {name: getattr(settings, name) for name in names if name not in _LOCAL_SETTINGS}
    if isinstance(settings.draft, Drafter):
        facts["draft"] = "a Drafter"
    elif settings.draft not in (None, "ngram"):
        facts["draft"] = "a model"
    facts["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return facts | {"torch's version": str(torch.__version__), "processor": platform.machine()}


def _require_same_models(group: RankGroup, target: Checkpoint, draft: Checkpoint | None) -> None:
    fingerprints = {"the model": target.fingerprint, "the draft": draft and draft.fingerprint}
    _require_same(group, fingerprints)


def _require_same(group: RankGroup, facts: Mapping[str, Any]) -> None:
    first, *others = group.all_gather(facts)
    for rank, other in enumerate(others, 1):
        for name, value in first.items():
            if other.get(name) != value:
                raise RankError(
                    f"the ranks differ in {name}: "
                    f"rank 0 has {value!r} and rank {rank} has {other.get(name)!r}"
                )
