"""What both vendors' compilers need: the kernels' sources, and a cache on the drive that keeps their machine code."""

import hashlib
import logging
from collections.abc import Callable, Collection
from pathlib import Path

from strata.kernels.abi import SOURCES
from strata.kernels.devices.base import Kernel
from strata.kernels.system import allowed_cpus
from strata.kernels.system.whole_file import write_whole
from strata.kernels.threads import CancellationCheck, map_in_threads

log = logging.getLogger(__name__)

_INCLUDE_FOLDERS = (SOURCES / "common", SOURCES / "cuda")

# A file of the cache holds this line, the SHA-256 of the machine code, and the code.
_MAGIC = b"strata cubin 1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size


def includable_files() -> dict[bytes, bytes]:
    """Returns the text of every file that a kernel can include, by its name.

    A compiler is given these texts, since on Windows it cannot open a folder whose name is not ASCII.
    """
    files = sorted(file for folder in _INCLUDE_FOLDERS for file in folder.iterdir())
    return {file.name.encode(): file.read_bytes() for file in files}


def sources_digest() -> str:
    """Returns a hash of every file that a kernel can include."""
    return hashlib.sha256(b"".join(includable_files().values())).hexdigest()


def _read_cached(path: Path) -> bytes | None:
    """Returns the code in a file of the cache, or None if that file is missing or damaged."""
    try:
        stored = path.read_bytes().removeprefix(_MAGIC)
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == hashlib.sha256(code).digest() else None


def compile_with_cache(
    kernels: Collection[Kernel],
    compile_kernel: Callable[[Kernel], bytes],
    toolchain: str,
    cache: Path,
    check_cancelled: CancellationCheck,
) -> dict[Kernel, bytes]:
    """Returns each kernel's machine code. What the cache lacks is compiled in parallel, and added to it.

    `toolchain` must name all but the sources that the code depends on. Cancellation keeps what has been compiled.
    """
    conditions = f"{sources_digest()} {toolchain}"
    write_errors: list[OSError] = []

    def cached_or_compiled(kernel: Kernel) -> bytes:
        path = cache / hashlib.sha256((conditions + kernel.source()).encode()).hexdigest()
        if cached := _read_cached(path):
            return cached
        code = compile_kernel(kernel)
        try:
            write_whole(path, _MAGIC + hashlib.sha256(code).digest() + code)
        except OSError as error:
            write_errors.append(error)
        return code

    compiled = map_in_threads(cached_or_compiled, kernels, len(allowed_cpus()), check_cancelled)
    if write_errors:
        log.warning("kernels cannot be kept in %s, so the next start compiles them again: %s", cache, write_errors[0])
    return dict(zip(kernels, compiled, strict=True))
