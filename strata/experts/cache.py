"""Which expert is where: the policy of the VRAM cache, over arrays. Experts go by their numbers in the table.

An expert enters the cache by landing (a window fetched it into an offered slot) or by a swap (a copy in the
background), and only if it scores higher than the worst resident of its size. That one then leaves. The draft layer has
its slots only while it is in use, and the sequences borrow only as much for their state and KV as they need.
Otherwise those bytes hold the model's own experts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.experts.profile import Ranking
from strata.experts.slots import Slots
from strata.kernels.abi import C
from strata.planning.memory import MemoryPlan
from strata.program.program import LANDINGS_AT, LANDINGS_WORDS, Shape

# A score is the picks expected over the next _HORIZON_ROWS, from a long memory and a short one.
_HORIZON_ROWS = 1024
_MEMORIES = ((4096, 0.7), (64, 0.3))  # rows to forget by 1/e, and weight
_DRAFTING_MEMORY, _DRAFTING_ON, _DRAFTING_OFF = 64, 0.3, 0.1  # in windows, and as the share of them that draft
MAX_SWAPS, MAX_REFILLS = 8, 48  # in flight, and that while slots are vacant; they share the link with the fetches


class Trace(NamedTuple):
    picks: NDArray[Any]  # by row, layer and rank
    draft_picks: NDArray[Any]  # by drafted token and rank

    def flat(self, field: str) -> NDArray[Any]:
        return np.concatenate([picks[field] for picks in self], axis=None)

    def experts(self, shape: Shape) -> NDArray[np.intp]:
        """Each pick's number in the table, in the order of `flat`."""
        first = np.arange(shape.layers + 1)[:, None] * shape.experts
        return np.concatenate([self.picks["expert"] + first[:-1], self.draft_picks["expert"] + first[-1]], axis=None)


@attrs.frozen(eq=False)
class Placement:
    """What one window is told. Later windows may use it too, but without its landing offers."""

    version: int
    words: NDArray[np.uint32]
    table: NDArray[np.uint32]  # that part of the words
    offers: tuple[tuple[int, ...], ...]  # by class
    expected: NDArray[np.float32]
    lent: tuple[range, ...]  # the stretches of the arena that no window, table or swap uses any more


class Swap(NamedTuple):
    expert: int
    place: int


