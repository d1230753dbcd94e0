"""One size class's slots in the expert arena: each is free, in use, retired, or closed while another has its bytes."""

import numpy as np

from strata.kernels.abi import C
from strata.kernels.sizes import ceil_div
from strata.planning.memory import SlotClass
from strata.program.program import Shape

PLACEMENTS = 3  # in circulation: for the running window, for the one queued behind it, and with the router
_EAGER, _MOST_EAGERNESS = 0.2, 16  # the share of gains above which the offers double, and how far


class Slots:
    """A slot is named by its place, as in the expert table. A few are always kept out of use for experts to arrive in,
    so that no window ever waits for one."""

    def __init__(self, slot_class: SlotClass, shape: Shape) -> None:
        self._class = slot_class
        self.members = np.array([shape.numbers(layer) for layer in slot_class.layers]).T.ravel()
        self._offsets = np.array(slot_class.offsets, np.int64)
        self.free = self._within(range(1 << 62))[::-1]
        self.resident = self.inbound = 0
        self._eagerness, self._gains = 1, 0.0
        self.closed_stretches: tuple[range, ...] = ()
        self.closed: set[int] = set()
        self._parked: set[int] = set()  # the closed ones that nothing uses any more
        self._retired: list[tuple[int, int]] = []  # (the first version of the table without its expert, place)

    def _within(self, stretch: range) -> list[int]:
        """The slots that have any of these bytes of the arena."""
        own = self._offsets[(self._offsets < stretch.stop) & (self._offsets + self._class.slot_bytes > stretch.start)]
        places: list[int] = (C.AT_VRAM + own // C.SLOT_UNIT).tolist() if stretch else []
        return places

    @property
    def offer_size(self) -> int:
        count = len(self._offsets) - len(self.closed)
        wanted = min(ceil_div(len(self._class.layers), 2) * self._eagerness, C.MAX_LANDINGS, count // 8)
        return wanted if count < len(self.members) else 0

    @property
    def most_resident(self) -> int:
        """Beside the offers that are out, one more slot lets a swap start."""
        count = len(self._offsets) - len(self.closed)
        return count - int(PLACEMENTS * self.offer_size + (1 < count < len(self.members)))

    def note_gains(self, gains: int) -> None:
        """Takes how many of a window's landings clearly improved the cache. While many do, more slots are offered."""
        size = self.offer_size
        self._gains += (gains / max(size, 1) - self._gains) / 4
        if self._gains > _EAGER and self._eagerness < _MOST_EAGERNESS:
            self._eagerness, self._gains = 2 * self._eagerness, self._gains / 2
        elif self._gains < _EAGER / 4 and self._eagerness > 1:
            self._eagerness, self._gains = self._eagerness // 2, 2 * self._gains

    def release(self, place: int) -> None:
        """No window and no copy uses the slot."""
        self._parked.add(place) if place in self.closed else self.free.append(place)

    def retire(self, place: int, version: int) -> None:
        self._retired.append((version, place))

    def release_retired(self, version: int) -> None:
        """Every window before the first with this version of the table has ended."""
        for first_without, place in self._retired:
            if first_without <= version:
                self.release(place)
        self._retired = [entry for entry in self._retired if entry[0] > version]

    def offer(self) -> tuple[int, ...]:
        """Windows run in turn, so the one that gets the next table can land in the slots that this has given up."""
        size = self.offer_size
        places = [place for _, place in self._retired if place not in self.closed][:size]
        self._retired = [entry for entry in self._retired if entry[1] not in places]
        return (*places, *(self.free.pop() for _ in range(min(size - len(places), len(self.free)))))

    def close_only(self, stretches: tuple[range, ...]) -> None:
        """Closes the slots in these stretches and opens the others. The experts in them must then be evicted."""
        self.closed_stretches, self.closed = stretches, {place for one in stretches for place in self._within(one)}
        idle, self.free, self._parked = [*self.free, *self._parked], [], set()
        for place in idle:
            self.release(place)

    @property
    def has_let_go(self) -> bool:
        """Whether nothing uses a closed slot."""
        return len(self._parked) == len(self.closed)
