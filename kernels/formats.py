"""The GGUF weight formats that the kernels decode, and their codebooks."""

import functools
import re
from typing import Any

import attrs
import gguf.quants
import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import SOURCES

_PACKED_LEVELS = 8  # A signed grid has at most this many different magnitudes.


@attrs.frozen(cache_hash=True)
class Format:
    """One way to store weights. A row of a matrix is a series of blocks, and a float format's block is one weight."""

    name: str
    id: int  # GGUF's type number
    block_weights: int
    block_bytes: int
    codebook_bytes: int  # that a GPU kernel stages in shared memory; 0 if the format has no codebook

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    def bytes_for(self, weights: int) -> int:
        """Returns the size of this many weights, counting whole blocks only."""
        return weights // self.block_weights * self.block_bytes

    @functools.cache  # noqa: B019 (formats live for ever)
    def codebook(self) -> NDArray[np.uint8]:
        """Returns an i-quant's grid in the form that decode.h expects. A signed grid is followed by its packed form."""
        quant = getattr(gguf.quants, self.name)
        quant.init_grid()
        if self.name.startswith("IQ1"):  # The values -1, 0 and 1 are stored as 0, 8 and 16.
            return np.ascontiguousarray(8 * quant.grid + 8, np.uint8).ravel()
        grid = np.ascontiguousarray(quant.grid, np.uint8).reshape(quant.grid.shape[-2:])
        return np.concatenate([grid.ravel(), *_packed_grid(grid)]).astype(np.uint8)


def _packed_grid(grid: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """Returns the tables with which the AVX-512 kernels look a grid up in registers.

    First come 128 plus and 128 minus each magnitude, four times over. The entries follow as numbers of magnitudes. If
    an entry has 8 weights, four of them share a byte. If it has 4, each takes a nibble, in two tables.
    """
    levels, numbers = np.unique(grid, return_inverse=True)
    levels = np.resize(levels, _PACKED_LEVELS)
    signed_levels = [128 + levels, 128 - levels] * 4
    first, second, third, fourth = numbers.reshape(-1, 4).T
    if grid.shape[1] == 8:
        return [*signed_levels, first | second << 4 | third << 2 | fourth << 6]
    return [*signed_levels, first | second << 4, third | fourth << 4]


def _read_format_table() -> dict[str, Format]:
    """Reads the table from which the kernels are generated, so that a format is declared only there."""
    text = (SOURCES / "common/format_table.h").read_text()
    rows = re.findall(r"FORMAT\((\w+), ([\d, ]+)\)", text)
    return {name: Format(name, *map(int, numbers.split(","))) for name, numbers in rows}


FORMATS = _read_format_table()
FORMATS_BY_ID = {format.id: format for format in FORMATS.values()}
