"""Runs the Triton kernels' tests under Triton's interpreter, and compiles them for real cards."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

FOLDER = Path(__file__).parent
# What a program may have on an H100, and on the smallest cards that run sm_80 code.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def run_python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_kernels_and_a_model_pair_pass_under_the_interpreter():
    names = ("linear_kernels", "expert_kernels", "attention_kernels", "tuning", "model_pair")
    files = [FOLDER / f"test_{name}.py" for name in (*names, "step_graphs")]

    output = run_python("-m", "pytest", "-q", "-m", "not gpu", *files, interpret=True)

    assert "passed" in output and "skipped" not in output


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_kernel_compiles(architecture):
    script = FOLDER.parent / "support" / "compile_model_kernels.py"

    lines = [
        line.split() for line in run_python(script, architecture, interpret=False).splitlines()
    ]

    sources = (FOLDER.parents[1] / "ops" / "gpu").glob("*.py")
    defined = re.findall(r"def (_\w+_kernel)\(", "".join(map(Path.read_text, sources)))
    assert {name for name, _ in lines} == set(defined)
    assert max(int(shared) for _, shared in lines) <= SHARED_BYTES[architecture]


def test_the_sampling_kernels_pass_under_the_interpreter():
    file = FOLDER / "test_sampling_kernels.py"

    output = run_python("-m", "pytest", "-q", "-m", "not gpu", file, interpret=True)

    assert "passed" in output and "skipped" not in output


@pytest.mark.parametrize("architecture", SHARED_BYTES)
def test_every_sampling_kernel_compiles_just_once(architecture):
    script = FOLDER.parent / "support" / "compile_sampling_kernels.py"
    sources = (FOLDER.parents[1] / "ops" / "sampling" / "gpu").glob("*.py")
    defined = re.findall(r"@\w*[kK]ernel\ndef (\w+)", "".join(map(Path.read_text, sources)))

    lines = run_python(script, architecture, interpret=False).splitlines()

    assert defined and sorted(line.split()[0] for line in lines) == sorted(defined)
