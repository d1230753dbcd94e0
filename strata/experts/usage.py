"""Scores each expert by how often it has been picked lately."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata.experts.profile import Ranking
from strata.program.program import Shape

HORIZON_ROWS = 1024  # A score is the number of picks to expect in this many rows.


class _Memory(NamedTuple):
    rows: int  # after which a pick counts 1/e
    weight: float


# The long memory knows the model's favourites, and the short one the present topic.
_MEMORIES = (_Memory(rows=4096, weight=0.7), _Memory(rows=64, weight=0.3))
_LONG = 0
_SHORT = 1

# Ageing goes through every expert's score, which is too slow for every window. So it comes after this many rows.
_ROWS_PER_AGEING = 16


def use_by_rank(ranks: NDArray[np.float64], experts: int) -> NDArray[np.float64]:
    """Guesses how often the experts of these ranks are picked, which count from 0.5. The mean over all experts is 1."""
    use: NDArray[np.float64] = np.log(experts / ranks) ** 2 / 2
    return use


def share_of_picks(share_of_experts: float) -> float:
    """Guesses the share of the picks that go to this share of the most used experts. It integrates `use_by_rank`."""
    if not 0 < share_of_experts < 1:
        return float(share_of_experts > 0)
    log = math.log(share_of_experts)
    return share_of_experts * (log**2 / 2 - log + 1)


class Usage:
    """The picks of every expert, with older ones counting less. The router's ExpertCache owns it."""

    def __init__(self, shape: Shape, profile: Ranking | None) -> None:
        self._shape = shape
        self.scores = np.zeros(shape.all_experts, np.float32)
        self.one_pick = 0.0  # what a new pick adds to a score
        self._counts = np.zeros((len(_MEMORIES), shape.all_experts), np.float32)
        self._counted_rows = [0.0] * len(_MEMORIES)
        # These picks are in the scores already, and enter the counts at the next ageing.
        self._new_picks: list[NDArray[np.intp]] = []
        self._new_rows = 0
        if profile is not None:
            self._start_from(profile)

    def _start_from(self, profile: Ranking) -> None:
        """A profile has only ranks. It counts as HORIZON_ROWS of use that falls off with the rank, with a mean of 1."""
        shape = self._shape
        relative_use = use_by_rank(np.arange(0.5, len(profile)), shape.all_experts)
        picks = relative_use * HORIZON_ROWS * shape.used / shape.experts
        self.scores[profile] = picks
        self._counts[_LONG, profile] = picks
        self._counted_rows[_LONG] = HORIZON_ROWS

    def count(self, experts: NDArray[np.intp], rows: int) -> bool:
        """Takes the expert of each pick in a window of so many rows. Returns whether that has made the scores age.

        If it has not, no score has fallen. While few rows have been counted, each says much, so they age sooner.
        """
        self._new_picks.append(experts)
        self._new_rows += rows
        if self._new_rows < min(_ROWS_PER_AGEING, self._counted_rows[_SHORT]):
            np.add.at(self.scores, experts, np.float32(self.one_pick))
            return False
        self._age()
        return True

    def _age(self) -> None:
        experts = np.concatenate(self._new_picks)
        rows = self._new_rows
        self._new_picks = []
        self._new_rows = 0
        self.scores[:] = 0
        self.one_pick = 0
        for index, memory in enumerate(_MEMORIES):
            kept = math.exp(-rows / memory.rows)
            counts = self._counts[index]
            counts *= kept
            np.add.at(counts, experts, np.float32(1))
            self._counted_rows[index] = self._counted_rows[index] * kept + rows
            one_pick = memory.weight * HORIZON_ROWS / max(self._counted_rows[index], 1)
            self.scores += counts * one_pick
            self.one_pick += one_pick

    def expected(self) -> NDArray[np.float32]:
        """Returns each expert's picks for each row. One pick is added to each score, so that none is ruled out."""
        return np.divide(self.scores + 1, HORIZON_ROWS, dtype=np.float32)

    def ranking(self) -> Ranking:
        """Ranks the model's own experts, without the draft layer's, by the long memory."""
        own_experts = self._shape.layers * self._shape.experts
        return np.argsort(-self._counts[_LONG, :own_experts], kind="stable")


class PassUsage:
    """The picks of one layer's experts in recent prefill passes. Its stage's prefiller owns it.

    Windows have seen an uncached expert seldom or never, so they say little of which ones a prompt will pick. Earlier
    prompts say more. They are kept apart from the cache's scores, which one long prompt would otherwise swamp.
    """

    def __init__(self, experts: int) -> None:
        self._counts = np.zeros(experts)
        self._counted_rows = 0.0

    def count(self, picks_by_expert: NDArray[np.intp], rows: int) -> None:
        """Takes how many of a chunk's rows have picked each expert."""
        kept = math.exp(-rows / _MEMORIES[_LONG].rows)
        self._counts = kept * self._counts + picks_by_expert
        self._counted_rows = kept * self._counted_rows + rows

    def expected(self, by_windows: NDArray[np.float32]) -> NDArray[np.float64]:
        """Takes the layer's part of `Usage.expected`, and returns each expert's picks for each row of a pass."""
        picks: NDArray[np.float64] = HORIZON_ROWS * by_windows + self._counts
        return picks / (HORIZON_ROWS + self._counted_rows)
