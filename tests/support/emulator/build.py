"""Builds the .cu files for the emulator with the host's C++ compiler, and keeps the results in build/emulator."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import pytest

from strata.kernels.abi import SOURCES
from strata.kernels.devices.compiling import sources_digest
from support.processes import IS_WINDOWS

HERE = Path(__file__).parent
BUILT = HERE.parents[2] / "build/emulator"
OWN_SOURCES = ("intrinsics.cuh", "amd.h", "nvidia.h", "fibers.h", "fibers.cpp")
FLAGS = ["-std=c++20", "-O1", "-march=native", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
INCLUDES = [f"-I{HERE}", f"-I{SOURCES / 'common'}", f"-I{SOURCES / 'cuda'}"]
KERNEL_FLAGS = [
    "-fvisibility=hidden",
    "-fsanitize=alignment,bounds",
    "-fsanitize-undefined-trap-on-error",
    # C's own math.h, and the libraries that fibers.cpp has loaded, halve the time to build a small kernel.
    "-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS",
    "-nostdlib",
]


@functools.cache
def digest():
    """Covers all that a build depends on, but for its own source and flags."""
    own = b"".join((HERE / name).read_bytes() for name in OWN_SOURCES)
    return sources_digest().encode() + own


def skip_on_windows():
    if IS_WINDOWS:
        pytest.skip("the emulator needs Linux and its compiler")


def build(source, flags=()):
    """Returns the path of a shared library made from this C++ text."""
    skip_on_windows()
    key = hashlib.sha256(digest() + repr([source, *FLAGS, *flags]).encode()).hexdigest()
    path = BUILT / f"{key}.so"
    if not path.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:
            command = ["c++", *FLAGS, *INCLUDES, *flags, "-xc++", "-", "-o", f"{folder}/built.so"]
            subprocess.run(command, input=source, text=True, check=True)
            Path(folder, "built.so").replace(path)
    return path


@functools.cache
def runtime():
    """Returns fibers.cpp, whose `launch` runs a kernel."""
    library = ctypes.CDLL(build('#include "fibers.cpp"'), ctypes.RTLD_GLOBAL)
    grid_threads_and_shared = [ctypes.c_uint32] * 5
    library.launch.argtypes = [
        ctypes.c_void_p,
        ctypes.c_char_p,
        ctypes.c_void_p,
        *grid_threads_and_shared,
        ctypes.c_bool,
    ]
    return library


@functools.cache
def library_of(source, target):
    """Returns a kernel's library, built as for a card with this instruction set."""
    runtime()
    generation = [f"-D__{target[:5].upper()}__"] if target.startswith("gfx") else []  # __GFX11__ for gfx1100
    return ctypes.CDLL(build(source, [*KERNEL_FLAGS, *generation]))


@functools.cache
def entry(kernel, target):
    """Returns a kernel's entry point."""
    return library_of(kernel.source(), target).entry
