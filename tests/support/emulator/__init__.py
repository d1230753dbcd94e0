"""Stands in for the driver module's Device: the same .cu files, built by the host compiler and run on the CPU.

It finds indexing and protocol bugs, not races or timing. VRAM starts as NaNs, and ends at a page that faults.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs

from strata.kernels.abi import SOURCES
from strata.kernels.devices.nvrtc import sources_digest
from strata.kernels.launch.base import Card
from strata.kernels.sizes import round_up
from strata.runtime.host_weights import address_of

HERE = Path(__file__).parent
BUILT = HERE.parents[2] / "build/emulator"
FLAGS = ["-std=c++17", "-O1", "-march=native", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
FLAGS += [f"-I{HERE}", f"-I{SOURCES / 'common'}", f"-I{SOURCES / 'cuda'}"]
KERNEL_FLAGS = ["-fvisibility=hidden", "-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"]
# C's own math.h, and the libraries that fibers.cpp has loaded: that halves the time to build a small kernel.
KERNEL_FLAGS += ["-D_GLIBCXX_INCLUDE_NEXT_C_HEADERS", "-nostdlib"]


@functools.cache
def digest():
    own = b"".join((HERE / name).read_bytes() for name in ("intrinsics.cuh", "fibers.h", "fibers.cpp", "__init__.py"))
    return sources_digest().encode() + own


def build(source, flags=()):
    path = BUILT / f"{hashlib.sha256(digest() + source.encode()).hexdigest()}.so"
    if not path.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:
            command = ["c++", *FLAGS, *flags, "-xc++", "-", "-o", f"{folder}/built.so"]
            subprocess.run(command, input=source, text=True, check=True)
            Path(folder, "built.so").replace(path)
    return path


@functools.cache
def runtime():
    library = ctypes.CDLL(build('#include "fibers.cpp"'), ctypes.RTLD_GLOBAL)
    library.launch.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p, *[ctypes.c_uint32] * 5, ctypes.c_bool]
    return library


@functools.cache
def entry(kernel):
    return ctypes.CDLL(build(kernel.source(), KERNEL_FLAGS)).entry


class Device:
    card = Card("the emulator", 75, 2, 1024, 64 << 10, 8 << 30)

    def __init__(self):
        self.memory, self.queued, self.locked = [], [], []

    def close(self):
        while self.memory:
            self.memory.pop().close()

    def memory_bytes(self):
        return self.card.free_bytes, 8 << 30

    def abandon(self):
        self.abandoned, self.memory = self.memory, []

    def allocate(self, size_bytes):
        size_bytes = round_up(size_bytes, 256)
        pages = round_up(size_bytes, mmap.PAGESIZE)
        self.memory.append(mmap.mmap(-1, pages + mmap.PAGESIZE, mmap.MAP_PRIVATE))
        end = address_of(self.memory[-1]) + pages
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        ctypes.memset(end - size_bytes, 0xFF, size_bytes)
        return end - size_bytes

    def allocate_shared(self, size_bytes):
        return (self.allocate(size_bytes),) * 2

    def lock(self, host, size_bytes, read_only):
        assert all(host + size_bytes <= first or end <= host for first, end in self.locked), "a page is locked twice"
        self.locked.append((host, host + size_bytes))
        return host

    def copy_ahead(self, copies):
        for _, source, size_bytes in copies:
            assert not any(first <= source < end < source + size_bytes for first, end in self.locked), "partly locked"
        self.queued.append(list(copies))
        return self.queued[-1]

    def copy_batch(self, copies):
        assert all(any(first <= source < end for first, end in self.locked) for source in copies[:, 1]), "not locked"
        return self.copy_ahead(copies.tolist())

    def finish_copies(self):
        while self.queued:
            self.has_copied(self.queued[-1])

    def has_copied(self, mark):
        """Says no until it has been asked once for each batch up to that one, so that a swap is not done at once."""
        if not any(copies is mark for copies in self.queued):
            return True
        for copy in reversed(self.queued.pop(0)):
            ctypes.memmove(*copy)
        return False

    def read(self, address, size_bytes):
        return bytearray(ctypes.string_at(address, size_bytes))

    def load(self, launches, cache):
        runtime()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            list(threads.map(entry, {launch.kernel for launch in launches}))

    def record(self, launches, overlap, clock=0):
        return list(launches), clock

    def launch(self, graph):
        launches, clock = graph
        for i, (launch, arguments) in enumerate(launches):
            kernel, shape = launch.kernel, (*launch.grid, launch.threads, launch.shared_bytes)
            runtime().launch(entry(kernel), kernel.name.encode(), ctypes.addressof(arguments), *shape, i > 0)
            if clock:
                ctypes.c_uint64.from_address(clock + 8 * i).value = time.monotonic_ns()

    def run(self, launch, grid, arguments, clock=0):
        self.launch(([(attrs.evolve(launch, grid=grid), arguments)], clock))

    def copy_in_turn(self, target, source, size_bytes):
        ctypes.memmove(target, source, size_bytes)

    def is_idle(self):
        return True
