"""The model's tensors as the host sees them: mapped from the files, and page-locked where the GPU is to read them."""

import contextlib
import ctypes
import functools
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError
from strata.files.identity import FileIdentity
from strata.kernels import abi
from strata.kernels.devices.base import Copy, Device, PageLockError
from strata.kernels.steps import Buffer, Kind
from strata.kernels.system import (
    PAGE_BYTES,
    AnonymousMemory,
    MappableFile,
    expect_random_faults,
    forget_pages,
    map_pages_now,
    whole_pages,
)
from strata.kernels.threads import CancellationCheck, map_in_threads
from strata.program.program import Program
from strata.runtime.expert_copies import DriversMemory, ExpertCopies

_LOCKING_THREADS = 4


class _Lock(NamedTuple):
    """Page-locked pages, by the addresses of the first."""

    host_address: int
    device_address: int
    size_bytes: int


class HostWeights:
    """Keeps a model's files open and mapped. The loader owns it.

    The files are those whose headers were read, whatever has become of their names since. Their bytes can still be
    changed from outside, which `check_unchanged` notices.
    """

    def __init__(self, program: Program) -> None:
        """Raises SetupError if a file has changed since its header was read, and OSError if it cannot be mapped."""
        self._program = program
        self._files: dict[FileIdentity, MappableFile] = {}
        self._whole_mappings: dict[FileIdentity, int] = {}
        self._locks: dict[Buffer, _Lock] = {}  # by tensor, or by a layer's buffer for copies
        self._copies: dict[int, ExpertCopies] = {}  # by layer
        self.is_locked = np.zeros(program.shape.all_experts, bool)  # whether the GPU can fetch each expert
        with contextlib.ExitStack() as owned:
            self._owned = owned
            for identity in {self._identity_of(buffer) for buffer in program.tensors}:
                self._files[identity] = self._open(identity)
                self._whole_mappings[identity] = self._files[identity].map(range(identity.size_bytes))
            self._mapped_at = {buffer: self._map(buffer) for buffer in program.tensors}
            self._owned = owned.pop_all()

    def close(self) -> None:
        """Unmaps everything. Close the device first, since that unlocks the pages."""
        for copies in self._copies.values():
            copies.close()
        self._owned.close()

    def _identity_of(self, buffer: Buffer) -> FileIdentity:
        identity = self._program.tensors[buffer].file
        assert identity, "the tensor was only laid out"
        return identity

    def _file_of(self, buffer: Buffer) -> MappableFile:
        return self._files[self._identity_of(buffer)]

    def _open(self, identity: FileIdentity) -> MappableFile:
        return self._owned.enter_context(contextlib.closing(MappableFile(identity.open())))

    def _map(self, buffer: Buffer) -> int:
        """Returns a tensor's address. The n-gram table is read row by row, and its address is the file's handle."""
        tensor = self._program.tensors[buffer]
        identity = self._identity_of(buffer)
        if buffer.kind is Kind.FILE:
            return self._open(identity).handle_for_random_reads()
        if buffer.kind is not Kind.EXPERTS:
            return self._whole_mappings[identity] + tensor.offset
        # Neighbouring tensors share a page, but an address can be locked only once, and the driver refuses a copy that
        # starts in a locked page and ends outside. So each tensor of experts has a mapping of its own. That has a page
        # to spare, since the CPU's kernels may read a few bytes past the last row.
        end = min(tensor.offset + tensor.size_bytes + PAGE_BYTES, identity.size_bytes)
        return self._file_of(buffer).map(range(tensor.offset, end))

    def check_unchanged(self) -> None:
        """Raises EngineError if anything that was read from the files so far may be wrong.

        A write changes a file's time before its bytes, so a result that was computed before this call passes is sound.
        """
        for identity, file in self._files.items():
            if cause := identity.change_in(file.descriptor):
                raise EngineError(f"{identity.path} was {cause} while it was in use. Check it, and start again.")
            if file.has_faulted:
                raise EngineError(f"{identity.path} could not be read. Check its drive, and start again.")

    # Addresses. Locking may move experts, so ask for these afterwards.

    def host_addresses(self) -> dict[Buffer, int]:
        """Returns where the CPU reads each tensor, and each layer's copies."""
        layers = self._program.layers
        return self._mapped_at | {layers[layer].copies: copies.memory.address for layer, copies in self._copies.items()}

    def device_addresses(self) -> dict[Buffer, int]:
        """Returns where the GPU reads those of them that are page-locked."""
        on_host = self.host_addresses()
        return {
            buffer: lock.device_address + on_host[buffer] - lock.host_address for buffer, lock in self._locks.items()
        }

    @functools.cached_property
    def _copies_into_a_slot(self) -> NDArray[np.int64]:
        """Has, by expert and matrix, the fields of the Copy that would bring it into an expert slot at address 0."""
        addresses = self.host_addresses()
        layers = []
        for number, layer in enumerate(self._program.layers):
            experts = np.arange(len(self._program.shape.numbers(number)))
            sizes = np.array([matrix.first.size_bytes for matrix in layer.matrices])
            targets = sizes.cumsum() - sizes
            firsts = [addresses[matrix.first.data.buffer] + matrix.first.data.offset for matrix in layer.matrices]
            sources = firsts + np.outer(experts, [matrix.stride_bytes for matrix in layer.matrices])
            if copies := self._copies.get(number):
                has_copy = copies.offsets > 0
                sources[has_copy] = copies.memory.address + copies.offsets[has_copy, None] + targets
            layers.append(np.stack(np.broadcast_arrays(targets, sources, sizes), axis=-1))
        return np.concatenate(layers)

    def copies_for(self, swaps: NDArray[np.int64], arena: int) -> NDArray[np.int64]:
        """Takes rows of a Swap's fields, and returns the rows of a Copy's fields that carry them out."""
        experts, places = swaps.T
        slot_addresses = arena + (places - abi.AT_VRAM) * abi.SLOT_UNIT
        copies: NDArray[np.int64] = self._copies_into_a_slot[experts]
        copies[:, :, Copy._fields.index("target")] += slot_addresses[:, None]
        return copies.reshape(-1, len(Copy._fields))

    # The file cache

    def read_ahead(self, buffer: Buffer, part: range) -> None:
        """Starts to bring these bytes of a tensor into RAM."""
        tensor = self._program.tensors[buffer]
        self._file_of(buffer).read_ahead(range(tensor.offset + part.start, tensor.offset + part.stop))

    def map_now(self, buffer: Buffer) -> None:
        """Takes a tensor's page faults, which the driver would take one by one when it copies or locks the pages."""
        address = self._mapped_at[buffer]
        map_pages_now(range(address, address + buffer.size_bytes))

    def read_only_as_asked(self) -> None:
        """Makes a page fault in an expert read no neighbouring pages, for when RAM cannot hold all the experts."""
        for buffer, address in self._mapped_at.items():
            if buffer.kind is Kind.EXPERTS:
                expect_random_faults(range(address, address + buffer.size_bytes))

    def drop(self, buffer: Buffer, part: range) -> None:
        """Takes these bytes of a tensor out of RAM, with the pages that they share with their neighbours."""
        tensor = self._program.tensors[buffer]
        if buffer.kind is not Kind.FILE:
            address = self._mapped_at[buffer]
            forget_pages(range(address + part.start, address + part.stop))
        self._file_of(buffer).drop_from_cache(range(tensor.offset + part.start, tensor.offset + part.stop))

    # Page locks. All experts can be locked where they are mapped, and any choice of them as copies. Both ways return
    # None if they succeed. If the driver refuses, they unlock all again, and return a number of bytes that it may take.

    @property
    def locked_bytes(self) -> int:
        return sum(lock.size_bytes for lock in self._locks.values())

    def are_locked(self, experts: NDArray[np.int64]) -> bool:
        """Returns whether all the experts with these numbers are page-locked."""
        return bool(self.is_locked[experts].all())

    def lock_in_place(self, device: Device, check_cancelled: CancellationCheck) -> int | None:
        """Locks the file's own pages. Some drivers refuse any that are read-only, and then the result is 0."""
        refused = threading.Event()

        def lock_tensor(buffer: Buffer) -> None:
            address = self._mapped_at[buffer]
            pages = whole_pages(range(address, address + buffer.size_bytes))
            if refused.is_set() or not self._lock(device, buffer, pages, read_only=True):
                refused.set()

        tensors = [buffer for buffer in self._program.tensors if buffer.kind is Kind.EXPERTS]
        map_in_threads(lock_tensor, tensors, _LOCKING_THREADS, check_cancelled)
        if refused.is_set():
            return self._unlock_all(device)
        self.is_locked[:] = True
        return None

    def lock_tower(self, device: Device) -> None:
        """Locks the vision tower's files if the driver allows it, which makes their copies several times as fast.

        Call it last, since `locked_bytes` and a refusal of the experts leave these pages out.
        """
        for identity in {self._identity_of(buffer) for buffer in self._program.tensors if buffer.kind is Kind.TOWER}:
            address = self._whole_mappings[identity]
            pages = whole_pages(range(address, address + identity.size_bytes))
            device.lock(pages.start, len(pages), read_only=True)

    def lock_copies(
        self, device: Device, is_chosen: NDArray[np.bool_], check_cancelled: CancellationCheck
    ) -> int | None:
        """Moves the chosen experts from the file cache into locked RAM. It copies none until it has all that RAM."""
        shape = self._program.shape
        chosen = {layer: np.flatnonzero(is_chosen[shape.numbers(layer)]) for layer in range(len(self._program.layers))}
        layers = [layer for layer, experts in chosen.items() if len(experts)]
        refused_bytes: list[int] = []

        def lock_room(layer: int) -> None:
            if not refused_bytes and not self._lock_room_for(device, layer, chosen[layer].tolist()):
                refused_bytes.append(len(chosen[layer]) * self._program.layers[layer].slot_bytes)

        map_in_threads(lock_room, layers, _LOCKING_THREADS, check_cancelled)
        if refused_bytes:
            return self._unlock_all(device) or min(refused_bytes)
        map_in_threads(self._fill_copies, layers, _LOCKING_THREADS, check_cancelled)
        self.is_locked[:] = is_chosen
        return None

    def _lock_room_for(self, device: Device, layer: int, experts: list[int]) -> bool:
        slots = {expert: slot for slot, expert in enumerate(experts)}
        expert_layer = self._program.layers[layer]
        allocate = AnonymousMemory if device.card.locks_in_place else functools.partial(DriversMemory, device)
        try:
            copies = ExpertCopies(slots, len(self._program.shape.numbers(layer)), expert_layer.slot_bytes, allocate)
        except (OSError, PageLockError):  # On Windows, the page file may be too small.
            return False
        self._copies[layer] = copies
        address = copies.memory.address
        if isinstance(copies.memory, DriversMemory):
            self._locks[expert_layer.copies] = _Lock(address, copies.memory.device_address, copies.memory.size_bytes)
            return True
        ctypes.memset(address + copies.slots.start, 0, len(copies.slots))  # The driver would fault page by page.
        pages = range(address, address + copies.memory.size_bytes)
        return self._lock(device, expert_layer.copies, pages, read_only=False)

    def _fill_copies(self, layer: int) -> None:
        copies = self._copies[layer]
        for expert, offset in zip(self._program.shape.numbers(layer), copies.offsets.tolist(), strict=True):
            if not offset:
                continue
            address = copies.memory.address + offset
            for pointer, size_bytes in self._program.expert_parts(expert):
                start = self._program.tensors[pointer.buffer].offset + pointer.offset
                self._file_of(pointer.buffer).read_into(address, range(start, start + size_bytes))
                self.drop(pointer.buffer, range(pointer.offset, pointer.offset + size_bytes))
                address += size_bytes

    def _lock(self, device: Device, buffer: Buffer, pages: range, *, read_only: bool) -> bool:
        device_address = device.lock(pages.start, len(pages), read_only=read_only)
        if device_address is None:
            return False
        self._locks[buffer] = _Lock(pages.start, device_address, len(pages))
        return True

    def _unlock_all(self, device: Device) -> int:
        """Unlocks the experts and frees their copies. Returns the bytes that were locked."""
        locked_bytes = self.locked_bytes
        release = device.unlock if device.card.locks_in_place else device.free_shared
        while self._locks:
            _, lock = self._locks.popitem()
            release(lock.host_address)
        while self._copies:
            _, copies = self._copies.popitem()
            copies.close()
        return locked_bytes
