"""The policy of the expert cache in VRAM: which expert is in which slot.

An expert enters by landing, when a window fetches it into an offered slot, or by a swap, which is a copy in the
background. Either way it stays only if it scores higher than the worst resident of its class, which then leaves.

The cache shares the arena. It lends the sequences and the prefill passes what they need at the moment, and the draft
layer has its slots only while drafts are in use. At other times those bytes hold the model's own experts.

If the model is split, each class of slots lies in one stage's arena, and a place counts from the start of that arena.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from strata.experts.placement import LentRanges, Placement, Swap, Trace
from strata.experts.profile import Ranking
from strata.experts.slots import CacheLayout, Slots
from strata.experts.usage import Usage
from strata.experts.victims import Victims
from strata.kernels import abi
from strata.program.program import Shape

# Swaps share PCIe with the windows' fetches, so few are in flight. More are allowed while slots are vacant.
MAX_SWAPS = 8
MAX_REFILLS = 48

# The draft layer gets the shared range when this share of the windows drafts, and loses it at the lower share.
_DRAFTING_ON = 0.3
_DRAFTING_OFF = 0.1
_DRAFTING_MEMORY = 64  # windows


class ExpertCache:
    """The expert table and the slots behind it. The router owns it.

    Each placement from `publish` must be used in order, and then come back through `observe` or `take_back`. Each swap
    from `first_fill` or `observe` must be carried out, and then come back through `swapped`.
    """

    def __init__(
        self,
        shape: Shape,
        layout: CacheLayout,
        homes: Sequence[int],
        profile: Ranking | None = None,
        lent: LentRanges = (),
        most_swaps: int = MAX_SWAPS,
    ) -> None:
        """`homes` has window.h's place of each expert while it is not in VRAM.

        Each window may lead to `most_swaps` that replace a resident. With 0, no landing replaces one either, and only
        vacant slots are filled.
        """
        self._most_swaps = min(most_swaps, MAX_SWAPS)
        self._shape = shape
        self._homes = np.array(homes, np.uint32)
        self.table = self._homes.copy()
        self.usage = Usage(shape, profile)
        self._classes = [Slots(slot_class, shape) for slot_class in layout.classes]
        self._class_of_layer = {
            layer: slots
            for slots, slot_class in zip(self._classes, layout.classes, strict=True)
            for layer in slot_class.layers
        }
        self.stage_of = np.zeros(shape.all_experts, np.intp)  # each expert
        for slots in self._classes:
            self.stage_of[slots.members] = slots.stage
        self._victims = {slots: Victims(slots.members, self.table, self.usage.scores) for slots in self._classes}
        self._inbound: set[int] = set()  # the experts of the swaps in flight
        self._version = 0
        self._shared_range = layout.shared_range
        self._drafting_share = 2 * _DRAFTING_OFF
        self._drafts_want_shared_range = True
        self._drafts_have_shared_range = True
        self.lend(lent)

    def _slots_of(self, expert: int) -> Slots:
        return self._class_of_layer[self._shape.layer_of(expert)]

    # Windows

    def publish(self, pcie_shares: Sequence[float]) -> Placement:
        """Returns the placement for the next window, in which each stage is to fetch its share of its misses."""
        self._version += 1
        offers = [slots.offer() for slots in self._classes]
        vacated = self._lent if all(slots.has_let_go for slots in self._classes) else ()
        return Placement.pack(self._shape, self._version, pcie_shares, self.table, offers, self._expected, vacated)

    def observe(self, trace: Trace, placement: Placement | None, swap_cost: float) -> list[Swap]:
        """Takes an ended window's trace, and its placement if it was the first to use that. Returns swaps to start.

        `swap_cost` is the number of misses that take as long as one swap.
        """
        experts = trace.experts(self._shape)
        has_aged = self.usage.count(experts, rows=len(trace.picks))
        if has_aged:
            for victims in self._victims.values():
                victims.forget()
        if placement:
            places = trace.flat("landed")
            has_landed = places >= abi.AT_VRAM
            landed = experts[has_landed]
            slots_used = zip(self.stage_of[landed].tolist(), places[has_landed].tolist(), strict=True)
            self.take_back(placement, dict(zip(slots_used, landed.tolist(), strict=True)))
        self._follow_drafting(has_drafted=len(trace.draft_picks) > 0)

        swaps = []
        for slots in self._classes:
            swaps += self._fill(slots, most=MAX_REFILLS - len(self._inbound))
        # A landing is free, so swaps go to the missed experts that were not fetched, if there are any. The fetched ones
        # need swaps too, since the early layers use up the offers.
        is_absent = self.table[experts] < abi.AT_VRAM
        cannot_land = is_absent & (trace.flat("route") >= abi.BY_CPU)
        missed = experts[cannot_land].tolist()
        if not missed:
            missed = experts[is_absent].tolist()
        best_first = sorted(set(missed), key=self.usage.scores.item, reverse=True)
        for expert in best_first[: self._most_swaps]:
            if self._is_worth_a_swap(expert, swap_cost):
                swaps.append(self._start_swap(expert))
        return swaps

    def take_back(self, placement: Placement, landed: dict[tuple[int, int], int]) -> None:
        """Settles a placement's offers, once all earlier windows have ended.

        `landed` has the expert in each offer that was used, by its stage and place.
        """
        for slots, offers in zip(self._classes, placement.offers, strict=True):
            slots.release_retired(placement.version)
            clear_gains = 0
            for place in offers:
                expert = landed.get((slots.stage, place)) if self._most_swaps else None
                if expert is None or expert in self._inbound or self.table.item(expert) >= abi.AT_VRAM:
                    slots.release(place)
                    continue
                if self.usage.scores.item(expert) - self.usage.one_pick > 2 * self._victims[slots].lowest_score():
                    clear_gains += 1
                self._admit(slots, expert, place)
            slots.note_gains(clear_gains)
            self._trim(slots)

    # Swaps

    @property
    def is_swapping(self) -> bool:
        """Whether any swap has yet to come back through `swapped`."""
        return bool(self._inbound)

    def first_fill(self) -> list[Swap]:
        return [swap for slots in self._classes for swap in self._fill(slots, most=len(slots.members))]

    def swapped(self, swaps: Iterable[Sequence[int]]) -> None:
        """Takes swaps whose copies are complete."""
        for expert, place in swaps:
            self._inbound.remove(expert)
            slots = self._slots_of(expert)
            slots.inbound -= 1
            self._admit(slots, expert, place)

    def _fill(self, slots: Slots, most: int) -> list[Swap]:
        """Starts swaps of the best absent experts into a class's vacant slots."""
        count = min(most, slots.most_resident - slots.resident - slots.inbound, len(slots.free))
        if count <= 0:
            return []
        is_absent = self.table[slots.members] < abi.AT_VRAM
        candidates = slots.members[is_absent & ~np.isin(slots.members, list(self._inbound))]
        best = candidates[np.argsort(-self.usage.scores[candidates], kind="stable")[:count]]
        return [self._start_swap(expert) for expert in np.sort(best).tolist()]

    def _is_worth_a_swap(self, expert: int, swap_cost: float) -> bool:
        """Apart from the pick that has just missed, a swap must promise to save its cost twice over."""
        slots = self._slots_of(expert)
        if not slots.free or len(self._inbound) >= MAX_SWAPS or expert in self._inbound:
            return False
        margin = 2 * swap_cost + self.usage.one_pick
        return self.usage.scores.item(expert) > self._victims[slots].lowest_score() + margin

    def _start_swap(self, expert: int) -> Swap:
        slots = self._slots_of(expert)
        slots.inbound += 1
        self._inbound.add(expert)
        return Swap(expert, slots.free.pop())

    # Admission and eviction

    def _admit(self, slots: Slots, expert: int, place: int) -> None:
        """Keeps an expert whose bytes have arrived in this slot, unless the class is full of better ones."""
        victims = self._victims[slots]
        is_full = slots.resident >= slots.most_resident
        if place in slots.closed or (is_full and self.usage.scores.item(expert) <= victims.lowest_score()):
            slots.release(place)
            return
        if is_full:
            self._evict(slots, victims.take_worst())
        self.table[expert] = place
        slots.resident += 1
        victims.add(expert)

    def _evict(self, slots: Slots, expert: int) -> None:
        slots.retire(self.table.item(expert), first_version_without=self._version + 1)
        slots.resident -= 1
        self.table[expert] = self._homes[expert]

    def _trim(self, slots: Slots) -> None:
        while slots.resident > slots.most_resident:
            self._evict(slots, self._victims[slots].take_worst())

    # Sharing the arena

    def lend(self, ranges: LentRanges) -> None:
        """Begins to empty these ranges of the arenas, and takes back all others. See `Placement.vacated`."""
        self._lent = ranges
        # Only prefill passes plan by the expected picks, and each pass begins by borrowing a range.
        self._expected = self.usage.expected()
        self._close_slots()

    def _follow_drafting(self, *, has_drafted: bool) -> None:
        self._drafting_share += (float(has_drafted) - self._drafting_share) / _DRAFTING_MEMORY
        threshold = _DRAFTING_OFF if self._drafts_want_shared_range else _DRAFTING_ON
        self._drafts_want_shared_range = self._drafting_share > threshold
        self._close_slots()

    def _close_slots(self) -> None:
        """Closes what is lent. The shared range opens to one side only when the other side has let go of it."""
        if not self._shared_range:
            for slots in self._classes:
                self._close(slots, self._lent_by(slots))
            return
        *own_classes, draft_class = self._classes
        rivals = [slots for slots in own_classes if slots.stage == draft_class.stage]
        drafts_claim_it = self._drafts_want_shared_range or self._drafts_have_shared_range or not draft_class.has_let_go
        for slots in own_classes:
            lent = self._lent_by(slots)
            self._close(slots, (*lent, self._shared_range) if drafts_claim_it and slots in rivals else lent)
        is_free_for_drafts = self._drafts_have_shared_range or all(slots.has_let_go for slots in rivals)
        self._drafts_have_shared_range = self._drafts_want_shared_range and is_free_for_drafts
        lent = self._lent_by(draft_class)
        self._close(draft_class, lent if self._drafts_have_shared_range else (self._shared_range,))

    def _lent_by(self, slots: Slots) -> tuple[range, ...]:
        return self._lent[slots.stage] if self._lent else ()

    def _close(self, slots: Slots, ranges: tuple[range, ...]) -> None:
        if ranges == slots.closed_ranges:
            return
        slots.close_only(ranges)
        is_in_closed_slot = np.isin(self.table[slots.members], list(slots.closed))
        for expert in slots.members[is_in_closed_slot].tolist():
            self._evict(slots, expert)
        self._trim(slots)
