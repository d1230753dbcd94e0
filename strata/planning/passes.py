"""Cuts a prompt into prefill passes, and says how much of the arena each borrows. This is arithmetic only.

Where a prompt is cut changes how it rounds. So the sizes follow from the memory plan alone, and only the staging
depends on which experts are cached.
"""

from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.sizes import ceil_div, round_up
from strata.program.prefill import MOST_CHUNK_ROWS, ROW_UNIT, PrefillProgram
from strata.program.program import Program

_LEAST_ROWS = 256  # A pass is never cut shorter than this for lack of VRAM.
_ROWS_TO_STAGE_AHEAD = 1024  # A longer pass gets staging for two layers. A shorter one leaves enough of its own unused.
_INNER_PASS_SHARE = 4  # A pass may interrupt one whose chunks are this many times as long.

# Staging has room for one expert in so many picks, and for a few more. If that is too little, experts come in waves.
_PICKS_PER_STAGED_EXPERT = 8
_LEAST_STAGED_EXPERTS = 16


@attrs.frozen
class PassPlan:
    """The size of one pass, which takes all its rows through a layer before the next, a chunk at a time.

    From the end of the sequences' part of the arena on, it borrows the working buffers for a chunk, then the residual
    of every row, and then the staging for a layer's missing experts.
    """

    rows: int
    chunk_rows: int
    residual_at: int  # in the arena
    staging: range
    why: str  # the reason for its size

    def __str__(self) -> str:
        chunks = ceil_div(self.rows, self.chunk_rows)
        in_chunks = f" in {chunks} chunks, by layer" if chunks > 1 else ""
        return f"{self.rows} rows{in_chunks} ({self.why})"


def _even_share(total: int, most: int) -> int:
    """Returns the size of the parts when `total` is cut evenly into the fewest parts of up to `most`."""
    return ceil_div(total, ceil_div(total, most))


class PassPlanner:
    """Plans the passes of one model. A longer pass is faster, since each missing expert crosses PCIe once a pass."""

    def __init__(self, program: Program, prefill: PrefillProgram, most_rows: int) -> None:
        self._shape = program.shape
        self._prefill = prefill
        self._start = program.sequences_bytes
        self._most_rows = min(most_rows, program.limits.context)
        self._slot_bytes = np.array([layer.slot_bytes for layer in program.layers[: program.shape.layers]])
        self._largest_expert_bytes = int(self._slot_bytes.max())
        self._layer_bytes = program.shape.experts * self._largest_expert_bytes
        self._all_experts_bytes = sum(
            layer.slot_bytes * len(program.shape.numbers(number)) for number, layer in enumerate(program.layers)
        )
        self._working_bytes: dict[int, int] = {}  # by a chunk's capacity, since laying the buffers out is slow

    @property
    def least_bytes(self) -> int:
        """Returns what the shortest pass borrows, with staging for a single expert."""
        shortest = self._without_staging(_LEAST_ROWS, _LEAST_ROWS)
        return shortest.staging.start - self._start + self._largest_expert_bytes

    @property
    def most_bytes(self) -> int:
        """Returns what the longest pass borrows, with staging for a whole layer."""
        longest = self._without_staging(self._most_rows, min(self._most_rows, MOST_CHUNK_ROWS))
        return max(longest.staging.start - self._start + self._layer_bytes, self.least_bytes)

    def plan(self, unread: int, table: NDArray[np.uint32], arena_bytes: int) -> PassPlan:
        """Returns the next pass for so many unread tokens. The arena must have room for `least_bytes`."""
        most_rows = self._most_rows
        why = "the most that --prefill allows"
        if most_rows > MOST_CHUNK_ROWS and self._start + self.most_bytes + self._all_experts_bytes <= arena_bytes:
            most_rows = MOST_CHUNK_ROWS
            why = "no expert is missing, so longer passes gain nothing"
        for plan in self._largest_first(unread, most_rows, why):
            start = plan.staging.start
            if start + self._most_staged(plan.rows) * self._largest_expert_bytes <= arena_bytes:
                break
        needed = max(self._staging_bytes(table, start + self._layer_bytes, plan.rows), self._largest_expert_bytes)
        staged_layers = 2 if plan.rows > _ROWS_TO_STAGE_AHEAD else 1
        end = start + min(staged_layers * needed, max(self._layer_bytes, needed))
        return attrs.evolve(plan, staging=range(start, min(end, arena_bytes)))

    def rows_inside(self, outer: PassPlan) -> int:
        """Returns the most rows of a pass that can run between two layers of this one, in its idle working buffers."""
        rows = outer.chunk_rows // _INNER_PASS_SHARE
        least_staging_bytes = min(_LEAST_STAGED_EXPERTS * self._largest_expert_bytes, self._layer_bytes)
        fits = self._without_staging(rows, rows).staging.start + least_staging_bytes <= outer.residual_at
        return rows if fits else 0

    def plan_inside(self, unread: int, outer: PassPlan) -> PassPlan:
        """Returns the pass for no more tokens than `rows_inside` allows. It has the size that `plan` would give it."""
        plan = self._without_staging(unread, unread, "the whole prompt")
        return attrs.evolve(plan, staging=range(plan.staging.start, outer.residual_at))

    def _largest_first(self, unread: int, most_rows: int, why: str) -> Iterator[PassPlan]:
        """Halves the size each time. The passes of a prompt are of one size, and so are the chunks of a pass."""
        while True:
            rows = _even_share(unread, most_rows)
            chunk_rows = _even_share(rows, MOST_CHUNK_ROWS)
            yield self._without_staging(rows, chunk_rows, "the whole prompt" if rows == unread else why)
            if rows <= _LEAST_ROWS:
                return
            most_rows = max(ceil_div(rows, 2), _LEAST_ROWS)
            why = "the most that VRAM has room for"

    def _without_staging(self, rows: int, chunk_rows: int, why: str = "") -> PassPlan:
        capacity = round_up(chunk_rows, ROW_UNIT)
        if capacity not in self._working_bytes:
            _, self._working_bytes[capacity] = self._prefill.lay_out(capacity)
        residual_at = self._start + self._working_bytes[capacity]
        end = residual_at + round_up(rows * self._prefill.residual_row_bytes, abi.SLOT_UNIT)
        return PassPlan(rows, chunk_rows, residual_at, staging=range(end, end), why=why)

    def _staging_bytes(self, table: NDArray[np.uint32], borrowed_end: int, rows: int) -> int:
        """Returns the staging for the layer that lacks the most, once the pass has evicted what lies in its way."""
        shape = self._shape
        places = table[: shape.layers * shape.experts].reshape(shape.layers, -1).astype(np.int64)
        offsets = (places - abi.AT_VRAM) * abi.SLOT_UNIT
        is_absent = offsets < 0
        is_in_the_way = (offsets + self._slot_bytes[:, None] > self._start) & (offsets < borrowed_end)
        missing = (is_absent | is_in_the_way).sum(axis=1)
        return int((np.minimum(missing, self._most_staged(rows)) * self._slot_bytes).max())

    def _most_staged(self, rows: int) -> int:
        """Returns how many experts the staging of a pass of so many rows has room for, if they are all missing."""
        return min(_LEAST_STAGED_EXPERTS + rows * self._shape.used // _PICKS_PER_STAGED_EXPERT, self._shape.experts)
