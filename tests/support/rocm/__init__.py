"""ROCm for the tests: the real compiler and headers that .ci/rocm installs, and a stand-in for a machine with cards."""

import contextlib
import ctypes
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from support.emulator import build

HERE = Path(__file__).parent
INSTALLED = HERE.parents[2] / "build/rocm"
HEADER_FLAGS = ["-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__", f"-I{INSTALLED / 'include'}"]


def skip_without_rocm():
    if not (INSTALLED / "include/hip").is_dir():
        pytest.skip("it needs ROCm's compiler and headers, which .ci/rocm installs")


def compile_for_real(kernels, target):
    """Returns each kernel's machine code. That takes another process, since conda's ROCm needs its own C++ library."""
    skip_without_rocm()
    environment = {**os.environ, "ROCM_PATH": str(INSTALLED), "LD_PRELOAD": str(INSTALLED / "lib/libstdc++.so.6")}
    request = pickle.dumps((list(kernels), target, build.BUILT))
    command = [sys.executable, HERE / "compiler.py"]
    compiled = subprocess.run(command, input=request, stdout=subprocess.PIPE, env=environment, check=True)
    return pickle.loads(compiled.stdout)


# These mirror the structs of stand_in.cpp.


class StandInCard(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 64),
        ("target", ctypes.c_char * 32),
        ("wave_size", ctypes.c_int),
        ("is_integrated", ctypes.c_int),
        ("gib", ctypes.c_int),
        ("luid", ctypes.c_uint8 * 8),
    )


class Built(ctypes.Structure):
    _fields_ = (("entry", ctypes.c_void_p), ("arguments_bytes", ctypes.c_size_t))


Builder = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.POINTER(Built))


class StandIn(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_int),
        ("cards", ctypes.c_int),
        ("card", StandInCard * 4),
        ("lockable_bytes", ctypes.c_size_t),
        ("spoils_graphs", ctypes.c_int),
        ("build", Builder),
        ("launch", ctypes.c_void_p),
        ("live_handles", ctypes.c_int),
        ("graph_launches", ctypes.c_int),
        ("locked_bytes", ctypes.c_size_t),
    )

    def plug_in(self, *cards):
        self.cards = len(cards)
        self.card[: len(cards)] = cards


def radeon(target, name="a Radeon", *, wave_size=32, is_integrated=False, gib=8, luid=()):
    return StandInCard(name.encode(), target.encode(), wave_size, is_integrated, gib, luid)


@Builder
def _build_kernel(source, target, built):
    library = build.library_of(source.decode(), target.decode())
    entry = ctypes.cast(library.entry, ctypes.c_void_p)
    built[0] = Built(entry, ctypes.c_uint32.in_dll(library, "arguments_bytes").value)


@functools.cache
def stand_in_folder():
    """Returns a folder that looks like an installation of ROCm."""
    library = build.build((HERE / "stand_in.cpp").read_text(), HEADER_FLAGS)
    folder = library.with_suffix("")
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    for name in ("libamdhip64.so.7", "libhiprtc.so.7"):
        with contextlib.suppress(FileExistsError):
            (folder / "lib" / name).symlink_to(library)
    return folder


def install_stand_in(monkeypatch):
    """Makes the engine find the stand-in. Returns its settings and counters, which begin with no card."""
    skip_without_rocm()
    monkeypatch.setenv("ROCM_PATH", str(stand_in_folder()))
    stand_in = StandIn.in_dll(ctypes.CDLL(stand_in_folder() / "lib/libamdhip64.so.7"), "stand_in")
    stand_in.version = 7_01_25424
    stand_in.cards = 0
    stand_in.lockable_bytes = 1 << 40
    stand_in.spoils_graphs = False
    stand_in.build = _build_kernel
    stand_in.launch = ctypes.cast(build.runtime().launch, ctypes.c_void_p)
    stand_in.graph_launches = 0
    return stand_in
