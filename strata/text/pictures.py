"""A request's pictures as the engine knows them, and the number of tokens that a picture gets.

A picture travels as its file. It is decoded (picture_files.py) when it is first seen, to find any damage, and after
that only if the vision tower has to read it.
"""

import math
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.text.messages import LEAST_PICTURE_TOKENS

# A picture stands in a prompt as these three tokens, with the pad repeated for each of its rows.
PAD_TOKEN = "<|image_pad|>"
PLACEHOLDER_TOKENS = ("<|vision_start|>", PAD_TOKEN, "<|vision_end|>")

TOKEN_SIDE = abi.PATCH_SIDE * abi.MERGE_SIDE  # in pixels

Pixels = NDArray[np.uint8]  # [y][x][colour], upright and of the size of the picture's grid


class Grid(NamedTuple):
    """A picture's size in tokens."""

    down: int
    across: int

    @property
    def tokens(self) -> int:
        return self.down * self.across


@attrs.frozen(kw_only=True, eq=False)
class Picture:
    """One picture of a prompt. It is sent from the worker process, so it holds only plain data."""

    number: int  # in its request, from 1
    file: bytes = attrs.field(repr=False)
    digest: bytes  # of the file and the grid, which together decide the tower's rows
    grid: Grid
    is_proven: bool  # whether it has been decoded before, and so is known to be undamaged
    first: int = 0  # the position of its first row

    @property
    def end(self) -> int:
        """Returns the position after its last row."""
        return self.first + self.grid.tokens


def grid_for(height: int, width: int, most_tokens: int) -> Grid:
    """Returns the grid that a picture of this many pixels is stretched to, by the rule of the models' own processor."""
    grid = Grid(round(height / TOKEN_SIDE), round(width / TOKEN_SIDE))
    if grid.tokens > most_tokens:
        shrinking = math.sqrt(height * width / (most_tokens * TOKEN_SIDE**2))
        grid = Grid(*(max(1, math.floor(side / shrinking / TOKEN_SIDE)) for side in (height, width)))
    elif grid.tokens < LEAST_PICTURE_TOKENS:
        growth = math.sqrt(LEAST_PICTURE_TOKENS * TOKEN_SIDE**2 / (height * width))
        grid = Grid(*(math.ceil(side * growth / TOKEN_SIDE) for side in (height, width)))

    # That rule can overshoot, for a thin strip or when it rounds up. The longer side then gives way.
    if grid.down > grid.across:
        return Grid(min(grid.down, most_tokens // grid.across), grid.across)
    return Grid(grid.down, min(grid.across, most_tokens // grid.down))
