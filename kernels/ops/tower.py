"""The steps of the vision tower (tower.h). With a dense Product, they are all that it needs on either back end."""

import ctypes
from typing import Annotated

import attrs

from strata.kernels import abi
from strata.kernels.c_types import F32, I32, U32
from strata.kernels.devices.base import Card
from strata.kernels.launch.base import MAX_REGISTERS, QUAD, WARP_SIZE, PrefillStep, RowLaunch, launch, tile_columns
from strata.kernels.sizes import HALF_BYTES, round_up
from strata.kernels.steps import Ptr

_ByColour = Annotated[tuple[float, ...], ctypes.c_float * abi.COLOURS]
_ROW_THREADS = 288  # A thread then has one quad of the published towers' rows.

# The layout of tower_attention.cu.
_GROUP_PATCHES = 16
_TILE_GROUPS = 4
_MMA_DEPTH = 16
_ATTENDING_WARPS = 4
_WIDEST_SMALL_HEAD = 80  # Up to this size, a warp has the registers for two groups of queries.
TILE_PATCHES = _TILE_GROUPS * _GROUP_PATCHES


def _row_launches(step: PrefillStep, card: Card, width: int) -> list[RowLaunch]:
    threads = min(_ROW_THREADS, round_up(width // QUAD, WARP_SIZE))
    return [RowLaunch(launch(step, card, "tower_rows.cu", step.name, grid=[1], threads=threads))]


@attrs.frozen(kw_only=True, eq=False)
class TowerPatches(PrefillStep):
    """Cuts a picture's pixels into normalised patches."""

    name = "tower_patches"

    pixels: Ptr = None
    out: Ptr = None
    mean: _ByColour
    deviation: _ByColour
    across: U32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return _row_launches(self, card, abi.COLOURS * abi.PATCH_SIDE**2)


@attrs.frozen(kw_only=True, eq=False)
class TowerPlace(PrefillStep):
    """Begins each patch's residual with its entry of the position table."""

    name = "tower_place"

    y: Ptr = None
    table: Ptr = None
    residual: Ptr = None
    across: U32 = 0
    side: I32 = 0
    width: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return _row_launches(self, card, self.width)


@attrs.frozen(kw_only=True, eq=False)
class TowerAddNorm(PrefillStep):
    """Adds a product and its bias to the residual, and applies the LayerNorm that comes next."""

    name = "tower_add_norm"

    y: Ptr = None
    y_bias: Ptr = None
    weight: Ptr = None
    bias: Ptr = None
    residual: Ptr = None
    out: Ptr = None
    eps: F32 = 0
    width: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return _row_launches(self, card, self.width)


@attrs.frozen(kw_only=True, eq=False)
class TowerActivate(PrefillStep):
    """Adds a bias to a product's results and applies an activation, in place."""

    name = "tower_activate"

    x: Ptr = None
    bias: Ptr = None
    width: I32 = 0
    activation: I32 = abi.ACTIVATION_NONE

    def launches(self, card: Card) -> list[RowLaunch]:
        return _row_launches(self, card, self.width)


def query_bytes(head_size: int) -> int:
    """Returns what one patch takes of a TowerAttention's `queries`, in one head."""
    return HALF_BYTES * round_up(head_size, _MMA_DEPTH)


def pair_bytes(head_size: int, columns: int = _MMA_DEPTH) -> int:
    """Returns what one patch takes of a TowerAttention's `pairs`, in one head, if a tile has this many columns."""
    return query_bytes(head_size) + HALF_BYTES * round_up(head_size, columns)


@attrs.frozen(kw_only=True, eq=False)
class TowerAttention(PrefillStep):
    """Attends from each patch to all. `queries` and `pairs` need room for whole tiles of TILE_PATCHES."""

    name = "tower_attention"

    qkv: Ptr = None
    bias: Ptr = None
    queries: Ptr = None
    pairs: Ptr = None
    out: Ptr = None
    across: U32 = 0
    heads: I32 = 0
    head_size: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        file = "tower_attention.cu"
        patch_bytes = pair_bytes(self.head_size, tile_columns(card))
        layout = {
            "TILE_GROUPS": _TILE_GROUPS,
            "QUERY_GROUP_BYTES": _GROUP_PATCHES * query_bytes(self.head_size),
            "PAIR_GROUP_BYTES": _GROUP_PATCHES * patch_bytes,
        }
        warp_groups = 2 if self.head_size <= _WIDEST_SMALL_HEAD else 1
        prepare = launch(
            self, card, file, "tower_prepare", grid=[self.heads], threads=WARP_SIZE * _TILE_GROUPS, **layout
        )
        attend = launch(
            self,
            card,
            file,
            "tower_attend",
            grid=[1, 1, self.heads],
            threads=WARP_SIZE * _ATTENDING_WARPS,
            shared_bytes=2 * TILE_PATCHES * patch_bytes,
            registers=MAX_REGISTERS,
            WARP_GROUPS=warp_groups,
            **layout,
        )
        return [
            RowLaunch(prepare, items_per_block=TILE_PATCHES),
            RowLaunch(attend, items_per_block=_ATTENDING_WARPS * warp_groups * _GROUP_PATCHES),
        ]
