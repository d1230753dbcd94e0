"""Finds the resident expert that is the next to leave the cache."""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi

_LISTED = 64  # A search lists so many residents, which is about as many as leave before the scores age again.


class Victims:
    """The residents of one class of slots that have the lowest scores. The router's ExpertCache owns it.

    A search through all the class's experts is too slow for every window. So one search fills a heap, and every
    resident outside it is known to score at least `_ceiling`. That stays true for as long as scores only rise.
    """

    def __init__(self, members: NDArray[np.intp], table: NDArray[np.uint32], scores: NDArray[np.float32]) -> None:
        """`members` are the class's experts. The owner goes on changing `table` and `scores` in place."""
        self._members = members
        self._table = table
        self._scores = scores
        self._heap: list[tuple[float, int]] = []  # Each entry has an expert's score when it was listed, and the expert.
        self._ceiling = -math.inf

    def forget(self) -> None:
        """Call this when scores have fallen."""
        self._heap = []
        self._ceiling = -math.inf

    def add(self, expert: int) -> None:
        """Call this when an expert has become resident."""
        score = self._scores.item(expert)
        if score < self._ceiling:
            heapq.heappush(self._heap, (score, expert))

    def lowest_score(self) -> float:
        """Returns the score that a newcomer has to beat. If there are no residents, none can."""
        self._update()
        return self._heap[0][0] if self._heap else math.inf

    def take_worst(self) -> int:
        """Returns the resident with the lowest score, which the caller has to evict."""
        self._update()
        _score, expert = heapq.heappop(self._heap)
        return expert

    def _update(self) -> None:
        """Brings the worst resident to the top of the heap, past any that have left or have been picked since."""
        while self._heap:
            listed_score, expert = self._heap[0]
            is_resident = self._table.item(expert) >= abi.AT_VRAM
            if is_resident and self._scores.item(expert) == listed_score:
                return
            heapq.heappop(self._heap)
            if is_resident:
                self.add(expert)
        self._search()

    def _search(self) -> None:
        residents = self._members[self._table[self._members] >= abi.AT_VRAM]
        scores = self._scores[residents]
        self._ceiling = math.inf
        if len(residents) > _LISTED:
            lowest = np.argpartition(scores, _LISTED)
            self._ceiling = scores.item(lowest[_LISTED])
            residents = residents[lowest[:_LISTED]]
            scores = scores[lowest[:_LISTED]]
        self._heap = list(zip(scores.tolist(), residents.tolist(), strict=True))
        heapq.heapify(self._heap)
