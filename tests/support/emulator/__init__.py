"""A Device without a GPU: the same .cu files, built by the host's compiler and run on the CPU.

It finds errors of indexing, of protocol and of waiting, but no races within a kernel, and says nothing about speed.

- VRAM starts as NaNs, and ends at a page that faults.
- Its streams are queues. Nothing in them runs until the driver is asked about it, as on Windows at its worst. Then a
  seed decides how far each stream gets. So a result that is read without waiting for it is not there yet.
- A stream that waits for another device's event stands still until that device has been asked far enough.
- It can be given WDDM's limits: a ceiling on page-locked RAM, no locks on a file's pages, and a watchdog. With a
  budget for VRAM, it tells that and the ceiling, as Windows does, and it allocates past that budget without an error.
"""

import ctypes
import functools
import mmap
import random
import threading
import time
from collections import deque
from typing import NamedTuple

import attrs

from strata.kernels.devices.base import (
    CLOCK_BYTES,
    Budget,
    Card,
    CardInUseError,
    PageLockError,
    SharedMemory,
    Vendor,
    Vram,
)
from strata.kernels.sizes import GIB, MIB, round_up
from strata.kernels.system import AnonymousMemory, allowed_cpus
from strata.kernels.threads import map_in_threads, never_cancelled
from support.emulator import build

CARD = Card(
    name="the emulator",
    architecture=75,
    multiprocessors=2,
    threads_per_multiprocessor=1024,
    shared_bytes=64 << 10,
    free_bytes=8 * GIB,
)
AMD_CARDS = {f"gfx{number}": attrs.evolve(CARD, vendor=Vendor.AMD, architecture=number) for number in (1100, 1201)}
DRIVERS_OWN_BYTES = 16 * MIB  # of page-locked RAM, that must be left for any allocation to succeed
SLOWEST_COPY_S = 1  # A copy is complete after this long, since building kernels can keep the engine from asking.
BESIDE_CHANCE = 0.3  # that the kernel beside a graph gets a turn after one of the graph's launches
OTHER_STREAMS_CHANCE = 0.2  # that a question about one stream lets the other advance too


class Stream:
    """Work that is queued, and runs in order when the device lets it."""

    def __init__(self):
        self.queue = deque()
        self.queued = 0
        self.done = 0

    def add(self, work):
        self.queue.append(work)
        self.queued += 1

    def advance(self, count):
        for _ in range(count):
            work = self.queue[0]
            if isinstance(work, Event) and not work.has_come:
                return
            self.queue.popleft()
            if not isinstance(work, Event):
                work()
            self.done += 1


class Event(NamedTuple):
    """A point in a stream. In another stream's queue, it is a wait for that point."""

    stream: Stream
    number: int

    @property
    def has_come(self):
        return self.stream.done >= self.number


def run_kernel(card, launch, grid, arguments, clock, *, must_await):
    """`must_await` makes it an error if the kernel does not wait for its inputs, as dependent launch needs."""
    kernel = launch.kernel
    shape = (*grid, launch.threads, launch.shared_bytes)
    must_await = must_await and card.vendor is Vendor.NVIDIA
    build.runtime().launch(build.entry(kernel, card.target), kernel.name.encode(), arguments, *shape, must_await)
    if clock:
        ctypes.c_uint64.from_address(clock).value = time.monotonic_ns()


def snapshot(arguments):
    """Copies a launch's arguments into aligned memory, as a driver does."""
    return type(arguments).from_buffer_copy(arguments)


