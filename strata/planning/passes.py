"""Cuts a prompt into prefill passes, and says how much of the arena each borrows. This is arithmetic only.

Where a prompt is cut into chunks changes how it rounds. So a chunk's size follows from the tokens that remain and the
memory plan alone. How many chunks a pass takes changes no bit, and only the staging depends on what is cached.

If the model is split, a pass is cut into micro-batches of whole chunks. Each stage takes them one after another, and
plans each as a pass of its own. So a card works on one micro-batch while the next card works on the one before it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.sizes import GIB, ceil_div, round_up
from strata.program.prefill import MOST_CHUNK_ROWS, ROW_UNIT, PrefillProgram
from strata.program.program import Program

SPLIT_PASS_ROWS = 65536  # A split model's pass may be this long whatever --prefill is, to keep all cards busy.
_MICRO_BATCH_CHUNKS = 2  # Each micro-batch fetches the missing experts anew, which the work of two chunks hides.

_LEAST_ROWS = 256  # A pass is never cut shorter than this for lack of VRAM.
_INNER_PASS_SHARE = 4  # A pass may interrupt one whose chunks are this many times as long.

# A long pass has staging for the missing experts of two layers. A lone short chunk leaves many unpicked or to the CPU
# pool, and what it borrows is missing from the cache too. So it has less than one layer's.
_MOST_SHORT_PASS_ROWS = 1024
_STAGED_LAYERS = 2
_STAGED_LAYERS_IF_SHORT = 2 / 3

# Staging has room for one expert in so many picks, and for a few more. If that is too little, experts come in waves.
_PICKS_PER_STAGED_EXPERT = 8
_LEAST_STAGED_EXPERTS = 16

# If a layer's experts are larger than this, and than half of the room, staging them all would leave so short a pass
# that they cross PCIe and leave the drive far more often. They come in waves instead, through this share of the room.
_LARGE_LAYER_BYTES = 2 * GIB
_WAVES_SHARE = 1 / 4


@attrs.frozen
class PassPlan:
    """The size of one pass, which takes all its rows through a layer before the next, a chunk at a time.

    From the end of the sequences' part of the arena on, it borrows the working buffers for a chunk, then what
    every row carries, then their residuals, and then the staging for a layer's missing experts.
    """

    chunks: tuple[int, ...]  # the rows of each
    working_end: int  # in the arena
    residual_at: int
    staging: range
    why: str  # the reason for its size

    @property
    def rows(self) -> int:
        return sum(self.chunks)

    @property
    def chunk_rows(self) -> int:
        return max(self.chunks)

    def __str__(self) -> str:
        in_chunks = f" in {len(self.chunks)} chunks, by layer" if len(self.chunks) > 1 else ""
        return f"{self.rows} rows{in_chunks} ({self.why})"


def _even_share(total: int, most: int) -> int:
    """Returns the size of the parts when `total` is cut evenly into the fewest parts of up to `most`."""
    return ceil_div(total, ceil_div(total, most))


class PassPlanner:
    """Plans the passes of one stage. A longer pass is faster, since each missing expert crosses PCIe once a pass."""

    def __init__(self, program: Program, prefill: PrefillProgram, most_rows: int) -> None:
        self._shape = program.shape
        self._layers = program.own_layers
        self._prefill = prefill
        self._start = program.sequences_bytes
        self._most_rows = most_rows
        self._context = program.limits.context
        self._slot_bytes = np.array([program.layers[layer].slot_bytes for layer in program.own_layers])
        self._largest_expert_bytes = int(self._slot_bytes.max())
        self._layer_bytes = program.shape.experts * self._largest_expert_bytes
        self._all_experts_bytes = program.expert_bytes(program.cached_layers)
        self._working_bytes: dict[int, int] = {}  # by a chunk's capacity, since laying the buffers out is slow

    @property
    def least_bytes(self) -> int:
        """Returns what the shortest pass borrows, with staging for a single expert."""
        shortest = self._without_staging((_LEAST_ROWS,))
        return shortest.staging.start - self._start + self._largest_expert_bytes

    @property
    def most_bytes(self) -> int:
        """Returns what the longest pass borrows, with staging for a whole layer."""
        rows = min(self._most_rows, self._context)
        end = self._residual_end(rows, min(rows, MOST_CHUNK_ROWS))
        return max(end - self._start + self._layer_bytes, self.least_bytes)

    def plan(self, unread: int, table: NDArray[np.uint32], arena_bytes: int) -> PassPlan:
        """Returns the next pass as if this were the only stage. The arena must have room for `least_bytes`."""
        ((plan,),) = plan_micro_batches([Room(self, arena_bytes)], unread, table, self._most_rows)
        return plan

    def plan_chunks(self, chunks: tuple[int, ...], why: str, table: NDArray[np.uint32], arena_bytes: int) -> PassPlan:
        """Returns the pass of these chunks, which must fit, with the staging that it needs as the cache is now."""
        plan = self._without_staging(chunks, why)
        start = plan.staging.start
        needed = max(self._staging_bytes(table, start + self._layer_bytes, plan), self._largest_expert_bytes)
        return attrs.evolve(plan, staging=range(start, min(start + needed, arena_bytes)))

    def missing_bytes(self, table: NDArray[np.uint32]) -> int:
        """Returns the size of the experts that are not cached, which each long pass brings over PCIe."""
        return int(((self._places(table) < abi.AT_VRAM).sum(axis=1) * self._slot_bytes).sum())

    def rows_inside(self, outer: PassPlan) -> int:
        """Returns the most rows of a pass that can run between two layers of this one, in its idle working buffers."""
        rows = outer.chunk_rows // _INNER_PASS_SHARE
        least_staging_bytes = min(_LEAST_STAGED_EXPERTS * self._largest_expert_bytes, self._layer_bytes)
        fits = self._residual_end(rows, rows) + least_staging_bytes <= outer.working_end
        return rows if fits else 0

    def plan_inside(self, unread: int, outer: PassPlan) -> PassPlan:
        """Returns the pass for no more tokens than `rows_inside` allows. It has the size that `plan` would give it."""
        plan = self._without_staging((unread,), "the whole prompt")
        return attrs.evolve(plan, staging=range(plan.staging.start, outer.working_end))

    def holds_every_expert(self, arena_bytes: int) -> bool:
        """Returns whether no expert has to make way even for the longest context and the longest pass."""
        return self._start + self.most_bytes + self._all_experts_bytes <= arena_bytes

    def longest_pass(self, arena_bytes: int, *, lacks_experts: bool) -> tuple[int, str]:
        """Returns the most rows that any pass may have, and the reason."""
        rows = self._most_rows
        if rows > MOST_CHUNK_ROWS and not lacks_experts:
            return MOST_CHUNK_ROWS, "no expert is missing, so longer passes gain nothing"
        why = "the most that --prefill allows"
        while rows > _LEAST_ROWS:
            in_context = min(rows, self._context)
            if self.fits(in_context, min(in_context, _even_share(rows, MOST_CHUNK_ROWS)), arena_bytes):
                break
            rows = max(round_up(in_context, ROW_UNIT) - ROW_UNIT, _LEAST_ROWS)
            why = "the most that VRAM has room for"
        return rows, why

    def fits(self, rows: int, chunk_rows: int, arena_bytes: int) -> bool:
        """Returns whether the arena has room for such a pass, even if all the experts that it stages are missing."""
        staging_bytes = self._most_staged(rows) * self._largest_expert_bytes
        room_bytes = arena_bytes - self._start
        if self._layer_bytes > max(_LARGE_LAYER_BYTES, room_bytes // 2):
            staging_bytes = min(staging_bytes, max(int(_WAVES_SHARE * room_bytes), self._largest_expert_bytes))
        return self._residual_end(rows, chunk_rows) + staging_bytes <= arena_bytes

    def _working_end(self, chunk_rows: int) -> int:
        capacity = round_up(chunk_rows, ROW_UNIT)
        if capacity not in self._working_bytes:
            _, self._working_bytes[capacity] = self._prefill.lay_out(capacity)
        return self._start + self._working_bytes[capacity]

    def _residual_at(self, rows: int, chunk_rows: int) -> int:
        return self._working_end(chunk_rows) + round_up(rows * self._prefill.carried_row_bytes, abi.SLOT_UNIT)

    def _residual_end(self, rows: int, chunk_rows: int) -> int:
        return self._residual_at(rows, chunk_rows) + round_up(rows * self._prefill.residual_row_bytes, abi.SLOT_UNIT)

    def _without_staging(self, chunks: tuple[int, ...], why: str = "") -> PassPlan:
        rows = sum(chunks)
        chunk_rows = max(chunks)
        end = self._residual_end(rows, chunk_rows)
        return PassPlan(
            chunks, self._working_end(chunk_rows), self._residual_at(rows, chunk_rows), staging=range(end, end), why=why
        )

    def _places(self, table: NDArray[np.uint32]) -> NDArray[np.int64]:
        """Returns the stage's part of the expert table by layer, without the draft layer."""
        experts = self._shape.experts
        return table[self._layers.start * experts : self._layers.stop * experts].reshape(-1, experts).astype(np.int64)

    def _staging_bytes(self, table: NDArray[np.uint32], borrowed_end: int, plan: PassPlan) -> int:
        """Returns the size of a pass's staging, going by the layer that lacks the most.

        An expert that the pass will evict from below `borrowed_end` counts as missing.
        """
        offsets = (self._places(table) - abi.AT_VRAM) * abi.SLOT_UNIT
        is_absent = offsets < 0
        is_in_the_way = (offsets + self._slot_bytes[:, None] > self._start) & (offsets < borrowed_end)
        missing = (is_absent | is_in_the_way).sum(axis=1)
        is_short = len(plan.chunks) == 1 and plan.rows <= _MOST_SHORT_PASS_ROWS
        layers = _STAGED_LAYERS_IF_SHORT if is_short else _STAGED_LAYERS
        staged = np.minimum(np.ceil(layers * missing), self._most_staged(plan.rows))
        return int((staged * self._slot_bytes).max())

    def _most_staged(self, rows: int) -> int:
        """Returns how many experts the staging of a pass of so many rows has room for, if they are all missing."""
        return min(_LEAST_STAGED_EXPERTS + rows * self._shape.used // _PICKS_PER_STAGED_EXPERT, self._shape.experts)


def tails(ends: Iterable[int], rows: int, *, within: range) -> list[range]:
    """Returns those of some positions that lie up to `rows` before any of `ends`, as ranges that do not touch."""
    ranges: list[range] = []
    for end in sorted(ends):
        start = end - rows
        if ranges and start <= ranges[-1].stop:
            start = ranges.pop().start
        ranges.append(range(start, end))
    clipped = (range(max(tail.start, within.start), min(tail.stop, within.stop)) for tail in ranges)
    return [tail for tail in clipped if tail]


class Room(NamedTuple):
    """A stage's planner, and the size of its arena."""

    planner: PassPlanner
    arena_bytes: int


def plan_micro_batches(
    rooms: Sequence[Room], unread: int, table: NDArray[np.uint32], most_pass_rows: int
) -> list[list[PassPlan]]:
    """Returns the next pass for so many unread tokens: for each stage, its plan of each micro-batch.

    The chunks are those that one card would have in its next few passes. With one stage, there is one micro-batch.
    """
    lacks_experts = not all(planner.holds_every_expert(arena_bytes) for planner, arena_bytes in rooms)
    most_rows, why = min(planner.longest_pass(size, lacks_experts=lacks_experts) for planner, size in rooms)
    passes = [_chunks(rooms, unread, most_rows)]
    left = unread - sum(passes[0])
    batch_chunks = len(passes[0])
    if len(rooms) > 1:
        while left >= _LEAST_ROWS:  # For fewer, the scheduler may choose windows, as it would with one card.
            chunks = _chunks(rooms, left, most_rows)
            if unread - left + sum(chunks) > most_pass_rows:
                break
            passes.append(chunks)
            left -= sum(chunks)
        batch_chunks = min(max(sum(map(len, passes)) // len(rooms), 1), _MICRO_BATCH_CHUNKS)
    if not left:
        why = "the whole prompt"

    plans: list[list[PassPlan]] = [[] for _ in rooms]
    for chunks in passes:
        for first in range(0, len(chunks), batch_chunks):
            end = first + batch_chunks
            for own_plans, (planner, arena_bytes) in zip(plans, rooms, strict=True):
                plan = planner.plan_chunks(chunks[first:end], why, table, arena_bytes)
                own_plans.append(plan)
    return plans


def _chunks(rooms: Sequence[Room], unread: int, most_rows: int) -> tuple[int, ...]:
    """Returns the next chunks that all stages have room for. A prompt's chunks are about equal, as are its passes."""

    def fits(rows: int, chunk_rows: int) -> bool:
        return all(planner.fits(rows, chunk_rows, arena_bytes) for planner, arena_bytes in rooms)

    most_chunk_rows = _even_share(most_rows, MOST_CHUNK_ROWS)
    count = _even_share(ceil_div(unread, most_chunk_rows), ceil_div(most_rows, most_chunk_rows))
    chunks: list[int] = []
    while unread and len(chunks) < count:
        is_last = unread <= min(most_rows, MOST_CHUNK_ROWS) and fits(unread, unread)
        chunks.append(unread if is_last else _even_share(unread, most_chunk_rows))
        unread -= chunks[-1]
    while len(chunks) > 1 and (sum(chunks) > most_rows or not fits(sum(chunks), max(chunks))):
        chunks.pop()
    return tuple(chunks)
