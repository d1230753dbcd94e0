"""Shares a card out among the matrices of one matvec.cuh launch.

A product has one block on each multiprocessor, and leaves room there for the next kernel to stage its weights. When
kernels overlap, two blocks may land on one multiprocessor and none on another. So a large product asks for more than
half of the shared memory, whether it needs that or not.
"""

from collections.abc import Sequence

import attrs

from strata.kernels.devices.base import Launch
from strata.kernels.formats import Format
from strata.kernels.launch.base import REGISTER_FILE, Launcher, input_bytes, registers_each, staged_bytes
from strata.kernels.sizes import ceil_div, round_up

_LARGE_BYTES_PER_SM = 56_000
_SHARED_LEFT_BYTES = 68 << 10
# A row gets the fewest lanes that keep a warp's staged rows under the first. Two quantised rows, which then share
# their reads of the inputs, may take the second.
_WARP_TILE_BYTES, _LONG_TILE_BYTES = 5500, 11_000
_SLICED_BYTES = 60_000  # of a block's batch


@attrs.frozen
class Part:
    format: Format
    columns: int
    items: int
    streams: int = 1
    slices: int = 0  # if it is multiplied by slices

    @property
    def pitch(self) -> int:
        blocks, rest = divmod(self.columns, self.format.block_weights)
        return staged_bytes((blocks + 2 * bool(rest)) * self.format.block_bytes)

    @property
    def size_bytes(self) -> int:
        return self.items * self.streams * self.pitch

    @property
    def lanes(self) -> int:
        most = {8: _WARP_TILE_BYTES, 16: _WARP_TILE_BYTES if self.format.is_float else _LONG_TILE_BYTES}
        fitting = (lanes for lanes in most if 32 // lanes * self.streams * self.pitch <= most[lanes])
        return 0 if self.slices else next(fitting, 32)

    @property
    def tiles(self) -> int:
        return ceil_div(self.items, 32 // (self.lanes or 32))

    @property
    def _slices_pitch(self) -> int:
        return self.slices * staged_bytes(self.format.bytes_for(256))

    def sliced(self) -> "Part":
        """To be multiplied by slices, if it can be."""
        suits = self.format.is_float and self.pitch <= 24_000
        return attrs.evolve(self, slices=ceil_div(self.columns, 256) * suits)

    def batch(self, blocks: int) -> int:
        if not self.slices:
            return self.streams
        own = ceil_div(self.items, blocks)
        return ceil_div(own, ceil_div(own, min(11, _SLICED_BYTES // self._slices_pitch)))

    def cost(self, rows: int) -> int:
        """Relative time. One row is bound by reading; more add decoding and multiplying, counted per 32 weights."""
        if rows == 1:
            return self.size_bytes
        decoding = 0 if self.format.is_float else 20 if self.format.codebook_bytes else 10
        return self.items * self.streams * (self.format.bytes_for(256) // 8 + decoding + 6 * rows)

    def shared_bytes(self, warps: int, rows: int, blocks: int) -> int:
        if self.slices:
            batch = self.batch(blocks)
            return batch * self._slices_pitch + 4 * self.slices * round_up(batch * rows, 32)
        return warps * 32 // self.lanes * self.streams * self.pitch + input_bytes(self.format, self.columns, rows)


def matvec(
    launcher: Launcher, file: str, name: str, parts: Sequence[Part], depth: int = 1, spare: int = 0,
    least_warps: int = 1, **constants: int,
) -> Launch:  # fmt: skip
    """`depth` is the grid's z, and `spare` blocks do something else. The order of sums follows from the parts alone."""
    card, many, total_bytes = launcher.card, launcher.capacity > 1, depth * sum(part.size_bytes for part in parts)
    room = card.shared_bytes - (not many and card.shared_bytes >= 3 * _SHARED_LEFT_BYTES) * _SHARED_LEFT_BYTES
    is_large = total_bytes > _LARGE_BYTES_PER_SM * card.multiprocessors

    def shared_bytes(warps: int, rows: int, counts: Sequence[int]) -> int:
        return max(part.shared_bytes(warps, rows, blocks) for part, blocks in zip(parts, counts, strict=True))

    fitting = (n for n in (4, 2) if n <= launcher.capacity and shared_bytes(4, n, [1] * len(parts)) <= room)
    rows = next(fitting, 1)
    # Each part has a block, and shares the others by its cost.
    others, cost = max(0, card.multiprocessors // depth - spare - len(parts)), sum(part.cost(rows) for part in parts)
    counts = [min(part.tiles, 1 + others * part.cost(rows) // cost) for part in parts]
    tiles = max(part.slices or ceil_div(part.tiles, blocks) for part, blocks in zip(parts, counts, strict=True))
    limit = (24 if many else 32) if is_large else 20  # more would leave too few registers for each
    most = next((warps for warps in range(limit, 1, -1) if shared_bytes(warps, rows, counts) <= room), 1)
    warps = max(least_warps, min(most, 8), ceil_div(tiles, ceil_div(tiles, most)))
    shared = max(shared_bytes(warps, rows, counts), is_large * (card.shared_bytes // 2 + 1024))
    first, ranges = 0, []
    for i, (part, blocks) in enumerate(zip(parts, counts, strict=True)):
        ranges.append(f"PART({i}, {part.format.name}, {part.lanes}, {part.batch(blocks)}, {first}, {blocks})")
        first += blocks
    share = REGISTER_FILE // (1 if is_large or many else 2)
    return launcher.launch(
        file, name, (first + spare, ceil_div(launcher.capacity, rows), depth), 32 * warps, shared,
        REGISTERS=max(48, registers_each(share, 32 * warps)), ROWS=rows, PARTS=" ".join(ranges), **constants,
    )  # fmt: skip
