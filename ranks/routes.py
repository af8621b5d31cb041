"""Chooses how activations travel between ranks."""

import os

import torch

from specstep.core.errors import RankError
from specstep.core.validation import check_choice
from specstep.ops.backend import Backend, Layers
from specstep.ops.cpu import CpuBackend
from specstep.ranks.communicator import Communicator
from specstep.ranks.group import RankGroup
from specstep.ranks.shared_memory import SharedColumns

ROUTE_VARIABLE = "SPECSTEP_RANK_ROUTE"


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
        from specstep.ranks.distributed import DistributedColumns

        columns = group.carry_columns = DistributedColumns(group, route, device)
        group.can_capture = route == "nccl"
        group.on_close.append(columns.close)


def shares_memory(communicator: Communicator) -> bool:
    """Says whether the ranks gather through memory that they share."""
    return isinstance(getattr(communicator, "carry_columns", None), SharedColumns)


def record_layers(
    backend: Backend, communicator: Communicator, layers: Layers, inputs: int
) -> Layers:
    """Returns `layers`, or a replay of them where the kernels and the route can be recorded."""
    if not isinstance(backend, CpuBackend):
        return layers
    if communicator.size == 1:
        return backend.record(layers, inputs)
    route = getattr(communicator, "carry_columns", None)
    return route.record(backend, layers, inputs) if isinstance(route, SharedColumns) else layers