class ExpertCache:
    def __init__(
        self,
        shape: Shape,
        plan: MemoryPlan,
        homes: Sequence[int],
        profile: Ranking | None = None,
        lent: tuple[range, ...] = (),
    ) -> None:
        """`homes` says for each layer where its experts are when not in VRAM."""
        self._shape = shape
        self._home = np.repeat(np.array(homes, np.uint32), [len(shape.numbers(i)) for i in range(len(homes))])
        self.table = self._home.copy()
        self._score = np.zeros(len(self.table), np.float32)
        self._counts = np.zeros((len(_MEMORIES), len(self.table)), np.float32)
        self._rows = np.zeros(len(_MEMORIES))  # that those counts are over
        if profile is not None:  # taken as _HORIZON_ROWS of use, falling off with rank
            odds = np.log(len(self.table) / np.arange(0.5, len(profile))) ** 2 / 2
            self._score[profile] = self._counts[0, profile] = odds * _HORIZON_ROWS * shape.used / shape.experts
            self._rows[0] = _HORIZON_ROWS
        self._classes = [Slots(slot_class, shape) for slot_class in plan.classes]
        self._class_of = {
            layer: slots for slots, c in zip(self._classes, plan.classes, strict=True) for layer in c.layers
        }
        self._victims: dict[Slots, list[tuple[float, int]]] = {}  # (score, expert), the worst last
        self._inbound: set[int] = set()
        self._version = 0
        self._one_pick = 0.0  # what a pick adds to a score
        self._shared_stretch, self._drafting, self._drafts_have_it = plan.shared_stretch, 2 * _DRAFTING_OFF, True
        self._open_to_drafts = True
        self.lend(lent)

    def _slots_of(self, expert: int) -> Slots:
        return self._class_of[self._shape.layer_of(expert)]

    def _swap(self, expert: int) -> Swap:
        slots = self._slots_of(expert)
        slots.inbound += 1
        self._inbound.add(expert)
        return Swap(expert, slots.free.pop())

    def _fill(self, slots: Slots, most: int) -> list[Swap]:
        """Swaps of the best absent experts into the vacancies. Among equals, each layer gets the same number."""
        count = min(most, slots.most_resident - slots.resident - slots.inbound, len(slots.free))
        if count <= 0:
            return []
        absent = slots.members[(self.table[slots.members] < C.AT_VRAM) & ~np.isin(slots.members, [*self._inbound])]
        return [
            self._swap(n) for n in np.sort(absent[np.argsort(-self._score[absent], kind="stable")[:count]]).tolist()
        ]

    def first_fill(self) -> list[Swap]:
        return [swap for slots in self._classes for swap in self._fill(slots, len(slots.members))]

    @property
    def expected(self) -> NDArray[np.float32]:
        """Each expert's picks for each row, by its score and one pick more."""
        return np.divide(self._score + 1, _HORIZON_ROWS, dtype=np.float32)

    def ranking(self) -> Ranking:
        """Of the model's own experts, by the long memory."""
        return np.argsort(-self._counts[0, : self._shape.layers * self._shape.experts], kind="stable")

    def _count(self, experts: NDArray[np.intp], rows: int) -> None:
        self._score[:] = self._one_pick = 0
        self._victims.clear()
        for i, (memory_rows, weight) in enumerate(_MEMORIES):
            kept = math.exp(-rows / memory_rows)
            self._counts[i] *= kept
            np.add.at(self._counts[i], experts, np.float32(1))
            self._rows[i] = self._rows[i] * kept + rows
            one_pick = float(weight * _HORIZON_ROWS / max(self._rows[i], 1))
            self._score += self._counts[i] * one_pick
            self._one_pick += one_pick

    def _worst(self, slots: Slots) -> tuple[float, int]:
        """The score to beat, and the resident that would leave."""
        if not self._victims.get(slots):
            scores = np.where(self.table[slots.members] >= C.AT_VRAM, self._score[slots.members], np.inf)
            worst = np.argpartition(scores, min(slots.offer_size, len(scores) - 1))[: slots.offer_size + 1]
            pairs = zip(scores[worst].tolist(), slots.members[worst].tolist(), strict=True)
            self._victims[slots] = sorted(pairs, reverse=True)
        return self._victims[slots][-1]

    def _evict(self, slots: Slots, expert: int) -> None:
        slots.retire(int(self.table[expert]), self._version + 1)
        slots.resident -= 1
        self.table[expert] = self._home[expert]
        self._victims[slots] = [victim for victim in self._victims.get(slots, ()) if victim[1] != expert]

    def _admit(self, expert: int, place: int) -> None:
        """`place` holds the expert's bytes. Keeps it, unless every resident is better."""
        slots = self._slots_of(expert)
        is_full = slots.resident >= slots.most_resident
        if place in slots.closed or (is_full and self._score[expert] <= self._worst(slots)[0]):
            return slots.release(place)
        self._evict(slots, self._worst(slots)[1]) if is_full else self._victims.pop(slots, None)
        self.table[expert], slots.resident = place, slots.resident + 1
        return None

    def _close(self, slots: Slots, stretches: tuple[range, ...]) -> None:
        if stretches == slots.closed_stretches:
            return
        slots.close_only(stretches)
        for expert in slots.members[np.isin(self.table[slots.members], [*slots.closed])].tolist():
            self._evict(slots, expert)
        self._trim(slots)

    def _trim(self, slots: Slots) -> None:
        for _ in range(slots.resident - slots.most_resident):
            self._evict(slots, self._worst(slots)[1])

    def _settle(self) -> None:
        """Closes what is lent. The shared stretch opens to one side only when the other has let go of it."""
        stretch, (*own, draft) = self._shared_stretch, self._classes
        drafts_hold = self._drafts_have_it or self._open_to_drafts or not draft.has_let_go
        for slots in own if stretch else self._classes:
            self._close(slots, (*self._lent, stretch) if drafts_hold else self._lent)
        if stretch:
            is_theirs = self._open_to_drafts or all(slots.has_let_go for slots in own)
            self._open_to_drafts = self._drafts_have_it and is_theirs
            self._close(draft, self._lent if self._open_to_drafts else (stretch,))

    def lend(self, stretches: tuple[range, ...]) -> None:
        """Begins to empty these stretches of the arena, and takes back any others. A placement says when it is done."""
        self._lent = stretches
        self._settle()

    def swapped(self, swaps: Sequence[Sequence[int]]) -> None:
        """These copies are complete."""
        for expert, place in swaps:
            self._inbound.remove(expert)
            self._slots_of(expert).inbound -= 1
            self._admit(expert, place)

    def take_back(self, placement: Placement, landed: dict[int, int]) -> None:
        """`landed` has the expert in each offered place that was used. Every earlier window has ended."""
        for slots, offers in zip(self._classes, placement.offers, strict=True):
            slots.release_retired(placement.version)
            gains = 0
            for place in offers:
                expert = landed.get(place)
                if expert is None or expert in self._inbound or self.table[expert] >= C.AT_VRAM:
                    slots.release(place)
                else:
                    gains += self._score[expert] - self._one_pick > 2 * self._worst(slots)[0]
                    self._admit(expert, place)
            slots.note_gains(int(gains))
            self._trim(slots)

    def observe(self, trace: Trace, placement: Placement | None, swap_cost: float) -> list[Swap]:
        """Takes an ended window's trace, and its placement if it was the first to use it. Returns swaps to start.

        A landing is free, so swaps go to the experts that were not fetched, if there are any. The others need them too,
        since the early layers use up the offers. Apart from the pick that just missed, a swap must promise to save
        `swap_cost` misses over the horizon, twice over.
        """
        experts, routes, places = trace.experts(self._shape), trace.flat("route"), trace.flat("landed")
        self._count(experts, len(trace.picks))
        if placement:
            has_landed = places >= C.AT_VRAM
            self.take_back(placement, dict(zip(places[has_landed].tolist(), experts[has_landed].tolist(), strict=True)))
        self._drafting += (bool(len(trace.draft_picks)) - self._drafting) / _DRAFTING_MEMORY
        self._drafts_have_it = self._drafting > (_DRAFTING_OFF if self._drafts_have_it else _DRAFTING_ON)
        self._settle()

        swaps = [swap for slots in self._classes for swap in self._fill(slots, MAX_REFILLS - len(self._inbound))]
        absent = self.table[experts] < C.AT_VRAM
        never_lands = absent & (routes >= C.BY_CPU)
        missed = np.unique(experts[never_lands if never_lands.any() else absent])
        margin = 2 * swap_cost + self._one_pick
        for expert in missed[np.argsort(-self._score[missed])[:MAX_SWAPS]].tolist():
            slots = self._slots_of(expert)
            wanted = slots.free and len(self._inbound) < MAX_SWAPS and expert not in self._inbound
            if wanted and self._score[expert] > self._worst(slots)[0] + margin:
                swaps.append(self._swap(expert))
        return swaps

    def publish(self, pcie_share: float) -> Placement:
        """Each placement must be taken in order, and then come back through `observe` or `take_back`."""
        self._version += 1
        words = np.zeros(self._shape.placement_words, np.uint32)
        words[:1].view(np.float32)[0] = pcie_share
        table = words[self._shape.table_at :][: len(self.table)]
        table[:] = self.table
        offers = tuple(slots.offer() for slots in self._classes)
        for i, places in enumerate(offers):
            words[LANDINGS_AT + i * LANDINGS_WORDS :][: 1 + len(places)] = len(places), *places
        lent = self._lent if all(s.has_let_go for s in self._classes) else ()
        return Placement(self._version, words, table, offers, self.expected, lent)


def without_offers(words: NDArray[np.uint32], shape: Shape) -> NDArray[np.uint32]:
    words = words.copy()
    words[LANDINGS_AT : shape.table_at : LANDINGS_WORDS] = 0
    return words