class EmulatedDevice:
    """See strata.kernels.devices.base.Device for the methods. Tests subclass it to make something fail."""

    def __init__(
        self, seed=0, lockable_bytes=None, locks_files=True, vram_budget_bytes=None, has_watchdog=False, card=CARD
    ):
        self.card = attrs.evolve(card, has_watchdog=has_watchdog)
        self.vram_budget_bytes = vram_budget_bytes
        self.allocated_bytes = 0
        self._random = random.Random(seed)
        self._lockable_bytes = lockable_bytes
        self._locks_files = locks_files
        self._memory = []
        self._locked = {}  # sizes by address
        self._locking = threading.Lock()
        self._loaded = set()
        self._compute = Stream()
        self._copies = Stream()

    def close(self):
        while self._memory:
            self._memory.pop().close()

    def abandon(self):
        self._abandoned = self._memory
        self._memory = []

    def driver_version(self):
        return "emulated"

    # Memory

    def vram(self):
        return Vram(self.card.free_bytes, CARD.free_bytes)

    def budget(self):
        if self.vram_budget_bytes is None:
            return None
        lockable_bytes = CARD.free_bytes if self._lockable_bytes is None else self._lockable_bytes
        return Budget(self.vram_budget_bytes - self.allocated_bytes, lockable_bytes - self.locked_bytes)

    @property
    def locked_bytes(self):
        return sum(self._locked.values())

    def _can_lock(self, size_bytes):
        return self._lockable_bytes is None or self.locked_bytes + size_bytes <= self._lockable_bytes

    def _check_drivers_room(self):
        if not self._can_lock(DRIVERS_OWN_BYTES):
            raise CardInUseError("CUDA_ERROR_OUT_OF_MEMORY")

    def _new_memory(self, size_bytes):
        build.skip_on_windows()
        size_bytes = round_up(size_bytes, 256)
        memory = AnonymousMemory(size_bytes + mmap.PAGESIZE)
        self._memory.append(memory)
        guard_page = memory.address + memory.size_bytes - mmap.PAGESIZE
        no_access = 0
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard_page), ctypes.c_size_t(mmap.PAGESIZE), no_access) == 0
        ctypes.memset(guard_page - size_bytes, 0xFF, size_bytes)
        return guard_page - size_bytes

    def allocate(self, size_bytes):
        self._check_drivers_room()
        self.allocated_bytes += size_bytes
        return self._new_memory(size_bytes)

    def allocate_shared(self, size_bytes):
        if not self._can_lock(size_bytes):
            raise PageLockError("CUDA_ERROR_OUT_OF_MEMORY")
        address = self._new_memory(size_bytes)
        self._locked[address] = size_bytes
        return SharedMemory(address, address)

    def free_shared(self, host_address):
        self.unlock(host_address)

    def lock(self, host_address, size_bytes, *, read_only):
        with self._locking:
            for start, size in self._locked.items():
                assert host_address + size_bytes <= start or start + size <= host_address, "a page is locked twice"
            if (read_only and not self._locks_files) or not self._can_lock(size_bytes):
                return None
            self._locked[host_address] = size_bytes
            return host_address

    def unlock(self, host_address):
        with self._locking:
            del self._locked[host_address]

    def _locked_end(self, address):
        """Returns the end of the locked range that has this address, if there is one."""
        return next((start + size for start, size in self._locked.items() if start <= address < start + size), None)

    def read(self, address, size_bytes):
        return bytearray(ctypes.string_at(address, size_bytes))

    # The streams

    def _advance(self, asked, other):
        """Lets the stream that was asked about run any part of its queue, and now and then the other stream too."""
        if self._random.random() < OTHER_STREAMS_CHANCE:
            other.advance(self._random.randint(0, len(other.queue)))
        asked.advance(self._random.choice([0, self._random.randint(0, len(asked.queue)), len(asked.queue)]))

    def queue_copies(self, copies):
        copies = list(copies)
        for _, source, size_bytes in copies:
            end = self._locked_end(source)
            assert end is None or source + size_bytes <= end, "a copy's source is only partly locked"

        def copy_all():
            for copy in reversed(copies):  # Those of one call must not depend on each other.
                ctypes.memmove(*copy)

        self._copies.add(copy_all)
        return self._copies.queued, time.monotonic()

    def queue_copy_batch(self, copies):
        assert all(self._locked_end(source) for _, source, _ in copies.tolist()), "a batch's source is not locked"
        return self.queue_copies(copies.tolist())

    def has_copied(self, event):
        number, queued_at = event
        self._advance(self._copies, self._compute)
        if time.monotonic() - queued_at > SLOWEST_COPY_S:
            self._copies.advance(number - self._copies.done)
        return self._copies.done >= number

    def finish_copies(self):
        self._copies.advance(len(self._copies.queue))

    def load_kernels(self, launches, cache, check_cancelled):
        """A kernel is built only when it is first recorded or launched, since most tests need no prefill kernel."""
        self._check_drivers_room()
        self._loaded.update(launch.kernel for launch in launches)

    def _build(self, kernels):
        assert kernels <= self._loaded, "a kernel was not loaded"
        build.runtime()
        map_in_threads(lambda one: build.entry(one, self.card.target), kernels, len(allowed_cpus()), never_cancelled)

    def record_graph(self, launches, *, overlap, clock=None):
        self._check_drivers_room()
        self._build({bound.launch.kernel for bound in launches})
        return [(bound.launch, snapshot(bound.arguments)) for bound in launches], clock

    def launch_graph(self, graph):
        launches, clock = graph

        def run_all():
            beside = [(launch, arguments) for launch, arguments in launches if launch.runs_beside]
            for index, (launch, arguments) in enumerate(launches):
                if not launch.runs_beside:
                    own_clock = clock and clock + CLOCK_BYTES * index
                    run_kernel(self.card, launch, launch.grid, ctypes.byref(arguments), own_clock, must_await=index > 0)
                if beside and (index == len(launches) - 1 or self._random.random() < BESIDE_CHANCE):
                    self.run_beside(*beside[0])

        self._compute.add(run_all)

    def run_beside(self, launch, arguments):
        """Gives a turn to the kernel that runs beside a graph. It starts anew, and ends when it would have to wait."""
        run_kernel(self.card, launch, launch.grid, ctypes.byref(arguments), clock=None, must_await=False)

    def launch_kernel(self, launch, grid, arguments, clock=None):
        assert launch.kernel in self._loaded, "a kernel was not loaded"
        build.entry(launch.kernel, self.card.target)
        arguments = ctypes.byref(snapshot(arguments))
        self._compute.add(functools.partial(run_kernel, self.card, launch, grid, arguments, clock, must_await=False))

    def copy_between_kernels(self, copy):
        self._compute.add(functools.partial(ctypes.memmove, *copy))

    def record_event(self):
        return Event(self._compute, self._compute.queued)

    def wait_for_event(self, event):
        self._compute.add(event)

    def flush(self):
        self._advance(self._compute, self._copies)

    def is_idle(self):
        self._advance(self._compute, self._copies)
        return not self._compute.queue
