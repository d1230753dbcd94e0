"""Which expert is where: the policy of the VRAM cache, over arrays. Experts are numbered layer * experts + expert.

An expert enters the cache by landing (a window fetched it into an offered slot) or by a swap (a copy in the
background), and only if it scores higher than the worst resident of its size. That one then leaves. A few slots
of each size are always kept out of use for this, so that no window ever waits for one.
"""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.expert_profile import Ranking
from strata.kernels.abi import C
from strata.kernels.launches import ceil_div
from strata.memory_plan import MemoryPlan, SlotClass
from strata.program import LANDINGS_AT, LANDINGS_WORDS, Shape

# A score is the picks expected over the next _HORIZON_ROWS, from a long memory and a short one.
_HORIZON_ROWS = 1024
_MEMORIES = ((4096, 0.7), (64, 0.3))  # rows to forget by 1/e, and weight
PLACEMENTS = 3  # in circulation: for the running window, for the one queued behind it, and with the router
MAX_SWAPS = 8  # in flight; they share the link with the fetches


@attrs.frozen(eq=False)
class Placement:
    """What one window is told. Later windows may use it too, but without its landing offers."""

    version: int
    words: NDArray[np.uint32]
    offers: tuple[tuple[int, ...], ...]  # by class


@attrs.frozen
class Swap:
    expert: int
    place: int


@attrs.define
class _Slots:
    """One size class."""

    members: NDArray[np.intp]
    most_resident: int
    offer_size: int
    free: list[int]
    resident: int = 0
    victims: list[tuple[float, int]] = attrs.Factory(list)  # (score, expert), the worst last, until the scores change
    retired: list[tuple[int, int]] = attrs.Factory(list)  # (the first version without its expert, place)


