"""Python's side of the CPU pool: native threads (kernels/cpu/pool.c) that run lists of steps."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

from strata.kernels.steps import Addresses, Step
from strata.kernels.system.libraries import load_library
from strata.kernels.system.wakeup import Wakeup

# The CPU library is built once for each of these. The later ones are faster.
_INSTRUCTION_SETS = ("portable", "avx2", "avx_vnni", "avx512")


@functools.cache
def _library(instruction_set: str) -> ctypes.CDLL:
    library = load_library(instruction_set)
    pointer = ctypes.c_void_p
    library.pool_open.argtypes = [pointer, ctypes.c_int, ctypes.c_int, ctypes.c_int]
    library.pool_open.restype = pointer
    library.pool_start.argtypes = [pointer, pointer, ctypes.c_int, ctypes.c_int, pointer, pointer]
    library.pool_totals.argtypes = [pointer, pointer]
    library.pool_close.argtypes = [pointer]
    return library


def instruction_sets() -> list[str]:
    """Returns the builds of the CPU library that this CPU can run, the fastest first."""
    bits = _library("portable").runnable_builds()
    runnable = [name for index, name in enumerate(_INSTRUCTION_SETS) if bits >> index & 1]
    return runnable[::-1]


class _Call(ctypes.Structure):
    """Mirrors pool.c's Call. A call without a function does nothing."""

    _fields_ = (("function", ctypes.c_void_p), ("arguments", ctypes.c_void_p))


class Calls:
    """Steps that are bound to addresses in RAM, and so are ready for the pool.

    The pool runs them in order, unless `by_ticket` is set. Then it runs step n each time that the GPU rings the
    doorbell with ticket n (see window.h), and a ticket that has no work is None.
    """

    def __init__(
        self, instruction_set: str, steps: Sequence[Step | None], address_of: Addresses, *, by_ticket: bool
    ) -> None:
        self.by_ticket = by_ticket
        self.table = (_Call * len(steps))()
        self.arguments = []  # The table points into these, so they must live as long as it does.
        for call, step in zip(self.table, steps, strict=True):
            if step is None:
                continue
            arguments = step.pack(address_of)
            self.arguments.append(arguments)
            call.function = ctypes.cast(_library(instruction_set)[f"step_{step.name}"], ctypes.c_void_p)
            call.arguments = ctypes.addressof(arguments)


class PoolTotals(NamedTuple):
    """The experts that a pool has computed since it was opened, and the time that they took."""

    expert_bytes: int
    nanoseconds: int

    def since(self, earlier: "PoolTotals") -> "PoolTotals":
        return PoolTotals(self.expert_bytes - earlier.expert_bytes, self.nanoseconds - earlier.nanoseconds)

    def plus(self, more: "PoolTotals") -> "PoolTotals":
        return PoolTotals(self.expert_bytes + more.expert_bytes, self.nanoseconds + more.nanoseconds)


class Pool:
    """A native thread for each of `cpus`. It runs one list of calls at a time, and signals `done` after each."""

    def __init__(self, instruction_set: str, cpus: Sequence[int], *, pinned: bool = True) -> None:
        """Raises OSError if the threads cannot be started."""
        self.instruction_set = instruction_set
        self.done = Wakeup()
        self._library = _library(instruction_set)
        cpu_array = (ctypes.c_int * len(cpus))(*cpus)
        self._pool = self._library.pool_open(cpu_array, len(cpus), pinned, self.done.handle)
        if not self._pool:
            self.done.close()
            raise OSError(f"could not start {len(cpus)} threads")

    def start(self, calls: Calls, mailbox: int, window: int | None = None) -> None:
        """Returns at once. The calls, and all that they point to, must live until the pool has signalled their end.

        `mailbox` and `window` are the addresses of window.h's structs. Only calls by ticket need a window.
        """
        self._library.pool_start(self._pool, calls.table, len(calls.table), calls.by_ticket, window, mailbox)

    def run(self, calls: Calls, mailbox: int) -> None:
        """Runs calls that need no GPU, and blocks until they have ended."""
        self.start(calls, mailbox)
        while not self.done.take():
            self.done.wait_blocking(timeout_s=1)

    def totals(self) -> PoolTotals:
        totals = (ctypes.c_uint64 * len(PoolTotals._fields))()
        self._library.pool_totals(self._pool, totals)
        return PoolTotals(*totals)

    def close(self) -> None:
        """Waits for the calls in flight, which a fault in their mailbox cuts short, and ends the threads."""
        self._library.pool_close(self._pool)
        self.done.close()
