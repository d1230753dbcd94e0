"""The prefix cache's RAM, and the copies that a KV transfer stands for."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence

from strata.kernels.devices.base import Copy, Device
from strata.kernels.sizes import MIB, ceil_div
from strata.kernels.steps import Kind
from strata.kernels.system import AnonymousMemory
from strata.kernels.threads import CancellationCheck, map_in_threads
from strata.program.program import CACHES, Cache, Program
from strata.runtime.memory import ProgramMemory
from strata.scheduling.transfers import Direction, KvTransfer, PageCopy

_TOUCHED_BYTES = 64 * MIB  # by one thread at a time
_TOUCHING_THREADS = 8
_PAGED_CACHES = [cache for cache in CACHES if cache.is_paged]


def copy_in_ram(copies: Iterable[Copy]) -> None:
    for copy in copies:
        ctypes.memmove(copy.target, copy.source, copy.size_bytes)


def _joined(copies: Iterable[Copy]) -> list[Copy]:
    """Makes one copy of those that follow each other on both sides, and leaves out the empty ones."""
    joined: list[Copy] = []
    for copy in copies:
        last = joined[-1] if joined else None
        if last and (last.target + last.size_bytes, last.source + last.size_bytes) == (copy.target, copy.source):
            joined[-1] = last._replace(size_bytes=last.size_bytes + copy.size_bytes)
        elif copy.size_bytes:
            joined.append(copy)
    return joined


class PrefixCacheMemory:
    """The frames that scheduling/prefix_cache.py keeps the books of. The back end owns it.

    A frame has a part for each kind of cache that is paged. All frames' parts of one kind lie together, as in the
    arena. Recurrent state is cut into pieces that take only a frame's part for KV.
    """

    def __init__(self, program: Program, frames: int, memory: ProgramMemory) -> None:
        self._program = program
        self.ram = AnonymousMemory(frames * program.frame_bytes)
        self.is_locked = False
        self._frames = frames
        self._in_arena = {kind: memory.arena + part.start for kind, part in program.sequence_ranges.items()}
        self._in_frames: dict[Kind, int] = {}  # the address of the first frame's part
        address = self.ram.address
        for cache in _PAGED_CACHES:
            self._in_frames[cache.kind] = address
            address += frames * program.record_bytes[cache.kind]
        self._far_pages = memory.host[program.far_pages]

    def close(self) -> None:
        self.ram.close()

    def lock(self, device: Device, check_cancelled: CancellationCheck) -> None:
        """Page-locks the frames if the driver allows it. Threads touch them first, as it would do so page by page."""
        if not self._frames:
            return

        def touch(offset: int) -> None:
            ctypes.memset(self.ram.address + offset, 0, min(_TOUCHED_BYTES, self.ram.size_bytes - offset))

        map_in_threads(touch, range(0, self.ram.size_bytes, _TOUCHED_BYTES), _TOUCHING_THREADS, check_cancelled)
        self.is_locked = device.lock(self.ram.address, self.ram.size_bytes, read_only=False) is not None

    @property
    def copies_block(self) -> bool:
        """Returns whether queueing a transfer's copies on a GPU can take as long as the copies themselves."""
        return not self.is_locked or self._program.far_pages.size_bytes > 0

    def copies_for(self, transfer: KvTransfer) -> tuple[Copy, ...]:
        whole_state = range(self._program.slot_bytes)
        saves = self.state_saves(transfer.slot, transfer.state_frames, whole_state)
        saves += _joined(self._page_saves(transfer.pages))
        if transfer.direction is Direction.SAVE:
            return tuple(saves)
        return tuple(Copy(target=save.source, source=save.target, size_bytes=save.size_bytes) for save in saves)

    def state_saves(self, slot: int, frames: Sequence[int], part: range) -> list[Copy]:
        """Returns the copies that save these bytes of a slot's state, where `frames` are to hold the whole of it."""
        if not frames:
            return []
        piece_bytes = self._program.page_bytes
        state = self._in_arena[Kind.STATE] + slot * self._program.slot_bytes
        copies = []
        for piece in range(part.start // piece_bytes, ceil_div(part.stop, piece_bytes)):
            piece_start = piece * piece_bytes
            start = max(piece_start, part.start)
            stop = min(piece_start + piece_bytes, part.stop)
            frame = self._in_frames[Kind.KV] + frames[piece] * piece_bytes
            copies.append(Copy(frame + start - piece_start, state + start, stop - start))
        return _joined(copies)

    def _page_saves(self, pages: Sequence[PageCopy]) -> Iterator[Copy]:
        for cache in _PAGED_CACHES:
            record_bytes = self._program.record_bytes[cache.kind]
            for page in pages:
                in_frame = self._in_frames[cache.kind] + page.frame * record_bytes
                yield Copy(in_frame, self._record_at(cache, page.place), record_bytes)

    def _record_at(self, cache: Cache, place: int) -> int:
        """Returns the address of a page's record. With --kv-resident, the later places of the pool are in RAM."""
        record_bytes = self._program.record_bytes[cache.kind]
        near_pages = cache.records_in_arena(self._program.limits)
        if place < near_pages:
            return self._in_arena[cache.kind] + place * record_bytes
        return self._far_pages + (place - near_pages) * record_bytes
