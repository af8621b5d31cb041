import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_a_failed_rebuild_leaves_no_old_library(tmp_path):
    pytest.importorskip("setuptools")
    shutil.copy(ROOT / "setup.py", tmp_path)
    source = tmp_path / "ops/csrc/probe/probe.cpp"
    source.parent.mkdir(parents=True)
    shutil.copy(ROOT / "ops/csrc/calls.h", source.parents[1])

    def build(code):
        source.write_text(code)
        command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--force"]
        variables = os.environ | {"SPECSTEP_BUILD": "probe"}
        subprocess.run(command, cwd=tmp_path, env=variables, check=True, capture_output=True)
        return list(tmp_path.rglob("*.so"))

    assert build("int fine;")
    assert not build("#error broken")
