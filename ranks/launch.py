"""This process's place under a launcher, from the environment. It imports neither torch nor MPI."""

import contextlib
import os
import stat
import sys
import time
from collections.abc import Iterable

from specstep.core.errors import RankError

# The rank and the size, as Open MPI, MPICH and its relatives, and Slurm with PMIx name them.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
)
# `torchrun` may itself run under one of those, and scripts set its other variables by hand too.
_TORCHRUN_MARK, _TORCHRUN_VARIABLES = "TORCHELASTIC_RUN_ID", (("RANK", "WORLD_SIZE"),)
# The same for launchers whose copies may have no way to find each other.
_COPY_VARIABLES = {
    "a launcher that sets LOCAL_RANK": ("LOCAL_RANK", "WORLD_SIZE"),
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}
# How much later than another rank 0 may come to the same error.
_LAG_SECONDS = 3


def launcher() -> str | None:
    """Returns `"torchrun"`, `"mpirun"` for any launcher with MPI, or `None`."""
    if _TORCHRUN_MARK in os.environ:
        return "torchrun"
    return "mpirun" if _place(_VARIABLES) else None


def ignore_torchrun() -> None:
    """Has this process, and any that it starts, act as if `torchrun` had not started it."""
    os.environ.pop(_TORCHRUN_MARK, None)


def launched_rank() -> int:
    """Returns this process's rank; 0 without a launcher."""
    return _launched_place()[0]


def launched_size() -> int:
    """Counts the processes that the launcher started; 1 without a launcher."""
    return _launched_place()[1]


def refuse_copies(tensor_parallel_size: int | None) -> None:
    """Raises `RankError` in one of several copies that would each do the whole job.

    A size of 1 says that each is meant to work alone.
    """
    if tensor_parallel_size == 1 or launcher():
        return
    for starter, names in _COPY_VARIABLES.items():
        _, size = _place([names]) or (0, 1)
        if size > 1:
            raise RankError(
                f"{starter} has started {size} copies, and each would do the whole job. To split "
                "one model, use torchrun, mpirun or srun --mpi=pmix, pass a torch.distributed "
                f"group as the communicator, or run one process with tensor_parallel_size={size}. "
                "To let each copy work alone, set tensor_parallel_size=1"
            )


def leaves_error_to_rank_0() -> bool:
    """Says whether this rank should fail in silence, because rank 0 reports the cause.

    Once MPI has started, rank 0 is told of every failure. Otherwise it most likely meets the
    same error, or is told of it, and ends the job, so this call gives it the time to.
    """
    if launched_rank() == 0:
        return False
    if _has_started_mpi():
        return True
    time.sleep(_LAG_SECONDS)
    return False


def end_unstarted_job(status: int) -> None:
    """Has `mpirun` end the other ranks, if this one is about to fail before it has started MPI.

    MPICH's `mpirun` overlooks such an exit, and the others would wait for this rank in `MPI_Init`.
    """
    if launcher() != "mpirun" or launched_size() == 1 or _has_started_mpi():
        return
    with contextlib.suppress(KeyError, OSError, ValueError):  # Other launchers notice themselves.
        descriptor = int(os.environ["PMI_FD"])
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            let_output_out()
            os.write(descriptor, f"cmd=abort exitcode={status}\n".encode())


def let_output_out() -> None:
    """Gives `mpirun` time to read what was printed, since an abort drops the rest."""
    for stream in (sys.stderr, sys.stdout):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    time.sleep(0.2)


def _has_started_mpi() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return bool(mpi and mpi.Is_initialized())


def _launched_place() -> tuple[int, int]:
    return _place(_TORCHRUN_VARIABLES if _TORCHRUN_MARK in os.environ else _VARIABLES) or (0, 1)


def _place(variables: Iterable[tuple[str, str]]) -> tuple[int, int] | None:
    for names in variables:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return None
