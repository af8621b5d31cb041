"""Gives each rank its share of a host: cores, a GPU, and a route for activations."""

import functools
import os
import socket

import psutil
import torch

from specstep.core.errors import RankError
from specstep.core.ranks.group import RankGroup
from specstep.core.validation import check_choice
from specstep.ops.cpu_gather import SharedColumns

ROUTE_VARIABLE = "SPECSTEP_RANK_ROUTE"

_groups_sharing_cores: set[RankGroup] = set()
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
    """Deals a host's GPUs out to its ranks in turn, unless `wanted` names one."""
    hosts = group.all_gather(socket.gethostname())
    if wanted.type != "cuda":
        return wanted
    if wanted.index is None:
        local_rank = hosts[: group.rank].count(hosts[group.rank])
        wanted = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(wanted)
    return wanted


def choose_route(device: torch.device, group: RankGroup) -> None:
    """Picks NCCL between GPUs, shared memory between one host's CPUs, and else messages."""
    route = os.environ.get(ROUTE_VARIABLE) or "auto"
    check_choice(ROUTE_VARIABLE, route, ("auto", "messages", "gloo", "nccl"))
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    gpus, route = group.all_gather(gpu), group.broadcast(route)
    suits_nccl = None not in gpus and len(set(gpus)) == group.size
    if route == "nccl" and not suits_nccl:
        raise RankError(f"{ROUTE_VARIABLE}=nccl needs a GPU of its own for each rank")
    if route == "auto" and suits_nccl and torch.distributed.is_nccl_available():
        route = "nccl"
    if route == "auto" and gpu is None:
        group.carry_columns = SharedColumns.open(group) or group.carry_columns
    elif route in ("gloo", "nccl"):
        from specstep.core.ranks.distributed import DistributedColumns

        columns = group.carry_columns = DistributedColumns(group, route, device)
        group.on_close.append(columns.close)


def _allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _give_back_cores(group: RankGroup) -> None:
    _groups_sharing_cores.discard(group)
    if not _groups_sharing_cores:
        torch.set_num_threads(_threads_alone)
