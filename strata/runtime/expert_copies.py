"""Copies of some of a layer's experts, in the form in which kernels find them (host_copies in steps.h's Moe)."""

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.devices.base import Device
from strata.kernels.sizes import WORD_BYTES, round_up
from strata.kernels.system import PAGE_BYTES, AnonymousMemory


class DriversMemory:
    """Page-locked RAM from a device's own allocator, for a card that cannot lock in place."""

    def __init__(self, device: Device, size_bytes: int) -> None:
        """Raises PageLockError if the driver refuses."""
        self.address, self.device_address = device.allocate_shared(size_bytes)
        self.size_bytes = size_bytes

    def close(self) -> None:
        """Does nothing, since the device frees this RAM: with `free_shared`, or when it is closed."""


class ExpertCopies:
    """RAM with a table of offsets, and after it some expert slots, which its owner fills and closes."""

    def __init__(
        self,
        slot_of_expert: dict[int, int],
        experts: int,
        slot_bytes: int,
        allocate: Callable[[int], AnonymousMemory | DriversMemory] = AnonymousMemory,
    ) -> None:
        """`slot_of_expert` counts the layer's `experts` from 0, and the slots too. Raises what `allocate` does."""
        table_bytes = round_up(WORD_BYTES * experts, PAGE_BYTES)
        self.slots = range(table_bytes, table_bytes + (1 + max(slot_of_expert.values())) * slot_bytes)
        self.memory = allocate(self.slots.stop + PAGE_BYTES)  # The CPU's kernels read past the last row.
        self.offsets: NDArray[np.int64] = np.zeros(experts, np.int64)  # of each expert's copy, or 0 if it has none
        self.offsets[list(slot_of_expert)] = table_bytes + slot_bytes * np.array(list(slot_of_expert.values()))
        table = (self.offsets // abi.SLOT_UNIT).astype(np.uint32)
        ctypes.memmove(self.memory.address, table.ctypes.data, table.nbytes)

    def close(self) -> None:
        self.memory.close()
