"""Chooses which experts stay in the file cache when RAM cannot hold them all.

Dropping an expert is always safe, since it is read from the drive again when it is needed.
"""

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.program.program import Program

_SLACK = 0.01  # This share of the budget is freed beyond the need, so that the worst are not sought after every window.


class RamTier:
    """The experts that RAM is believed to hold. The loader owns it."""

    def __init__(self, program: Program, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        experts_per_layer = [len(program.shape.numbers(layer)) for layer in range(len(program.layers))]
        self._sizes = np.repeat([layer.slot_bytes for layer in program.layers], experts_per_layer)
        self.held = np.zeros(len(self._sizes), bool)
        self._is_new = np.zeros(len(self._sizes), bool)  # added since the last `trim`

    def add(self, experts: NDArray[np.intp]) -> None:
        """Notes experts that have been read, or are about to be."""
        self.held[experts] = True
        self._is_new[experts] = True

    def trim(self, table: NDArray[np.uint32], expected: NDArray[np.float32]) -> NDArray[np.intp]:
        """Returns the experts to drop: all that VRAM has, and then the least used until the budget is met.

        New experts go last, since a copy may still be waiting for them.
        """
        dropped = self.held & (table >= abi.AT_VRAM)
        others = np.flatnonzero(self.held & ~dropped)
        if self._sizes[others].sum() > self._budget_bytes:
            best_first = others[np.lexsort((-expected[others], ~self._is_new[others]))]
            is_over_budget = np.cumsum(self._sizes[best_first]) > (1 - _SLACK) * self._budget_bytes
            dropped[best_first[is_over_budget]] = True
        self.held &= ~dropped
        self._is_new[:] = False
        return np.flatnonzero(dropped)
