"""The GGUF weight formats that the kernels decode, and their codebooks."""

import re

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

    def codebook(self) -> NDArray[np.uint8]:
        """The i-quant grid in the form that decode.h expects."""
        quant = getattr(gguf.quants, self.name)
        quant.init_grid()
        grid = 8 * quant.grid + 8 if self.name.startswith("IQ1") else quant.grid
        return np.ascontiguousarray(grid, np.uint8).ravel()


FORMATS = {
    name: Format(name, *map(int, numbers.split(",")))
    for name, numbers in re.findall(r"FORMAT\((\w+), ([\d, ]+)\)", (SOURCES / "common/format_table.h").read_text())
}
FORMATS_BY_ID = {format.id: format for format in FORMATS.values()}
