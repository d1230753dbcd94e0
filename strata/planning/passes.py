"""How a prompt is cut into passes, and which of a pass's missing experts go where. Arithmetic only."""

from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.experts.costs import CORE_SPEED, LINK_SPEED
from strata.kernels.abi import C
from strata.kernels.sizes import ceil_div, round_up
from strata.program.prefill import MOST_CHUNK_ROWS, ROW_UNIT, PromptProgram
from strata.program.program import Program

_LEAST_ROWS = 256
_AHEAD_ROWS = 1024  # a shorter pass leaves enough of its staging unused
_LINK_MEMORY_BYTES = 8e8
_MOST_POOL_ROWS = 16  # of one expert
_ROW_COST = 0.3  # of each further row of an expert on the CPU, as a share of the first


@attrs.frozen
class PassPlan:
    """A pass takes all its rows through one layer before the next, a chunk at a time. It borrows from the arena the
    working buffers for a chunk, then the residual of every row, then the staging for the missing experts of a layer,
    and of the next if there is room."""

    rows: int
    chunk_rows: int
    residual_at: int
    staging: range
    why: str

    def __str__(self) -> str:
        chunks = ceil_div(self.rows, self.chunk_rows)
        return f"{self.rows} rows{f' in {chunks} chunks, by layer' * (chunks > 1)} ({self.why})"


