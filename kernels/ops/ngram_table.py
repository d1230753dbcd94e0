"""Python's side of reading the n-gram table for a prompt (kernels/cpu/ngram.c)."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels.ops.ngrams import NgramRows
from strata.kernels.steps import Addresses
from strata.kernels.system.libraries import load_library


class NgramTable:
    """The table of a window's NgramRows step, bound to its open file. Any thread may read it."""

    def __init__(self, step: NgramRows, address_of: Addresses, cpus: Sequence[int]) -> None:
        """The threads that read are pinned to `cpus`, unless that is empty."""
        self._cpus = (ctypes.c_int * len(cpus))(*cpus)
        self._arguments = step.pack(address_of)
        self._token_bytes = step.heads * step.table.row_bytes
        self._read_ngram_rows = load_library("portable").read_ngram_rows
        pointer = ctypes.c_void_p
        self._read_ngram_rows.argtypes = [pointer, pointer, ctypes.c_int, ctypes.c_int, pointer, pointer, ctypes.c_int]

    def read(self, tokens: NDArray[np.int32], positions: range) -> NDArray[np.uint8] | None:
        """Returns the stored rows of all heads for each of these positions of a sequence, or None if a read fails.

        It blocks, and leaves the GIL to others meanwhile.
        """
        assert tokens.flags.c_contiguous and positions.stop <= len(tokens)
        rows = np.empty((len(positions), self._token_bytes), np.uint8)
        arguments = ctypes.addressof(self._arguments)
        are_all_read = self._read_ngram_rows(
            arguments, tokens.ctypes.data, positions.start, len(rows), rows.ctypes.data, self._cpus, len(self._cpus)
        )
        return rows if are_all_read else None
