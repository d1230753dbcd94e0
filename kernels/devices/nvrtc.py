"""Compiles kernels with NVRTC, which needs no GPU, and keeps the cubins on disk."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
from cuda.bindings import nvrtc

from strata.kernels.abi import SOURCES
from strata.kernels.system.whole_file import write_whole

log = logging.getLogger(__name__)
_MAGIC = b"strata cubin 1\n"
# No contraction: where a kernel wants a fused multiply-add it says so, and the CPU does the same.
_OPTIONS = ("--std=c++17", "--fmad=false", "-default-device", f"-I{SOURCES / 'common'}", f"-I{SOURCES / 'cuda'}")


@attrs.frozen(cache_hash=True)
class Kernel:
    """One function of a .cu file, specialised by constants."""

    file: str
    name: str
    arguments: str  # the struct that it takes
    constants: tuple[tuple[str, int | str], ...]

    def source(self) -> str:
        defines = "".join(f"#define {name} {value}\n" for name, value in self.constants)
        entry = f"ENTRY({self.name}, {self.arguments})\n"
        return f'{defines}#define BUILD_{self.name.upper()}\n#include "{self.file}"\n{entry}'


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


def compile_cubin(kernel: Kernel, architecture: int, as_ptx: bool = False) -> bytes:
    """PTX also runs on later cards."""
    options = [option.encode() for option in (*_OPTIONS, f"-arch={'compute' if as_ptx else 'sm'}_{architecture}")]
    program = _checked(nvrtc.nvrtcCreateProgram(kernel.source().encode(), b"kernel.cu", 0, [], []))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"{kernel} does not compile for sm_{architecture}:\n{log.decode(errors='replace')}")
        size, get = (
            (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX) if as_ptx else (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        )
        cubin = bytearray(_checked(size(program)))
        _checked(get(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def sources_digest() -> str:
    files = sorted([*(SOURCES / "common").iterdir(), *(SOURCES / "cuda").iterdir()])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def cubins(kernels: Collection[Kernel], architecture: int, cache: Path) -> dict[Kernel, bytes]:
    """Each kernel's cubin. Those that the cache lacks, or holds damaged, are compiled in parallel."""
    setting = f"{sources_digest()} {_OPTIONS[:-2]} {architecture} {_checked(nvrtc.nvrtcVersion())}"
    failures: list[OSError] = []

    def fetch(kernel: Kernel) -> bytes:
        path = cache / hashlib.sha256((setting + kernel.source()).encode()).hexdigest()
        with contextlib.suppress(OSError):
            stored = path.read_bytes().removeprefix(_MAGIC)
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                return stored[32:]
        cubin = compile_cubin(kernel, architecture)
        try:
            write_whole(path, _MAGIC + hashlib.sha256(cubin).digest() + cubin)
        except OSError as error:
            failures.append(error)
        return cubin

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        compiled = dict(zip(kernels, threads.map(fetch, kernels), strict=True))
    if failures:
        log.warning("kernels cannot be kept in %s, so the next start compiles them again: %s", cache, failures[0])
    return compiled
