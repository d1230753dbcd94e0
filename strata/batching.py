"""Which rows go into the next window, and who holds which slot and KV page. Lists and integers only."""

import ctypes
from collections import deque

import attrs

from strata.kernels.abi import C
from strata.kernels.launches import ceil_div
from strata.program import Limits


@attrs.define(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the reply so far
    sampling: ctypes.Structure
    scored: int  # the tokens before this one have had their output, or need none
    read: int = 0  # tokens that the model has seen
    replay: int = 0  # those of them that the last window read
    pages: list[int] = attrs.Factory(list)

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.read


@attrs.frozen
class Run:
    """One sequence's rows of a window."""

    slot: int
    position: int
    tokens: list[int]
    pages: list[int]
    replay: int
    outputs: list[tuple[int, int | None]]  # a row of this run, and the next token if it is known already
    sampling: ctypes.Structure


class Batch:
    """Sequences start in order of arrival. When the pages run out, the youngest gives its own up and starts again
    later, which changes no token of its reply."""

    def __init__(self, limits: Limits) -> None:
        self._rows = limits.rows
        self._waiting: deque[Sequence] = deque()
        self._slots: dict[Sequence, int] = {}  # the running sequences, oldest first
        self._free_slots = list(reversed(range(limits.slots)))
        self._free_pages = list(reversed(range(limits.pool_pages)))

    def __len__(self) -> int:
        return len(self._waiting) + len(self._slots)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence not in self._slots:
            return self._waiting.remove(sequence)
        self._free_slots.append(self._slots.pop(sequence))
        self._free_pages += sequence.pages
        sequence.pages, sequence.read, sequence.replay = [], 0, 0
        return None

    def _give_pages(self, sequence: Sequence) -> bool:
        missing = ceil_div(len(sequence.tokens), C.PAGE_TOKENS) - len(sequence.pages)
        if missing > len(self._free_pages):
            return False
        sequence.pages += [self._free_pages.pop() for _ in range(missing)]
        return True

    def next_window(self) -> dict[Sequence, Run]:
        """Each running sequence gets a row, and prompts share the rest, the oldest first."""
        for sequence in list(self._slots):
            while sequence in self._slots and not self._give_pages(sequence):
                youngest = next(reversed(self._slots))
                self.remove(youngest)
                self._waiting.appendleft(youngest)
        while self._waiting and self._free_slots and self._give_pages(self._waiting[0]):
            self._slots[self._waiting.popleft()] = self._free_slots.pop()

        window, spare = {}, self._rows - len(self._slots)
        for sequence, slot in self._slots.items():
            count = min(sequence.unread, 1 + spare)
            spare -= count - 1
            first, tokens = sequence.read, sequence.tokens
            following = range(max(first + 1, sequence.scored), first + count + 1)
            outputs = [(at - 1 - first, tokens[at] if at < len(tokens) else None) for at in following]
            window[sequence] = Run(
                slot, first, tokens[first : first + count], sequence.pages, sequence.replay, outputs, sequence.sampling
            )
        return window


def commit(sequence: Sequence, run: Run, chosen: int | None) -> None:
    """Keeps all rows of a run. They reach the recurrent state when the sequence's next window starts."""
    sequence.read, sequence.replay = run.position + len(run.tokens), len(run.tokens)
    sequence.scored = max(sequence.scored, sequence.read + 1)
    if chosen is not None:
        sequence.tokens.append(chosen)
