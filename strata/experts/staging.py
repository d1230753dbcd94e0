"""The experts that a prefill pass lacks: where they are staged in VRAM, and which go to the CPU pool instead."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from strata.experts.costs import PcieSpeed, PoolSpeed, pool_work
from strata.kernels import abi
from strata.program.program import Program

ExpertNumbers = NDArray[np.intp]  # here, counted from a layer's first expert
Value = TypeVar("Value", bound=np.generic)


class Staging:
    """Borrowed slots for one layer's missing experts, for the length of that layer. The verifier's pass owns it.

    Even layers fill the borrowed range from its start and odd ones from its end, so that two layers can share it.
    """

    def __init__(self, program: Program, layer: int, borrowed: range) -> None:
        experts = program.shape.experts
        self.layer = layer
        self.first_expert = layer * experts  # the number of the layer's first expert in the expert table
        self.slot_bytes = program.layers[layer].slot_bytes
        self._size_bytes = len(borrowed) // abi.SLOT_UNIT * abi.SLOT_UNIT
        last_offset = self._size_bytes - self.slot_bytes
        offsets = np.arange(0, last_offset + 1, self.slot_bytes)
        if layer % 2:
            offsets = last_offset - offsets
        self._slot_places = abi.AT_VRAM + (borrowed.start + offsets) // abi.SLOT_UNIT
        self._is_absent = np.zeros(experts, bool)
        self.places = np.full(experts, abi.AT_DRIVE, np.uint32)  # AT_DRIVE, unless an expert is staged or on its way
        self.was_on_pool = np.zeros(experts, bool)
        self.used_slots = 0
        self.batches_in_flight = 0

    def own_part(self, by_expert: NDArray[Value]) -> NDArray[Value]:
        """Takes a value for every expert of the model, and returns those of this layer."""
        return by_expert[self.first_expert : self.first_expert + len(self.places)]

    def look_at(self, table: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """Notes which experts the cache lacks, and returns this layer's part of the expert table."""
        own = self.own_part(table)
        self._is_absent = own < abi.AT_VRAM
        return own

    @property
    def unstaged(self) -> ExpertNumbers:
        """Returns the experts that are neither in the cache nor staged."""
        return np.flatnonzero(self._is_absent & (self.places == abi.AT_DRIVE))

    @property
    def used_bytes(self) -> int:
        return self.used_slots * self.slot_bytes

    def room_beside(self, other: "Staging") -> int:
        """Returns how many experts can be staged while the layer before still has its own."""
        return int(self._size_bytes - other.used_bytes) // self.slot_bytes

    def take(self, experts: ExpertNumbers) -> NDArray[np.int64]:
        """Gives slots to the first of these experts, as far as there is room. Returns rows of a Swap's fields."""
        places = self._slot_places[self.used_slots : self.used_slots + len(experts)]
        taken = experts[: len(places)]
        self.places[taken] = places
        self.used_slots += len(places)
        return np.column_stack([self.first_expert + taken, places])

    def clear(self) -> None:
        """Frees every slot. No kernel may still read them."""
        self.places[:] = abi.AT_DRIVE
        self.used_slots = 0


class MissSplit:
    """Shares a layer's missing experts between PCIe and the CPU pool, by the latest speeds that their owners sent."""

    def __init__(self, pool: PoolSpeed) -> None:
        self.fixed_cpu_share: float | None = None  # If set, the speeds are ignored.
        self.pcie = PcieSpeed()
        self.pool = pool
        self._gpu_tail_s = 0.0  # from the arrival of the last fetched expert until the GPU has finished

    def on_pool(self, rows: NDArray[np.intp], expert_bytes: int, backlog_s: float) -> NDArray[np.bool_]:
        """Takes the rows of each missing expert, and returns which of them the pool is to compute.

        A fetch costs the same for any number of rows, so the pool takes those with the fewest, until both sides would
        finish together. PCIe is busy for `backlog_s` already. The pool takes only experts that the GPU would compute
        in the same arithmetic.
        """
        order = rows.argsort(kind="stable")
        sorted_rows = rows[order]
        taken = np.arange(1, len(rows) + 1)
        if self.fixed_cpu_share is None:
            pool_s = pool_work(sorted_rows).cumsum() * expert_bytes / self.pool.prefill_bytes_per_s(expert_bytes)
            fetch_s = (len(rows) - taken) * expert_bytes * self.pcie.seconds_per_byte
            pays = pool_s <= backlog_s + fetch_s + self._gpu_tail_s
        else:
            pays = taken <= self.fixed_cpu_share * len(rows)
        fits = (sorted_rows <= abi.MOST_EXACT_PICKS) & (sorted_rows.cumsum() <= abi.MOST_POOL_PICKS)
        chosen = np.zeros(len(rows), bool)
        chosen[order] = pays & fits
        return chosen

    def gpu_took(self, fetched_bytes: int, seconds: float) -> None:
        """Takes the time of the GPU's share, counted from the end of PCIe's backlog."""
        self._gpu_tail_s = next_estimate(self._gpu_tail_s, seconds - fetched_bytes * self.pcie.seconds_per_byte)


def next_estimate(estimate_s: float, seen_s: float) -> float:
    """Moves the estimate of a time a third of the way to what was seen. A stall counts only so far."""
    credible_s = min(max(seen_s, 0), 2 * estimate_s + 1e-3)
    return estimate_s + (credible_s - estimate_s) / 3
