"""Which experts stay in the file cache when RAM cannot hold them all. Dropping one is always safe: it is read again."""

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import C
from strata.program.program import Program

_SLACK = 0.01  # of the budget, freed beyond the need, so that the worst are not sought after every window


class RamTier:
    def __init__(self, program: Program, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        counts = [len(program.shape.numbers(layer)) for layer in range(len(program.layers))]
        self._sizes = np.repeat([layer.slot_bytes for layer in program.layers], counts)
        self.held = np.zeros(len(self._sizes), bool)
        self._fresh = self.held.copy()

    def add(self, experts: NDArray[np.intp]) -> None:
        """These have been read, or are about to be."""
        self.held[experts] = self._fresh[experts] = True

    def trim(self, table: NDArray[np.uint32], expected: NDArray[np.float32]) -> NDArray[np.intp]:
        """Returns those to drop: all that VRAM has, and over the budget the least used. Those added since the last call
        go last, since a copy may still be waiting for them."""
        dropped = self.held & (table >= C.AT_VRAM)
        others = np.flatnonzero(self.held & ~dropped)
        if self._sizes[others].sum() > self._budget_bytes:
            best_first = others[np.lexsort((-expected[others], ~self._fresh[others]))]
            dropped[best_first[np.cumsum(self._sizes[best_first]) > (1 - _SLACK) * self._budget_bytes]] = True
        self.held &= ~dropped
        self._fresh[:] = False
        return np.flatnonzero(dropped)
