"""Maps the top-level folders into the `specstep` package and builds the CPU kernels."""

import copy
import os
import platform
import sys
import zlib
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError, CompileError

LAYERS = ("apps", "executor", "drafter", "sampler", "models", "ranks", "ops", "core")
FOLDERS = {"specstep": "api", **{f"specstep.{layer}": layer for layer in LAYERS}}

SOURCES = Path("ops/csrc")
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
PATH_FLAGS = {
    "portable": [],
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_vnni": [*AVX512, "-mavx512vnni"],
}
# Each library is built once for each path, into a file of its own, so the linker can never hand
# one path another's copy of an inline function. `ops/native.py` picks the file at run time.
LIBRARY_PATHS = {
    "probe": ["portable"],
    "gather": ["portable"],
    "model": list(PATH_FLAGS),
    "sampling": ["portable", "avx2", "avx512"],
}
# The paths `avx512_bf16` and `amx` are a few more kernels in this library, which spares two builds.
OPT_IN_LIBRARY = ("model", "avx512_vnni")
# Contraction is off so that a sum rounds the same way in every tile and tail.
COMMON_FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-Wall"]
OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]


def kernel_library(name: str, path: str) -> Extension:
    """Describes one library for one instruction set. A failed build leaves the fallback."""
    # Every library may build on the model kernels' vectors.
    headers = {file for folder in (".", "model", name) for file in (SOURCES / folder).glob("*.h")}
    # `ops/native.py` refuses a library that was built from another header than its own.
    checksum = zlib.crc32((SOURCES / "calls.h").read_bytes())
    identity = [f"-DSPECSTEP_CHECKSUM={checksum}", f'-DSPECSTEP_LIBRARY="{name}_{path}"']
    return Extension(
        f"specstep.ops._{name}_{path}",
        sources=sorted(map(str, (SOURCES / name).glob("*.cpp"))),
        depends=sorted(map(str, headers)),
        include_dirs=[str(SOURCES)],
        define_macros=[("SPECSTEP_OPT_IN", None)] if (name, path) == OPT_IN_LIBRARY else [],
        extra_compile_args=[*COMMON_FLAGS, *OPENMP, *PATH_FLAGS[path], *identity],
        extra_link_args=OPENMP,
        py_limited_api=True,
        optional=True,
    )


def kernel_libraries() -> list[Extension]:
    """Lists what to build. `SPECSTEP_BUILD=model` rebuilds one library while working on it."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    only = os.environ.get("SPECSTEP_BUILD", "")
    return [
        kernel_library(name, path)
        for name, paths in LIBRARY_PATHS.items()
        for path in paths
        if (is_x86 or path == "portable") and only in ("", name, f"{name}_{path}")
    ]


class BuildSideBySide(build_ext):
    """Builds the libraries on all cores, unless `-j` says how many."""

    def build_extensions(self) -> None:
        """Builds them all."""
        self.parallel = self.parallel or os.cpu_count()
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        """Builds a library, without the opt-in paths if the assembler lacks their instructions.

        A library that fails to build is deleted, since the old one would not fit the new code.
        """
        own = copy.copy(self)  # A library's paths compile the same sources, each to its own folder.
        own.build_temp = os.path.join(self.build_temp, ext.name)
        try:
            own._build_with_or_without_opt_in(ext)
        except (BaseError, CCompilerError):
            name = Path(self.get_ext_filename(ext.name))
            for old in (Path(self.build_lib) / name, SOURCES.parent / name.name):
                old.unlink(missing_ok=True)
            raise

    def _build_with_or_without_opt_in(self, ext: Extension) -> None:
        try:
            super().build_extension(ext)
        except CompileError:
            if not ext.define_macros:
                raise
            self.warn(f"building {ext.name} again without the AVX-512 BF16 and AMX paths")
            ext.define_macros = []
            super().build_extension(ext)


setup(
    cmdclass={"build_ext": BuildSideBySide},
    package_dir=FOLDERS,
    packages=[
        package
        for name, folder in FOLDERS.items()
        for package in (name, *(f"{name}.{child}" for child in find_packages(folder)))
    ],
    package_data={
        "specstep": ["py.typed", "*.pyi"],
        "specstep.ops": ["csrc/calls.h"],
        "": ["*.jsonl"],
    },
    include_package_data=False,
    ext_modules=kernel_libraries(),
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
