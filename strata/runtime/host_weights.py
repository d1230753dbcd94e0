"""What is large in RAM: the mapped files and the conversation store, locked so that the GPU can reach them."""

import contextlib
import ctypes
import functools
import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import C
from strata.kernels.devices.cuda import Device
from strata.kernels.sizes import round_up
from strata.kernels.steps import Buffer, Kind
from strata.program.program import Program

_TOUCHED_BYTES = 64 << 20


def address_of(memory: mmap.mmap) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


def anonymous_memory(size_bytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


@attrs.define
class _Range:
    """Whole pages of a file that hold whole tensors. A page can be locked only once, so neighbours share a range."""

    path: Path
    start: int
    end: int
    buffers: list[Buffer]


class HostWeights:
    """`host` gives each tensor's address in RAM. `mapped` gives the GPU's address for those that are locked."""

    def __init__(self, program: Program, store_blocks: int = 0) -> None:
        self._program, self._tensors = program, program.tensors
        self._owned = contextlib.ExitStack()
        self._store = self._owned.enter_context(anonymous_memory(max(store_blocks * program.block_bytes, 1)))
        self.store, self.is_store_locked = address_of(self._store), False
        # Experts have their own mapping: the driver refuses a copy that starts in a locked page and ends outside.
        self._files: dict[tuple[Path, Kind], mmap.mmap] = {}
        self.host: dict[Buffer, int] = {}
        self.mapped: dict[Buffer, int] = {}
        self._descriptors = {path: os.open(path, os.O_RDONLY) for path in {t.path for t in program.tensors.values()}}
        for descriptor in self._descriptors.values():
            self._owned.callback(os.close, descriptor)
        for buffer, tensor in program.tensors.items():
            if buffer.kind is Kind.FILE:
                self.host[buffer] = os.open(tensor.path, os.O_RDONLY)
                self._owned.callback(os.close, self.host[buffer])
                os.posix_fadvise(self.host[buffer], 0, 0, os.POSIX_FADV_RANDOM)
                continue
            if (tensor.path, buffer.kind) not in self._files:
                mapping = mmap.mmap(self._descriptors[tensor.path], 0, prot=mmap.PROT_READ)
                self._files[tensor.path, buffer.kind] = self._owned.enter_context(mapping)
            self.host[buffer] = address_of(self._files[tensor.path, buffer.kind]) + tensor.offset

    def close(self) -> None:
        """Close the device first: that unlocks the pages."""
        self._owned.close()

    def _pages(self, buffer: Buffer, offset: int, size_bytes: int) -> range:
        start = self._tensors[buffer].offset + offset
        return range(start - start % mmap.PAGESIZE, start + size_bytes)

    def read_ahead(self, buffer: Buffer, offset: int, size_bytes: int) -> None:
        """Starts to bring part of a tensor into RAM with large reads, rather than a page fault at a time."""
        pages = self._pages(buffer, offset, size_bytes)
        for at in pages[:: C.READ_AHEAD_BYTES]:
            length = min(C.READ_AHEAD_BYTES, pages.stop - at)
            os.posix_fadvise(self._descriptors[self._tensors[buffer].path], at, length, os.POSIX_FADV_WILLNEED)

    def read_only_as_asked(self) -> None:
        """A page fault in an expert then reads no neighbours."""
        for (_, kind), mapping in self._files.items():
            if kind is Kind.EXPERTS:
                mapping.madvise(mmap.MADV_RANDOM)

    def drop(self, buffer: Buffer, offset: int, size_bytes: int) -> None:
        """Takes part of a tensor out of the file cache, with the pages that it shares with its neighbours."""
        path, pages = self._tensors[buffer].path, self._pages(buffer, offset, size_bytes)
        if mapping := self._files.get((path, buffer.kind)):
            mapping.madvise(mmap.MADV_DONTNEED, pages.start, len(pages))
        os.posix_fadvise(
            self._descriptors[path], pages.start, round_up(len(pages), mmap.PAGESIZE), os.POSIX_FADV_DONTNEED
        )

    @functools.cached_property
    def _parts(self) -> NDArray[np.int64]:
        """By expert and matrix, its offset in a slot, its address and its bytes. Locking may move them."""
        layers = []
        for number, layer in enumerate(self._program.layers):
            sizes = np.array([part.first.size_bytes for part in layer.matrices])
            firsts = [self.host[part.first.data.buffer] + part.first.data.offset for part in layer.matrices]
            experts, strides = range(len(self._program.shape.numbers(number))), [p.stride_bytes for p in layer.matrices]
            sources = firsts + np.outer(experts, strides)
            layers.append(np.stack(np.broadcast_arrays(sizes.cumsum() - sizes, sources, sizes), axis=-1))
        return np.concatenate(layers)

    def copies(self, swaps: NDArray[np.int64], arena: int) -> NDArray[np.int64]:
        """From rows of a Swap's fields, the rows for Device.copy_batch. Lock the experts first."""
        copies: NDArray[np.int64] = self._parts[swaps[:, 0]]
        copies[:, :, 0] += arena + (swaps[:, 1:] - C.AT_VRAM) * C.SLOT_UNIT
        return copies.reshape(-1, 3)

    def is_locked(self, layer: int) -> bool:
        return all(part.first.data.buffer in self.mapped for part in self._program.layers[layer].matrices)

    def are_locked(self, experts: NDArray[np.int64]) -> bool:
        shape = self._program.shape
        return all(map(self.is_locked, set(np.minimum(experts // shape.experts, shape.layers).tolist())))

    def _ranges(self) -> list[_Range]:
        ranges: list[_Range] = []
        experts = [(buffer, tensor) for buffer, tensor in self._tensors.items() if buffer.kind is Kind.EXPERTS]
        for buffer, tensor in sorted(experts, key=lambda item: (item[1].path, item[1].offset)):
            start, end = (
                tensor.offset // mmap.PAGESIZE * mmap.PAGESIZE,
                round_up(tensor.offset + tensor.size_bytes, mmap.PAGESIZE),
            )
            if not ranges or ranges[-1].path != tensor.path or ranges[-1].end <= start:
                ranges.append(_Range(tensor.path, start, end, []))
            ranges[-1].end = end
            ranges[-1].buffers.append(buffer)
        return ranges

    def lock_store(self, device: Device) -> None:
        size_bytes = round_up(len(self._store), mmap.PAGESIZE)
        with ThreadPoolExecutor(8) as threads:  # the driver would fault the pages in one by one
            parts = range(0, size_bytes, _TOUCHED_BYTES)
            list(threads.map(lambda at: ctypes.memset(self.store + at, 0, min(_TOUCHED_BYTES, size_bytes - at)), parts))
        self.is_store_locked = device.lock(self.store, size_bytes, read_only=False) is not None

    def lock_experts(self, device: Device) -> None:
        """Locks the file's own pages, or a copy where the driver refuses those. What it refuses too stays unlocked."""

        def lock(pages: _Range) -> None:
            size_bytes, host = pages.end - pages.start, address_of(self._files[pages.path, Kind.EXPERTS]) + pages.start
            mapped = device.lock(host, size_bytes, read_only=True)
            if mapped is None:
                copy = anonymous_memory(size_bytes)
                with pages.path.open("rb") as file:
                    file.seek(pages.start)
                    file.readinto(copy)
                host = address_of(copy)
                if (mapped := device.lock(host, size_bytes, read_only=False)) is None:
                    return copy.close()
                self._owned.enter_context(copy)
            for buffer in pages.buffers:
                offset = self._tensors[buffer].offset - pages.start
                self.host[buffer], self.mapped[buffer] = host + offset, mapped + offset
            return None

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lock, self._ranges()))
