"""Compiles kernels with NVRTC, which needs no GPU, and keeps the cubins on the drive for the next start."""

import hashlib
import logging
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from strata.kernels.abi import SOURCES
from strata.kernels.devices.base import Kernel
from strata.kernels.system import allowed_cpus
from strata.kernels.system.whole_file import write_whole
from strata.kernels.threads import CancellationCheck, map_in_threads

log = logging.getLogger(__name__)

# Contraction is off: where a kernel wants a fused multiply-add it says so, and the CPU does the same.
_OPTIONS = ("--std=c++20", "--fmad=false", "-default-device")
_INCLUDE_FOLDERS = (SOURCES / "common", SOURCES / "cuda")

# A file of the cache holds this line, the SHA-256 of the cubin, and the cubin.
_MAGIC = b"strata cubin 1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size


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


def _includable_files() -> list[Path]:
    return sorted(file for folder in _INCLUDE_FOLDERS for file in folder.iterdir())


def compile_cubin(kernel: Kernel, architecture: int, *, as_ptx: bool = False) -> bytes:
    """Returns the kernel's machine code for one architecture, or else its PTX, which later cards can run too."""
    target = f"compute_{architecture}" if as_ptx else f"sm_{architecture}"
    options = [*_OPTIONS, f"-arch={target}"]
    # NVRTC is given the files' text, since on Windows it cannot open a folder whose name is not ASCII.
    files = _includable_files()
    texts = [file.read_bytes() for file in files]
    names = [file.name.encode() for file in files]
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


def sources_digest() -> str:
    """Returns a hash of every file that a kernel can include."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in _includable_files())).hexdigest()


def _read_cached(path: Path) -> bytes | None:
    """Returns the cubin in a file of the cache, or None if that file is missing or damaged."""
    try:
        stored = path.read_bytes().removeprefix(_MAGIC)
    except OSError:
        return None
    cubin = stored[_DIGEST_BYTES:]
    return cubin if stored[:_DIGEST_BYTES] == hashlib.sha256(cubin).digest() else None


def cubins(
    kernels: Collection[Kernel],
    architecture: int,
    cache: Path,
    check_cancelled: CancellationCheck,
    *,
    as_ptx: bool = False,
) -> dict[Kernel, bytes]:
    """Returns each kernel's cubin. Those that the cache lacks are compiled in parallel, and added to it.

    Cancellation keeps what has been compiled so far.
    """
    toolchain = f"{sources_digest()} {_OPTIONS} {architecture} {as_ptx} {_checked(nvrtc.nvrtcVersion())}"
    write_errors: list[OSError] = []

    def cached_or_compiled(kernel: Kernel) -> bytes:
        path = cache / hashlib.sha256((toolchain + kernel.source()).encode()).hexdigest()
        if cached := _read_cached(path):
            return cached
        cubin = compile_cubin(kernel, architecture, as_ptx=as_ptx)
        try:
            write_whole(path, _MAGIC + hashlib.sha256(cubin).digest() + cubin)
        except OSError as error:
            write_errors.append(error)
        return cubin

    compiled = map_in_threads(cached_or_compiled, kernels, len(allowed_cpus()), check_cancelled)
    if write_errors:
        log.warning("kernels cannot be kept in %s, so the next start compiles them again: %s", cache, write_errors[0])
    return dict(zip(kernels, compiled, strict=True))
