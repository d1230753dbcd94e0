"""Which sequences run, what goes into the next window or pass, and what is saved and loaded."""

import ctypes
import enum
from collections import deque
from collections.abc import Iterable

import attrs
import numpy as np

from strata.kernels.abi import C
from strata.kernels.sizes import ceil_div
from strata.program.program import Holding, Limits
from strata.scheduling.kv_pages import Page, PagePool
from strata.scheduling.prefix_store import NEARBY, Checkpoint, Conversation, Ids, Store
from strata.scheduling.runs import Constraint, Move, Outcome, Reading, Run
from strata.scheduling.statistics import Running

_MOST_BY_WINDOWS = 144  # tokens of a prompt; about here a pass becomes faster
_ROWS_PER_WINDOWED = 64  # beside a pass, windows also read a prompt that is this many times shorter
_INTERVAL = 16384  # the most tokens between checkpoints
# So no shorter prompt resumes, and its reply cannot depend on how a pass rounded another's rows.
_LEAST_STORED = C.PAGE_TOKENS


class _Fate(enum.Enum):
    RUNS = enum.auto()
    ENDS = enum.auto()
    YIELDS = enum.auto()  # its pages, and waits again


@attrs.define(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the reply so far
    sampling: ctypes.Structure
    scored: int  # the tokens before this one have had their output, or need none
    end: int  # the most tokens that the model will read: all but the last of the longest reply
    constraint: Constraint | None = None
    is_stored: bool = True
    marks: list[int] = attrs.Factory(list)  # positions that are to have a checkpoint, ascending
    read: int = 0  # tokens that the model has seen
    replay: int = 0  # those of them that the last window read
    pages: list[int] = attrs.Factory(list)
    shared: list[Page] = attrs.Factory(list)  # the first of those
    conversation: Conversation = attrs.Factory(lambda s: Conversation(len(s.tokens), len(s.tokens)), takes_self=True)
    fate: _Fate = _Fate.RUNS
    is_sound: bool = True  # whether its slot has the state after `read` tokens
    parted_at: int | None = None  # from a stored conversation
    awaits: int = 0  # it stands still until this many moves are complete
    _ids: Ids = attrs.field(init=False, factory=lambda: np.zeros(0, np.int32))

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read

    @property
    def ids(self) -> Ids:
        if len(self._ids) < len(self.tokens):
            self._ids = np.append(self._ids, np.array(self.tokens[len(self._ids) :], np.int32))
        return self._ids

    def mark_turns(self, turn_starts: list[int]) -> None:
        """The system prompt's end, the last message, the reply's header or else the prompt's end, and intervals."""
        starts, last = np.flatnonzero(np.isin(self.ids, turn_starts)).tolist(), len(self.tokens) - 1
        if not starts or starts[-1] < last - C.PAGE_TOKENS:
            starts.append(last)
        self.conversation.asked = starts[-1]
        marks = {*starts[1:2], *starts[-2:], *range(_INTERVAL, self.end, _INTERVAL)}
        self.marks = sorted(mark for mark in marks if mark >= _LEAST_STORED and self.is_stored)

    def commit(self, outcome: Outcome) -> None:
        """The kept rows reach the recurrent state when the sequence's next window starts."""
        self.read, self.replay = outcome.run.position + outcome.kept, outcome.kept
        self.scored = max(self.scored, self.read + 1)
        self.tokens += outcome.chosen


class Batch:
    """Sequences start in order of arrival. When the pages run out, the youngest gives its own up and resumes later.

    With nothing in flight but moves, call `next_window`, `next_reading` and `take_moves`, in that order. Moves must be
    carried out in turn, with `holding` as it is then, and each be followed by `moved`.
    """

    def __init__(self, limits: Limits, store: Store) -> None:
        self._limits, self._pool, self.store = limits, PagePool(limits), store
        self._ahead = 3 * (1 + limits.drafts)  # positions for the window in flight, the next, and its draft chain
        self._waiting: deque[Sequence] = deque()
        self._lacks_pages = False  # for the first of those
        self._slots: dict[Sequence, int] = {}  # the running sequences, oldest first
        self._left: dict[Checkpoint, int] = {}  # slots that still have a checkpoint's state, while nothing runs
        self._leaving: set[Sequence] = set()
        self._reading: tuple[Sequence, Reading] | None = None
        self._moves: list[Move] = []
        self._ordered = self._moved = 0
        self.holding = limits.holding((), ())

    def __len__(self) -> int:
        return len(self._waiting) + len(self._slots)

    @property
    def running(self) -> tuple[Running, ...]:
        return tuple(Running(slot, len(s.tokens), s.read) for s, slot in self._slots.items() if s.fate is _Fate.RUNS)

    @property
    def used_pages(self) -> int:
        return self._limits.pool_pages - self._pool.spare

    @property
    def is_moving(self) -> bool:
        return self._moved < self._ordered

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Windows in flight may still have its rows. Commit those as usual."""
        sequence.fate = _Fate.ENDS
        if sequence not in self._slots:
            self._waiting.remove(sequence)
            self._lacks_pages = False

    def take_moves(self) -> list[Move]:
        moves, self._moves = self._moves, []
        return moves

    def moved(self) -> None:
        self._moved += 1

    def _order(self, move: Move) -> int:
        self._moves.append(move)
        self._ordered += 1
        return self._ordered

    def _save(self, sequence: Sequence, position: int, base: int, state: list[int] | None = None) -> Checkpoint | None:
        """Takes the state from the slot, unless a pass has put it into reserved blocks."""
        store, slot, ids = self.store, self._slots[sequence], sequence.ids[: position + 1]
        full, rest = divmod(position, C.PAGE_TOKENS)
        if position < _LEAST_STORED or not sequence.is_stored or store.find(ids)[0] == position:
            store.unreserve(state or [])
            return None
        sequence.shared += [Page(place, users=1) for place in sequence.pages[len(sequence.shared) : full]]
        pages = sequence.shared[:full] + [Page()] * bool(rest)  # the sequence goes on writing its last page
        checkpoint = Checkpoint(sequence.conversation, ids, base * bool(store.limits.state_blocks), pages, state or [])
        if (fresh := store.add(checkpoint)) is None:
            return None
        last = [(sequence.pages[full], fresh.pop().block)] if rest else []
        sequence.awaits = self._order(Move(True, slot, [] if state else checkpoint.state, last))
        if fresh:
            self._order(Move(True, slot, [], [(page.place, page.block) for page in fresh]))
        return checkpoint

    def _save_here(self, sequence: Sequence) -> Checkpoint | None:
        sequence.marks = [mark for mark in sequence.marks if mark > sequence.read]
        return self._save(sequence, sequence.read, sequence.read - sequence.replay)

    def _end_reading(self) -> None:
        assert self._reading
        for blocks in self._reading[1].marks.values():
            self.store.unreserve(blocks)
        self._reading = None

    def _let_leave(self) -> None:
        """A sequence that ends or yields keeps its slot and pages until they are saved."""
        for sequence in [s for s in self._slots if s.fate is not _Fate.RUNS]:
            if sequence not in self._leaving:
                if self._reading and self._reading[0] is sequence:
                    self._end_reading()
                if sequence.is_sound and (checkpoint := self._save_here(sequence)):
                    self._left[checkpoint] = self._slots[sequence]
                self._leaving.add(sequence)
                sequence.awaits = self._ordered
            if sequence.awaits <= self._moved:
                self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        del self._slots[sequence]
        self._leaving.remove(sequence)
        self._pool.give_back(sequence.pages[len(sequence.shared) :])
        self._pool.leave(sequence.shared)
        sequence.pages, sequence.shared, sequence.read, sequence.replay, self._lacks_pages = [], [], 0, 0, False
        if sequence.fate is _Fate.YIELDS:
            sequence.fate, sequence.is_sound = _Fate.RUNS, True
            self._waiting.appendleft(sequence)

    def _reach(self, sequence: Sequence) -> int:
        return min(len(sequence.tokens) + self._ahead, sequence.end)

    def _missing(self, sequence: Sequence) -> int:
        return max(ceil_div(self._reach(sequence), C.PAGE_TOKENS) - len(sequence.pages), 0)

    def _give_pages(self, sequence: Sequence) -> bool:
        if (missing := self._missing(sequence)) > self._pool.spare:
            return False
        if missing:
            sequence.pages += self._pool.take(missing)
        return True

    def _can_admit(self) -> bool:
        """One that is leaving may be about to free the very slot and pages that a follow-up wants."""
        has_slot = len(self._slots) < self._limits.slots
        return bool(self._waiting) and has_slot and not self._lacks_pages and not self._leaving

    def _admit(self, sequence: Sequence) -> None:
        ids = sequence.ids[: sequence.scored]
        position, checkpoint = self.store.find(ids)
        if position < _LEAST_STORED:
            position, checkpoint = 0, None
        full, rest = divmod(position, C.PAGE_TOKENS)
        shared = checkpoint.pages[:full] if checkpoint else []
        if self._missing(sequence) - sum(page.users > 0 for page in shared) > self._pool.spare:
            self._lacks_pages = True
            return
        if (parting := self.store.parting(ids)) >= _LEAST_STORED:
            sequence.parted_at = parting
        is_in_slot = checkpoint in self._left
        slot = self._left[checkpoint] if checkpoint and is_in_slot else self._free_slot()
        self._slots[self._waiting.popleft()], self._left = slot, {}
        absent = [(page.place, page.block) for page in self._pool.use(shared)]
        sequence.shared, sequence.pages = shared, [page.place for page in shared if page.place is not None]
        self._give_pages(sequence)
        if checkpoint:
            sequence.read, sequence.replay = position, (position - checkpoint.base) * bool(checkpoint.state)
            sequence.marks = [mark for mark in sequence.marks if mark > position + NEARBY]
            absent += [(sequence.pages[full], checkpoint.pages[full].block)] if rest else []
            resumed = Reading(slot, position, sequence.ids[:position], sequence.pages, 0, sequence.sampling)
            sequence.awaits = self._order(Move(False, slot, [] if is_in_slot else checkpoint.state, absent, resumed))
            sequence.conversation = self.store.resume(checkpoint, ids, sequence.conversation)

    def _free_slot(self) -> int:
        return min(set(range(self._limits.slots)).difference(self._slots.values()))

    def _ready(self) -> list[Sequence]:
        return [s for s in self._slots if s.fate is _Fate.RUNS and s.awaits <= self._moved and not self._missing(s)]

    def _holding(self) -> Holding:
        return self._limits.holding([*self._slots.values(), *self._left.values()], self._pool.groups)

    def _settle(self) -> None:
        self._let_leave()
        for sequence in list(self._slots):
            while sequence in self._slots and sequence.fate is _Fate.RUNS and not self._give_pages(sequence):
                if self._leaving:
                    break
                next(reversed(self._slots)).fate = _Fate.YIELDS
                self._let_leave()
        while self._can_admit():
            self._admit(self._waiting[0])
        if len(self._slots) > len(self._leaving):  # the experts have more use for the VRAM
            self._left = {}
            self._pool.drop_idle()
        for sequence in self._ready():
            if sequence.is_sound and sequence.marks and self._has_passed(sequence, sequence.marks[0]):
                self._save_here(sequence)
        self.holding = self._holding()

    def _has_passed(self, sequence: Sequence, mark: int) -> bool:
        """A window's checkpoint also serves for its first position, and delays no first token."""
        return sequence.read > mark or (sequence.read == mark and self._needs_pass(sequence))

    def next_window(self) -> dict[Sequence, Run]:
        """Each sequence that needs no pass gets a row, and prompts share the rest, the oldest first."""
        self._settle()
        window, in_window = {}, [s for s in self._ready() if not self._needs_pass(s)]
        spare = self._limits.rows - len(in_window)
        for sequence in in_window:
            first, tokens = sequence.read, sequence.tokens
            after = first + min(sequence.unread, 1 + spare)
            spare -= after - first - 1
            scored = len(range(max(first + 1, sequence.scored), min(after + 1, len(tokens))))
            window[sequence] = Run(
                self._slots[sequence], first, tokens[first:after], sequence.pages, self._reach(sequence),
                sequence.replay, sequence.sampling, scored, tokens[after] if after < len(tokens) else None,
                constraint=sequence.constraint,
            )  # fmt: skip
        return window

    def _needs_pass(self, sequence: Sequence) -> bool:
        most, pass_rows = _MOST_BY_WINDOWS, self._limits.pass_rows
        if self._reading and self._reading[0] is not sequence:
            most = max(most, min(self._reading[0].unread, pass_rows) // _ROWS_PER_WINDOWED)
        return pass_rows > 0 and sequence.unread > most and sequence.scored >= len(sequence.tokens)

    def next_reading(self) -> tuple[Sequence, Reading] | None:
        """The same until its pass has ended, and then that of the shortest prompt.

        A pass writes blocks of the store out of turn with the moves, so none begins beside one.
        """
        wanting = (s for s in self._ready() if self._needs_pass(s) and not self._reading and not self.is_moving)
        if sequence := min(wanting, key=lambda s: s.unread, default=None):
            first, last = sequence.read, len(sequence.tokens) - 1
            end = next((mark for mark in sequence.marks if max(first, last - self._limits.rows) < mark < last), last)
            inside = [m for m in sequence.marks if m < min(end, first + self._limits.pass_rows)]
            reserved = {mark: self.store.reserve_state(sequence.conversation) for mark in inside}
            marks = {mark: blocks for mark, blocks in reserved.items() if blocks}
            slot, ids, sequence.is_sound = self._slots[sequence], sequence.ids[: end + 1], False
            self._reading = (
                sequence,
                Reading(slot, first, ids, sequence.pages, sequence.replay, sequence.sampling, marks),
            )
        return self._reading

    def end_pass(self, rows: int) -> None:
        """If another pass follows, this one's end gets a checkpoint too, for a client that leaves and tries again."""
        assert self._reading
        sequence, reading = self._reading
        sequence.read, sequence.replay, sequence.is_sound = sequence.read + rows, 0, True
        for mark in [mark for mark in reading.marks if mark < sequence.read]:
            self._save(sequence, mark, mark, reading.marks.pop(mark))
        self._end_reading()
        sequence.marks = [mark for mark in sequence.marks if mark >= sequence.read]
        if self._needs_pass(sequence):
            self._save_here(sequence)

    def renew(self, window: Iterable[Sequence]) -> list[int] | None:
        """If the window in flight only decodes and the next should do the same, how far each sequence may go in it."""
        sequences = list(window)
        staying = [s for s in self._slots if s not in self._leaving or s.awaits <= self._moved]
        if sequences != staying or self._can_admit():
            return None
        for s in sequences:
            is_marked = s.marks and s.marks[0] < self._reach(s)
            if s.fate is not _Fate.RUNS or s.unread > 1 or is_marked or not self._give_pages(s):
                return None
        return [self._reach(s) for s in sequences] if self._holding() == self.holding else None
