"""The prefix cache's RAM, and the copies that a KV transfer stands for."""

import ctypes
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from strata.kernels.devices.base import Copy, Device
from strata.kernels.sizes import MIB, ceil_div, round_up
from strata.kernels.steps import Kind
from strata.kernels.system import PAGE_BYTES, AnonymousMemory
from strata.kernels.threads import CancellationCheck, map_in_threads
from strata.program.program import CACHES, Cache, Program, joined_parts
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


class FrameMemory:
    """The frames that scheduling/prefix_cache.py keeps the books of. The ConversationStore owns it.

    A frame has a part for each kind of cache that is paged. All frames' parts of one kind lie together, as in the
    arena. Recurrent state is cut into pieces that take only a frame's part for KV.
    """

    def __init__(self, program: Program, frames: int) -> None:
        self.frames = frames
        self.ram = AnonymousMemory(frames * program.frame_bytes)
        self.part_bytes = {cache.kind: program.record_bytes[cache.kind] for cache in _PAGED_CACHES}
        self._first_parts: dict[Kind, int] = {}
        address = self.ram.address
        for kind, part_bytes in self.part_bytes.items():
            self._first_parts[kind] = address
            address += frames * part_bytes

    def close(self) -> None:
        self.ram.close()

    def address_of(self, frame: int, kind: Kind) -> int:
        """Returns where a frame has its part for this kind of cache."""
        return self._first_parts[kind] + frame * self.part_bytes[kind]

    def touch(self, check_cancelled: CancellationCheck) -> None:
        """Gives every page its RAM, with several threads. It changes no byte."""
        whole = np.ctypeslib.as_array((ctypes.c_uint8 * self.ram.size_bytes).from_address(self.ram.address))

        def touch_from(offset: int) -> None:
            whole[offset : offset + _TOUCHED_BYTES : PAGE_BYTES] |= 0

        map_in_threads(touch_from, range(0, self.ram.size_bytes, _TOUCHED_BYTES), _TOUCHING_THREADS, check_cancelled)

    def discard(self, frames: Collection[int]) -> None:
        """Gives back the RAM of these frames, but for the pages that they share with other frames."""
        for kind in self.part_bytes:
            start = self.address_of(0, kind) - self.ram.address
            parts = range(start, start + self.frames * self.part_bytes[kind])
            for span in joined_parts(parts, self.part_bytes[kind], frozenset(frames)):
                if pages := range(round_up(span.start, PAGE_BYTES), span.stop - span.stop % PAGE_BYTES):
                    self.ram.discard(pages)


class PrefixCacheMemory:
    """The prefix cache's frames, beside the sequences' memory of one load. The back end owns it.

    A frame holds the whole model's record, of which each stage copies its own part. So it suits any split.
    """

    def __init__(self, program: Program, frames: FrameMemory, memory: ProgramMemory) -> None:
        self._program = program
        self.is_locked = False
        self._frames = frames
        self._stages = program.stages
        self._in_arenas = [
            {kind: arena + part.start for kind, part in stage.sequence_ranges.items()}
            for stage, arena in zip(program.stages, memory.arenas, strict=True)
        ]
        self._far_pages = memory.host[program.far_pages]

    def lock(self, device: Device, check_cancelled: CancellationCheck) -> None:
        """Page-locks the frames if the driver allows it. They are touched first, as it would do so page by page."""
        if not self._frames.frames:
            return
        self._frames.touch(check_cancelled)
        ram = self._frames.ram
        self.is_locked = device.lock(ram.address, ram.size_bytes, read_only=False) is not None

    @property
    def copies_block(self) -> bool:
        """Returns whether queueing a transfer's copies on a GPU can take as long as the copies themselves."""
        return not self.is_locked or self._program.far_pages.size_bytes > 0

    def copies_for(self, transfer: KvTransfer, stage: int) -> tuple[Copy, ...]:
        """Returns one stage's share of a transfer."""
        whole_state = range(self._stages[stage].slot_bytes)
        saves = self.state_saves(stage, transfer.slot, transfer.state_frames, whole_state)
        saves += _joined(self._page_saves(stage, transfer.pages))
        if transfer.direction is Direction.SAVE:
            return tuple(saves)
        return tuple(Copy(target=save.source, source=save.target, size_bytes=save.size_bytes) for save in saves)

    def state_saves(self, stage: int, slot: int, frames: Sequence[int], part: range) -> list[Copy]:
        """Returns the copies that save these bytes of a slot's state in a stage. `frames` are for all stages' state."""
        if not frames:
            return []
        piece_bytes = self._program.page_bytes
        program = self._stages[stage]
        offset = program.record_starts[Kind.STATE]
        # From here on, bytes count through the whole model's state.
        state = self._in_arenas[stage][Kind.STATE] + slot * program.slot_bytes - offset
        part = range(offset + part.start, offset + part.stop)
        copies = []
        for piece in range(part.start // piece_bytes, ceil_div(part.stop, piece_bytes)):
            piece_start = piece * piece_bytes
            start = max(piece_start, part.start)
            stop = min(piece_start + piece_bytes, part.stop)
            frame = self._frames.address_of(frames[piece], Kind.KV)
            copies.append(Copy(frame + start - piece_start, state + start, stop - start))
        return _joined(copies)

    def _page_saves(self, stage: int, pages: Sequence[PageCopy]) -> Iterator[Copy]:
        program = self._stages[stage]
        for cache in _PAGED_CACHES:
            for page in pages:
                in_frame = self._frames.address_of(page.frame, cache.kind) + program.record_starts[cache.kind]
                yield Copy(in_frame, self._record_at(stage, cache, page.place), program.record_bytes[cache.kind])

    def _record_at(self, stage: int, cache: Cache, place: int) -> int:
        """Returns the address of a page's record. With --kv-resident, the later places of the pool are in RAM."""
        program = self._stages[stage]
        record_bytes = program.record_bytes[cache.kind]
        near_pages = cache.records_in_arena(program.limits)
        if place < near_pages:
            return self._in_arenas[stage][cache.kind] + place * record_bytes
        first_far_page = self._far_pages + program.limits.far_pages * program.record_starts[cache.kind]
        return first_far_page + (place - near_pages) * record_bytes
