"""The `Device` for NVIDIA's cards. This is the one module that calls the CUDA driver; base.py describes each method."""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata.kernels.devices.base import (
    CLOCK_BYTES,
    STACK_BYTES,
    BoundLaunch,
    Budget,
    Card,
    CardInUseError,
    ComputeEvent,
    Copy,
    CopyEvent,
    DeviceError,
    Graph,
    Grid,
    Kernel,
    Launch,
    PageLockError,
    SharedMemory,
    Vram,
    kernel_parameters,
)
from strata.kernels.devices.lookahead import Lookahead, lookahead_for
from strata.kernels.devices.nvrtc import cubins
from strata.kernels.system import wddm
from strata.kernels.threads import CancellationCheck

_OLDEST_DRIVER = 13000  # CUDA 13.0, which came with driver 580
_OLDEST_ARCHITECTURE = 75
_DEPENDENT_LAUNCH_ARCHITECTURE = 90
_NAME_BYTES = 100
_COPY_EVENTS = 16  # They are used in turn. One that is recorded again too early is only reached later, which is safe.
_ALL_SHARED_MEMORY = 100  # per cent of the memory that L1 and shared memory divide
_NO_LOOKAHEAD = Lookahead()
_IN_USE = (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE)

_Returned = tuple[Any, ...]  # Each function of the bindings returns its status, and then its outputs.


class VisibleCard(NamedTuple):
    """A card as CUDA knows it. cuda_cards.py finds its number."""

    card: Card
    uuid: str
    bus_id: str
    is_supported: bool


def _checked(returned: _Returned) -> Any:
    """Returns a driver call's output, or a tuple of them if it has several. Raises DeviceError if the call failed."""
    status = returned[0]
    if status == cu.CUresult.CUDA_SUCCESS:
        return returned[1] if len(returned) == 2 else returned[1:]
    if status in _IN_USE:
        raise CardInUseError(status.name)
    raise DeviceError(status.name)


def _is_ready(returned: _Returned) -> bool:
    """Returns the answer of a query about a stream or an event."""
    if returned[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    _checked(returned)
    return True


def _start_driver() -> None:
    try:
        _checked(cu.cuInit(0))
    except RuntimeError as error:
        raise DeviceError("no NVIDIA driver is installed") from error
    if _checked(cu.cuDriverGetVersion()) < _OLDEST_DRIVER:
        raise DeviceError("the NVIDIA driver is older than 580")


def _attribute(gpu: Any, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_checked(cu.cuDeviceGetAttribute(attribute, gpu)))


def _card_of(gpu: Any, free_bytes: int, *, has_watchdog: bool = False) -> Card:
    """Describes a card. That needs no context, and so takes none of its VRAM."""
    architecture = _architecture_of(gpu)
    # The clock is in kHz, and each of its two edges moves a bit on every line of the bus.
    bits_per_s = 2e3 * _attribute(gpu, "MEMORY_CLOCK_RATE") * _attribute(gpu, "GLOBAL_MEMORY_BUS_WIDTH")
    return Card(
        name=_checked(cu.cuDeviceGetName(_NAME_BYTES, gpu)).split(b"\0")[0].decode(),
        architecture=architecture,
        multiprocessors=_attribute(gpu, "MULTIPROCESSOR_COUNT"),
        threads_per_multiprocessor=_attribute(gpu, "MAX_THREADS_PER_MULTIPROCESSOR"),
        shared_bytes=_attribute(gpu, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        free_bytes=free_bytes,
        has_dependent_launch=architecture >= _DEPENDENT_LAUNCH_ARCHITECTURE,
        has_watchdog=has_watchdog or bool(_attribute(gpu, "KERNEL_EXEC_TIMEOUT")),
        vram_bytes_per_s=bits_per_s / 8,
    )


def _architecture_of(gpu: Any) -> int:
    return 10 * _attribute(gpu, "COMPUTE_CAPABILITY_MAJOR") + _attribute(gpu, "COMPUTE_CAPABILITY_MINOR")


def visible_cards() -> list[VisibleCard]:
    """Returns the cards that CUDA shows this process, in its own order. Raises DeviceError if there are none."""
    _start_driver()
    cards = []
    for ordinal in range(_checked(cu.cuDeviceGetCount())):
        gpu = _checked(cu.cuDeviceGet(ordinal))
        card = _card_of(gpu, free_bytes=_checked(cu.cuDeviceTotalMem(gpu)))
        uuid = bytes(_checked(cu.cuDeviceGetUuid(gpu)).bytes).hex()
        bus_id = _checked(cu.cuDeviceGetPCIBusId(_NAME_BYTES, gpu)).split(b"\0")[0].decode()
        cards.append(VisibleCard(card, uuid, bus_id, is_supported=card.architecture >= _OLDEST_ARCHITECTURE))
    return cards


def _driver_function(name: str) -> Callable[..., int]:
    """Returns a function of the driver for ctypes to call, where the bindings' own will not do."""
    address, _ = _checked(cu.cuGetProcAddress(name.encode(), _OLDEST_DRIVER, 0))
    if not address:
        raise DeviceError(f"the NVIDIA driver lacks {name}")
    function: Callable[..., int] = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))
    return function


