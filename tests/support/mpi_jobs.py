"""Runs real jobs of several processes under a time-out, and sees that none is left behind."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
JOBS = TESTS / "ranks" / "jobs"
# The one beside this Python suits its mpi4py, whether or not the environment is activated.
_SEARCH_PATH = os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", "")))
MPIRUN = os.environ.get("SPECSTEP_TEST_MPIRUN") or shutil.which("mpirun", path=_SEARCH_PATH)

_MARK = "SPECSTEP_TEST_JOB"
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def run_job(script, *arguments, ranks=None, timeout=240, **variables):
    """Runs a script under mpirun, or alone without `ranks`; returns the completed process."""
    assert MPIRUN or not ranks, "there is no mpirun; pip install mpich"
    launcher = [MPIRUN, "-n", str(ranks)] if ranks else []
    path = os.pathsep.join(filter(None, (str(TESTS), os.environ.get("PYTHONPATH"))))
    mark = uuid.uuid4().hex
    env = os.environ | _OPEN_MPI | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path, _MARK: mark}
    command = [*launcher, sys.executable, str(JOBS / script), *map(str, arguments)]
    try:
        done = subprocess.run(
            command, env=env | variables, timeout=timeout, capture_output=True, text=True
        )
        deadline = time.monotonic() + 10
        while (left := _processes_of(mark)) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not left, f"the job left processes behind\n{done.stderr}"
        return done
    finally:
        for process in _processes_of(mark):
            with contextlib.suppress(psutil.Error):
                process.kill()


def assert_checks_pass(script, *arguments, ranks, **variables):
    """Runs a script that ends in `support.rank_checks.main`."""
    done = run_job(script, *arguments, ranks=ranks, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"checks passed on {ranks} ranks" in done.stdout, done.stdout + done.stderr
    return done


def _processes_of(mark):
    """Finds a job's living processes by a variable that only they have."""
    everything = psutil.process_iter(["environ"])
    return [p for p in everything if (p.info["environ"] or {}).get(_MARK) == mark]
