"""Runs the opt-in CPU paths on a software model of their instructions, where these are missing."""

import os
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

from specstep.ops import native

_MODEL = Path(__file__).with_name("software_model")
_SOURCES = Path(__file__).parents[2] / "ops" / "csrc"
_FEATURES = ("fma", "f16c", "bmi2", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")


def build_modelled_library(folder, optimization="-O1"):
    """Compiles the kernels as they are, but for `instructions.h`. It needs AVX-512 with VNNI."""
    library = Path(folder) / "modelled.so"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", optimization, "-ffp-contract=off", "-fopenmp", "-fvisibility=hidden"]
    flags += [f"-m{feature}" for feature in _FEATURES]
    # The model's folder comes first, so its header is the one that is found.
    flags += ["-DSPECSTEP_OPT_IN", f"-I{_MODEL}", f"-I{_SOURCES}", "-shared", "-fPIC"]
    flags += ["-DSPECSTEP_CHECKSUM=0", '-DSPECSTEP_LIBRARY="modelled"']
    sources = sorted((_SOURCES / "model").glob("*.cpp"))
    subprocess.run([*compiler, *flags, *sources, "-o", library], check=True)
    native.ffi().cdef("int amx_configured_threads(void);", override=True)
    opened = native.ffi().dlopen(str(library))
    # A test can replace the functions of a plain object.
    functions = {name: getattr(opened, name, None) for name in dir(opened)}
    return SimpleNamespace(opened=opened, **functions)


def use_modelled_library(monkeypatch, library):
    """Makes both opt-in paths available, with `library` for their model kernels."""
    paths, open_built = (*native.default_paths(), *native.OPT_IN_PATHS), native._open

    def open_library(name, path):
        return library if (name, path) == ("model", "avx512_vnni") else open_built(name, path)

    monkeypatch.setattr(native, "available_paths", lambda: paths)
    monkeypatch.setattr(native, "_open", open_library)
