"""Python's side of mapping_guard.c, which keeps the process alive when a page of a mapped file cannot be read."""

import contextlib
import ctypes
import errno
import functools
from collections.abc import Iterator

from strata.kernels.system.libraries import load_library


@functools.cache
def _library() -> ctypes.CDLL:
    library = load_library("mapping_guard")
    library.mapping_guard_add.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_void_p]
    library.mapping_guard_add.restype = ctypes.c_bool
    library.mapping_guard_remove.argtypes = [ctypes.c_size_t]
    return library


@contextlib.contextmanager
def guarded(start: int, size_bytes: int, faulted: ctypes.c_int) -> Iterator[None]:
    """During the block, a read of this mapping that fails sets `faulted`, and the mapping then reads as zeros."""
    if not _library().mapping_guard_add(start, size_bytes, ctypes.addressof(faulted)):
        raise OSError(errno.ENOMEM, "Too many files are mapped")
    try:
        yield
    finally:
        _library().mapping_guard_remove(start)
