"""The `Device` for AMD's RDNA3 and RDNA4 cards; base.py describes each method. It has never run on a card.

It registers no RAM of the process's own with the driver. On Linux, the reclaim of registered pages stalls the card's
queues. On Windows, a registered range's device address is not reserved in the process, and where it overlaps other
memory the results are wrong without an error. So all page-locked RAM comes from hipHostMalloc.
"""

import contextlib
import ctypes
import functools
import itertools
import string
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata.kernels.devices.base import (
    CLOCK_BYTES,
    BoundLaunch,
    Budget,
    Card,
    CardInUseError,
    ComputeEvent,
    Copy,
    CopyEvent,
    Device,
    DeviceError,
    Graph,
    Grid,
    Kernel,
    Launch,
    ListedCard,
    PageLockError,
    SharedMemory,
    Vendor,
    Vram,
    kernel_parameters,
)
from strata.kernels.devices.hip_api import Constant, DeviceProperties, HipRuntime
from strata.kernels.devices.hiprtc import code_objects
from strata.kernels.devices.rocm import load_rocm
from strata.kernels.system import wddm
from strata.kernels.threads import CancellationCheck

_TARGETS = ("gfx1100", "gfx1101", "gfx1102", "gfx1200", "gfx1201")  # Radeon RX 7000 and 9000, and their PRO versions
_WAVE_SIZE = 32
# HIP counts pairs of compute units. The launches are planned for single ones, each of which has a block's 64 KiB.
_UNITS_PER_PAIR = 2
_THREADS_PER_UNIT = 1024
_COPY_EVENTS = 16  # They are used in turn. One that is recorded again too early is only reached later, which is safe.
# Only coherent RAM is current while a kernel runs, as the doorbell needs. Portable RAM serves every card.
_SHARED_RAM = Constant.hipHostMallocCoherent | Constant.hipHostMallocMapped | Constant.hipHostMallocPortable


def _properties_of(hip: HipRuntime, ordinal: int) -> DeviceProperties:
    properties = DeviceProperties()
    hip.call("hipGetDevicePropertiesR0600", properties, ordinal)
    return properties


def _card_of(properties: DeviceProperties, ordinal: int, free_bytes: int) -> Card:
    """Raises DeviceError, which names the card, if the kernels are not made for it."""
    name = properties.name.decode(errors="replace")
    target = properties.gcnArchName.decode().partition(":")[0]  # Features may follow, as in gfx90a:xnack-.
    if properties.integrated:
        raise DeviceError(f"{name} ({target}) is integrated")
    if properties.warpSize != _WAVE_SIZE:
        raise DeviceError(f"{name} ({target}) has waves of {properties.warpSize}, and the kernels need {_WAVE_SIZE}")
    if target not in _TARGETS:
        raise DeviceError(f"{name} is {target}, and only {', '.join(_TARGETS)} are known")
    return Card(
        name=name,
        architecture=int(target.removeprefix("gfx")),
        multiprocessors=_UNITS_PER_PAIR * properties.multiProcessorCount,
        threads_per_multiprocessor=_THREADS_PER_UNIT,
        shared_bytes=properties.sharedMemPerBlock,
        free_bytes=free_bytes,
        has_watchdog=True,  # HIP does not tell, and to assume one only makes a window give up sooner.
        vendor=Vendor.AMD,
        locks_in_place=False,
        number=ordinal,
    )


def _uuid_of(properties: DeviceProperties) -> str:
    """On Linux the field holds the digits that rocminfo shows, as text."""
    raw = bytes(properties.uuid)
    return raw.decode().lower() if set(raw) <= set(string.hexdigits.encode()) else raw.hex()


def list_hip_cards() -> list[ListedCard]:
    """Is a CardLister, with HIP's own numbers. Raises DeviceError, which says why, if no card is usable."""
    hip = HipRuntime(load_rocm())
    count = ctypes.c_int()
    try:
        hip.call("hipGetDeviceCount", count)
    except DeviceError as error:
        raise DeviceError(f"HIP finds no card ({error})") from None
    cards = []
    refusals = []
    for ordinal in range(count.value):
        properties = _properties_of(hip, ordinal)
        try:
            card = _card_of(properties, ordinal, free_bytes=properties.totalGlobalMem)
        except DeviceError as refusal:
            refusals.append(str(refusal))
        else:
            cards.append(ListedCard(card, _uuid_of(properties), functools.partial(HipDevice, ordinal)))
    if not cards:
        raise DeviceError("; ".join(refusals) or "HIP finds no card")
    return sorted(cards, key=lambda listed: -listed.card.free_bytes)


