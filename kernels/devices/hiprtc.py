"""Compiles kernels for AMD's cards with hiprtc, which needs no GPU."""

import ctypes
import functools
from collections.abc import Collection
from pathlib import Path

from strata.kernels.devices.base import DeviceError, Kernel
from strata.kernels.devices.compiling import compile_with_cache, includable_files
from strata.kernels.devices.rocm import Rocm
from strata.kernels.threads import CancellationCheck

# The experts' bits must be the CPU's. So contraction is off, division is exact, and subnormal numbers are kept.
_OPTIONS = (
    "-std=c++20",
    "-O3",
    "-ffp-contract=off",
    "-fhip-fp32-correctly-rounded-divide-sqrt",
    "-fno-gpu-flush-denormals-to-zero",
    "-fno-strict-aliasing",
    "-Wno-c++11-narrowing",
)
_SUCCESS = 0


def _strings(strings: Collection[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(strings))(*strings)


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if (status := library[name](*arguments)) != _SUCCESS:
        raise DeviceError(f"{name} failed with status {status}")


def _output(library: ctypes.CDLL, program: ctypes.c_void_p, getter: str) -> bytes:
    size_bytes = ctypes.c_size_t()
    _call(library, f"{getter}Size", program, ctypes.byref(size_bytes))
    output = ctypes.create_string_buffer(size_bytes.value + 1)
    _call(library, getter, program, output)
    return output.raw[: size_bytes.value]


def compile_code_object(rocm: Rocm, kernel: Kernel, target: str) -> bytes:
    """Returns the kernel's machine code for a target such as gfx1100. Raises DeviceError with the compiler's log."""
    library = rocm.compiler
    files = includable_files()
    options = [option.encode() for option in (*_OPTIONS, f"--offload-arch={target}")]
    program = ctypes.c_void_p()
    headers = (len(files), _strings(files.values()), _strings(files.keys()))
    _call(library, "hiprtcCreateProgram", ctypes.byref(program), kernel.source().encode(), b"kernel.hip", *headers)
    try:
        if library.hiprtcCompileProgram(program, len(options), _strings(options)) != _SUCCESS:
            messages = _output(library, program, "hiprtcGetProgramLog").decode(errors="replace")
            raise DeviceError(f"the kernel {kernel.name} does not compile for {target}:\n{messages}")
        return _output(library, program, "hiprtcGetCode")
    finally:
        library.hiprtcDestroyProgram(ctypes.byref(program))


def code_objects(
    rocm: Rocm, kernels: Collection[Kernel], target: str, cache: Path, check_cancelled: CancellationCheck
) -> dict[Kernel, bytes]:
    """Returns each kernel's machine code, by way of the cache."""
    compile_kernel = functools.partial(compile_code_object, rocm, target=target)
    toolchain = f"{_OPTIONS} {target} {rocm.compiler_identity}"
    return compile_with_cache(kernels, compile_kernel, toolchain, cache, check_cancelled)
