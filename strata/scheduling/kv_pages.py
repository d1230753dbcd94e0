"""Keeps account of the pool of KV pages. A full page never changes, so sequences and checkpoints can share it."""

import heapq
from collections import Counter
from collections.abc import Iterable

import attrs

from strata.program.program import Limits


@attrs.define(eq=False)
class Page:
    """A KV page that the prefix cache knows. It is in the pool, in the prefix cache's RAM, or in both.

    Any other page belongs to one sequence, and is known by its place alone.
    """

    place: int | None = None  # in the pool, while it is there
    frame: int | None = None  # in the prefix cache's RAM, while a checkpoint keeps it
    users: int = 0  # running sequences
    keepers: int = 0  # checkpoints
    digest: bytes | None = None  # of its frame's bytes, once the conversation folder has seen them


class PagePool:
    """The places for KV pages that the kernels can reach. The scheduler's Batch owns it.

    A Page that loses its last user becomes idle: it stays in its place until `drop_idle`, for a follow-up to find.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free = list(range(limits.pool_pages))  # This is a heap, so that few groups are in use.
        self._idle: set[Page] = set()
        self.groups: Counter[int] = Counter()  # how many places are taken in each group that has any

    @property
    def spare(self) -> int:
        """Returns how many places `take` can give."""
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            self.drop_idle()
        places = [heapq.heappop(self._free) for _ in range(count)]
        self.groups.update(map(self._limits.group_of, places))
        return places

    def give_back(self, places: Iterable[int]) -> None:
        places = list(places)
        if places:
            self._free = sorted(self._free + places)
            self.groups -= Counter(map(self._limits.group_of, places))

    def use(self, pages: list[Page]) -> list[Page]:
        """Adds a user to each page. Returns those that had no place, and must be loaded into the one they have now."""
        self._idle.difference_update(pages)
        self.drop_idle()
        absent = [page for page in pages if page.place is None]
        for page, place in zip(absent, self.take(len(absent)), strict=True):
            page.place = place
        for page in pages:
            page.users += 1
        return absent

    def leave(self, pages: Iterable[Page]) -> None:
        """Takes a user from each page."""
        for page in pages:
            page.users -= 1
            if not page.users:
                self._idle.add(page)

    def drop_idle(self) -> None:
        self.give_back(page.place for page in self._idle if page.place is not None)
        for page in self._idle:
            page.place = None
        self._idle.clear()
