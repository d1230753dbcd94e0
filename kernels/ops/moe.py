"""The steps of a layer's routed experts. In a prefill pass, the experts themselves are Products (project.py)."""

import attrs

from strata.kernels.c_types import F32, I32, U32, U64
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import (
    MAX_THREADS,
    WARP_SIZE,
    DecodeStep,
    PrefillStep,
    RowLaunch,
    input_bytes,
    launch,
    staged_bytes,
)
from strata.kernels.launch.matvec import Part, matvec_launch
from strata.kernels.ops.project import expert_tile_rows
from strata.kernels.sizes import WORD_BYTES, ceil_div
from strata.kernels.steps import Mat, Matrix, OptionalMat, Ptr

_COPIERS = 16  # the blocks that fetch experts, which are enough to fill PCIe
_EXPERT_TILE_BYTES = 36_000
_TILE_ROWS = (64, 32, 16, 8, 4)
_LANES_PER_ROW = 8  # of a weight row, as exact.h has it

# The route kernel's static shared memory holds two words for each expert, and the picks within this bound.
_ROUTE_PICKS_BYTES = 5000


@attrs.frozen(kw_only=True, eq=False)
class Moe(DecodeStep):
    """The arguments of the three steps of a layer's experts in a window."""

    x: Ptr = None
    logits: Ptr = None
    gates: Ptr = None
    shared_x: Ptr = None
    shared_up: Ptr = None
    shared_gate: Ptr = None
    shared_down: OptionalMat = None
    shared: Ptr = None
    gate: Mat
    up: Mat
    down: Mat
    gate_stride: U64 = 0
    up_stride: U64 = 0
    down_stride: U64 = 0
    arena: Ptr = None
    staging: Ptr = None
    host_copies: Ptr = None
    table: Ptr = None
    pcie_share: Ptr = None
    landings: Ptr = None
    picks: Ptr = None
    jobs: Ptr = None
    host_jobs: Ptr = None
    plan: Ptr = None
    packed_x: Ptr = None
    hidden: Ptr = None
    out: Ptr = None
    host_x: Ptr = None
    host_out: Ptr = None
    residual: Ptr = None
    mailbox: Ptr = None
    scale: F32 = 0
    margin: F32 = 0
    ticket: U32 = 0
    most_fetches: U32 = 0
    experts: I32 = 0
    used: I32 = 0
    width: I32 = 0
    layers: I32 = 0
    streams: I32 = 0
    shared_ff: I32 = 0
    substitute_from: I32 = 0
    skip_from: I32 = 0


class Route(Moe):
    """Picks each row's experts, divides them among hits, fetches and the CPU pool, and finishes the shared expert."""

    name = "route"

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        rows = min(capacity, 4)  # of a block
        routing_blocks = 1 + rows  # One makes the plan, and the others each pack a row of x.
        warps = max(8, ceil_div(capacity * self.used, WARP_SIZE))  # Each pick needs a thread.
        down = self.shared_down
        if not down:
            grid = [routing_blocks, ceil_div(capacity, rows)]
            return [
                launch(
                    self,
                    card,
                    "route.cu",
                    "route",
                    grid=grid,
                    threads=WARP_SIZE * warps,
                    CAPACITY=capacity,
                    ROWS=rows,
                    PARTS="",
                )
            ]
        static_bytes = 2 * WORD_BYTES * self.experts + _ROUTE_PICKS_BYTES
        rest_of_card = attrs.evolve(card, shared_bytes=card.shared_bytes - static_bytes)
        part = Part(format=down.format, columns=down.columns, items=down.rows)
        return [
            matvec_launch(
                self,
                rest_of_card,
                "route.cu",
                "route",
                parts=[part],
                capacity=capacity,
                other_blocks=routing_blocks,
                least_warps=warps,
                CAPACITY=capacity,
            )
        ]

    def moved_bytes(self, launch: Launch) -> int:
        return self.shared_down.size_bytes if self.shared_down else 0


def _tile_rows(*matrices: Matrix, most: int) -> int:
    """Returns how many weight rows of these matrices a block of the experts kernel takes."""
    fitting = min(most, _EXPERT_TILE_BYTES // max(matrix.row_bytes for matrix in matrices))
    return next((rows for rows in _TILE_ROWS if rows <= fitting), _TILE_ROWS[-1])


def _tile_shared_bytes(matrix: Matrix, rows: int) -> int:
    """Returns the size of experts.cu's struct Shared, which the kernel asserts."""
    sums_bytes = WORD_BYTES * _LANES_PER_ROW * (rows + 4)
    return staged_bytes(rows * matrix.row_bytes) + input_bytes(matrix.format, matrix.columns, rows=1) + sums_bytes


class RunExperts(Moe):
    """Computes each pick's own row. The GPU takes the hits and the fetches, and the CPU pool takes the rest."""

    name = "experts"

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        jobs = min(capacity * self.used, self.experts)
        up_rows = _tile_rows(self.gate, self.up, most=32)
        down_rows = _tile_rows(self.down, most=64)
        tiles = [(self.gate, up_rows), (self.up, up_rows), (self.down, down_rows)]
        blocks_per_job = sum(ceil_div(matrix.rows, rows) for matrix, rows in tiles)
        experts = launch(
            self,
            card,
            "experts.cu",
            "experts",
            grid=[_COPIERS + jobs * blocks_per_job],
            threads=256,
            shared_bytes=max(_tile_shared_bytes(matrix, rows) for matrix, rows in tiles),
            registers=64,
            COPIERS=_COPIERS,
            JOBS=jobs,
            FF=self.gate.rows,
            UP_TILE=up_rows,
            DOWN_TILE=down_rows,
            GATE_TYPE=self.gate.format.name,
            UP_TYPE=self.up.format.name,
            DOWN_TYPE=self.down.format.name,
        )
        return [experts]

    def moved_bytes(self, launch: Launch) -> int:
        return self.used * (self.gate.size_bytes + self.up.size_bytes + self.down.size_bytes)


class Combine(Moe):
    """Adds each row's weighted picks to the residual, in the order of their ranks."""

    name = "combine"

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        threads = 256
        return [
            launch(self, card, "route.cu", "combine", grid=[ceil_div(self.width, threads), capacity], threads=threads)
        ]


@attrs.frozen(kw_only=True, eq=False)
class PromptRoute(PrefillStep):
    """Picks the experts of each row of a span, and orders the picks by expert."""

    name = "route"

    logits: Ptr = None
    weights: Ptr = None
    picks: Ptr = None
    host_picks: Ptr = None
    order: Ptr = None
    tiles: Ptr = None
    experts: I32 = 0
    used: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        file = "prompt_route.cu"
        warps = 8  # Each takes a row.
        choose = launch(self, card, file, "prompt_choose", grid=[1], threads=WARP_SIZE * warps)
        order = launch(self, card, file, "prompt_order", grid=[1], threads=MAX_THREADS, TILE=expert_tile_rows(card))
        return [RowLaunch(choose, items_per_block=warps), RowLaunch.once(order)]


@attrs.frozen(kw_only=True, eq=False)
class SetPlaces(PrefillStep):
    """Brings the table of where a layer's experts are from RAM, for the products that follow."""

    name = "set_places"

    host_places: Ptr = None
    places: Ptr = None
    experts: I32 = 0

    def launches(self, card: Card) -> list[RowLaunch]:
        return [RowLaunch.once(launch(self, card, "prompt_rows.cu", "set_places", grid=[1], threads=512))]
