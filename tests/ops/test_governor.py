"""The rule that rests threads, on a made-up clock."""

import ctypes
import os
import shlex
import subprocess
from pathlib import Path

import pytest

_SOURCE = """
#include "model/governor.h"

// Runs passes of 10 ms. Until `busy_until`, threads beyond the free cores run half of the time.
extern "C" void simulate(int asked, int free_cores, int busy_until, int passes, int* taken) {
  Governor governor;
  for (int pass = 0; pass < passes; ++pass) {
    const int threads = taken[pass] = governor.threads(asked, 0.01 * pass);
    const int crowded = pass < busy_until ? std::max(threads - free_cores, 0) : 0;
    governor.note(threads, 0.01, 0.005 * crowded, 0.01 * (pass + 1));
  }
}
"""


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    library, sources = tmp_path_factory.mktemp("governor") / "g.so", Path(__file__).parents[2]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{sources}/ops/csrc", "-xc++", "-", "-o", library]
    subprocess.run([*compiler, *flags], input=_SOURCE, text=True, check=True)

    def run(asked, free_cores, busy_until, passes=1500):
        taken = (ctypes.c_int * passes)()
        ctypes.CDLL(library).simulate(asked, free_cores, busy_until, passes, taken)
        return list(taken)

    return run


def test_an_idle_machine_keeps_every_thread(simulate):
    assert set(simulate(8, 8, busy_until=1500)) == {8}


@pytest.mark.parametrize(("asked", "free_cores"), [(2, 1), (2, 0), (16, 15), (16, 12)])
def test_takes_the_free_cores_while_the_others_are_busy(simulate, asked, free_cores):
    taken = simulate(asked, free_cores, busy_until=1000)
    assert taken[300:1000].count(max(free_cores, 1)) > 0.85 * 700
    assert set(taken[1170:]) == {asked}


def test_a_passing_disturbance_costs_one_short_rest(simulate):
    assert 0 < simulate(2, 1, busy_until=7).count(1) <= 12
