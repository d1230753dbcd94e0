"""Who has which KV page of the pool. A full page never changes, so sequences and checkpoints share it."""

import heapq
from collections import Counter
from collections.abc import Iterable

import attrs

from strata.program.program import Limits


@attrs.define(eq=False)
class Page:
    """One that the conversation store has seen. Any other is only its place, and belongs to one sequence."""

    place: int | None = None  # in the pool, while it is there
    block: int | None = None  # in the store's RAM, while a checkpoint has it
    users: int = 0  # running sequences
    keepers: int = 0  # checkpoints


class PagePool:
    """A Page that loses its last user stays in its place until `drop_idle`, for a follow-up to find."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._free = list(range(limits.pool_pages))  # a heap, so that few groups are in use
        self._idle: set[Page] = set()
        self.groups: Counter[int] = Counter()  # the places in use in each

    @property
    def spare(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self, count: int) -> list[int]:
        if count > len(self._free):
            self.drop_idle()
        places = [heapq.heappop(self._free) for _ in range(count)]
        self.groups.update(map(self._limits.group_of, places))
        return places

    def give_back(self, places: list[int]) -> None:
        if places:
            self._free = sorted(self._free + places)
            self.groups -= Counter(map(self._limits.group_of, places))

    def use(self, pages: list[Page]) -> list[Page]:
        """Returns those that had no place, and must be loaded into the one that they have now."""
        self._idle.difference_update(pages)
        self.drop_idle()
        absent = [page for page in pages if page.place is None]
        for page, place in zip(absent, self.take(len(absent)), strict=True):
            page.place = place
        for page in pages:
            page.users += 1
        return absent

    def leave(self, pages: Iterable[Page]) -> None:
        for page in pages:
            page.users -= 1
            if not page.users:
                self._idle.add(page)

    def drop_idle(self) -> None:
        self.give_back([page.place for page in self._idle if page.place is not None])
        while self._idle:
            self._idle.pop().place = None