def _luid_of(gpu: Any) -> bytes | None:
    """Returns the number by which Windows knows the card, if it has one. The bindings cut that off at a zero byte."""
    luid = ctypes.create_string_buffer(wddm.LUID_BYTES)
    node_mask = ctypes.c_uint()
    try:
        _checked((cu.CUresult(_driver_function("cuDeviceGetLuid")(luid, ctypes.byref(node_mask), int(gpu))),))
    except DeviceError:
        return None
    return luid.raw


class CudaDevice:
    """One NVIDIA GPU. The loader owns it, and closes it with the model.

    It uses the card's primary context, so two objects on one card share that, and their kernels can run side by side.
    """

    def __init__(self, ordinal: int = 0, *, compiles_to_ptx: bool = False) -> None:
        """Raises DeviceError, with the reason, if CUDA has no usable GPU of this ordinal.

        With `compiles_to_ptx`, `card` may be replaced by an older one, and this GPU then runs that card's code.
        """
        _start_driver()
        gpu = _checked(cu.cuDeviceGet(ordinal))
        architecture = _architecture_of(gpu)
        if architecture < _OLDEST_ARCHITECTURE:
            raise DeviceError(f"the card is sm_{architecture}, and sm_{_OLDEST_ARCHITECTURE} is the oldest that works")

        self._owned = contextlib.ExitStack()
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(gpu))
        self._owned.callback(cu.cuDevicePrimaryCtxRelease, gpu)
        self._make_current()
        _checked(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, STACK_BYTES))
        self._compute_stream = self._new_stream()
        self._copy_stream = self._new_stream()
        self._branch_stream = self._new_stream()  # It only serves to record a graph's second branch.
        self._branch_event = self._new_event()
        self._compute_event = self._new_event()
        self._copy_events = itertools.cycle([self._new_event() for _ in range(_COPY_EVENTS)])
        # Without this attribute, as under WSL2, a batch of copies faults on locked pages.
        self._takes_batches = bool(_attribute(gpu, "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"))
        self._memcpy_batch = _driver_function("cuMemcpyBatchAsync")  # The bindings take no arrays.
        luid = _luid_of(gpu)
        self._adapter = wddm.open_adapter(luid) if luid else None
        if self._adapter:
            self._owned.callback(self._adapter.close)
        self._compiles_to_ptx = compiles_to_ptx
        self._functions: dict[Kernel, Any] = {}
        self._locked_addresses: set[int] = set()
        self._shared_addresses: set[int] = set()
        self._is_open = True
        self.card = _card_of(gpu, self.vram().free_bytes, has_watchdog=self._adapter is not None)

    def _make_current(self) -> None:
        """The driver keeps a current context for each thread, and any thread may call, so each method begins here."""
        _checked(cu.cuCtxSetCurrent(self._context))

    def _own(self, returned: _Returned, release: Callable[[Any], object]) -> Any:
        """Returns the handle that a driver call made, and has it released when the device is closed."""
        handle = _checked(returned)
        self._owned.callback(release, handle)
        return handle

    def _new_stream(self) -> Any:
        return self._own(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), cu.cuStreamDestroy)

    def _new_event(self) -> Any:
        return self._own(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING), cu.cuEventDestroy)

    def close(self) -> None:
        if not self._is_open:
            return
        self._is_open = False
        # Errors are ignored: after a kernel has failed, every call repeats that error.
        cu.cuCtxSetCurrent(self._context)
        cu.cuCtxSynchronize()
        for host_address in self._locked_addresses:
            cu.cuMemHostUnregister(host_address)
        for host_address in self._shared_addresses:
            cu.cuMemFreeHost(host_address)
        self._owned.close()

    def abandon(self) -> None:
        self._is_open = False

    def driver_version(self) -> str:
        from cuda.bindings import nvml  # This takes 40 ms, which only a start needs to spend.

        major, minor = divmod(_checked(cu.cuDriverGetVersion()) // 10, 100)
        try:
            nvml.init_v2()
            release = nvml.system_get_driver_version()
            nvml.shutdown()
        except (nvml.NvmlError, RuntimeError):  # A container may have the driver without its management library.
            release = "unknown"
        return f"NVIDIA {release}, for CUDA {major}.{minor}"

    # Memory

    def vram(self) -> Vram:
        self._make_current()
        return Vram(*_checked(cu.cuMemGetInfo()))

    def budget(self) -> Budget | None:
        left = self._adapter.budgets_left() if self._adapter else None
        return Budget(vram_bytes=left.local_bytes, lockable_bytes=left.non_local_bytes) if left else None

    def allocate(self, size_bytes: int) -> int:
        self._make_current()
        return int(self._own(cu.cuMemAlloc(size_bytes), cu.cuMemFree))

    def allocate_shared(self, size_bytes: int) -> SharedMemory:
        self._make_current()
        flags = cu.CU_MEMHOSTALLOC_DEVICEMAP | cu.CU_MEMHOSTALLOC_PORTABLE
        try:
            host_address = int(_checked(cu.cuMemHostAlloc(size_bytes, flags)))
        except CardInUseError as error:
            raise PageLockError(str(error)) from None
        self._shared_addresses.add(host_address)
        return SharedMemory(host_address, self._device_address_of(host_address))

    def free_shared(self, host_address: int) -> None:
        self._make_current()
        self._shared_addresses.remove(host_address)
        _checked(cu.cuMemFreeHost(host_address))

    def lock(self, host_address: int, size_bytes: int, *, read_only: bool) -> int | None:
        self._make_current()
        flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP | cu.CU_MEMHOSTREGISTER_PORTABLE
        if read_only:
            flags |= cu.CU_MEMHOSTREGISTER_READ_ONLY
        (status,) = cu.cuMemHostRegister(host_address, size_bytes, flags)
        if status != cu.CUresult.CUDA_SUCCESS:
            return None
        self._locked_addresses.add(host_address)
        return self._device_address_of(host_address)

    def unlock(self, host_address: int) -> None:
        self._make_current()
        self._locked_addresses.remove(host_address)
        _checked(cu.cuMemHostUnregister(host_address))

    def _device_address_of(self, host_address: int) -> int:
        """With unified addressing, which every 64-bit system has, this address suits all cards for portable RAM."""
        return int(_checked(cu.cuMemHostGetDevicePointer(host_address, 0)))

    def read(self, address: int, size_bytes: int) -> bytearray:
        self._make_current()
        data = bytearray(size_bytes)
        _checked(cu.cuMemcpyDtoH(data, address, size_bytes))
        return data

    # The copy stream

    def queue_copies(self, copies: Iterable[Sequence[int]]) -> CopyEvent:
        self._make_current()
        for target, source, size_bytes in copies:
            _checked(cu.cuMemcpyAsync(target, source, size_bytes, self._copy_stream))
        return self._record_copy_event()

    def queue_copy_batch(self, copies: NDArray[np.int64]) -> CopyEvent:
        if not self._takes_batches:
            return self.queue_copies(copies.tolist())
        self._make_current()
        targets, sources, sizes = np.ascontiguousarray(copies.T)
        attributes = cu.CUmemcpyAttributes()
        attributes.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        first_copy_with_attributes = ctypes.c_size_t(0)
        attribute_sets = 1
        status = self._memcpy_batch(
            ctypes.c_void_p(targets.ctypes.data),
            ctypes.c_void_p(sources.ctypes.data),
            ctypes.c_void_p(sizes.ctypes.data),
            ctypes.c_size_t(len(copies)),
            ctypes.c_void_p(attributes.getPtr()),
            ctypes.byref(first_copy_with_attributes),
            ctypes.c_size_t(attribute_sets),
            ctypes.c_void_p(int(self._copy_stream)),
        )
        _checked((cu.CUresult(status),))
        return self._record_copy_event()

    def _record_copy_event(self) -> CopyEvent:
        event = next(self._copy_events)
        _checked(cu.cuEventRecord(event, self._copy_stream))
        return event

    def has_copied(self, event: CopyEvent) -> bool:
        self._make_current()
        return _is_ready(cu.cuEventQuery(event))

    def finish_copies(self) -> None:
        self._make_current()
        _checked(cu.cuStreamSynchronize(self._copy_stream))

    # The compute stream

    def load_kernels(self, launches: Sequence[Launch], cache: Path, check_cancelled: CancellationCheck) -> None:
        self._make_current()
        shared_bytes = {one.kernel: one.shared_bytes for one in launches if one.kernel not in self._functions}
        compiled = cubins(shared_bytes, self.card.architecture, cache, check_cancelled, as_ptx=self._compiles_to_ptx)
        for kernel, cubin in compiled.items():
            check_cancelled()
            self._functions[kernel] = self._load_function(kernel, cubin, shared_bytes[kernel])

    def _load_function(self, kernel: Kernel, cubin: bytes, shared_bytes: int) -> Any:
        module = self._own(cu.cuModuleLoadData(cubin), cu.cuModuleUnload)
        function = _checked(cu.cuModuleGetFunction(module, f"strata_{kernel.name}".encode()))
        most_shared = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cu.cuFuncSetAttribute(function, most_shared, shared_bytes))
        # Kernels overlap only if they divide L1 and shared memory alike.
        carveout = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _checked(cu.cuFuncSetAttribute(function, carveout, _ALL_SHARED_MEMORY))
        return function

    def record_graph(self, launches: Sequence[BoundLaunch], *, overlap: bool, clock: int | None = None) -> Graph:
        self._make_current()
        stream = self._compute_stream
        _checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        beside = [bound for bound in launches if bound.launch.runs_beside]
        if beside:
            self._capture_wait(self._branch_stream, stream)
        for bound in beside:
            self._capture(self._branch_stream, bound, clock=0, starts_early=False)
        for index, bound in enumerate(launches):
            if not bound.launch.runs_beside:
                own_clock = 0 if clock is None else clock + CLOCK_BYTES * index
                self._capture(stream, bound, own_clock, starts_early=overlap and index > 0)
        if beside:
            self._capture_wait(stream, self._branch_stream)
        captured = self._own(cu.cuStreamEndCapture(stream), cu.cuGraphDestroy)
        graph = self._own(cu.cuGraphInstantiate(captured, 0), cu.cuGraphExecDestroy)
        _checked(cu.cuGraphUpload(graph, stream))
        _checked(cu.cuStreamSynchronize(stream))
        return graph

    def _capture_wait(self, waiting_stream: Any, awaited_stream: Any) -> None:
        """Makes what is captured next on one stream depend on all that has been captured on the other."""
        _checked(cu.cuEventRecord(self._branch_event, awaited_stream))
        _checked(cu.cuStreamWaitEvent(waiting_stream, self._branch_event, 0))

    def _capture(self, stream: Any, bound: BoundLaunch, clock: int, *, starts_early: bool) -> None:
        """Adds a launch to the graph that is being captured. One that starts early waits inside for its inputs."""
        launch = bound.launch
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes = launch.shared_bytes
        config.hStream = stream
        if starts_early:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs = [attribute]
            config.numAttrs = 1
        clock_pointer = ctypes.c_uint64(clock)
        lookahead = lookahead_for(bound, self.card)
        parameters = kernel_parameters(bound.arguments, clock_pointer, lookahead)
        _checked(cu.cuLaunchKernelEx(config, self._functions[launch.kernel], ctypes.addressof(parameters), 0))

    def launch_graph(self, graph: Graph) -> None:
        self._make_current()
        _checked(cu.cuGraphLaunch(graph, self._compute_stream))

    def launch_kernel(self, launch: Launch, grid: Grid, arguments: ctypes.Structure, clock: int | None = None) -> None:
        self._make_current()
        function = self._functions[launch.kernel]
        block = (launch.threads, 1, 1)
        clock_pointer = ctypes.c_uint64(clock or 0)
        parameters = kernel_parameters(arguments, clock_pointer, _NO_LOOKAHEAD)
        stream = self._compute_stream
        _checked(
            cu.cuLaunchKernel(function, *grid, *block, launch.shared_bytes, stream, ctypes.addressof(parameters), 0)
        )

    def copy_between_kernels(self, copy: Copy) -> None:
        self._make_current()
        _checked(cu.cuMemcpyAsync(copy.target, copy.source, copy.size_bytes, self._compute_stream))

    def record_event(self) -> ComputeEvent:
        self._make_current()
        _checked(cu.cuEventRecord(self._compute_event, self._compute_stream))
        return self._compute_event

    def wait_for_event(self, event: ComputeEvent) -> None:
        """The event may be another context's. Recording it again later does not change what this waits for."""
        self._make_current()
        _checked(cu.cuStreamWaitEvent(self._compute_stream, event, 0))

    def flush(self) -> None:
        self.is_idle()  # CUDA has no call for this, but a query makes WDDM submit what it has batched.

    def is_idle(self) -> bool:
        self._make_current()
        return _is_ready(cu.cuStreamQuery(self._compute_stream))
