"""The expert slots in the arena, and what becomes of each."""

from collections import deque
from typing import NamedTuple

import attrs
import numpy as np

from strata.kernels import abi
from strata.kernels.sizes import ceil_div
from strata.program.program import Shape

# So many placements are in circulation: for the running window, for the one queued behind it, and with the router.
PLACEMENTS = 3

_GAINS_TO_DOUBLE = 0.2  # While more than this share of the offers improve the cache, the offers double.
_GAINS_TO_HALVE = 0.05
_MOST_EAGERNESS = 16
_SLOTS_PER_OFFER = 8  # One window is offered at most one in so many slots.


@attrs.frozen
class SlotClass:
    """The slots that hold experts of one size, and the layers that have such experts."""

    slot_bytes: int
    layers: tuple[int, ...]
    offsets: tuple[int, ...]  # in the arena
    stage: int = 0  # whose arena that is


@attrs.frozen
class CacheLayout:
    """Where the expert cache lies in each stage's arena. Without a GPU it has no classes.

    A draft layer's class comes last. If VRAM is short, its slots lie over its stage's others in `shared_range`.
    """

    classes: tuple[SlotClass, ...] = ()
    shared_range: range = range(0)

    @property
    def slots(self) -> int:
        return sum(len(slot_class.offsets) for slot_class in self.classes)


class _Retired(NamedTuple):
    """A slot whose expert was evicted, but which windows with an older table may still read."""

    place: int
    first_version_without: int


class Slots:
    """The state of one class's slots. The router's ExpertCache owns it.

    A slot is named by its place, as in the expert table. It is free, offered to a window, the target of a swap,
    resident, or retired. Any of those may also be closed, because its bytes are wanted for something else: once a
    closed slot is released, it is parked until it opens again.

    A few slots are always kept free for experts to arrive in, so that no window ever waits for one.
    """

    def __init__(self, slot_class: SlotClass, shape: Shape) -> None:
        self._class = slot_class
        self.stage = slot_class.stage
        self._offsets = np.array(slot_class.offsets, np.int64)
        # The numbers of the experts that belong here. The layers take turns, so that ties favour none of them.
        self.members = np.array([shape.numbers(layer) for layer in slot_class.layers]).T.ravel()
        self.free: list[int] = (abi.AT_VRAM + self._offsets[::-1] // abi.SLOT_UNIT).tolist()
        self.resident = 0
        self.inbound = 0  # swaps in flight
        self.closed_ranges: tuple[range, ...] = ()
        self.closed: set[int] = set()
        self._parked: set[int] = set()
        self._retired: deque[_Retired] = deque()  # the oldest first
        self._eagerness = 1
        self._gains = 0.0
        self._divide_slots()

    def _divide_slots(self) -> None:
        """Decides how many of the open slots each window is offered for its fetches, and how many hold residents."""
        open_slots = len(self._offsets) - len(self.closed)
        if open_slots >= len(self.members):
            self.offer_size = 0
            self.most_resident = open_slots
            return
        wanted = ceil_div(len(self._class.layers), 2) * self._eagerness
        self.offer_size = min(wanted, abi.MAX_LANDINGS, open_slots // _SLOTS_PER_OFFER)
        kept_for_a_swap = 1 if open_slots > 1 else 0
        self.most_resident = open_slots - PLACEMENTS * self.offer_size - kept_for_a_swap

    def note_gains(self, gains: int) -> None:
        """Takes how many of a window's landings clearly improved the cache, and adapts the size of the offers."""
        self._gains += (gains / max(self.offer_size, 1) - self._gains) / 4
        if self._gains > _GAINS_TO_DOUBLE and self._eagerness < _MOST_EAGERNESS:
            self._eagerness *= 2
            self._gains /= 2
            self._divide_slots()
        elif self._gains < _GAINS_TO_HALVE and self._eagerness > 1:
            self._eagerness //= 2
            self._gains *= 2
            self._divide_slots()

    def release(self, place: int) -> None:
        """Takes back a slot that no window and no copy uses."""
        if place in self.closed:
            self._parked.add(place)
        else:
            self.free.append(place)

    def retire(self, place: int, first_version_without: int) -> None:
        self._retired.append(_Retired(place, first_version_without))

    def release_retired(self, version: int) -> None:
        """Notes that every window before the first with this version of the table has ended."""
        while self._retired and self._retired[0].first_version_without <= version:
            self.release(self._retired.popleft().place)

    def offer(self) -> tuple[int, ...]:
        """Takes slots out for the next placement.

        Retired slots go first. Windows run in turn, so nothing reads those any more when that placement's window runs.
        A closed one holds up those behind it until it is released, and free slots are offered meanwhile.
        """
        places: list[int] = []
        while self._retired and len(places) < self.offer_size and self._retired[0].place not in self.closed:
            places.append(self._retired.popleft().place)
        while self.free and len(places) < self.offer_size:
            places.append(self.free.pop())
        return tuple(places)

    def close_only(self, ranges: tuple[range, ...]) -> None:
        """Closes the slots in these ranges of the arena, and opens all others. The caller evicts the closed ones."""
        self.closed_ranges = ranges
        self.closed = {place for closed_range in ranges for place in self._places_within(closed_range)}
        self._divide_slots()
        unused = [*self.free, *self._parked]
        self.free = []
        self._parked = set()
        for place in unused:
            self.release(place)

    def _places_within(self, arena_range: range) -> list[int]:
        """Returns the slots that have any of these bytes."""
        if not arena_range:
            return []
        overlaps = (self._offsets < arena_range.stop) & (self._offsets + self._class.slot_bytes > arena_range.start)
        places: list[int] = (abi.AT_VRAM + self._offsets[overlaps] // abi.SLOT_UNIT).tolist()
        return places

    @property
    def has_let_go(self) -> bool:
        """Returns whether nothing uses a closed slot any more."""
        return len(self._parked) == len(self.closed)
