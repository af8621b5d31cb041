"""Joins the ranks that `mpirun` started."""

import atexit
import faulthandler
import os
import sys
from typing import Any

from specstep.core.errors import RankError
from specstep.ranks.communicator import join_mpi
from specstep.ranks.group import RankGroup
from specstep.ranks.launch import end_unstarted_job, launched_size, launcher
from specstep.ranks.link import START_TIMEOUTS, default_timeout

_OPEN_MPI_LIBRARY = "libmpi.so.40"


def join_world() -> RankGroup:
    """Makes a group of all the launcher's ranks, which ends when dropped. All make this call."""
    timeout = default_timeout()
    comm = _wait_for_every_rank_to_start_mpi(START_TIMEOUTS * timeout).COMM_WORLD
    if comm.Get_size() != launched_size():
        raise RankError(
            f"mpirun started {launched_size()} ranks, but MPI sees {comm.Get_size()}: mpi4py has "
            "loaded another MPI than mpirun's; set MPI4PY_LIBMPI to the right library"
        )
    return join_mpi(comm)


def _wait_for_every_rank_to_start_mpi(seconds: float) -> Any:
    if "OMPI_COMM_WORLD_SIZE" in os.environ and sys.platform == "linux":
        # mpi4py would prefer the library of PyPI's mpich, if the environment has that too.
        os.environ.setdefault("MPI4PY_LIBMPI", _OPEN_MPI_LIBRARY)
    # `MPI_Init` holds the interpreter's lock, so no Python thread could time it.
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RankError(
            f'under mpirun, specstep needs MPI: pip install "specstep[mpi]" mpich ({error})'
        ) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    return MPI


def _end_job_after_uncaught_error(pid: int = os.getpid()) -> None:
    """Keeps the others from waiting for a rank whose script failed before it made an `LLM`."""
    error = getattr(sys, "last_value", None)
    if error is None or launcher() != "mpirun" or launched_size() == 1 or os.getpid() != pid:
        return
    end_unstarted_job(1)
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        from specstep.ranks.mpi_link import abort_after_error

        abort_after_error(error)


atexit.register(_end_job_after_uncaught_error)
