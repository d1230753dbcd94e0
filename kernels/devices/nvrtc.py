"""Compiles kernels for NVIDIA's cards with NVRTC, which needs no GPU."""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from strata.kernels.devices.base import Kernel
from strata.kernels.devices.compiling import compile_with_cache, includable_files
from strata.kernels.threads import CancellationCheck

# Contraction is off: where a kernel wants a fused multiply-add it says so, and the CPU does the same.
_OPTIONS = ("--std=c++20", "--fmad=false", "-default-device")


def _checked(returned: tuple[Any, ...]) -> Any:
    """Returns an NVRTC call's output, or a tuple of them if it has several."""
    status = returned[0]
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return returned[1] if len(returned) == 2 else returned[1:]


def _output(program: Any, get_size: Callable[..., Any], get_bytes: Callable[..., Any]) -> bytes:
    output = bytearray(_checked(get_size(program)))
    _checked(get_bytes(program, output))
    return bytes(output)


def compile_cubin(kernel: Kernel, architecture: int, *, as_ptx: bool = False) -> bytes:
    """Returns the kernel's machine code for one architecture, or else its PTX, which later cards can run too."""
    target = f"compute_{architecture}" if as_ptx else f"sm_{architecture}"
    options = [*_OPTIONS, f"-arch={target}"]
    files = includable_files()
    texts = list(files.values())
    names = list(files)
    program = _checked(nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel.cu", len(files), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            messages = _output(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(f"{kernel} does not compile for {target}:\n{messages.decode(errors='replace')}")
        if as_ptx:
            return _output(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return _output(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubins(
    kernels: Collection[Kernel],
    architecture: int,
    cache: Path,
    check_cancelled: CancellationCheck,
    *,
    as_ptx: bool = False,
) -> dict[Kernel, bytes]:
    """Returns each kernel's cubin, by way of the cache."""
    compile_kernel = functools.partial(compile_cubin, architecture=architecture, as_ptx=as_ptx)
    toolchain = f"{_OPTIONS} {architecture} {as_ptx} {_checked(nvrtc.nvrtcVersion())}"
    return compile_with_cache(kernels, compile_kernel, toolchain, cache, check_cancelled)
