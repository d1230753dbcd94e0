"""The matrix products of a prefill pass, which run on the tensor cores."""

import attrs

from strata.kernels.c_types import I32, U32, Flag
from strata.kernels.devices.base import Card
from strata.kernels.launch.base import (
    MAX_REGISTERS,
    VECTOR_BYTES,
    WARP_SIZE,
    PrefillStep,
    RowLaunch,
    launch,
    staged_bytes,
)
from strata.kernels.sizes import HALF_BYTES, KIB, ceil_div
from strata.kernels.steps import Mat, OptionalMat, Ptr

# The layout of product.cu.
_CHUNK_COLUMNS = 128  # A block stages this many columns at a time.
_GROUP_ROWS = 16  # Each warp has two groups of weight rows: both of `matrix`, or one of `matrix` and one of `up`.
_TILE_ROW_BYTES = 2 * HALF_BYTES * _CHUNK_COLUMNS + 8  # two chunks of a row of x, and where the row comes from


def expert_tile_rows(card: Card) -> int:
    """Returns the most picks of one expert that a block of a prefill product takes."""
    if card.shared_bytes >= 160 * KIB:
        return 128
    if card.shared_bytes >= 96 * KIB:
        return 64
    return 32


@attrs.frozen
class _Block:
    """The shape of a block of a prefill product."""

    warps: int
    tile_rows: int  # of x


_SMALL_BLOCKS = tuple(_Block(warps, tile_rows=32) for warps in (4, 2, 1))
_LARGE_BLOCKS = (_Block(warps=8, tile_rows=128), _Block(warps=8, tile_rows=64), _Block(warps=4, tile_rows=64))


@attrs.frozen(kw_only=True, eq=False)
class Product(PrefillStep):
    """Multiplies the rows of a span by a dense matrix, or each pick by its expert's matrix."""

    name = "product"

    matrix: Mat
    up: OptionalMat = None
    x: Ptr = None
    out: Ptr = None
    tiles: Ptr = None
    order: Ptr = None
    places: Ptr = None
    arena: Ptr = None
    slot_offset: U32 = 0
    float_out: Flag = False
    splits: I32 = 1
    repeats: I32 = 0
    used: I32 = 0

    experts: int = 0  # if the matrices are experts', how many the layer has

    def launches(self, card: Card) -> list[RowLaunch]:
        warps_needed = ceil_div(self.matrix.rows, _GROUP_ROWS if self.up else 2 * _GROUP_ROWS)
        blocks = self._blocks_by_preference(warps_needed, card)
        block = next((block for block in blocks if self._shared_bytes(block) <= card.shared_bytes), blocks[-1])
        product = launch(
            self,
            card,
            "product.cu",
            "product",
            grid=[ceil_div(warps_needed, block.warps), 1, self.splits],
            threads=WARP_SIZE * block.warps,
            shared_bytes=self._shared_bytes(block),
            registers=MAX_REGISTERS,
            TILE=block.tile_rows,
            DEPTH=self.matrix.columns,
            GATED=int(self.up is not None),
            IS_NARROW=int(warps_needed < block.warps),
            TYPE_A=self.matrix.format.name,
            TYPE_B=(self.up or self.matrix).format.name,
        )
        if self.used:  # Each expert's last tile may be partly empty.
            return [
                RowLaunch(product, items_per_block=block.tile_rows, items_per_row=self.used, extra_blocks=self.experts)
            ]
        return [RowLaunch(product, items_per_block=block.tile_rows, items_per_row=self.repeats)]

    def _blocks_by_preference(self, warps_needed: int, card: Card) -> list[_Block]:
        if self.used:
            return [_Block(warps, expert_tile_rows(card)) for warps in (8, 4, 2, 1)]
        if warps_needed <= 4:  # So few weight rows fill the card only if x is spread over many blocks.
            return [*_SMALL_BLOCKS]
        if 8 < warps_needed <= 12:  # A second block of eight warps would be at least half empty.
            return [_Block(warps_needed, tile_rows=64), *_LARGE_BLOCKS, *_SMALL_BLOCKS]
        return [*_LARGE_BLOCKS, *_SMALL_BLOCKS]

    def _shared_bytes(self, block: _Block) -> int:
        formats = [self.matrix.format, (self.up or self.matrix).format]
        weights_bytes = 0
        for format in formats:
            chunk_bytes = format.bytes_for(max(format.block_weights, _CHUNK_COLUMNS))
            pitch = (
                staged_bytes(chunk_bytes) | VECTOR_BYTES
            )  # An odd number of vectors spreads the rows over the banks.
            weights_bytes += block.warps * _GROUP_ROWS * pitch
        codebooks_bytes = sum(format.codebook_bytes for format in set(formats)) + 2 * VECTOR_BYTES
        return weights_bytes + codebooks_bytes + block.tile_rows * _TILE_ROW_BYTES
