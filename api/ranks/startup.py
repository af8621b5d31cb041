"""Loads an `LLM`'s parts on one rank or several, once the ranks agree on what to load."""

import dataclasses
import os
import platform
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from specstep import __version__
from specstep.assembly import assemble
from specstep.core.communicator import SingleRank, T
from specstep.core.errors import RankError
from specstep.core.launch import launched_size, refuse_copies
from specstep.core.ranks.group import RankGroup
from specstep.drafter import Drafter
from specstep.driver import Driver
from specstep.models.checkpoint import Checkpoint
from specstep.ops import native
from specstep.ops.cpu_gather import SharedColumns
from specstep.prompts import JobBuilder
from specstep.ranks.launcher import start_ranks
from specstep.ranks.lockstep import LockstepDriver
from specstep.ranks.mpi_world import join_world
from specstep.ranks.placement import choose_device, choose_route, divide_cores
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


def start(settings: Settings) -> tuple[Checkpoint, JobBuilder, Driver]:
    """Works alone, joins `mpirun`'s ranks or starts others, and loads the models."""
    refuse_copies(settings.tensor_parallel_size)
    size = settings.tensor_parallel_size or launched_size()
    if size == 1:
        checkpoint, executor = assemble(settings, SingleRank())
        builder = JobBuilder(checkpoint, executor, settings.enable_prefix_caching)
        return checkpoint, builder, Driver(executor)
    if launched_size() == 1:
        return start_in_group(settings, start_ranks(settings, size), has_followers=True)
    if size != launched_size():
        raise ValueError(f"tensor_parallel_size is {size}, but mpirun has {launched_size()} ranks")
    return start_in_group(settings, join_world())


def start_in_group(
    settings: Settings, group: RankGroup, *, has_followers: bool = False
) -> tuple[Checkpoint, JobBuilder, LockstepDriver]:
    """Loads this rank's share. If that fails, the other ranks raise `RankError` with the cause."""
    try:
        _require_same(group, {"specstep's version": __version__})
        device = choose_device(settings.resolve_device(), group)
        _require_same(group, _describe(settings, device))
        _agree_on_cpu_path(group)
        divide_cores(group)
        choose_route(device, group)
        # Only through shared memory does a small model gain more by a split than it spends on it.
        splits_draft = isinstance(group.carry_columns, SharedColumns)
        checkpoint, executor = assemble(
            dataclasses.replace(settings, device=device),
            group,
            draft_communicator=group if splits_draft else _OwnCopy(group),
            check_models=partial(_require_same_models, group),
        )
        builder = JobBuilder(checkpoint, executor, settings.enable_prefix_caching)
        _require_same(group, {"the kernels": getattr(executor.engine, "kernels", None)})
    except BaseException as error:
        group.close(error)
        raise
    return checkpoint, builder, LockstepDriver(executor, group, builder, has_followers)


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


def _agree_on_cpu_path(group: RankGroup) -> None:
    """Has every rank use the fastest instruction set that all of them may."""
    paths = native.available_paths()
    mine = paths[: paths.index(native.current_path()) + 1]
    everyone = group.all_gather(mine)
    common = [path for path in mine if all(path in other for other in everyone)]
    if common[-1] != mine[-1]:
        group.on_close.append(partial(_force_cpu_path, os.environ.get(native.PATH_VARIABLE)))
        _force_cpu_path(common[-1])


def _force_cpu_path(path: str | None) -> None:
    if path is None:
        os.environ.pop(native.PATH_VARIABLE, None)
    else:
        os.environ[native.PATH_VARIABLE] = path
