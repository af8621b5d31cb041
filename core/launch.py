"""This process's place under `mpirun`, from the environment. It imports neither torch nor MPI."""

import os

# The rank and the size, as Open MPI, MPICH and its relatives, and Slurm with PMIx name them.
_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
)


def launched_rank() -> int:
    """Returns this process's rank; 0 without a launcher."""
    return _place()[0]


def launched_size() -> int:
    """Counts the processes that the launcher started; 1 without a launcher."""
    return _place()[1]


def _place() -> tuple[int, int]:
    for names in _VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return 0, 1
