"""Asks WDDM, the driver model of Windows, for this process's memory budgets on a card.

WSL2 passes the same calls on to Windows, so only the library's name differs. The structs are those of d3dkmthk.h.
"""

import contextlib
import ctypes
from typing import NamedTuple

LUID_BYTES = 8

_LIBRARIES = ("gdi32.dll", "libdxcore.so")  # Windows', and WSL2's
_SUCCESS = 0
_LOCAL_SEGMENTS = 0  # VRAM
_NON_LOCAL_SEGMENTS = 1  # the RAM that is page-locked for the card


class _OpenAdapterFromLuid(ctypes.Structure):
    _fields_ = (("luid", ctypes.c_uint8 * LUID_BYTES), ("adapter", ctypes.c_uint32))


class _QueryVideoMemoryInfo(ctypes.Structure):
    _fields_ = (
        ("process", ctypes.c_void_p),  # null for this one
        ("adapter", ctypes.c_uint32),
        ("segment_group", ctypes.c_uint32),
        ("budget", ctypes.c_uint64),
        ("current_usage", ctypes.c_uint64),
        ("current_reservation", ctypes.c_uint64),
        ("available_for_reservation", ctypes.c_uint64),
        ("physical_adapter_index", ctypes.c_uint32),
    )


class BudgetsLeft(NamedTuple):
    """Each budget less what the process uses of it."""

    local_bytes: int
    non_local_bytes: int


class Adapter:
    """A card as WDDM knows it. Whoever calls `open_adapter` closes it."""

    def __init__(self, library: ctypes.CDLL, handle: int) -> None:
        self._library = library
        self._handle = handle

    def close(self) -> None:
        self._library.D3DKMTCloseAdapter(ctypes.byref(ctypes.c_uint32(self._handle)))

    def budgets_left(self) -> BudgetsLeft | None:
        """Returns None if Windows does not tell. It changes the budgets as other programs come and go."""
        left = []
        for segment_group in (_LOCAL_SEGMENTS, _NON_LOCAL_SEGMENTS):
            query = _QueryVideoMemoryInfo(adapter=self._handle, segment_group=segment_group)
            if self._library.D3DKMTQueryVideoMemoryInfo(ctypes.byref(query)) != _SUCCESS or not query.budget:
                return None
            left.append(query.budget - query.current_usage)
        return BudgetsLeft(*left)


def open_adapter(luid: bytes) -> Adapter | None:
    """Returns the card with this locally unique identifier, or None if WDDM does not drive it."""
    opening = _OpenAdapterFromLuid(luid=tuple(luid))
    for name in _LIBRARIES:
        with contextlib.suppress(OSError, AttributeError):
            library = ctypes.CDLL(name)
            if library.D3DKMTOpenAdapterFromLuid(ctypes.byref(opening)) == _SUCCESS:
                return Adapter(library, opening.adapter)
    return None
