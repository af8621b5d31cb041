import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from specstep.apps.bench.engines import hugging_face, loop, own
from specstep.apps.bench.suites import decode


class InProcess:
    """A `Worker` without the seconds that a new process takes to import torch."""

    def __init__(self, name, load, threads):
        self.engine = load()
        self.run = self.engine.run

    def call(self, function, *arguments):
        return function(self.engine, *arguments)

    def close(self):
        self.engine = self.run = None


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(loop, "Worker", InProcess)
    monkeypatch.setattr(own, "Worker", InProcess)
    monkeypatch.setattr(hugging_face, "Worker", InProcess)
    monkeypatch.setattr(decode, "measure_read_bandwidth", lambda: 2e10)
    monkeypatch.setattr(decode, "measure_flops", lambda: 1e11)


@pytest.fixture
def llama(tmp_path):
    """A fake llama-server, its files, and what it has been asked."""
    script = Path(__file__).with_name("fake_llama_server.py")
    server = tmp_path / "llama-server"
    server.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", str(script)])} "$@"\n')
    server.chmod(0o755)
    files = {"fast": "100", "slow": "200", "broken": "?"}
    for name, milliseconds in files.items():
        (tmp_path / name).write_text(milliseconds)
    return SimpleNamespace(
        server=str(server),
        requests=lambda: [*map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())],
        **{name: str(tmp_path / name) for name in files},
    )
