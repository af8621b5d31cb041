import os
import shlex
import subprocess
import sys

import pytest
import torch

from specstep.ops import native
from specstep.ops.sampling.interface import Column, Entry, Filters, Flag, Rule, Status, Table


def compile_source(folder, code):
    (folder / "source.cpp").write_text(code)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{native.HEADER.parent}"]
    flags += ["-DSPECSTEP_CHECKSUM=1", '-DSPECSTEP_LIBRARY="stale"']
    command = [*compiler, *flags, "source.cpp", "-o", "stale.so"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_definition_that_differs_from_the_header_does_not_compile(tmp_path):
    code = '#include "export.h"\nSPECSTEP_EXPORT bool can_run(int path) { return true; }'
    result = compile_source(tmp_path, code)
    assert result.returncode and "conflicting" in result.stderr


@pytest.mark.parametrize("code", ['#include "export.h"', "int without_a_checksum;"])
def test_a_library_from_another_header_is_named_and_left_out(code, tmp_path, monkeypatch):
    native.available_paths()
    assert compile_source(tmp_path, code).returncode == 0
    (tmp_path / "stale.so").rename(tmp_path / "_stale_portable.abi3.so")
    monkeypatch.setattr("specstep.ops.__path__", [str(tmp_path)])
    with pytest.warns(RuntimeWarning, match="_stale_portable.* built from another calls.h"):
        assert native._open.__wrapped__("stale", "portable") is None


def test_a_table_has_the_headers_layout():
    ffi = native.ffi()
    wide = {"seed": 2**63 + 11, "context": 2**62 + 12, "draft_address": 2**40 + 13}
    entry = Entry(Filters(0.5, -1.5, 0.25, 7), *range(1, len(Entry._fields)))._replace(**wide)
    table = Table.pack([entry], torch.device("cpu"))
    assert table.words.nbytes == ffi.sizeof("Entry") == 4 * len(Column)

    found = ffi.cast("Entry *", native.pointer(table.words))
    assert Filters(*(getattr(found.filters, name) for name in Filters._fields)) == entry.filters
    for name in Entry._fields[1:]:
        if name in wide:
            assert (
                getattr(found, f"{name}_high") << 32 | getattr(found, f"{name}_low") == wide[name]
            )
        else:
            assert getattr(found, name) == getattr(entry, name)
    for column in Column:
        name = column.name.lower()
        path = ("filters", name) if name in Filters._fields else (name,)
        assert ffi.offsetof("Entry", *path) == 4 * column


@pytest.mark.parametrize("enum", [Rule, Flag, Status])
def test_the_samplers_numbers_are_the_headers(enum):
    names = {f"k{member.name.title().replace('_', '')}": member.value for member in enum}
    declared = native.ffi().typeof(enum.__name__).relements
    assert {name.removesuffix("wise"): value for name, value in declared.items()} == names


def test_importing_the_backends_parses_no_header():
    modules = "specstep.ops.select, specstep.ops.sampling, specstep.ranks.routes"
    code = f"import sys, torch; sys.modules['cffi'] = None; import {modules}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_threads_that_parse_the_header_at_once_get_the_same_types():
    assert native.ffi.__wrapped__() is native.ffi.__wrapped__() is native.ffi()
