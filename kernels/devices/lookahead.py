"""What a kernel prefetches for the next one, if the two do not overlap. intrinsics_nvidia.cuh does the prefetching."""

from collections.abc import Sequence
from ctypes import c_uint32, c_uint64
from typing import Annotated, Final

from strata.kernels.c_types import U32, ZEROS, Struct, c_struct
from strata.kernels.devices.base import BoundLaunch, Card

_RANGES: Final = 3

# VRAM is idle for about this long between two kernels. One does not end until what it has prefetched has arrived, so
# more would gain nothing.
_IDLE_S = 1.2e-6

_BLOCKS_PER_MULTIPROCESSOR = 2  # So many of a launch's last blocks share the prefetching, since they end last.
_MOST_BLOCK_BYTES = 64_000  # A block cannot ask for more in that time.


@c_struct
class Lookahead(Struct):
    """The last parameter of every kernel on NVIDIA's cards."""

    blocks: U32 = 0
    bytes: Annotated[Sequence[int], c_uint32 * _RANGES] = ZEROS
    start: Annotated[Sequence[int], c_uint64 * _RANGES] = ZEROS


def lookahead_for(bound: BoundLaunch, card: Card) -> Lookahead:
    """Returns the same share of the start of each of the largest matrices that follow a launch."""
    matrices = sorted(bound.next_weights, key=len, reverse=True)[:_RANGES]
    if not matrices:
        return Lookahead()
    blocks_along_x, _, _ = bound.launch.grid
    blocks = min(blocks_along_x, _BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors)
    size_bytes = min(_IDLE_S * card.vram_bytes_per_s, blocks * _MOST_BLOCK_BYTES)
    share = min(size_bytes / sum(map(len, matrices)), 1)
    return Lookahead(
        blocks=blocks,
        bytes=tuple(int(share * len(matrix)) for matrix in matrices),
        start=tuple(matrix.start for matrix in matrices),
    )