class PassPlanner:
    def __init__(self, program: Program, prompt: PromptProgram, most_rows: int) -> None:
        self._program, self._prompt, self._start = program, prompt, program.sequences_bytes
        self._most_rows = min(most_rows, program.limits.context)
        self._slot_bytes = np.array([layer.slot_bytes for layer in program.layers[: program.shape.layers]])
        self._working_bytes: dict[int, int] = {}

    def _unstaged(self, rows: int, chunk_rows: int, why: str = "") -> PassPlan:
        capacity = round_up(chunk_rows, ROW_UNIT)
        if capacity not in self._working_bytes:
            self._working_bytes[capacity] = self._prompt.lay_out(capacity)[1]
        residual_at = self._start + self._working_bytes[capacity]
        end = residual_at + round_up(rows * self._prompt.residual_row_bytes, C.SLOT_UNIT)
        return PassPlan(rows, chunk_rows, residual_at, range(end, end), why)

    @property
    def least_bytes(self) -> int:
        return self._unstaged(_LEAST_ROWS, _LEAST_ROWS).staging.start - self._start + int(self._slot_bytes.max())

    @property
    def most_bytes(self) -> int:
        end = self._unstaged(self._most_rows, min(self._most_rows, MOST_CHUNK_ROWS)).staging.start
        return max(end - self._start + self._program.shape.experts * int(self._slot_bytes.max()), self.least_bytes)

    def _missing_bytes(self, table: NDArray[np.uint32], end: int, rows: int) -> int:
        """Of the layer that lacks the most, once the arena is lent up to `end`."""
        shape = self._program.shape
        at = (
            table[: shape.layers * shape.experts].reshape(shape.layers, -1).astype(np.int64) - C.AT_VRAM
        ) * C.SLOT_UNIT
        missing = ((at < 0) | ((at + self._slot_bytes[:, None] > self._start) & (at < end))).sum(axis=1)
        return int((np.minimum(missing, 16 + rows * shape.used // 8) * self._slot_bytes).max())

    def _sizes(self, unread: int, most: int, why: str) -> Iterator[PassPlan]:
        """From the largest down. The passes of a prompt are of one size, and so are the chunks of a pass."""
        while True:
            rows = ceil_div(unread, ceil_div(unread, most))
            chunk_rows = ceil_div(rows, ceil_div(rows, MOST_CHUNK_ROWS))
            yield self._unstaged(rows, chunk_rows, "the whole prompt" if rows == unread else why)
            if rows <= _LEAST_ROWS:
                return
            most, why = max(ceil_div(rows, 2), _LEAST_ROWS), "the most that VRAM has room for"

    def plan(self, unread: int, table: NDArray[np.uint32], arena_bytes: int) -> PassPlan:
        """The arena has room for `least_bytes`."""
        most, why, slot_bytes = self._most_rows, "the most that --prefill allows", int(self._slot_bytes.max())
        layer_bytes = self._program.shape.experts * slot_bytes
        if most > MOST_CHUNK_ROWS and not self._missing_bytes(table, self._start + self.most_bytes, most):
            most, why = MOST_CHUNK_ROWS, "no expert is missing, so longer passes gain nothing"
        for plan in self._sizes(unread, most, why):
            start = plan.staging.start
            needed = max(self._missing_bytes(table, start + layer_bytes, plan.rows), slot_bytes)
            if start + needed <= arena_bytes:
                break
        end = start + min(needed * (2 if plan.rows > _AHEAD_ROWS else 1), max(layer_bytes, needed))
        return attrs.evolve(plan, staging=range(start, min(end, arena_bytes)))


class Staging:
    """A layer's missing experts in a pass. Odd layers fill the stretch from its end, so that two can share it."""

    def __init__(self, program: Program, layer: int, stretch: range) -> None:
        self.layer, self.first, self.slot_bytes = layer, layer * program.shape.experts, program.layers[layer].slot_bytes
        self._size_bytes = len(stretch) // C.SLOT_UNIT * C.SLOT_UNIT
        offsets = np.arange(0, self._size_bytes - self.slot_bytes + 1, self.slot_bytes)
        offsets = self._size_bytes - self.slot_bytes - offsets if layer % 2 else offsets
        self._slots = C.AT_VRAM + (stretch.start + offsets) // C.SLOT_UNIT
        self.places = np.full(program.shape.experts, C.AT_DRIVE, np.uint32)  # of those staged, or on their way
        self._absent, self.on_pool = np.zeros((2, program.shape.experts), bool)
        self.used = self.in_flight = 0  # slots, and batches of copies

    def look_at(self, table: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Returns the layer's part of it."""
        own = table[self.first :][: len(self.places)]
        self._absent = own < C.AT_VRAM
        return own

    @property
    def unstaged(self) -> NDArray[np.intp]:
        return np.flatnonzero(self._absent & (self.places == C.AT_DRIVE))

    def room_beside(self, other: "Staging") -> int:
        return int(self._size_bytes - other.used * other.slot_bytes) // self.slot_bytes

    def take(self, experts: NDArray[np.intp]) -> NDArray[np.int64]:
        """The swaps for the first of them, as far as there is room."""
        places = self._slots[self.used :][: len(experts)]
        self.places[experts[: len(places)]], self.used = places, self.used + len(places)
        return np.array([self.first + experts[: len(places)], places]).T

    def clear(self) -> None:
        self.places[:], self.used = C.AT_DRIVE, 0


class MissSplit:
    """Shares a layer's missing experts between the link and the pool, by their measured speeds."""

    def __init__(self, cpu_share: float | None, threads: int) -> None:
        self.cpu_share = cpu_share
        self.link_speed, self._pool_speed = LINK_SPEED, CORE_SPEED * threads  # bytes a second, the pool's for one row
        self._pool_factors: dict[int, float] = {}  # by an expert's size, which stands for its weight types
        self._tail_s = 0.0  # from the arrival of the last fetch until the GPU has finished

    def on_pool(self, counts: NDArray[np.intp], slot_bytes: int, backlog_s: float) -> NDArray[np.bool_]:
        """Given how many rows chose each expert, picks those with the fewest, so that both sides finish together."""
        order = counts.argsort(kind="stable")
        rows, taken = counts[order], np.arange(1, len(counts) + 1)
        if self.cpu_share is None:
            pool_speed = self._pool_speed * self._pool_factors.get(slot_bytes, 1)
            pool_s = (1 + _ROW_COST * (rows - 1)).cumsum() * slot_bytes / pool_speed
            pays = pool_s <= backlog_s + self._tail_s + (len(counts) - taken) * slot_bytes / self.link_speed
        else:
            pays = taken <= self.cpu_share * len(counts)
        chosen = np.zeros(len(counts), bool)
        chosen[order] = pays & (rows <= _MOST_POOL_ROWS) & (rows.cumsum() <= C.MOST_POOL_PICKS)
        return chosen

    def pool_took(self, counts: NDArray[np.intp], slot_bytes: int, seconds: float) -> None:
        speed = float(np.sum(1 + _ROW_COST * (counts - 1))) * slot_bytes / seconds
        factor = self._pool_factors.get(slot_bytes, 1)
        self._pool_speed += (speed / factor - self._pool_speed) / 4
        self._pool_factors[slot_bytes] = factor + (speed / self._pool_speed - factor) / 8

    def gpu_took(self, fetched_bytes: int, seconds: float) -> None:
        """For its share, from the end of the link's backlog."""
        self._tail_s = followed(self._tail_s, seconds - fetched_bytes / self.link_speed)

    def link_took(self, size_bytes: int, seconds: float) -> None:
        """Times are averaged, not speeds: when one batch's end is seen late, the next seems to take no time."""
        weight = min(size_bytes / _LINK_MEMORY_BYTES, 0.5)
        self.link_speed = 1 / ((1 - weight) / self.link_speed + weight * seconds / size_bytes)


def followed(estimate_s: float, seen_s: float) -> float:
    """The next estimate of a time. A stall says little."""
    return estimate_s + (min(max(seen_s, 0), 2 * estimate_s + 1e-3) - estimate_s) / 3
