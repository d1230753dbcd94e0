"""The one module that calls the CUDA driver."""

import contextlib
import ctypes
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from strata.kernels.devices.nvrtc import Kernel, cubins
from strata.kernels.launch.base import STACK_BYTES, Card, Launch

Graph = object
Mark = object
_MARKS = 16  # an event that is recorded again is only reached later
BoundLaunch = tuple[Launch, ctypes.Structure]


class CudaError(Exception):
    pass


class CardInUseError(CudaError):
    """It lacks the memory, or another process has it to itself."""


_IN_USE = (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != cu.CUresult.CUDA_SUCCESS:
        raise (CardInUseError if result[0] in _IN_USE else CudaError)(result[0].name)
    return result[1] if len(result) == 2 else result[1:]


def _is_ready(result: tuple[Any, ...]) -> bool:
    if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    _checked(result)
    return True


class Device:
    """The first visible GPU, with a compute stream and a copy stream. Any thread may call it.

    While a graph is in flight, call only copy_ahead, copy_batch, has_copied, read, launch, is_idle and memory_bytes.
    """

    def __init__(self) -> None:
        """Raises CudaError, with the reason, if there is no usable GPU."""
        try:
            _checked(cu.cuInit(0))
        except RuntimeError as error:
            raise CudaError("no NVIDIA driver is installed") from error
        if _checked(cu.cuDriverGetVersion()) < 13000:
            raise CudaError("the NVIDIA driver is older than 580")
        device = _checked(cu.cuDeviceGet(0))

        def attribute(name: str) -> int:
            return int(
                _checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
            )

        architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if architecture < 75:
            raise CudaError(f"the card is sm_{architecture}, and sm_75 is the oldest that works")
        self._owned = contextlib.ExitStack()
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(device))
        self._owned.callback(cu.cuDevicePrimaryCtxRelease, device)
        self._enter()
        _checked(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, STACK_BYTES))
        self._compute, self._copies = (self._own(cu.cuStreamCreate(1), cu.cuStreamDestroy) for _ in range(2))
        untimed = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._marks = itertools.cycle([self._own(cu.cuEventCreate(untimed), cu.cuEventDestroy) for _ in range(_MARKS)])
        # Without this, as under WSL2, a batch of copies faults on locked pages.
        self._takes_batches = bool(attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"))
        self._copy_batch = ctypes.CDLL("libcuda.so.1").cuMemcpyBatchAsync_v2  # the bindings take no arrays
        self._is_open = True
        self._functions: dict[Kernel, Any] = {}
        self.card = Card(
            name=_checked(cu.cuDeviceGetName(100, device)).split(b"\0")[0].decode(),
            architecture=architecture,
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            threads_per_multiprocessor=attribute("MAX_THREADS_PER_MULTIPROCESSOR"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            free_bytes=self.memory_bytes()[0],
        )

    def memory_bytes(self) -> tuple[int, int]:
        """Free, and in all."""
        self._enter()
        free, total = _checked(cu.cuMemGetInfo())
        return free, total

    def _enter(self) -> None:
        _checked(cu.cuCtxSetCurrent(self._context))

    def _own(self, result: tuple[Any, ...], release: Any) -> Any:
        handle = _checked(result)
        self._owned.callback(release, handle)
        return handle

    def close(self) -> None:
        """Waits for both streams, then frees everything that this object made. A second call does nothing."""
        if self._is_open:
            self._is_open = False
            cu.cuCtxSetCurrent(self._context)
            cu.cuCtxSynchronize()
            self._owned.close()

    def abandon(self) -> None:
        """For when something may still be using its memory: `close` then does nothing."""
        self._is_open = False

    def allocate(self, size_bytes: int) -> int:
        self._enter()
        return int(self._own(cu.cuMemAlloc(size_bytes), cu.cuMemFree))

    def allocate_shared(self, size_bytes: int) -> tuple[int, int]:
        """Page-locked RAM: its address for the host, and for the GPU."""
        self._enter()
        host = self._own(cu.cuMemHostAlloc(size_bytes, cu.CU_MEMHOSTALLOC_DEVICEMAP), cu.cuMemFreeHost)
        return int(host), int(_checked(cu.cuMemHostGetDevicePointer(host, 0)))

    def lock(self, host: int, size_bytes: int, read_only: bool) -> int | None:
        """Page-locks whole pages, and returns the GPU's address for them. None if the driver refuses."""
        self._enter()
        flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP | (cu.CU_MEMHOSTREGISTER_READ_ONLY if read_only else 0)
        if cu.cuMemHostRegister(host, size_bytes, flags)[0] != cu.CUresult.CUDA_SUCCESS:
            return None
        self._owned.callback(cu.cuMemHostUnregister, host)
        return int(_checked(cu.cuMemHostGetDevicePointer(host, 0)))

    def copy_ahead(self, copies: Iterable[Sequence[int]]) -> Mark:
        """Queues (target, source, bytes) on the copy stream. Blocks for RAM that is not page-locked, and within RAM."""
        self._enter()
        for target, source, size_bytes in copies:
            _checked(cu.cuMemcpyAsync(target, source, size_bytes, self._copies))
        _checked(cu.cuEventRecord(mark := next(self._marks), self._copies))
        return mark

    def copy_batch(self, copies: NDArray[np.int64]) -> Mark:
        """The same but faster, for independent copies from locked pages."""
        if not self._takes_batches:
            return self.copy_ahead(copies.tolist())
        self._enter()
        columns, in_turn = np.ascontiguousarray(copies.T), cu.CUmemcpyAttributes()
        in_turn.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        first = ctypes.c_size_t(0)
        words = *(c.ctypes.data for c in columns), len(copies), in_turn.getPtr(), ctypes.addressof(first), 1
        _checked((cu.CUresult(self._copy_batch(*map(ctypes.c_size_t, (*words, int(self._copies))))),))
        return self.copy_ahead([])

    def finish_copies(self) -> None:
        self._enter()
        _checked(cu.cuStreamSynchronize(self._copies))

    def has_copied(self, mark: Mark) -> bool:
        self._enter()
        return _is_ready(cu.cuEventQuery(mark))

    def read(self, address: int, size_bytes: int) -> bytearray:
        """Does not wait for the compute stream."""
        self._enter()
        data = bytearray(size_bytes)
        _checked(cu.cuMemcpyDtoH(data, address, size_bytes))
        return data

    def load(self, launches: Sequence[Launch], cache: Path) -> None:
        """Compiles and loads the kernels of these launches."""
        self._enter()
        shared = {launch.kernel: launch.shared_bytes for launch in launches if launch.kernel not in self._functions}
        attributes = cu.CUfunction_attribute
        for kernel, cubin in cubins(shared, self.card.architecture, cache).items():
            module = self._own(cu.cuModuleLoadData(cubin), cu.cuModuleUnload)
            function = self._functions[kernel] = _checked(
                cu.cuModuleGetFunction(module, f"strata_{kernel.name}".encode())
            )
            _checked(
                cu.cuFuncSetAttribute(
                    function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared[kernel]
                )
            )
            # Kernels overlap only if they divide L1 and shared memory alike.
            _checked(
                cu.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
            )

    def record(self, launches: Sequence[BoundLaunch], overlap: bool, clock: int = 0) -> Graph:
        """A graph of loaded kernels, in order. With `overlap`, by programmatic dependent launch (sm_90 and later).

        With `clock`, launch n leaves the nanosecond of its end in the nth u64 there, if that is later than its value.
        """
        self._enter()
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        _checked(cu.cuStreamBeginCapture(self._compute, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        for i, (launch, arguments) in enumerate(launches):
            config = cu.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
            config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
            config.sharedMemBytes, config.hStream = launch.shared_bytes, self._compute
            if overlap and i:
                config.attrs, config.numAttrs = [early], 1
            ended = ctypes.c_uint64(clock and clock + 8 * i)
            pointers = (ctypes.c_void_p * 2)(ctypes.addressof(arguments), ctypes.addressof(ended))
            _checked(cu.cuLaunchKernelEx(config, self._functions[launch.kernel], ctypes.addressof(pointers), 0))
        recorded = self._own(cu.cuStreamEndCapture(self._compute), cu.cuGraphDestroy)
        graph = self._own(cu.cuGraphInstantiate(recorded, 0), cu.cuGraphExecDestroy)
        _checked(cu.cuGraphUpload(graph, self._compute))
        _checked(cu.cuStreamSynchronize(self._compute))
        return graph

    def launch(self, graph: Graph) -> None:
        self._enter()
        _checked(cu.cuGraphLaunch(graph, self._compute))

    def run(self, launch: Launch, grid: tuple[int, int, int], arguments: ctypes.Structure, clock: int = 0) -> None:
        """Queues one loaded kernel. `clock` is as in `record`."""
        self._enter()
        ended = ctypes.c_uint64(clock)
        pointers = (ctypes.c_void_p * 2)(ctypes.addressof(arguments), ctypes.addressof(ended))
        shape = (*grid, launch.threads, 1, 1, launch.shared_bytes)
        _checked(
            cu.cuLaunchKernel(self._functions[launch.kernel], *shape, self._compute, ctypes.addressof(pointers), 0)
        )

    def copy_in_turn(self, target: int, source: int, size_bytes: int) -> None:
        """Queues a copy among the kernels."""
        self._enter()
        _checked(cu.cuMemcpyAsync(target, source, size_bytes, self._compute))

    def is_idle(self) -> bool:
        """Whether the compute stream has finished. Raises CudaError if a kernel failed."""
        self._enter()
        return _is_ready(cu.cuStreamQuery(self._compute))
