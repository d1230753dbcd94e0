"""The model's tensors as the host sees them: mapped from the files, and page-locked where the GPU is to read them."""

import contextlib
import functools
import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError
from strata.files.identity import FileIdentity
from strata.kernels import abi
from strata.kernels.devices.base import Copy, Device
from strata.kernels.steps import Buffer, Kind
from strata.kernels.system import (
    PAGE_BYTES,
    AnonymousMemory,
    MappableFile,
    expect_random_faults,
    forget_pages,
    whole_pages,
)
from strata.kernels.threads import CancellationCheck, map_in_threads
from strata.program.program import Program

_LOCKING_THREADS = 4


class _Lock(NamedTuple):
    """The page-locked pages that hold one tensor."""

    host_address: int  # of the first page
    device_address: int
    copy: AnonymousMemory | None  # holds the pages if the driver would not lock the file's own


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
        self._locks: dict[Buffer, _Lock] = {}
        with contextlib.ExitStack() as owned:
            self._owned = owned
            for identity in {self._identity_of(buffer) for buffer in program.tensors}:
                self._files[identity] = self._open(identity)
                self._whole_mappings[identity] = self._files[identity].map(range(identity.size_bytes))
            self._mapped_at = {buffer: self._map(buffer) for buffer in program.tensors}
            self._owned = owned.pop_all()

    def close(self) -> None:
        """Unmaps everything. Close the device first, since that unlocks the pages."""
        for lock in self._locks.values():
            if lock.copy:
                lock.copy.close()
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
                raise EngineError(f"{identity.path} was {cause} while it was in use. Restore it, and start again.")
            if file.has_faulted:
                raise EngineError(f"{identity.path} could not be read. Check its drive, and start again.")

    # Addresses. Locking may move a tensor, so ask for these afterwards.

    def host_addresses(self) -> dict[Buffer, int]:
        """Returns where the CPU reads each tensor."""
        locked = {buffer: lock.host_address + self._offset_in_page(buffer) for buffer, lock in self._locks.items()}
        return self._mapped_at | locked

    def device_addresses(self) -> dict[Buffer, int]:
        """Returns where the GPU reads each page-locked tensor."""
        return {buffer: lock.device_address + self._offset_in_page(buffer) for buffer, lock in self._locks.items()}

    def _offset_in_page(self, buffer: Buffer) -> int:
        return self._program.tensors[buffer].offset % PAGE_BYTES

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

    # Page locks. The GPU fetches a layer's experts by itself only if all three of its tensors are locked.

    @property
    def locked_bytes(self) -> int:
        return sum(buffer.size_bytes for buffer in self._locks)

    def is_locked(self, layer: int) -> bool:
        return all(buffer in self._locks for buffer in self._tensors_of(layer))

    def are_locked(self, experts: NDArray[np.int64]) -> bool:
        """Returns whether all the experts with these numbers are page-locked."""
        layers = self._program.shape.layers_of(experts)
        return all(self.is_locked(layer) for layer in set(layers.tolist()))

    def _tensors_of(self, layer: int) -> set[Buffer]:
        """Returns the tensors that hold a layer's experts. Some files have gate and up in one."""
        return {matrix.first.data.buffer for matrix in self._program.layers[layer].matrices}

    def lock_experts(self, device: Device, check_cancelled: CancellationCheck) -> bool:
        """Locks whole layers until the driver refuses one, and returns whether it took them all."""
        refused = threading.Event()

        def lock_layer(layer: int) -> None:
            for buffer in self._tensors_of(layer):
                if refused.is_set() or not self._lock(device, buffer):
                    refused.set()
                    self.unlock_layer(device, layer)
                    return

        map_in_threads(lock_layer, range(len(self._program.layers)), _LOCKING_THREADS, check_cancelled)
        return not refused.is_set()

    def _lock(self, device: Device, buffer: Buffer) -> bool:
        """Locks a tensor's own pages, or a copy where the driver locks no file's pages. Returns whether it could."""
        tensor = self._program.tensors[buffer]
        pages = whole_pages(range(tensor.offset, tensor.offset + tensor.size_bytes))
        host_address = self._mapped_at[buffer] - self._offset_in_page(buffer)
        device_address = device.lock(host_address, len(pages), read_only=True)
        if device_address is not None:
            self._locks[buffer] = _Lock(host_address, device_address, copy=None)
            return True
        copy = AnonymousMemory(len(pages))
        device_address = device.lock(copy.address, len(pages), read_only=False)
        if device_address is None:
            copy.close()
            return False
        self._locks[buffer] = _Lock(copy.address, device_address, copy)
        self._file_of(buffer).read_into(copy.address, pages)
        return True

    def unlock_layer(self, device: Device, layer: int) -> None:
        """Unlocks as much of a layer's experts as is locked."""
        for buffer in self._tensors_of(layer):
            if lock := self._locks.pop(buffer, None):
                device.unlock(lock.host_address)
                if lock.copy:
                    lock.copy.close()
