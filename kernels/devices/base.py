"""The interface between the engine and a GPU, and the plain data that crosses it.

The engine knows a GPU only as a `Device`, which it is given at its start. `cuda.py` implements that for NVIDIA's cards,
`hip.py` for AMD's, and the tests' emulator on the CPU.
What one card can do and another cannot is a field of `Card`.
"""

import ctypes
import enum
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels.threads import CancellationCheck

STACK_BYTES = 192  # of one GPU thread; by default the driver keeps 1,024 for every thread that the card can hold
CLOCK_BYTES = 8  # a launch that is timed leaves the nanosecond of its end in one 64-bit word

Grid = tuple[int, int, int]
Graph = object  # recorded launches, which mean something only to the device that recorded them
CopyEvent = object  # a point in a device's copy stream
ComputeEvent = object  # a point in a device's compute stream


class DeviceError(Exception):
    """The GPU or its driver has failed. The message is the driver's name for the error."""


class CardInUseError(DeviceError):
    """The card lacks the VRAM, or another process has it to itself."""


class PageLockError(DeviceError):
    """The driver has no page-locked RAM left to give. Using less VRAM would not help."""


class Vendor(enum.Enum):
    NVIDIA = "NVIDIA"
    AMD = "AMD"


@attrs.frozen
class Card:
    """What a GPU offers. Planning needs no more than this, so a start can be planned for a card that is not there."""

    name: str
    architecture: int  # 86 for sm_86, and 1100 for gfx1100
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_bytes: int  # the most shared memory that one thread block can have
    free_bytes: int  # of VRAM
    has_dependent_launch: bool = False  # whether a kernel can start while the one before it finishes
    has_watchdog: bool = False  # whether the system resets the card if a kernel runs for a few seconds
    vendor: Vendor = Vendor.NVIDIA
    locks_in_place: bool = True  # If not, `lock` always refuses, and all page-locked RAM is from `allocate_shared`.
    vram_bytes_per_s: float = 0  # the memory's nominal speed, or 0 if that is unknown
    number: int = 0  # as --gpu names it

    @property
    def is_experimental(self) -> bool:
        """Whether no card of this kind has ever been tried, so that every load must pass the self-test."""
        return self.vendor is Vendor.AMD

    @property
    def target(self) -> str:
        """The vendor's name for the card's instruction set."""
        return f"gfx{self.architecture}" if self.vendor is Vendor.AMD else f"sm_{self.architecture}"

    @property
    def label(self) -> str:
        """The words that tell this card from others in a message."""
        return f"GPU {self.number} ({self.name})"


