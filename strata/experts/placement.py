"""What the expert cache and a decode window tell each other: a placement before the window, and a trace after it.

Experts go by their numbers in the expert table, which counts through the layers and ends with the draft layer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.program.program import LANDINGS_AT, LANDINGS_WORDS, Shape

PICK = np.dtype(abi.Pick)

LentRanges = tuple[tuple[range, ...], ...]  # of each stage's arena; it may be empty if nothing is lent


class Swap(NamedTuple):
    """A copy of an expert from RAM into a slot. Many together travel as the rows of an array."""

    expert: int
    place: int


class Trace(NamedTuple):
    """The picks of one window, as window.h's Pick: which experts each row chose, and how each was served."""

    picks: NDArray[Any]  # by row, layer and rank
    draft_picks: NDArray[Any]  # by drafted token and rank

    def flat(self, field: str) -> NDArray[Any]:
        """Returns one field of every pick."""
        return np.concatenate([self.picks[field], self.draft_picks[field]], axis=None)

    def experts(self, shape: Shape) -> NDArray[np.intp]:
        """Returns the number of each pick's expert, in the order of `flat`."""
        first_of_layer = np.arange(shape.layers)[:, None] * shape.experts
        first_of_draft_layer = np.intp(shape.layers * shape.experts)
        numbers = [self.picks["expert"] + first_of_layer, self.draft_picks["expert"] + first_of_draft_layer]
        return np.concatenate(numbers, axis=None)


@attrs.frozen(eq=False)
class Placement:
    """Where every expert is, and the free slots that one window's fetches may land in.

    Later windows may use the same placement, but without those offers.
    """

    version: int
    words: NDArray[np.uint32]  # as the kernels read it: the PCIe shares, each class's Landings, then the table
    table: NDArray[np.uint32]  # that last part of the words
    offers: tuple[tuple[int, ...], ...]  # by class
    expected: NDArray[np.float32]  # each expert's picks for each row, as of the cache's latest `lend`
    vacated: LentRanges  # the lent ranges, once no window, table or swap uses them any more

    @classmethod
    def pack(
        cls,
        shape: Shape,
        version: int,
        pcie_shares: Sequence[float],
        table: NDArray[np.uint32],
        offers: Sequence[tuple[int, ...]],
        expected: NDArray[np.float32],
        vacated: LentRanges,
    ) -> Self:
        """Makes a placement with its own copy of the table. There is a PCIe share for each stage."""
        words = np.zeros(shape.placement_words, np.uint32)
        words.view(np.float32)[: len(pcie_shares)] = pcie_shares
        for slot_class, places in enumerate(offers):
            start = LANDINGS_AT + slot_class * LANDINGS_WORDS
            words[start : start + 1 + len(places)] = (len(places), *places)
        table_words = slice(shape.table_at, shape.table_at + len(table))
        words[table_words] = table
        words.flags.writeable = False
        return cls(version, words, words[table_words], tuple(offers), expected, vacated)

    def words_without_offers(self, shape: Shape) -> NDArray[np.uint32]:
        words = self.words.copy()
        words[LANDINGS_AT : shape.table_at : LANDINGS_WORDS] = 0  # A Landings begins with its count.
        return words
