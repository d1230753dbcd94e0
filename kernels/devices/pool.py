"""The CPU library: its threads, and lists of steps for them to run."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Sequence

from strata.kernels.steps import Addresses, Step

_ADDRESS, _INT = ctypes.c_void_p, ctypes.c_int


@functools.cache
def _library(instruction_set: str) -> ctypes.CDLL:
    spec = importlib.util.find_spec(f"strata.kernels._{instruction_set}")
    if spec is None:
        raise ImportError("Strata's CPU library is not built. Install the package with pip.")
    library = ctypes.CDLL(spec.origin)
    library.pool_open.argtypes, library.pool_open.restype = [_ADDRESS, _INT, _INT, _INT], _ADDRESS
    library.pool_start.argtypes = [_ADDRESS, _ADDRESS, _INT, _INT, _ADDRESS, _ADDRESS]
    library.pool_totals.argtypes = [_ADDRESS, _ADDRESS]
    library.pool_close.argtypes = [_ADDRESS]
    return library


def instruction_sets() -> list[str]:
    """Those that this CPU can run, the best first."""
    return ["portable", "avx2", "avx512"][_library("portable").cpu_level() :: -1]


class Calls:
    """Steps bound to addresses in RAM. If `serving`, step n is the work of ticket n, which may be None."""

    def __init__(self, instruction_set: str, steps: Sequence[Step | None], address: Addresses, serving: bool) -> None:
        self.serving, self.count = serving, len(steps)
        self.table = (_ADDRESS * (2 * self.count))()
        self.arguments = []
        for i, step in enumerate(steps):
            if step is not None:
                self.arguments.append(step.pack(address))
                self.table[2 * i] = ctypes.cast(_library(instruction_set)[f"step_{step.name}"], _ADDRESS)
                self.table[2 * i + 1] = ctypes.addressof(self.arguments[-1])


class Pool:
    """A native thread for each of `cpus`. `done_fd` is readable while an ended window is not acknowledged."""

    def __init__(self, instruction_set: str, cpus: Sequence[int], pinned: bool = True) -> None:
        self.instruction_set = instruction_set
        self._library = _library(instruction_set)
        self.done_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK | os.EFD_SEMAPHORE)
        self._pool = self._library.pool_open((_INT * len(cpus))(*cpus), len(cpus), pinned, self.done_fd)
        if not self._pool:
            os.close(self.done_fd)
            raise OSError(f"could not start {len(cpus)} threads")

    def start(self, calls: Calls, window: int, mailbox: int) -> None:
        """Returns at once. The calls and all that they point to must live until the window has ended."""
        self._library.pool_start(self._pool, calls.table, calls.count, calls.serving, window, mailbox)

    def acknowledge(self) -> bool:
        """Whether a window had ended."""
        try:
            return bool(os.eventfd_read(self.done_fd))
        except BlockingIOError:
            return False

    def totals(self) -> tuple[int, int]:
        """The bytes of experts computed so far, and the nanoseconds that took."""
        totals = (ctypes.c_uint64 * 2)()
        self._library.pool_totals(self._pool, totals)
        return totals[0], totals[1]

    def close(self) -> None:
        self._library.pool_close(self._pool)
        os.close(self.done_fd)
