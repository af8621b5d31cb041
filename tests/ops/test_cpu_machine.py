from types import SimpleNamespace

import pytest
import torch

from specstep.ops.cpu import CpuBackend, machine
from specstep.ops.native import PATH_VARIABLE, available_paths, load_library
from specstep.ops.reference import ReferenceBackend
from specstep.ops.sampling.cpu import load_cpu_kernels
from specstep.ops.sampling.interface import Entry, Filters, Table
from specstep.ops.select import select_backend


@pytest.mark.parametrize("path", available_paths())
def test_the_variable_chooses_the_backend(monkeypatch, path):
    monkeypatch.setenv(PATH_VARIABLE, path)
    backend = select_backend(torch.device("cpu"))
    assert isinstance(backend, ReferenceBackend) if path == "reference" else backend.path == path


def test_without_the_libraries_the_reference_runs_with_a_warning(monkeypatch):
    available_paths()
    monkeypatch.delenv(PATH_VARIABLE, raising=False)
    monkeypatch.setattr("specstep.ops.native._open", lambda name, path: None)
    with pytest.warns(RuntimeWarning, match="not built"):
        assert isinstance(select_backend(torch.device("cpu")), ReferenceBackend)


def test_a_library_that_does_not_load_is_named_and_left_out(tmp_path, monkeypatch):
    (broken := tmp_path / "broken.so").write_text("not a library")
    monkeypatch.setattr("importlib.util.find_spec", lambda _: SimpleNamespace(origin=str(broken)))
    with pytest.warns(RuntimeWarning) as caught:
        assert load_library("broken", "portable") is None
    assert "broken.so" in str(caught[0].message)


@pytest.mark.parametrize("path", available_paths())
def test_the_limits_are_of_a_possible_size(monkeypatch, path):
    monkeypatch.setenv(PATH_VARIABLE, path)
    monkeypatch.setattr(machine, "_READ_BYTES", 1 << 24)
    monkeypatch.setattr(machine, "_ARITHMETIC_ROUNDS", 1_000_000)
    monkeypatch.setattr(machine, "_REPEATS", 1)
    # A loop that the compiler had removed would be far above these.
    most = torch.get_num_threads() * 1e12
    assert 0 < machine.measure_read_bandwidth() < most
    assert 0 < machine.measure_flops() < most


def test_only_kernels_add_to_the_native_time():
    backend = CpuBackend()
    weight = backend.pack([torch.ones(64, 64)])
    before = machine.native_seconds()
    torch.ones(64, 64).sum()
    assert machine.native_seconds() == before
    backend.linear(torch.ones(8, 64), weight)
    assert (after := machine.native_seconds()) > before
    load_cpu_kernels().probs(torch.ones(1, 64), Table.pack([Entry(Filters(), 0)], backend.device))
    assert machine.native_seconds() > after