def _slots(slot_class: SlotClass, experts: int) -> _Slots:
    members = (np.array(slot_class.layers)[:, None] * experts + np.arange(experts)).T.ravel()
    places = [
        C.AT_VRAM + (slot_class.offset + i * slot_class.slot_bytes) // C.SLOT_UNIT for i in range(slot_class.slots)
    ]
    if slot_class.slots == len(members):
        return _Slots(members, len(members), 0, places)
    offer_size = min(ceil_div(len(slot_class.layers), 2), C.MAX_LANDINGS, slot_class.slots // 8)
    # Beside the offers that are out, one more slot lets a swap start.
    return _Slots(members, slot_class.slots - PLACEMENTS * offer_size - (slot_class.slots > 1), offer_size, places)


class ExpertCache:
    def __init__(self, shape: Shape, plan: MemoryPlan, homes: Sequence[int], profile: Ranking | None = None) -> None:
        """`homes` says for each layer where its experts are when not in VRAM."""
        self._shape = shape
        self._home = np.repeat(np.array(homes, np.uint32), shape.experts)
        self.table = self._home.copy()
        self._score = np.zeros(len(self.table), np.float32)
        self._counts = np.zeros((len(_MEMORIES), len(self.table)), np.float32)
        self._rows = np.zeros(len(_MEMORIES))  # that those counts are over
        if profile is not None:  # taken as _HORIZON_ROWS of use, falling off with rank
            odds = np.log(len(self.table) / np.arange(0.5, len(profile))) ** 2 / 2
            self._score[profile] = self._counts[0, profile] = odds * _HORIZON_ROWS * shape.used / shape.experts
            self._rows[0] = _HORIZON_ROWS
        self._first = np.arange(shape.layers)[:, None] * shape.experts
        self._classes = [_slots(slot_class, shape.experts) for slot_class in plan.classes]
        self._class_of = {
            layer: slots for slots, c in zip(self._classes, plan.classes, strict=True) for layer in c.layers
        }
        self._inbound: set[int] = set()
        self._version = 0
        self._one_pick = 0.0  # what a pick adds to a score

    def _slots_of(self, expert: int) -> _Slots:
        return self._class_of[expert // self._shape.experts]

    def first_fill(self) -> list[Swap]:
        """The profile's best, and beyond those the same number of each layer's experts."""
        swaps = []
        for slots in self._classes:
            best = slots.members[np.argsort(-self._score[slots.members], kind="stable")[: slots.most_resident]]
            swaps += [Swap(expert, slots.free.pop()) for expert in np.sort(best).tolist()]
        self._inbound = {swap.expert for swap in swaps}
        return swaps

    def ranking(self) -> Ranking:
        """By the long memory."""
        return np.argsort(-self._counts[0], kind="stable")

    def _count(self, experts: NDArray[np.intp]) -> None:
        self._score[:] = self._one_pick = 0
        for slots in self._classes:
            slots.victims = []
        for i, (memory_rows, weight) in enumerate(_MEMORIES):
            kept = math.exp(-len(experts) / memory_rows)
            self._counts[i] *= kept
            np.add.at(self._counts[i], experts.ravel(), np.float32(1))
            self._rows[i] = self._rows[i] * kept + len(experts)
            one_pick = float(weight * _HORIZON_ROWS / max(self._rows[i], 1))
            self._score += self._counts[i] * one_pick
            self._one_pick += one_pick

    def _worst(self, slots: _Slots) -> tuple[float, int]:
        """The score to beat, and the resident that would leave."""
        if not slots.victims:
            scores = np.where(self.table[slots.members] >= C.AT_VRAM, self._score[slots.members], np.inf)
            worst = np.argpartition(scores, min(slots.offer_size, len(scores) - 1))[: slots.offer_size + 1]
            slots.victims = sorted(
                zip(scores[worst].tolist(), slots.members[worst].tolist(), strict=True), reverse=True
            )
        return slots.victims[-1]

    def _admit(self, expert: int, place: int) -> None:
        """`place` holds the expert's bytes. Keeps it, unless every resident is better."""
        slots = self._slots_of(expert)
        if slots.resident < slots.most_resident:
            slots.resident, slots.victims = slots.resident + 1, []
        else:
            score, victim = self._worst(slots)
            if self._score[expert] <= score:
                return slots.free.append(place)
            slots.victims.pop()
            slots.retired.append((self._version + 1, int(self.table[victim])))
            self.table[victim] = self._home[victim]
        self.table[expert] = place
        return None

    def swapped(self, swaps: Sequence[Swap]) -> None:
        """These copies are complete."""
        for swap in swaps:
            self._inbound.remove(swap.expert)
            self._admit(swap.expert, swap.place)

    def observe(self, picks: NDArray[Any], placement: Placement | None, swap_cost: float) -> list[Swap]:
        """Takes an ended window's trace, and its placement if it was the first to use it. Returns swaps to start.

        A landing is free, so swaps go to the experts that were not fetched, if there are any. The others need them too,
        since the early layers use up the offers. Apart from the pick that just missed, a swap must promise to save
        `swap_cost` misses over the horizon, twice over.
        """
        experts = picks["expert"] + self._first
        self._count(experts)
        if placement:
            has_landed = picks["landed"] >= C.AT_VRAM
            landed = dict(zip(picks["landed"][has_landed].tolist(), experts[has_landed].tolist(), strict=True))
            for slots, offers in zip(self._classes, placement.offers, strict=True):
                slots.free += [place for version, place in slots.retired if version <= placement.version]
                slots.retired = [entry for entry in slots.retired if entry[0] > placement.version]
                for place in offers:
                    expert = landed.get(place)
                    if expert is None or expert in self._inbound or self.table[expert] >= C.AT_VRAM:
                        slots.free.append(place)
                    else:
                        self._admit(expert, place)

        absent = self.table[experts] < C.AT_VRAM
        never_lands = absent & (picks["route"] >= C.BY_CPU)
        missed = np.unique(experts[never_lands if never_lands.any() else absent])
        margin = 2 * swap_cost + self._one_pick
        swaps = []
        for expert in missed[np.argsort(-self._score[missed])[:MAX_SWAPS]].tolist():
            slots = self._slots_of(expert)
            wanted = slots.free and len(self._inbound) < MAX_SWAPS and expert not in self._inbound
            if wanted and self._score[expert] > self._worst(slots)[0] + margin:
                self._inbound.add(expert)
                swaps.append(Swap(expert, slots.free.pop()))
        return swaps

    def publish(self, pcie_share: float) -> Placement:
        """Each placement must be used by a window, in order, and then come back through `observe`."""
        self._version += 1
        words = np.zeros(self._shape.placement_words, np.uint32)
        words[:1].view(np.float32)[0] = pcie_share
        words[self._shape.table_at :][: len(self.table)] = self.table
        offers = []
        for i, slots in enumerate(self._classes):
            # Windows run in turn, so the one that gets this table can land in the slots that the table has given up.
            places = [slots.retired.pop()[1] for _ in range(min(slots.offer_size, len(slots.retired)))]
            places += [slots.free.pop() for _ in range(min(slots.offer_size - len(places), len(slots.free)))]
            words[LANDINGS_AT + i * LANDINGS_WORDS :][: 1 + len(places)] = len(places), *places
            offers.append(tuple(places))
        return Placement(self._version, words, tuple(offers))


def without_offers(words: NDArray[np.uint32], shape: Shape) -> NDArray[np.uint32]:
    words = words.copy()
    words[LANDINGS_AT : shape.table_at : LANDINGS_WORDS] = 0
    return words