def open_hip_card() -> Device:
    """Opens the usable card that has the most VRAM."""
    return list_hip_cards()[0].open()


class HipDevice:
    """One AMD GPU. The loader owns it, and closes it with the model."""

    def __init__(self, ordinal: int) -> None:
        """Raises DeviceError, with the reason, if HIP has no usable GPU of this ordinal."""
        self._rocm = load_rocm()
        self._hip = HipRuntime(self._rocm)
        self._ordinal = ordinal
        properties = _properties_of(self._hip, ordinal)
        self.card = _card_of(properties, ordinal, self.vram().free_bytes)
        with contextlib.ExitStack() as owned:
            self._owned = owned
            self._compute_stream = self._new_stream()
            self._copy_stream = self._new_stream()
            self._branch_stream = self._new_stream()  # It only serves to record a graph's second branch.
            self._branch_event = self._new_event()
            self._compute_event = self._new_event()
            self._copy_events = itertools.cycle([self._new_event() for _ in range(_COPY_EVENTS)])
            # hipMemGetInfo overlooks other programs on Windows, whose own budget does not.
            self._adapter = wddm.open_adapter(bytes(properties.luid)) if any(properties.luid) else None
            if self._adapter:
                owned.callback(self._adapter.close)
            self._owned = owned.pop_all()
        self._functions: dict[Kernel, int] = {}
        self._loaded_code: list[bytes] = []  # HIP may read it for as long as its module is loaded.
        self._shared_addresses: set[int] = set()
        self._is_open = True

    def _make_current(self) -> None:
        """HIP keeps a current device for each thread, and any thread may call, so each method begins here."""
        self._hip.call("hipSetDevice", self._ordinal)

    def _own(self, handle: int, release: str) -> int:
        """Has a handle released, by the function of this name, when the device is closed."""
        self._owned.callback(self._hip.status_of, release, handle)
        return handle

    def _new_stream(self) -> int:
        return self._own(self._hip.new("hipStreamCreateWithFlags", Constant.hipStreamNonBlocking), "hipStreamDestroy")

    def _new_event(self) -> int:
        return self._own(self._hip.new("hipEventCreateWithFlags", Constant.hipEventDisableTiming), "hipEventDestroy")

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        # Errors are ignored: after a kernel has failed, every call repeats that error.
        self._hip.status_of("hipSetDevice", self._ordinal)
        for stream in (self._compute_stream, self._copy_stream):
            self._hip.status_of("hipStreamSynchronize", stream)
        for host_address in self._shared_addresses:
            self._hip.status_of("hipHostFree", host_address)
        self._owned.close()

    def abandon(self) -> None:
        self._is_open = False

    def driver_version(self) -> str:
        return f"HIP {self._hip.version}"

    # Memory

    def vram(self) -> Vram:
        self._make_current()
        free_bytes = ctypes.c_size_t()
        total_bytes = ctypes.c_size_t()
        self._hip.call("hipMemGetInfo", free_bytes, total_bytes)
        return Vram(free_bytes.value, total_bytes.value)

    def budget(self) -> Budget | None:
        left = self._adapter.budgets_left() if self._adapter else None
        return Budget(vram_bytes=left.local_bytes, lockable_bytes=left.non_local_bytes) if left else None

    def allocate(self, size_bytes: int) -> int:
        self._make_current()
        return self._own(self._hip.new("hipMalloc", size_bytes), "hipFree")

    def allocate_shared(self, size_bytes: int) -> SharedMemory:
        self._make_current()
        try:
            host_address = self._hip.new("hipHostMalloc", size_bytes, _SHARED_RAM)
        except CardInUseError as error:
            raise PageLockError(str(error)) from None
        self._shared_addresses.add(host_address)
        return SharedMemory(host_address, self._hip.new("hipHostGetDevicePointer", host_address, 0))

    def free_shared(self, host_address: int) -> None:
        self._make_current()
        self._shared_addresses.remove(host_address)
        self._hip.call("hipHostFree", host_address)

    def lock(self, host_address: int, size_bytes: int, *, read_only: bool) -> int | None:
        return None

    def unlock(self, host_address: int) -> None:
        raise AssertionError("this device has locked nothing")

    def read(self, address: int, size_bytes: int) -> bytearray:
        self._make_current()
        data = bytearray(size_bytes)
        target = (ctypes.c_char * size_bytes).from_buffer(data)
        self._hip.call("hipMemcpy", target, address, size_bytes, Constant.hipMemcpyDefault)
        return data

    def _queue_copy(self, stream: int, target: int, source: int, size_bytes: int) -> None:
        self._hip.call("hipMemcpyAsync", target, source, size_bytes, Constant.hipMemcpyDefault, stream)

    # The copy stream

    def queue_copies(self, copies: Iterable[Sequence[int]]) -> CopyEvent:
        self._make_current()
        for copy in copies:
            self._queue_copy(self._copy_stream, *map(int, copy))
        event = next(self._copy_events)
        self._hip.call("hipEventRecord", event, self._copy_stream)
        return event

    def queue_copy_batch(self, copies: NDArray[np.int64]) -> CopyEvent:
        return self.queue_copies(copies.tolist())

    def has_copied(self, event: CopyEvent) -> bool:
        self._make_current()
        return self._hip.is_ready("hipEventQuery", event)

    def finish_copies(self) -> None:
        self._make_current()
        self._hip.call("hipStreamSynchronize", self._copy_stream)

    # The compute stream

    def load_kernels(self, launches: Sequence[Launch], cache: Path, check_cancelled: CancellationCheck) -> None:
        self._make_current()
        missing = {launch.kernel for launch in launches} - self._functions.keys()
        for kernel, code in code_objects(self._rocm, missing, self.card.target, cache, check_cancelled).items():
            check_cancelled()
            self._loaded_code.append(code)
            module = self._own(self._hip.new("hipModuleLoadData", code), "hipModuleUnload")
            self._functions[kernel] = self._hip.new("hipModuleGetFunction", module, f"strata_{kernel.name}".encode())

    def _launch(self, stream: int, launch: Launch, grid: Grid, arguments: ctypes.Structure, clock: int) -> None:
        function = self._functions[launch.kernel]
        block = (launch.threads, 1, 1)
        clock_pointer = ctypes.c_uint64(clock)
        parameters = kernel_parameters(arguments, clock_pointer)
        self._hip.call("hipModuleLaunchKernel", function, *grid, *block, launch.shared_bytes, stream, parameters, None)

    def _wait(self, waiting_stream: int, awaited_stream: int) -> None:
        """Makes what is captured next on one stream depend on all that has been captured on the other."""
        self._hip.call("hipEventRecord", self._branch_event, awaited_stream)
        self._hip.call("hipStreamWaitEvent", waiting_stream, self._branch_event, 0)

    def record_graph(self, launches: Sequence[BoundLaunch], *, overlap: bool, clock: int | None = None) -> Graph:
        self._make_current()
        stream = self._compute_stream
        self._hip.call("hipStreamBeginCapture", stream, Constant.hipStreamCaptureModeRelaxed)
        beside = [bound for bound in launches if bound.launch.runs_beside]
        if beside:
            self._wait(self._branch_stream, stream)
        for launch, arguments, _next_weights in beside:
            self._launch(self._branch_stream, launch, launch.grid, arguments, clock=0)
        for index, (launch, arguments, _next_weights) in enumerate(launches):
            if not launch.runs_beside:
                own_clock = 0 if clock is None else clock + CLOCK_BYTES * index
                self._launch(stream, launch, launch.grid, arguments, own_clock)
        if beside:
            self._wait(stream, self._branch_stream)
        captured = ctypes.c_void_p()
        self._hip.call("hipStreamEndCapture", stream, captured)
        self._own(captured.value or 0, "hipGraphDestroy")
        return self._own(self._hip.new("hipGraphInstantiate", captured, None, None, 0), "hipGraphExecDestroy")

    def launch_graph(self, graph: Graph) -> None:
        self._make_current()
        self._hip.call("hipGraphLaunch", graph, self._compute_stream)

    def launch_kernel(self, launch: Launch, grid: Grid, arguments: ctypes.Structure, clock: int | None = None) -> None:
        self._make_current()
        self._launch(self._compute_stream, launch, grid, arguments, clock or 0)

    def copy_between_kernels(self, copy: Copy) -> None:
        self._make_current()
        self._queue_copy(self._compute_stream, *map(int, copy))

    def record_event(self) -> ComputeEvent:
        self._make_current()
        self._hip.call("hipEventRecord", self._compute_event, self._compute_stream)
        return self._compute_event

    def wait_for_event(self, event: ComputeEvent) -> None:
        self._make_current()
        self._hip.call("hipStreamWaitEvent", self._compute_stream, event, 0)

    def flush(self) -> None:
        self.is_idle()  # As in CUDA, a query makes the driver submit what it has batched.

    def is_idle(self) -> bool:
        self._make_current()
        return self._hip.is_ready("hipStreamQuery", self._compute_stream)
