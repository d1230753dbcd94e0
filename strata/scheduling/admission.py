"""Decides which sequences have a slot and KV pages: admission, preemption, and what is saved when one leaves."""

import bisect
from operator import attrgetter
from typing import NamedTuple

from strata.kernels import abi
from strata.kernels.sizes import ceil_div
from strata.program.program import Limits, Reservation
from strata.scheduling.kv_pages import PagePool
from strata.scheduling.prefix_cache import NEARBY_TOKENS, Checkpoint, Match, PrefixCache
from strata.scheduling.sequence import LEAST_STORED_TOKENS, Fate, Sequence
from strata.scheduling.shared_prefix import Lead, follow
from strata.scheduling.transfers import Transfers

_WINDOWS_AHEAD = 3  # A sequence has pages for the window in flight, for the next, and for that one's draft chain.
_by_arrival = attrgetter("request_id")


class Ended(NamedTuple):
    """A slot that a sequence has left, and the checkpoints that its conversation had then."""

    slot: int
    checkpoints: tuple[Checkpoint, ...]


class Admission:
    """The waiting sequences, the running ones, and the slots and pages that those have. The scheduler's Batch owns it.

    Sequences start in order of arrival, but one that fits may pass one that does not. That is allowed only while a
    sequence that came before the large one still runs. After that, the large one waits only for those that have passed.
    A sequence that waits for another to read their common prefix is passed too (see shared_prefix.py).

    When the pages run out, the youngest running sequence is preempted, and later resumes from the prefix cache.
    """

    def __init__(self, limits: Limits, cache: PrefixCache, transfers: Transfers) -> None:
        self._limits = limits
        self._cache = cache
        self._transfers = transfers
        self._pool = PagePool(limits)
        self.waiting: list[Sequence] = []  # in order of arrival
        self.slots: dict[Sequence, int] = {}  # the running sequences, in order of arrival
        self.ended: list[Ended] = []  # in the latest `settle`
        self._too_large: set[Sequence] = set()  # waiting ones that have not fitted since pages were last freed
        self._following: dict[Sequence, Lead] = {}  # waiting ones, with the checkpoint that each last waited for
        self._leaving: set[Sequence] = set()  # running ones that keep their slot only until they are saved
        self._warm_slots: dict[Checkpoint, int] = {}  # While nothing runs, free slots keep their last state.

    @property
    def used_pages(self) -> int:
        return self._limits.pool_pages - self._pool.spare

    def reservation(self) -> Reservation:
        """Returns the slots and the groups of pages that the expert cache must keep out of."""
        return self._limits.reservation([*self.slots.values(), *self._warm_slots.values()], self._pool.groups)

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_by_arrival)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. If it runs, it leaves at the next `settle`."""
        sequence.fate = Fate.ENDS
        if sequence not in self.slots:
            self.waiting.remove(sequence)
            self._too_large.discard(sequence)
            self._following.pop(sequence, None)

    def settle(self) -> None:
        """Lets sequences leave, grow and enter, in that order. No window may be in flight."""
        self.ended = []
        self._let_leave()
        for sequence in list(self.slots):
            self._give_pages_or_preempt(sequence)
        while candidate := self.next_candidate():
            self._admit(candidate)
        if len(self.slots) > len(self._leaving):  # While something runs, the experts have more use for the VRAM.
            self.drop_warm()

    def drop_warm(self) -> None:
        """Gives up the slots and pages that were kept for a follow-up."""
        self._warm_slots = {}
        self._pool.drop_idle()

    def can_run(self, sequence: Sequence) -> bool:
        """Returns whether a sequence with a slot may be in the next window or pass."""
        is_held_up = self._transfers.hold_up(sequence) or self._missing_pages(sequence) or sequence.missing_pictures
        return sequence.fate is Fate.RUNS and not is_held_up

    def is_being_saved(self, sequence: Sequence) -> bool:
        """Returns whether a sequence is leaving, and nothing can be done about it until its transfers are complete."""
        return sequence in self._leaving and self._transfers.hold_up(sequence)

    def save_checkpoint(self, sequence: Sequence) -> Checkpoint | None:
        """Saves a running sequence as it stands."""
        sequence.skip_checkpoints_up_to(sequence.read)
        base = sequence.read - sequence.replay
        return self._transfers.save(sequence, self.slots[sequence], sequence.read, base)

    # Pages

    def reach(self, sequence: Sequence) -> int:
        """Returns the position up to which a sequence needs pages."""
        return min(len(sequence.tokens) + _WINDOWS_AHEAD * (1 + self._limits.drafts), sequence.end)

    def _missing_pages(self, sequence: Sequence) -> int:
        return max(ceil_div(self.reach(sequence), abi.PAGE_TOKENS) - len(sequence.pages), 0)

    def give_pages(self, sequence: Sequence) -> bool:
        """Gives a sequence the pages that it lacks, and returns True, or returns False if there are too few."""
        missing = self._missing_pages(sequence)
        if missing > self._pool.spare:
            return False
        if missing:
            sequence.pages += tuple(self._pool.take(missing))
        return True

    def _give_pages_or_preempt(self, sequence: Sequence) -> None:
        while sequence in self.slots and sequence.fate is Fate.RUNS and not self.give_pages(sequence):
            if self._leaving:
                return  # Pages are about to be freed.
            youngest = next(reversed(self.slots))
            youngest.fate = Fate.IS_PREEMPTED
            self._let_leave()

    # Leaving

    def _let_leave(self) -> None:
        for sequence in [sequence for sequence in self.slots if sequence.fate is not Fate.RUNS]:
            if sequence not in self._leaving:
                self._begin_leaving(sequence)
            if not self._transfers.hold_up(sequence):
                self._release(sequence)

    def _begin_leaving(self, sequence: Sequence) -> None:
        if sequence.is_sound and not sequence.lacks_tail and (checkpoint := self.save_checkpoint(sequence)):
            self._warm_slots[checkpoint] = self.slots[sequence]
        self._leaving.add(sequence)
        sequence.awaited_transfers = frozenset(self._transfers.pending)  # Any of them may still read its pages.

    def _release(self, sequence: Sequence) -> None:
        self.ended.append(Ended(self.slots.pop(sequence), tuple(sequence.conversation.checkpoints)))
        self._leaving.remove(sequence)
        self._pool.give_back(sequence.pages[len(sequence.shared_pages) :])
        self._pool.leave(sequence.shared_pages)
        self._too_large.clear()
        sequence.pages = ()
        sequence.shared_pages = []
        sequence.read = 0
        sequence.replay = 0
        sequence.lacks_tail = False
        if sequence.fate is Fate.IS_PREEMPTED:
            sequence.fate = Fate.RUNS
            sequence.is_sound = True
            self.add(sequence)

    # Entering

    def next_candidate(self) -> Sequence | None:
        """Returns the waiting sequence to try next, if any may enter now."""
        sequence = self.next_in_line()
        return None if sequence and sequence.awaits_disk else sequence

    def next_in_line(self) -> Sequence | None:
        """Returns the sequence whose turn it is. It keeps its turn while the conversation folder is searched for it."""
        # A sequence that is leaving may be about to free the very slot and pages that its follow-up wants.
        if len(self.slots) == self._limits.slots or self._leaving:
            return None
        for sequence in self.waiting:
            lead = self._following.get(sequence)
            if lead and lead.leader in self.slots and lead.is_coming:
                continue
            if sequence not in self._too_large:
                return sequence
            if not any(running.request_id < sequence.request_id for running in self.slots):
                return None
        return None

    def _admit(self, sequence: Sequence) -> None:
        """Gives a sequence a slot and pages and resumes it from the prefix cache, or notes why it has to wait."""
        prompt = sequence.prefix(sequence.scored)
        match = self._cache.find(prompt)
        if match and match.position < LEAST_STORED_TOKENS:
            match = None
        self._following.pop(sequence, None)
        if lead := follow(
            prompt, match.position if match else 0, self.slots, self._cache.limits, self._limits.pass_rows
        ):
            self._following[sequence] = lead
            return
        shared_pages = match.checkpoint.pages[: match.position // abi.PAGE_TOKENS] if match else []
        in_use_already = sum(page.users > 0 for page in shared_pages)
        if self._missing_pages(sequence) - in_use_already > self._pool.spare:
            self._too_large.add(sequence)
            return

        parting = self._cache.parting(prompt)
        if parting is not None and parting >= LEAST_STORED_TOKENS:
            sequence.parted_at = parting
        warm_slot = self._warm_slots.get(match.checkpoint) if match else None
        slot = self._take_slot(sequence, warm_slot)
        absent = self._pool.use(shared_pages)
        sequence.shared_pages = shared_pages
        sequence.pages = tuple(page.place for page in shared_pages if page.place is not None)
        self.give_pages(sequence)
        if match:
            self._skip_to(sequence, match)
            self._transfers.load(sequence, slot, match, absent, has_state=warm_slot is not None)
            is_taken = any(running.conversation is match.checkpoint.conversation for running in self.slots)
            sequence.conversation = self._cache.resume(match, prompt, sequence.conversation, is_taken=is_taken)

    def _take_slot(self, sequence: Sequence, slot: int | None) -> int:
        """Makes a waiting sequence a running one, in that slot or else in the first that is free."""
        if slot is None:
            slot = min(set(range(self._limits.slots)).difference(self.slots.values()))
        self.waiting.remove(sequence)
        slots = self.slots | {sequence: slot}
        self.slots = {running: slots[running] for running in sorted(slots, key=_by_arrival)}
        self._warm_slots = {}
        return slot

    def _skip_to(self, sequence: Sequence, match: Match) -> None:
        sequence.read = match.position
        sequence.replay = match.position - match.checkpoint.base if match.checkpoint.state_frames else 0
        sequence.skip_checkpoints_up_to(match.position + NEARBY_TOKENS)
