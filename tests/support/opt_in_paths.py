"""Runs the opt-in CPU paths on a software model of their instructions, where these are missing."""

import os
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

from specstep.ops import native

_MODEL = Path(__file__).with_name("software_model")
_SOURCES = Path(__file__).parents[2] / "ops" / "csrc"
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
_AVX512 = ["-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
_MODELLED_AVX512 = ["-include", _MODEL / "avx512.h", "-Wno-psabi"]


def build_modelled_library(folder, options=("-Og",)):
    """Compiles the kernels as they are, but for `instructions.h`. It needs AVX2."""
    library = Path(folder) / "modelled.so"
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", *options, "-ffp-contract=off", "-fopenmp", "-fvisibility=hidden", *_AVX2]
    flags += _AVX512 if "avx512_vnni" in native.default_paths() else _MODELLED_AVX512
    # The model's folder comes first, so its header is the one that is found.
    flags += ["-DSPECSTEP_OPT_IN", f"-I{_MODEL}", f"-I{_SOURCES}", "-shared", "-fPIC"]
    flags += ["-DSPECSTEP_CHECKSUM=0", '-DSPECSTEP_LIBRARY="modelled"']
    sources = sorted((_SOURCES / "model").glob("*.cpp"))
    subprocess.run([*compiler, *flags, *sources, "-o", library], check=True)
    extras = "int amx_configured_threads(void); void amx_configure_otherwise(int threads);"
    native.ffi().cdef(extras, override=True)
    opened = native.ffi().dlopen(str(library))
    # A test can replace the functions of a plain object.
    functions = {name: getattr(opened, name, None) for name in dir(opened)}
    return SimpleNamespace(opened=opened, **functions)


def use_modelled_library(monkeypatch, library):
    """Makes `avx512_vnni` and both opt-in paths available, with `library` for their kernels."""
    defaults, open_built = native.default_paths(), native._open
    paths = tuple(dict.fromkeys((*defaults, "avx512_vnni", *native.OPT_IN_PATHS)))

    def open_library(name, path):
        if (name, path) == ("model", "avx512_vnni"):
            return library
        return open_built(name, path) if path in defaults else None

    monkeypatch.setattr(native, "available_paths", lambda: paths)
    monkeypatch.setattr(native, "_open", open_library)
