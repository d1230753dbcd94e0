"""Builds the C libraries. Everything else is declared in pyproject.toml.

On Linux, the system's compiler builds them for this machine. Windows has none, so there zig does, which pip fetches as
a build requirement. With STRATA_WHEEL set to one of ZIG_TARGETS, zig builds that wheel on any system (see .ci/wheels).
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# By the platform tag of the wheel.
ZIG_TARGETS = {"manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28", "win_amd64": "x86_64-windows-gnu"}
WHEEL = os.environ.get("STRATA_WHEEL") or ("win_amd64" if sys.platform == "win32" else None)
SYSTEM = "windows" if WHEEL == "win_amd64" else "linux"

FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # This makes the CPU round as the GPU does (see kernels/common/exact.h).
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-UNDEBUG",
    "-Ikernels/common",
]
SYSTEM_FLAGS = {"linux": ["-fPIC", "-pthread", "-D_GNU_SOURCE"], "windows": []}
SYSTEM_LIBRARIES = {"linux": ["m", "pthread"], "windows": ["ws2_32"]}
SUFFIXES = {"linux": ".so", "windows": ".pyd"}  # under which every version of Python finds a library
AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"]
AVX512 = [*AVX2, "-mgfni", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mavx512vbmi"]


def library(name: str, source: str, flags: list[str]) -> Extension:
    """Describes a plain shared library, which kernels/system/libraries.py loads by this name."""
    return Extension(
        f"strata.kernels._{name}",
        [source],
        depends=sorted(path.as_posix() for path in Path("kernels").rglob("*.[ch]")),
        libraries=SYSTEM_LIBRARIES[SYSTEM],
        extra_compile_args=FLAGS + SYSTEM_FLAGS[SYSTEM] + flags,
    )


class BuildWithZig(build_ext):
    """Builds the libraries for WHEEL. They use nothing of Python, and so have no version of it in their names."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + SUFFIXES[SYSTEM]

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        linked = Path(self.build_temp, target.name)  # The linker leaves other files beside it.
        compiled = linked.with_suffix(".o")
        for folder in (linked.parent, target.parent):
            folder.mkdir(parents=True, exist_ok=True)
        # zig takes minutes to build a C runtime for the instruction set that it links for, so linking is told of none.
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", ZIG_TARGETS[WHEEL], "-s"]
        subprocess.run([*zig, *extension.extra_compile_args, "-c", *extension.sources, "-o", compiled], check=True)
        system_libraries = [f"-l{name}" for name in extension.libraries]
        subprocess.run([*zig, "-shared", "-O3", compiled, *system_libraries, "-o", linked], check=True)
        self.copy_file(str(linked), str(target))


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", WHEEL


# The CPU library is built once for each instruction set, and the best one that the CPU has is chosen at run time.
libraries = [
    library("mapping_guard", f"kernels/system/{SYSTEM}/mapping_guard.c", []),
    library("portable", "kernels/cpu/portable.c", []),
]
if WHEEL or platform.machine() == "x86_64":
    libraries.append(library("avx2", "kernels/cpu/avx2.c", AVX2))
    libraries.append(library("avx_vnni", "kernels/cpu/avx_vnni.c", [*AVX2, "-mavxvnni"]))
    libraries.append(library("avx512", "kernels/cpu/avx512.c", AVX512))
if SYSTEM == "windows":
    libraries.append(library("cpu_timer", "kernels/system/windows/cpu_timer.c", []))

setup(
    ext_modules=libraries,
    options={"build_ext": {"parallel": os.cpu_count()}},
    cmdclass={"build_ext": BuildWithZig, "bdist_wheel": WheelForEveryPython} if WHEEL else {},
)
