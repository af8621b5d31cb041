"""Binds the C++ libraries to `csrc/calls.h`, and chooses the instruction set they run on."""

import functools
import importlib.util
import os
import warnings
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import torch  # Loaded first, so that the kernels share its OpenMP runtime.

from specstep.core.errors import SpecstepError

Library: TypeAlias = Any  # The header's functions, as attributes. A call releases the GIL.
CData: TypeAlias = Any  # A C pointer or struct, or a struct's fields by name.

HEADER = Path(__file__).with_name("csrc") / "calls.h"
FLOAT_TYPES = {torch.float32: "kFloat32", torch.bfloat16: "kBfloat16", torch.float16: "kFloat16"}
PATH_VARIABLE = "SPECSTEP_CPU_PATH"
REFERENCE = "reference"
_OMP_PAUSE_SOFT = 1
_NATIVE_PATHS = ("portable", "avx2", "avx512", "avx512_vnni")
# These round the activations of bfloat16 weights. They live in the library of `avx512_vnni`.
OPT_IN_PATHS = ("avx512_bf16", "amx")
_parsed_headers: list[Any] = []


@functools.cache
def ffi() -> Any:
    """Returns the `cffi.FFI` of the header, which is parsed when a CPU kernel is first needed."""
    import cffi

    parsed = cffi.FFI()
    parsed.cdef(HEADER.read_text() + "int omp_pause_resource_all(int kind);")
    _parsed_headers.append(parsed)
    return _parsed_headers[0]  # Threads may get here together, and two parses' types do not mix.


@functools.cache
def constant(enum: str, name: str) -> int:
    """Returns a value of one of the header's enums."""
    return ffi().typeof(enum).relements[name]


def pointer(tensor: torch.Tensor) -> CData:
    """Points to a tensor's first element, without keeping it alive."""
    return ffi().NULL + tensor.data_ptr()  # Unlike `cast`, this runs no Python inside cffi.


@functools.cache
def _open(name: str, path: str) -> Library | None:
    spec = importlib.util.find_spec(f"specstep.ops._{name}_{path}")
    if spec is None:
        return None
    try:
        library = ffi().dlopen(spec.origin)
    except OSError as error:  # It was built where there was another OpenMP or C++ runtime.
        problem = str(error)
    else:
        checksum = getattr(library, "header_checksum", None)
        if checksum and checksum() == zlib.crc32(HEADER.read_bytes()):
            return library
        problem = f"{spec.origin} was built from another {HEADER.name}; reinstall specstep"
    warnings.warn(f"specstep cannot load a kernel: {problem}", RuntimeWarning, stacklevel=2)
    return None


def _can_run(path: str) -> bool:
    probe = _open("probe", "portable")
    if not (probe and probe.can_run(path.encode())):
        return False
    # An assembler that lacks their instructions builds the library without the opt-in paths.
    return path not in OPT_IN_PATHS or hasattr(_open("model", "avx512_vnni"), "allow_amx")


@functools.cache
def available_paths() -> tuple[str, ...]:
    """Lists the paths that this build and processor can run: slowest first, opt-in ones last."""
    return (REFERENCE, *filter(_can_run, (*_NATIVE_PATHS, *OPT_IN_PATHS)))


def default_paths() -> tuple[str, ...]:
    """Lists the available paths that need no opting in, slowest first."""
    return tuple(path for path in available_paths() if path not in OPT_IN_PATHS)


def current_path() -> str:
    """Returns the path that `SPECSTEP_CPU_PATH` forces, or else the fastest default one."""
    paths = available_paths()
    path = os.environ.get(PATH_VARIABLE) or default_paths()[-1]
    if path not in paths:
        raise SpecstepError(
            f"{PATH_VARIABLE}={path!r} cannot run here; choose from {', '.join(paths)}"
        )
    return path


def prefers_one_stream() -> bool:
    """Returns whether a core of this processor reads one stream from memory faster than eight.

    AMD's do from Zen 4 on, which brought AVX-512.
    """
    probe = _open("probe", "portable")
    return bool(probe and probe.is_amd() and probe.can_run(b"avx512"))


def release_threads() -> None:
    """Ends the calling thread's OpenMP pool, which starts again if it is needed.

    With two pools, libgomp counts more threads than cores, and neither spins between kernels.
    """
    if pause := getattr(_open("model", "portable"), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)


def load_library(name: str, path: str | None = None) -> Library | None:
    """Opens the fastest build of a kernel library that a path allows.

    Args:
        name: `"model"`, `"sampling"` or `"gather"`.
        path: One of `available_paths()`; `current_path()` by default.

    Returns:
        The library, or `None` where the PyTorch reference must run instead. That comes with a
        warning unless the reference was asked for.
    """
    if REFERENCE in (path, path or os.environ.get(PATH_VARIABLE)):
        return None
    paths = available_paths()
    for candidate in reversed(paths[1 : paths.index(path or current_path()) + 1]):
        if library := _open(name, candidate):
            return library
    warnings.warn(
        f"specstep's C++ {name} kernels are not built, so the much slower PyTorch reference runs. "
        "Install a C++17 compiler and reinstall specstep.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None
