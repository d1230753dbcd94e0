"""Builds the CPU library once for each instruction set. Everything else is declared in pyproject.toml."""

import platform
from pathlib import Path

from setuptools import Extension, setup

# Contraction stays off, so that the CPU rounds as the GPU does (kernels/common/exact.h).
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
FLAGS += ["-fno-strict-aliasing", "-fvisibility=hidden", "-pthread", "-D_GNU_SOURCE", "-UNDEBUG"]
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
    INSTRUCTION_SETS["avx512"] = [*INSTRUCTION_SETS["avx2"], "-mgfni"]
    INSTRUCTION_SETS["avx512"] += [f"-mavx512{part}" for part in ("bw", "dq", "vl", "vnni", "vbmi")]

setup(
    ext_modules=[
        Extension(
            f"strata.kernels._{name}",
            [f"kernels/cpu/{name}.c"],
            include_dirs=["kernels/common"],
            depends=sorted(map(str, Path("kernels").glob("*/*.[ch]"))),
            libraries=["m", "pthread"],
            extra_compile_args=FLAGS + flags,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ]
)
