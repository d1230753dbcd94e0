"""Decides what the running sequences do next: which rows go into a decode window, and whose prompt gets a prefill pass.

This is the scheduler's policy. It is plain arithmetic, with no GPU and no clock.

Windows and passes round differently. So which of them reads a token, and where a chunk is cut, depends on nothing but
the sequence's own prompt and resume point.
"""

from collections.abc import Iterable
from typing import NamedTuple

from strata.program.program import Limits
from strata.scheduling.admission import Admission, Ended
from strata.scheduling.prefix_cache import PrefixCache
from strata.scheduling.runs import Allowance, PrefillJob, Run
from strata.scheduling.sequence import CHECKPOINT_INTERVAL, CHECKPOINT_INTERVAL_WITH_TAILS, Fate, Sequence
from strata.scheduling.statistics import Running
from strata.scheduling.transfers import KvTransfer, Transfers

_MOST_WINDOWED_TOKENS = 144  # Windows read a prompt of up to this length. About here a pass becomes faster.
_OLDEST_PROMPTS_SHARE = 1 / 4  # of a window's spare rows. The rest go to the shortest prompts.


class Prefill(NamedTuple):
    """A pass that is under way."""

    sequence: Sequence
    job: PrefillJob


class Batch:
    """All sequences, waiting and running. The scheduler owns it.

    With nothing in flight but KV transfers, call `next_window`, `next_prefill` and `take_transfers`, in that order.
    Transfers must be carried out in turn, under `reservation` as it is then, and each be followed by `transferred`.
    """

    def __init__(self, limits: Limits, cache: PrefixCache) -> None:
        self.cache = cache
        self._limits = limits
        self._transfers = Transfers(cache)
        self._admission = Admission(limits, cache, self._transfers)
        self._passes: list[Prefill] = []  # The last one runs. If there are two, it has interrupted the first.
        self._rows_inside = 0  # the longest prompt that may interrupt the pass before its next layer
        self.reservation = self._admission.reservation()

    def __len__(self) -> int:
        return len(self._admission.waiting) + len(self._admission.slots)

    @property
    def running(self) -> tuple[Running, ...]:
        return tuple(
            Running(slot, len(sequence.tokens), sequence.read)
            for sequence, slot in self._admission.slots.items()
            if sequence.fate is Fate.RUNS
        )

    @property
    def used_pages(self) -> int:
        return self._admission.used_pages

    @property
    def checkpoint_interval(self) -> int:
        limits = self._limits
        return CHECKPOINT_INTERVAL_WITH_TAILS if limits.has_tails and limits.pass_rows else CHECKPOINT_INTERVAL

    def add(self, sequence: Sequence) -> None:
        self._admission.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. Windows in flight may still have its rows, which are to be committed as usual."""
        self._admission.remove(sequence)

    def vacate(self) -> None:
        """Makes the prefix cache forget what is in VRAM, so that another Batch can take it. No sequence may be left."""
        self._admission.drop_warm()

    def _runnable(self) -> list[Sequence]:
        return [sequence for sequence in self._admission.slots if self._admission.can_run(sequence)]

    # KV transfers

    @property
    def is_transferring(self) -> bool:
        return bool(self._transfers.pending)

    def take_transfers(self) -> list[KvTransfer]:
        return self._transfers.take_new()

    def transferred(self, transfer_id: int) -> None:
        self._transfers.complete(transfer_id)

    # The conversation folder

    @property
    def pending_transfers(self) -> frozenset[int]:
        return frozenset(self._transfers.pending)

    def next_for_disk(self) -> Sequence | None:
        """Returns the sequence that could enter now, if the folder has yet to be searched for its prompt."""
        sequence = self._admission.next_in_line()
        return sequence if sequence and sequence.awaits_disk else None

    def take_ended(self) -> list[Ended]:
        """Returns the sequences' conversations that the latest `next_window` saw leave, once."""
        ended = self._admission.ended
        self._admission.ended = []
        return ended

    def is_leaving(self, slot: int) -> bool:
        """Returns whether this slot's sequence has ended, but has not given it up yet."""
        slots = self._admission.slots
        return any(sequence.fate is not Fate.RUNS for sequence in slots if slots[sequence] == slot)

    # Pictures

    def awaiting_pictures(self) -> list[Sequence]:
        """Returns the running sequences that stand still for the rows of a picture, the oldest first."""
        slots = self._admission.slots
        return [sequence for sequence in slots if sequence.fate is Fate.RUNS and sequence.missing_pictures]

    @property
    def has_pass(self) -> bool:
        """Returns whether a prefill pass is under way."""
        return bool(self._passes)

    # Decode windows

    def next_window(self) -> dict[Sequence, Run]:
        """Returns a run for each sequence that can go on without a pass."""
        self._settle()
        sequences = [sequence for sequence in self._runnable() if not self._needs_pass(sequence)]
        return {sequence: self._run(sequence, rows) for sequence, rows in self._share_rows(sequences).items()}

    def _settle(self) -> None:
        self._drop_orphaned_passes()
        self._admission.settle()
        self._drop_orphaned_passes()  # Its sequence may just have been preempted.
        for sequence in self._runnable():
            if sequence.is_sound and self._is_checkpoint_due(sequence):
                self._admission.save_checkpoint(sequence)
        self.reservation = self._admission.reservation()

    def _is_checkpoint_due(self, sequence: Sequence) -> bool:
        """A checkpoint after a window also serves for the window's first position, and so delays no first token."""
        if not sequence.checkpoints_due:
            return False
        position = sequence.checkpoints_due[0]
        return sequence.read > position or (sequence.read == position and self._needs_pass(sequence))

    def _share_rows(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Gives each sequence a row, and shares the spare rows among those that have more of a prompt to read.

        The shortest prompts come first, so that none waits for a long one. The oldest keeps a share, and cannot starve.
        """
        rows = dict.fromkeys(sequences, 1)
        prompts = [sequence for sequence in sequences if sequence.unread > 1]
        if not prompts:
            return rows
        spare = self._limits.rows - len(sequences)
        oldest = prompts[0]
        kept_for_oldest = min(oldest.unread - 1, int(_OLDEST_PROMPTS_SHARE * spare))
        rows[oldest] += kept_for_oldest
        spare -= kept_for_oldest
        for sequence in sorted(prompts, key=lambda sequence: sequence.unread):
            more = min(sequence.unread - rows[sequence], spare)
            rows[sequence] += more
            spare -= more
        return rows

    def _run(self, sequence: Sequence, rows: int) -> Run:
        tokens = sequence.tokens
        first = sequence.read
        after = first + rows
        # A row scores the token after it, if that is known and has no score yet.
        scored_tokens = range(max(first + 1, sequence.scored), min(after + 1, len(tokens)))
        return Run(
            slot=self._admission.slots[sequence],
            position=first,
            tokens=tuple(tokens[first:after]),
            pages=sequence.pages,
            end=self._admission.reach(sequence),
            replay=sequence.replay,
            sampling=sequence.sampling,
            scored=len(scored_tokens),
            next_token=tokens[after] if after < len(tokens) else None,
            request_id=sequence.request_id,
            is_constrained=sequence.is_constrained,
            pictures=sequence.pictures if sequence.has_unread_picture else (),
        )

    def renew(self, window: Iterable[Sequence]) -> tuple[Allowance, ...] | None:
        """Says how far each sequence of the window in flight may go in the next, if that is to be just like it.

        Returns None if the scheduler has anything else to do first, such as a prompt, an arrival or a checkpoint.
        """
        admission = self._admission
        sequences = list(window)
        staying = [sequence for sequence in admission.slots if not admission.is_being_saved(sequence)]
        if sequences != staying or admission.next_candidate():
            return None
        for sequence in sequences:
            only_decodes = sequence.fate is Fate.RUNS and sequence.unread <= 1
            nears_checkpoint = sequence.checkpoints_due and sequence.checkpoints_due[0] < admission.reach(sequence)
            if not only_decodes or nears_checkpoint or not admission.give_pages(sequence):
                return None
        if admission.reservation() != self.reservation:
            return None
        return tuple(Allowance(admission.reach(sequence), sequence.pages) for sequence in sequences)

    # Prefill passes

    def _needs_pass(self, sequence: Sequence) -> bool:
        """A pass makes no logits, so a prompt that is to be scored goes through windows however long it is."""
        if not self._limits.pass_rows or sequence.scored < len(sequence.tokens):
            return False
        return sequence.lacks_tail or sequence.unread > _MOST_WINDOWED_TOKENS

    def likely_pass_start(self, sequence: Sequence) -> int | None:
        """Returns where a new sequence's first pass would begin if it were admitted now, or None if it had none."""
        if not self._needs_pass(sequence):
            return None
        match = self.cache.find(sequence.prefix(sequence.scored))
        position = match.position if match else 0
        return position if sequence.unread - position > _MOST_WINDOWED_TOKENS else None

    def next_prefill(self) -> Prefill | None:
        """Returns the pass to go on with. It begins one if a prompt needs it, and there is none or a far longer one.

        A pass writes frames of the prefix cache out of turn with the KV transfers, so none begins beside a transfer.
        """
        wanting = [sequence for sequence in self._runnable() if sequence.is_sound and self._needs_pass(sequence)]
        if wanting and not self.is_transferring:
            shortest = min(wanting, key=lambda sequence: sequence.unread)
            if not self._passes:
                self._begin_pass(self._choose_for_pass(oldest=wanting[0], shortest=shortest))
            elif shortest.unread <= self._rows_inside:
                self._begin_pass(shortest)
        return self._passes[-1] if self._passes else None

    def end_layer(self, rows_inside: int) -> None:
        """Takes a layer's end that does not end its pass, with the longest prompt that may now interrupt that pass."""
        self._rows_inside = rows_inside

    def _choose_for_pass(self, *, oldest: Sequence, shortest: Sequence) -> Sequence:
        """Takes the shortest prompt, until the oldest has waited for as many rows as its own pass would have."""
        if shortest is oldest or oldest.overtaken_by >= min(oldest.unread, self._limits.pass_rows):
            oldest.overtaken_by = 0
            return oldest
        oldest.overtaken_by += min(shortest.unread, self._limits.pass_rows)
        return shortest

    def _begin_pass(self, sequence: Sequence) -> None:
        first = sequence.read
        last = len(sequence.tokens) - 1  # A window reads this token, since it has to sample.
        # If a checkpoint is due within a window's rows of the end, the pass stops there, and that window does the rest.
        near_the_end = range(max(first, last - self._limits.rows) + 1, last)
        end = next((position for position in sequence.checkpoints_due if position in near_the_end), last)
        checkpoint_frames = {}
        for position in sequence.checkpoints_due:
            is_inside = position < min(end, first + self._limits.pass_rows)
            if is_inside and self.cache.limits.state_frames:
                checkpoint_frames[position] = self.cache.reserve_state(sequence.conversation)
        slot = self._admission.slots[sequence]
        contents = sequence.contents(slot, end + 1)
        interrupts = bool(self._passes)
        dues = sequence.checkpoints_due if self.cache.limits.state_frames else []
        tail_ends = (*(position for position in dues if position < end), end)
        job = PrefillJob(
            sequence.request_id, contents, first, sequence.replay, checkpoint_frames, interrupts, tail_ends
        )
        self._passes.append(Prefill(sequence, job))
        self._rows_inside = 0
        sequence.is_sound = False  # Until the pass ends, some layers of its state are ahead of the others.

    def end_pass(self, rows: int) -> None:
        """Takes the number of rows that the pass has read, and saves the checkpoints that lay among them."""
        sequence, job = self._passes.pop()
        self._rows_inside = 0
        sequence.read += rows
        sequence.replay = 0
        sequence.is_sound = True
        sequence.lacks_tail = self._limits.has_tails and rows < job.unread
        for position, frames in job.checkpoint_frames.items():
            if frames and position < sequence.read:
                self._transfers.save(sequence, job.sequence.slot, position, base=position, saved_state=frames)
            else:
                self.cache.unreserve(frames)
        sequence.skip_checkpoints_up_to(sequence.read - 1)
        # A client that leaves now and tries again can go on from here.
        if self._needs_pass(sequence) and not sequence.lacks_tail:
            self._admission.save_checkpoint(sequence)

    def _drop_orphaned_passes(self) -> None:
        """Forgets a pass if its sequence is leaving, or was preempted and is a sound, waiting one again."""
        for prefill in list(self._passes):
            if prefill.sequence.is_sound or prefill.sequence.fate is not Fate.RUNS:
                for frames in prefill.job.checkpoint_frames.values():
                    self.cache.unreserve(frames)
                self._passes.remove(prefill)
                self._rows_inside = 0
