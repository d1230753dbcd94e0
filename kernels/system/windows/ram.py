"""How much RAM and commit Windows leaves to this process.

Windows never promises more memory than RAM and the page file hold together. Memory that a process allocates is charged
to that commit limit at once, touched or not. Mapped files are not charged.
"""

import ctypes
from collections.abc import Mapping
from ctypes.wintypes import BOOL, DWORD, LPVOID
from pathlib import Path

from strata.kernels.system.windows.win32 import checked, declare

GlobalMemoryStatusEx = declare("kernel32", "GlobalMemoryStatusEx", BOOL, LPVOID)


class _MemoryStatus(ctypes.Structure):
    _fields_ = (
        ("length", DWORD),
        ("memory_load", DWORD),
        ("total_physical", ctypes.c_uint64),
        ("available_physical", ctypes.c_uint64),
        ("total_page_file", ctypes.c_uint64),
        ("available_page_file", ctypes.c_uint64),  # despite its name, what this process can still commit
        ("total_virtual", ctypes.c_uint64),
        ("available_virtual", ctypes.c_uint64),
        ("available_extended_virtual", ctypes.c_uint64),
    )


def _status() -> _MemoryStatus:
    status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
    checked(GlobalMemoryStatusEx(ctypes.byref(status)))
    return status


def available_ram_bytes(model_sizes: Mapping[Path, int]) -> int:
    """Returns the free RAM and the file cache's standby list. Windows has no tmpfs, so the model's files add none."""
    return int(_status().available_physical)


def available_commit_bytes() -> float:
    """Returns how much more this process can allocate, unless Windows enlarges the page file."""
    return int(_status().available_page_file)
