"""Builds the C libraries. Everything else is declared in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # This makes the CPU round as the GPU does (see kernels/common/exact.h).
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-pthread",
    "-D_GNU_SOURCE",
    "-UNDEBUG",
]
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
AVX512 = [*AVX2, "-mgfni", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mavx512vbmi"]


def library(name: str, source: str, flags: list[str]) -> Extension:
    """Describes a plain shared library, which kernels/system/libraries.py loads by this name."""
    return Extension(
        f"strata.kernels._{name}",
        [source],
        include_dirs=["kernels/common"],
        depends=sorted(str(path) for path in Path("kernels").rglob("*.[ch]")),
        libraries=["m", "pthread"],
        extra_compile_args=FLAGS + flags,
    )


# The CPU library is built once for each instruction set, and the best one that the CPU has is chosen at run time.
libraries = [
    library("mapping_guard", "kernels/system/linux/mapping_guard.c", []),
    library("portable", "kernels/cpu/portable.c", []),
]
if platform.machine() == "x86_64":
    libraries.append(library("avx2", "kernels/cpu/avx2.c", AVX2))
    libraries.append(library("avx512", "kernels/cpu/avx512.c", AVX512))

setup(ext_modules=libraries)
