"""Starts an `LLM`'s engine, or a model for a loop of one's own, on one rank or several."""

import dataclasses
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from specstep import __version__
from specstep.assembly import assemble, load_draft, load_target, open_checkpoint, open_draft
from specstep.core.arguments import unknown_argument
from specstep.core.validation import bad_value, check_choice
from specstep.drafter import Drafter
from specstep.executor.engine import Engine
from specstep.executor.lockstep import LockstepEngine
from specstep.ranks.agreement import require_same
from specstep.ranks.communicator import SingleRank, as_communicator, join
from specstep.ranks.group import RankGroup
from specstep.ranks.launch import launched_size, launcher, refuse_copies
from specstep.ranks.launcher import start_ranks
from specstep.ranks.mpi_world import join_world
from specstep.ranks.placement import agree_on_cpu_path, choose_device, divide_cores
from specstep.ranks.routes import choose_route
from specstep.ranks.shipping import pack
from specstep.ranks.torch_world import join_torchrun
from specstep.settings import Settings

# Hosts may keep a model in different places, so models are compared by content instead.
_MODEL_SETTINGS = ("model", "tokenizer", "adapter", "dtype", "revision", "draft_revision")
_LOCAL_SETTINGS = (*_MODEL_SETTINGS, "tensor_parallel_size", "progress")
_ENGINE_OPTIONS = (
    "tokenizer quantization tensor_parallel_size device max_seq_len max_batch_size kv_cache_tokens "
    "backend revision trust_remote_code progress draft_layers dtype adapter cuda_graphs"
)


def start(settings: Settings, communicator: Any = None) -> Engine:
    """Works alone, joins a group's or a launcher's ranks or starts others, and loads the models."""
    if communicator is not None:
        if settings.tensor_parallel_size is not None:
            raise ValueError("give only one of communicator and tensor_parallel_size")
        if isinstance(ranks := join(communicator), RankGroup):
            return start_in_group(settings, ranks)
    size = _count_ranks(settings) if communicator is None else 1
    if size == 1:
        checkpoint, executor = assemble(settings, SingleRank())
        return Engine(executor, checkpoint, settings.enable_prefix_caching)
    if launched_size() > 1:
        return start_in_group(settings, _join_launched())
    follow = partial(_follow, dataclasses.replace(settings, progress=None))
    group = start_ranks(pack("an argument of LLM", follow), size)
    return start_in_group(settings, group, has_followers=True)


def start_in_group(settings: Settings, group: RankGroup, *, has_followers: bool = False) -> Engine:
    """Loads this rank's share. If that fails, the other ranks raise `RankError` with the cause."""
    with _loading_in(group, settings) as placed:
        checkpoint, executor = assemble(placed, group)
    shares_prefixes = settings.enable_prefix_caching
    return LockstepEngine(executor, checkpoint, shares_prefixes, group, has_followers)


def load_engine(
    model: str | os.PathLike[str] | torch.nn.Module,
    *,
    draft_for: Any = None,
    communicator: Any = None,
    **options: Any,
) -> Any:
    """Loads the engine that `LLM` would use, for a loop of your own.

    Under `mpirun` or `torchrun` the model is split over all ranks, which must then make the same
    calls on it.

    Args:
        model: As for `LLM`. A draft may be a head, or `"mtp"`.
        draft_for: The target's engine, if this is its draft. It then speaks the target's token
            ids, joins its ranks, is on its device, and by default is as cheap as pays there.
        communicator: A `torch.distributed` group or an mpi4py communicator to split the model
            over, instead of all ranks.
        **options: `tokenizer`, `quantization`, `tensor_parallel_size`, `device`, `max_seq_len`,
            `max_batch_size`, `kv_cache_tokens`, `backend`, `revision`, `trust_remote_code`,
            `progress`, `draft_layers`, `dtype` and `adapter`, as for `LLM`; and `cuda_graphs`,
            which is true by default.

    Returns:
        A `ModelEngine` and `BoundedCache`. A target's also has `tokenizer`, `eos_token_ids`, and
        the `communicator` to give `TorchSampler`.
    """
    if unknown := options.keys() - _ENGINE_OPTIONS.split():
        raise unknown_argument("load_engine", min(unknown), _ENGINE_OPTIONS.split())
    places = [draft_for, communicator, options.get("tensor_parallel_size")]
    if sum(place is not None for place in places) > 1:
        raise ValueError("give only one of draft_for, communicator and tensor_parallel_size")
    if draft_for is not None:
        if not hasattr(draft_for, "checkpoint"):
            raise bad_value("draft_for", draft_for, "a target from load_engine")
        options = {"quantization": "auto", "device": draft_for.device} | options
    elif options.get("draft_layers") is not None:
        raise ValueError("draft_layers needs draft_for")
    else:
        check_choice("quantization", options.get("quantization"), (None, "int8", "int4"))
    settings = Settings(model=model, **options)
    if draft_for is not None or communicator is not None:
        ranks = draft_for.communicator if communicator is None else as_communicator(communicator)
    elif (size := _count_ranks(settings)) > launched_size():
        raise ValueError(
            f"tensor_parallel_size={size} needs mpirun or torchrun: each rank runs your loop"
        )
    else:
        ranks = SingleRank() if size == 1 else _join_launched()
    loading = (
        _loading_in(ranks, settings) if isinstance(ranks, RankGroup) else nullcontext(settings)
    )
    with loading as settings:
        if draft_for is None:
            return load_target(open_checkpoint(settings, ranks), settings, ranks)
        return load_draft(open_draft(settings, ranks, draft_for.checkpoint), settings, draft_for)


def _count_ranks(settings: Settings) -> int:
    refuse_copies(settings.tensor_parallel_size)
    size = settings.tensor_parallel_size or launched_size()
    if 1 not in (size, launched_size()) and size != launched_size():
        raise ValueError(
            f"tensor_parallel_size is {size}, but {launcher()} has {launched_size()} ranks"
        )
    return size


def _join_launched() -> RankGroup:
    return join_torchrun() if launcher() == "torchrun" else join_world()


def _follow(settings: Settings, group: RankGroup) -> None:
    start_in_group(settings, group).follow()


@contextmanager
def _loading_in(group: RankGroup, settings: Settings) -> Iterator[Settings]:
    """Yields the settings with this rank's device, and tells the others of any failure."""
    try:
        require_same(group, {"specstep's version": __version__})
        device = choose_device(settings.resolve_device(), group)
        require_same(group, _describe(settings, device))
        if not group.is_placed:
            group.is_placed = True
            agree_on_cpu_path(group)
            divide_cores(group)
            choose_route(device, group)
        yield dataclasses.replace(settings, device=device)
    except BaseException as error:
        group.close(error)
        raise


def _describe(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Lists what must be equal for ranks to take the same steps and round alike."""
    names = [field.name for field in dataclasses.fields(settings)]
    facts = {name: getattr(settings, name) for name in names if name not in _LOCAL_SETTINGS}
    if isinstance(settings.draft, Drafter):
        facts["draft"] = "a Drafter"
    elif settings.draft not in (None, "ngram", "mtp"):
        facts["draft"] = "a model"
    facts["device"] = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    return facts | {"torch's version": str(torch.__version__), "processor": platform.machine()}
