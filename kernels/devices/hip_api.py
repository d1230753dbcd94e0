"""The part of HIP's runtime that the engine calls, declared for ctypes. AMD's own bindings have no wheel for Windows.

Everything here has the name that it has in hip_runtime_api.h, and a test compares it with that header.
"""

import ctypes
import enum
from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

from strata.kernels.devices.base import CardInUseError, DeviceError
from strata.kernels.devices.rocm import Rocm
from strata.kernels.system import rocm_layout

_OLDEST_RELEASE = (6, 3)


class Constant(enum.IntEnum):
    hipSuccess = 0
    hipErrorOutOfMemory = 2
    hipErrorNotReady = 600
    hipMemcpyDefault = 4
    hipStreamNonBlocking = 1
    hipStreamCaptureModeRelaxed = 2
    hipEventDisableTiming = 2
    hipHostMallocPortable = 1
    hipHostMallocMapped = 2
    hipHostMallocCoherent = 0x40000000


class DeviceProperties(ctypes.Structure):
    """hipDeviceProp_tR0600, whose layout is fixed from HIP 6.0 on. The gaps stand for fields that are not needed."""

    _fields_ = (
        ("name", c_char * 256),
        ("uuid", ctypes.c_uint8 * 16),
        ("luid", ctypes.c_uint8 * 8),
        ("_gap_1", c_char * 8),
        ("totalGlobalMem", c_size_t),
        ("sharedMemPerBlock", c_size_t),
        ("_gap_2", c_char * 4),
        ("warpSize", c_int),
        ("_gap_3", c_char * 76),
        ("multiProcessorCount", c_int),
        ("_gap_4", c_char * 4),
        ("integrated", c_int),
        ("_gap_5", c_char * 760),
        ("gcnArchName", c_char * 256),
        ("_gap_6", c_char * 56),
    )


# Streams, events, modules, functions and graphs are all pointers. Each of these functions returns a status.
_NEW = POINTER(c_void_p)
_GRID_BLOCK_AND_SHARED_BYTES = (c_uint,) * 7
PARAMETERS: dict[str, tuple[Any, ...]] = {
    "hipRuntimeGetVersion": (POINTER(c_int),),
    "hipGetDeviceCount": (POINTER(c_int),),
    "hipGetDevicePropertiesR0600": (POINTER(DeviceProperties), c_int),
    "hipSetDevice": (c_int,),
    "hipMemGetInfo": (POINTER(c_size_t), POINTER(c_size_t)),
    "hipMalloc": (_NEW, c_size_t),
    "hipFree": (c_void_p,),
    "hipHostMalloc": (_NEW, c_size_t, c_uint),
    "hipHostFree": (c_void_p,),
    "hipHostGetDevicePointer": (_NEW, c_void_p, c_uint),
    "hipMemcpy": (c_void_p, c_void_p, c_size_t, c_int),
    "hipMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_int, c_void_p),
    "hipStreamCreateWithFlags": (_NEW, c_uint),
    "hipStreamDestroy": (c_void_p,),
    "hipStreamQuery": (c_void_p,),
    "hipStreamSynchronize": (c_void_p,),
    "hipStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "hipStreamBeginCapture": (c_void_p, c_int),
    "hipStreamEndCapture": (c_void_p, _NEW),
    "hipEventCreateWithFlags": (_NEW, c_uint),
    "hipEventDestroy": (c_void_p,),
    "hipEventRecord": (c_void_p, c_void_p),
    "hipEventQuery": (c_void_p,),
    "hipModuleLoadData": (_NEW, c_char_p),
    "hipModuleUnload": (c_void_p,),
    "hipModuleGetFunction": (_NEW, c_void_p, c_char_p),
    "hipModuleLaunchKernel": (c_void_p, *_GRID_BLOCK_AND_SHARED_BYTES, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "hipGraphInstantiate": (_NEW, c_void_p, POINTER(c_void_p), c_char_p, c_size_t),
    "hipGraphLaunch": (c_void_p, c_void_p),
    "hipGraphDestroy": (c_void_p,),
    "hipGraphExecDestroy": (c_void_p,),
}


class HipRuntime:
    """Calls those functions by name. It has no state of its own, so any number of these may share a library."""

    def __init__(self, rocm: Rocm) -> None:
        """Raises DeviceError if the runtime is too old."""
        self._error_name = ctypes.CFUNCTYPE(c_char_p, c_int)(("hipGetErrorName", rocm.runtime))
        self._functions = {
            name: ctypes.CFUNCTYPE(c_int, *parameters)((name, rocm.runtime))
            for name, parameters in PARAMETERS.items()
            if hasattr(rocm.runtime, name)
        }
        version = c_int()
        self.call("hipRuntimeGetVersion", version)
        major, minor = divmod(version.value // 100_000, 100)
        self.version = f"{major}.{minor}.{version.value % 100_000}"
        if (major, minor) < _OLDEST_RELEASE or len(self._functions) < len(PARAMETERS):
            oldest = "{}.{}".format(*_OLDEST_RELEASE)
            raise DeviceError(f"HIP is {major}.{minor}, and {oldest} is the oldest that works ({rocm_layout().advice})")

    def status_of(self, name: str, *arguments: object) -> int:
        """Makes a call whose failure the caller deals with, or ignores."""
        return int(self._functions[name](*arguments))

    def _check(self, status: int) -> None:
        if status == Constant.hipErrorOutOfMemory:
            raise CardInUseError(self._error_name(status).decode())
        if status != Constant.hipSuccess:
            raise DeviceError(self._error_name(status).decode())

    def call(self, name: str, *arguments: object) -> None:
        """Raises DeviceError if the call fails."""
        self._check(self.status_of(name, *arguments))

    def new(self, name: str, *arguments: object) -> int:
        """Returns the pointer that a function leaves in its first parameter, which `arguments` do not include."""
        made = c_void_p()
        self.call(name, made, *arguments)
        return made.value or 0

    def is_ready(self, name: str, handle: object) -> bool:
        """Returns the answer of a query about a stream or an event."""
        status = self.status_of(name, handle)
        if status == Constant.hipErrorNotReady:
            return False
        self._check(status)
        return True