@attrs.frozen(cache_hash=True)
class Kernel:
    """One function of a .cu file, specialised by compile-time constants."""

    file: str
    name: str
    arguments: str  # the name of the struct that it takes
    constants: tuple[tuple[str, int | str], ...]

    def source(self) -> str:
        """Returns the translation unit that builds this kernel alone."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.constants)
        entry = f"ENTRY({self.name}, {self.arguments})\n"
        return f'{defines}#define BUILD_{self.name.upper()}\n#include "{self.file}"\n{entry}'


@attrs.frozen
class Launch:
    """A kernel, with the grid, the threads in a block and the dynamic shared memory that it runs with."""

    kernel: Kernel
    grid: Grid
    threads: int
    shared_bytes: int
    runs_beside: bool = False  # In a graph, it starts with the first launch, and none of the others waits for it.


class BoundLaunch(NamedTuple):
    """A launch with its arguments, whose pointers are final."""

    launch: Launch
    arguments: ctypes.Structure
    next_weights: Sequence[range] = ()  # the addresses of the next launch's matrices, if they are to be prefetched


def kernel_parameters(*parameters: ctypes.Structure | ctypes.c_uint64) -> ctypes.Array[ctypes.c_void_p]:
    """Returns pointers to the parameters that ENTRY gives every kernel. They must live until the launch is queued."""
    return (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))


class Copy(NamedTuple):
    """A copy between two addresses, each of which may be in RAM or in VRAM."""

    target: int
    source: int
    size_bytes: int


class SharedMemory(NamedTuple):
    """Page-locked RAM, which the host and the GPU may know by different addresses."""

    host_address: int
    device_address: int


class Vram(NamedTuple):
    free_bytes: int
    total_bytes: int


class Budget(NamedTuple):
    """How much more this process may take by Windows' budgets. A figure is negative if it has taken too much.

    VRAM past the budget is granted without an error, and then lies in RAM. Page locks past it make other calls fail.
    """

    vram_bytes: int
    lockable_bytes: int


class Device(Protocol):
    """An open GPU, with a compute stream and a copy stream. Any thread may call it, and any call may raise DeviceError.

    Each stream runs its work in order, and the two run beside each other and beside the host. A driver may hold queued
    work back until it is asked about that stream, as Windows' does. So whoever waits for the GPU in any way but
    `is_idle` or `has_copied` must call `flush` as it waits.

    While a graph is in flight, do not allocate, lock, load or record: those may wait for the graph, which may itself be
    waiting for the host.

    Several devices of one vendor may be open at once, also on one card. RAM that one of them has locked or allocated
    serves them all, at the same device address, so that one must be closed last. They share nothing else but events.
    """

    card: Card

    def close(self) -> None:
        """Waits for both streams, then frees and unlocks all that this object made. A second call does nothing."""

    def abandon(self) -> None:
        """Makes `close` do nothing, for when a stalled thread or kernel may still use the device's memory."""

    def vram(self) -> Vram:
        """Returns how much VRAM is free now, and how much the card has."""

    def budget(self) -> Budget | None:
        """Returns what is left of the budgets now, or None if the system sets none."""

    def driver_version(self) -> str:
        """Returns the driver's version, in the words of a bug report."""

    def allocate(self, size_bytes: int) -> int:
        """Returns the address of new VRAM. Raises CardInUseError if there is too little."""

    def allocate_shared(self, size_bytes: int) -> SharedMemory:
        """Returns new page-locked RAM. Raises PageLockError if the driver refuses."""

    def free_shared(self, host_address: int) -> None:
        """Frees such RAM before the device is closed. Nothing that is queued may use it."""

    def lock(self, host_address: int, size_bytes: int, *, read_only: bool) -> int | None:
        """Page-locks whole pages of RAM, and returns the GPU's address for them, or None if the driver refuses."""

    def unlock(self, host_address: int) -> None:
        """Undoes the `lock` that began at this address."""

    def queue_copies(self, copies: Iterable[Sequence[int]]) -> CopyEvent:
        """Queues copies, each with a Copy's fields, on the copy stream, and returns the event that follows them.

        The call blocks for a copy within RAM, and for one whose RAM is not page-locked.
        """

    def queue_copy_batch(self, copies: NDArray[np.int64]) -> CopyEvent:
        """Does the same in less time, for rows of a Copy's fields that are independent and read page-locked RAM."""

    def has_copied(self, event: CopyEvent) -> bool:
        """Returns whether the copies before this event are complete."""

    def finish_copies(self) -> None:
        """Blocks until the copy stream is empty."""

    def read(self, address: int, size_bytes: int) -> bytearray:
        """Returns bytes of VRAM as they are now. It does not wait for the compute stream."""

    def load_kernels(self, launches: Sequence[Launch], cache: Path, check_cancelled: CancellationCheck) -> None:
        """Makes the kernels of these launches ready, and compiles those that the folder `cache` lacks."""

    def record_graph(self, launches: Sequence[BoundLaunch], *, overlap: bool, clock: int | None = None) -> Graph:
        """Records launches of loaded kernels, in order. `overlap` needs a card with dependent launch.

        `clock` is the address of a word of VRAM for each launch, which is raised to the nanosecond of its end.
        """

    def launch_graph(self, graph: Graph) -> None:
        """Queues a graph on the compute stream."""

    def launch_kernel(self, launch: Launch, grid: Grid, arguments: ctypes.Structure, clock: int | None = None) -> None:
        """Queues one loaded kernel on the compute stream, with `grid` for its own. The arguments are copied at once."""

    def copy_between_kernels(self, copy: Copy) -> None:
        """Queues a copy on the compute stream. Its source is read only when its turn comes."""

    def record_event(self) -> ComputeEvent:
        """Returns the point that follows all that is queued on the compute stream. The next call may move it on."""

    def wait_for_event(self, event: ComputeEvent) -> None:
        """Makes what is queued next on the compute stream wait for another device's event. The host does not wait.

        That device must be flushed, or its event may never come.
        """

    def flush(self) -> None:
        """Makes the driver start whatever it has held back from the compute stream, and does not wait."""

    def is_idle(self) -> bool:
        """Returns whether the compute stream has finished. Raises DeviceError if a kernel has failed."""


def are_idle(devices: Iterable[Device]) -> bool:
    """Asks every device, even after one that is busy: that one may be waiting for another, which may have failed."""
    answers = [device.is_idle() for device in devices]
    return all(answers)


# Opens a GPU, or raises DeviceError with the reason why there is none to use.
DeviceOpener = Callable[[], Device]


class ListedCard(NamedTuple):
    """A card that could be opened. It has not been, so all of its VRAM counts as free."""

    card: Card
    uuid: str  # in lower-case hexadecimal digits
    open: DeviceOpener
    is_supported: bool = True  # If not, `open` says why.


# Returns the cards that this process may use, the default first. Raises DeviceError if there is no driver to ask.
CardLister = Callable[[], Sequence[ListedCard]]
