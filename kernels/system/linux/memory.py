"""Large memory on Linux: anonymous pages, mapped files, and advice to the file cache."""

import contextlib
import ctypes
import functools
import mmap
import os
from typing import BinaryIO

from strata.kernels import abi
from strata.kernels.sizes import round_up
from strata.kernels.system.base import PAGE_BYTES, whole_pages
from strata.kernels.system.mapping_guard import guarded

_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_READ = 22


@functools.cache
def _libc() -> ctypes.CDLL:
    """Python's own `mmap` keeps a file descriptor for each mapping, and a model has hundreds of mappings."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


class AnonymousMemory:
    """Whole pages of zeros, which take RAM only when they are first written."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = round_up(max(size_bytes, 1), PAGE_BYTES)
        self._mapping = mmap.mmap(-1, self.size_bytes, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # The kernel may have no huge pages.
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))

    def discard(self, pages: range) -> None:
        """Gives back the RAM of these bytes, which are whole pages and not locked. They may then hold anything."""
        self._mapping.madvise(mmap.MADV_DONTNEED, pages.start, len(pages))

    def close(self) -> None:
        self._mapping.close()


class MappableFile:
    """An open file and its mappings. Closing it unmaps them.

    If a mapped page cannot be read, because the file was cut short or the drive has failed, the process does not die of
    SIGBUS: that mapping reads as zeros from then on, and `has_faulted` says so (see mapping_guard.c).
    """

    def __init__(self, file: BinaryIO) -> None:
        """Takes over a file that is open for reading."""
        self.descriptor = file.fileno()
        self._faulted = ctypes.c_int()
        self._owned = contextlib.ExitStack()
        self._owned.enter_context(file)

    def close(self) -> None:
        self._owned.close()

    @property
    def has_faulted(self) -> bool:
        return bool(self._faulted.value)

    def map(self, span: range) -> int:
        """Maps these bytes for reading, and returns the address of the first."""
        pages = whole_pages(span)
        start: int = _libc().mmap(None, len(pages), mmap.PROT_READ, mmap.MAP_SHARED, self.descriptor, pages.start)
        if start == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._owned.callback(_libc().munmap, start, len(pages))
        self._owned.enter_context(guarded(start, len(pages), self._faulted))
        return start + span.start - pages.start

    def read_into(self, address: int, span: range) -> None:
        """Copies these bytes to an address, as far as the file has them."""
        target = memoryview((ctypes.c_char * len(span)).from_address(address))
        done = 0
        while done < len(span) and (count := os.preadv(self.descriptor, [target[done:]], span.start + done)):
            done += count

    def handle_for_random_reads(self) -> int:
        """Returns what the CPU library needs to read the file. From now on, a read brings in no neighbouring pages."""
        os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return self.descriptor

    def read_ahead(self, span: range) -> None:
        """Starts to bring these bytes into the file cache with large reads, and not a page fault at a time."""
        pages = whole_pages(span)
        for start in pages[:: abi.READ_AHEAD_BYTES]:
            size_bytes = min(abi.READ_AHEAD_BYTES, pages.stop - start)
            os.posix_fadvise(self.descriptor, start, size_bytes, os.POSIX_FADV_WILLNEED)

    def drop_from_cache(self, span: range) -> None:
        """Takes these bytes' pages out of the file cache. Those that are mapped need `forget_pages` first."""
        pages = whole_pages(span)
        os.posix_fadvise(self.descriptor, pages.start, len(pages), os.POSIX_FADV_DONTNEED)


def expect_random_faults(addresses: range) -> None:
    """Makes a page fault in this part of a mapped file read no neighbouring pages."""
    pages = whole_pages(addresses)
    _libc().madvise(pages.start, len(pages), mmap.MADV_RANDOM)


def map_pages_now(addresses: range) -> None:
    """Takes the page faults of this part of a mapped file in one call. Linux before 5.14 leaves them for later."""
    pages = whole_pages(addresses)
    _libc().madvise(pages.start, len(pages), _MADV_POPULATE_READ)


def forget_pages(addresses: range) -> None:
    """Lets go of the pages in this part of a mapped file. They are mapped again when they are next read."""
    pages = whole_pages(addresses)
    _libc().madvise(pages.start, len(pages), mmap.MADV_DONTNEED)
