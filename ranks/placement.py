"""Gives each rank its share of a host: cores, a GPU, and an instruction set."""

import functools
import os
import socket
from weakref import WeakSet

import psutil
import torch

from specstep.ops import native
from specstep.ranks.group import RankGroup

_groups_sharing_cores: WeakSet[RankGroup] = WeakSet()
_threads_alone = 0


def divide_cores(group: RankGroup) -> None:
    """Sets torch's threads until the group closes, unless `OMP_NUM_THREADS` has."""
    global _threads_alone
    host, cpus = socket.gethostname(), _allowed_cpus()
    places = group.all_gather((host, cpus))
    sharers = sum(host == other_host and bool(cpus & other) for other_host, other in places)
    if sharers > len(cpus):
        group.spin_seconds = 0
    if os.environ.get("OMP_NUM_THREADS"):
        return
    logical = psutil.cpu_count() or 1
    cores = len(cpus) * (psutil.cpu_count(logical=False) or logical) // logical
    if not _groups_sharing_cores:
        _threads_alone = torch.get_num_threads()
    _groups_sharing_cores.add(group)
    group.on_close.append(functools.partial(_give_back_cores, group))
    torch.set_num_threads(max(cores // sharers, 1))


def choose_device(wanted: torch.device, group: RankGroup) -> torch.device:
    """Deals a host's GPUs out in turn, unless `wanted` names one or each rank has set its own."""
    host, current = (
        socket.gethostname(),
        torch.cuda.current_device() if wanted.type == "cuda" else 0,
    )
    places = group.all_gather((host, current))
    if wanted.type != "cuda":
        return wanted
    if wanted.index is None:
        gpus = {rank: gpu for rank, (other, gpu) in enumerate(places) if other == host}
        turn = list(gpus).index(group.rank) % torch.cuda.device_count()
        wanted = torch.device("cuda", current if len(set(gpus.values())) == len(gpus) else turn)
    torch.cuda.set_device(wanted)
    return wanted


def agree_on_cpu_path(group: RankGroup) -> None:
    """Has every rank use the fastest instruction set that all of them may."""
    paths = native.available_paths()
    mine = paths[: paths.index(native.current_path()) + 1]
    everyone = group.all_gather(mine)
    common = [path for path in mine if all(path in other for other in everyone)]
    if common[-1] != mine[-1]:
        group.on_close.append(
            functools.partial(_force_cpu_path, os.environ.get(native.PATH_VARIABLE))
        )
        _force_cpu_path(common[-1])


def _force_cpu_path(path: str | None) -> None:
    if path is None:
        os.environ.pop(native.PATH_VARIABLE, None)
    else:
        os.environ[native.PATH_VARIABLE] = path


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _give_back_cores(group: RankGroup) -> None:
    _groups_sharing_cores.discard(group)
    if not _groups_sharing_cores:
        torch.set_num_threads(_threads_alone)
