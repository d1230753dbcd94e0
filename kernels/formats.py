"""The GGUF weight formats that the kernels decode, and their codebooks."""

import functools
import re
from typing import Any

import attrs
import gguf.quants
import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import SOURCES


@attrs.frozen
class Format:
    name: str
    id: int
    block_weights: int
    block_bytes: int
    codebook_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_weights == 1

    def bytes_for(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    @functools.cache  # noqa: B019 (formats live for ever)
    def codebook(self) -> NDArray[np.uint8]:
        """The i-quant grid in the form that decode.h expects, and after it the packed form of a signed one."""
        quant = getattr(gguf.quants, self.name)
        quant.init_grid()
        if self.name.startswith("IQ1"):
            return np.ascontiguousarray(8 * quant.grid + 8, np.uint8).ravel()
        grid = np.ascontiguousarray(quant.grid, np.uint8).reshape(quant.grid.shape[-2:])
        return np.concatenate([grid.ravel(), *_packed(grid)]).astype(np.uint8)


def _packed(grid: NDArray[np.uint8]) -> list[NDArray[Any]]:
    """For avx512_octets.h: 128 plus and minus each of eight levels, four times over, then the entries as level numbers.

    Four weights of an 8-weight entry share a byte. Those of 4-weight entries take a nibble each, in two tables.
    """
    levels, numbers = np.unique(grid, return_inverse=True)
    levels, (a, b, c, d) = np.resize(levels, 8), numbers.reshape(-1, 4).T
    tables = [a | b << 4 | c << 2 | d << 6] if grid.shape[1] == 8 else [a | b << 4, c | d << 4]
    return [128 + levels, 128 - levels] * 4 + tables


FORMATS = {
    name: Format(name, *map(int, numbers.split(",")))
    for name, numbers in re.findall(r"FORMAT\((\w+), ([\d, ]+)\)", (SOURCES / "common/format_table.h").read_text())
}
FORMATS_BY_ID = {format.id: format for format in FORMATS.values()}
