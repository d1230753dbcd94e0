"""Large memory on Windows: committed pages, views of files, and what can be said to the file cache."""

import contextlib
import ctypes
import errno
import functools
import mmap
import msvcrt
import os
import weakref
from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, ULONG
from typing import BinaryIO

from strata.kernels.sizes import GIB, MIB, round_up
from strata.kernels.system.base import PAGE_BYTES, whole_pages
from strata.kernels.system.mapping_guard import guarded
from strata.kernels.system.windows.ram import available_commit_bytes
from strata.kernels.system.windows.win32 import CloseHandle, GetCurrentProcess, checked, declare, last_error

CreateEventW = declare("kernel32", "CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPCWSTR)
CreateFileMappingW = declare("kernel32", "CreateFileMappingW", HANDLE, HANDLE, LPVOID, DWORD, DWORD, DWORD, LPCWSTR)
GetOverlappedResult = declare("kernel32", "GetOverlappedResult", BOOL, HANDLE, LPVOID, LPVOID, BOOL)
MapViewOfFile = declare("kernel32", "MapViewOfFile", LPVOID, HANDLE, DWORD, DWORD, DWORD, c_size_t)
PrefetchVirtualMemory = declare("kernel32", "PrefetchVirtualMemory", BOOL, HANDLE, c_size_t, LPVOID, ULONG)
ReadFile = declare("kernel32", "ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
ReOpenFile = declare("kernel32", "ReOpenFile", HANDLE, HANDLE, DWORD, DWORD, DWORD)
UnmapViewOfFile = declare("kernel32", "UnmapViewOfFile", BOOL, LPVOID)
VirtualAlloc = declare("kernel32", "VirtualAlloc", LPVOID, LPVOID, c_size_t, DWORD, DWORD)
VirtualFree = declare("kernel32", "VirtualFree", BOOL, LPVOID, c_size_t, DWORD)
VirtualUnlock = declare("kernel32", "VirtualUnlock", BOOL, LPVOID, c_size_t)

_GENERIC_READ = 0x80000000
_FILE_SHARE_READ = 1
_FILE_FLAG_OVERLAPPED = 0x40000000
_FILE_FLAG_RANDOM_ACCESS = 0x10000000
_FILE_MAP_READ = 4
_PAGE_READONLY = 2
_PAGE_READWRITE = 4
_MEM_COMMIT = 0x1000
_MEM_RESERVE = 0x2000
_MEM_RELEASE = 0x8000
_MEM_RESET = 0x80000
_ERROR_IO_PENDING = 997
_DWORD_VALUES = 1 << 32
_MOST_READ_BYTES = 16 * MIB  # Windows locks the whole target of a read, and refuses very large ones.


class _Overlapped(ctypes.Structure):
    _fields_ = (("status", c_size_t), ("done_bytes", c_size_t), ("offset", ctypes.c_uint64), ("event", HANDLE))


class _MemoryRange(ctypes.Structure):
    _fields_ = (("address", LPVOID), ("size_bytes", c_size_t))


class AnonymousMemory:
    """Whole pages of zeros. They are committed at once, but take RAM only when they are first written."""

    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = round_up(max(size_bytes, 1), PAGE_BYTES)
        self.address: int = VirtualAlloc(None, self.size_bytes, _MEM_RESERVE | _MEM_COMMIT, _PAGE_READWRITE)
        if not self.address:
            raise OSError(
                errno.ENOMEM,
                f"Windows refuses {self.size_bytes / GIB:.1f} GiB, since RAM and the page file together have "
                f"{available_commit_bytes() / GIB:.1f} GiB left. Close other programs, or enlarge the page file",
            )
        self._release = weakref.finalize(self, VirtualFree, self.address, 0, _MEM_RELEASE)
        self._release.atexit = False  # Native threads may still be using the memory then.

    def discard(self, pages: range) -> None:
        """Gives back the RAM of these bytes, which are whole pages and not locked. They may then hold anything."""
        VirtualAlloc(self.address + pages.start, len(pages), _MEM_RESET, _PAGE_READWRITE)
        forget_pages(range(self.address + pages.start, self.address + pages.stop))

    def close(self) -> None:
        self._release()


class MappableFile:
    """An open file and its views. Closing it unmaps them. Until then, Windows lets nobody write to it or remove it.

    If a mapped page cannot be read, because the drive has failed or was unplugged, the process does not die: that view
    reads as zeros from then on, and `has_faulted` says so (see mapping_guard.c).
    """

    def __init__(self, file: BinaryIO) -> None:
        """Takes over a file that is open for reading. Raises OSError if another program has it open for writing."""
        self.descriptor = file.fileno()
        self._faulted = ctypes.c_int()
        with contextlib.ExitStack() as owned:
            self._owned = owned
            owned.enter_context(file)
            self._size_bytes = os.fstat(self.descriptor).st_size
            self._handle = self._reopen(_FILE_FLAG_OVERLAPPED)
            self._section = checked(CreateFileMappingW(self._handle, None, _PAGE_READONLY, 0, 0, None))
            owned.callback(CloseHandle, self._section)
            self._owned = owned.pop_all()

    def _reopen(self, flags: int) -> int:
        """Returns another handle of the same file. Reads through an overlapped one do not wait for each other."""
        handle = checked(ReOpenFile(msvcrt.get_osfhandle(self.descriptor), _GENERIC_READ, _FILE_SHARE_READ, flags))
        self._owned.callback(CloseHandle, handle)
        return handle

    def close(self) -> None:
        self._owned.close()

    @property
    def has_faulted(self) -> bool:
        return bool(self._faulted.value)

    def map(self, span: range) -> int:
        """Maps these bytes for reading, and returns the address of the first."""
        first = span.start - span.start % mmap.ALLOCATIONGRANULARITY
        size_bytes = min(whole_pages(span).stop, self._size_bytes) - first
        high, low = divmod(first, _DWORD_VALUES)
        start = checked(MapViewOfFile(self._section, _FILE_MAP_READ, high, low, size_bytes))
        self._owned.callback(_unmap, start)
        self._owned.enter_context(guarded(start, round_up(size_bytes, PAGE_BYTES), self._faulted))
        return start + span.start - first

    def read_into(self, address: int, span: range) -> None:
        """Copies these bytes to an address, as far as the file has them. Several threads may do so at once."""
        end = min(span.stop, self._size_bytes)
        event = checked(CreateEventW(None, True, False, None))
        try:
            for start in range(span.start, end, _MOST_READ_BYTES):
                read = _Overlapped(offset=start, event=event)
                size_bytes = min(_MOST_READ_BYTES, end - start)
                is_done = ReadFile(self._handle, address + start - span.start, size_bytes, None, ctypes.byref(read))
                if not is_done and ctypes.get_last_error() != _ERROR_IO_PENDING:
                    raise last_error()
                checked(GetOverlappedResult(self._handle, ctypes.byref(read), ctypes.byref(DWORD()), True))
        finally:
            CloseHandle(event)

    def handle_for_random_reads(self) -> int:
        """Returns what the CPU library needs to read the file. Such a read brings in no neighbouring pages."""
        return self._reopen(_FILE_FLAG_OVERLAPPED | _FILE_FLAG_RANDOM_ACCESS)

    @functools.cached_property
    def _whole_view(self) -> int:
        return self.map(range(self._size_bytes))

    def read_ahead(self, span: range) -> None:
        """Starts to bring these bytes into the file cache with large reads, and not a page fault at a time."""
        wanted = _MemoryRange(self._whole_view + span.start, min(span.stop, self._size_bytes) - span.start)
        PrefetchVirtualMemory(GetCurrentProcess(), 1, ctypes.byref(wanted), 0)

    def drop_from_cache(self, span: range) -> None:
        """Does nothing, as Windows has no such call. After `forget_pages`, it counts the pages as free all the same."""


def _unmap(start: int) -> None:
    if not UnmapViewOfFile(start):  # The guard has put zeros in the view's place.
        VirtualFree(start, 0, _MEM_RELEASE)


def expect_random_faults(addresses: range) -> None:
    """Does nothing, as Windows takes no such advice. A page fault there reads only a few neighbouring pages anyway."""


def map_pages_now(addresses: range) -> None:
    """Does nothing, as Windows has no such call. Its driver locks copies of the experts, and not the mapped pages."""


def forget_pages(addresses: range) -> None:
    """Lets go of the pages in this part of a mapped file. They are mapped again when they are next read."""
    pages = whole_pages(addresses)
    VirtualUnlock(pages.start, len(pages))  # For pages that are not locked, this takes them out of the working set.
