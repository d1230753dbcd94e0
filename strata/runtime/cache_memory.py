"""Where the conversation store's blocks lie in RAM, and the copies that a move stands for."""

from collections.abc import Iterable, Iterator

from strata.kernels.sizes import ceil_div
from strata.kernels.steps import Buffer
from strata.program.program import Program
from strata.scheduling.runs import Move

Copy = tuple[int, int, int]  # target, source and bytes


def _joined(copies: Iterable[Copy]) -> list[Copy]:
    joined: list[Copy] = []
    for target, source, size_bytes in copies:
        if joined and (last := joined[-1])[0] + last[2] == target and last[1] + last[2] == source:
            joined[-1] = last[0], last[1], last[2] + size_bytes
        elif size_bytes:
            joined.append((target, source, size_bytes))
    return joined


class StoreMemory:
    """All the blocks' KV records come first, and then their indexer keys. State takes only the first kind."""

    def __init__(self, program: Program, blocks: int, store: int, arena: int, host: dict[Buffer, int]) -> None:
        self._program, self._store, self._store_keys = program, store, store + blocks * program.page_bytes
        self._state, self._keys, self._near = (arena + stretch.start for stretch in program.stretches)
        self._far = host[program.far_pages]

    def state_saves(self, slot: int, blocks: list[int], part: range) -> list[Copy]:
        """Of those bytes of a slot."""
        size, state = self._program.page_bytes, self._state + slot * self._program.slot_bytes

        def piece(n: int) -> Copy:
            first, end = max(n * size, part.start), min((n + 1) * size, part.stop)
            return self._store + (blocks[n] - n) * size + first, state + first, end - first

        return _joined(map(piece, range(part.start // size, ceil_div(part.stop, size)))) if blocks else []

    def _page_saves(self, pages: list[tuple[int, int]]) -> Iterator[Copy]:
        size, keys_size, near = self._program.page_bytes, self._program.index_bytes, self._program.limits.near_pages
        for place, block in pages:
            page = self._near + place * size if place < near else self._far + (place - near) * size
            yield self._store + block * size, page, size
        for place, block in pages:
            yield self._store_keys + block * keys_size, self._keys + place * keys_size, keys_size

    def copies(self, move: Move) -> list[Copy]:
        saves = self.state_saves(move.slot, move.state, range(self._program.slot_bytes))
        saves += _joined(self._page_saves(move.pages))
        return saves if move.is_save else [(source, target, size_bytes) for target, source, size_bytes in saves]
