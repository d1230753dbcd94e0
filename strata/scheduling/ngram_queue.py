"""Decides whose n-gram rows are read from the drive next, and keeps them until a pass takes them.

This is the n-gram reader's policy, with no drive and no clock. The rows of one token, one for each head, count as one
row here.
"""

from collections import deque
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.scheduling.prompt import TokenIds

TableRows = NDArray[np.uint8]  # [token][byte], as the table has them

# This is two of the longest passes, and 94 MB for Flash-Next. The prompt that a pass waits for may have as much again.
_MOST_HELD_TOKENS = 65536

# A batch should have about this much of the drive's time, since a more urgent prompt waits for its end.
_BATCH_S = 0.05
_LEAST_BATCH_TOKENS = 256
_MOST_BATCH_TOKENS = 4096


class NgramProgress(NamedTuple):
    """How far one prompt's rows have come."""

    arrived_until: int  # the first position whose rows are still to be read
    tokens_per_s: float  # during the latest batch, or 0 before the first has ended
    has_failed: bool

    def expected_until(self, wait_s: float) -> float:
        """Returns what `arrived_until` is likely to be after this long."""
        return self.arrived_until + wait_s * self.tokens_per_s


class Batch(NamedTuple):
    """Some positions of a prompt, whose rows the drive has been asked for."""

    positions: range
    arrived_before: int  # the prompt's `arrived_until` at that time


@attrs.define(eq=False)
class PromptRows:
    """The rows that are held for one prompt: those from the position `first` up to `arrived_until`.

    The rows from `arrived_until` up to `ordered_until` are still being read.
    """

    tokens: TokenIds
    first: int
    arrived_until: int = attrs.Factory(lambda self: self.first, takes_self=True)
    ordered_until: int = attrs.Factory(lambda self: self.first, takes_self=True)
    tokens_per_s: float = 0
    has_failed: bool = False
    _batches: deque[TableRows] = attrs.Factory(deque)

    @property
    def progress(self) -> NgramProgress:
        return NgramProgress(self.arrived_until, self.tokens_per_s, self.has_failed)

    @property
    def held_tokens(self) -> int:
        return self.ordered_until - self.first

    @property
    def next_batch(self) -> range:
        """Returns the positions to read next. A pass never reads a prompt's last token."""
        if self.has_failed:
            return range(0)
        count = min(max(int(_BATCH_S * self.tokens_per_s), _LEAST_BATCH_TOKENS), _MOST_BATCH_TOKENS)
        return range(self.ordered_until, min(self.ordered_until + count, len(self.tokens) - 1))

    def order_batch(self) -> Batch:
        """Notes that `next_batch` is being read. Batches must come back through `add` in this order."""
        batch = Batch(self.next_batch, self.arrived_until)
        self.ordered_until = batch.positions.stop
        return batch

    def add(self, batch: Batch, rows: TableRows | None, seconds: float) -> None:
        """Takes a batch's rows, or None if a read has failed, and the time since it was ordered."""
        if rows is None or self.has_failed:
            self.has_failed = True
            return
        self._batches.append(rows)
        self.arrived_until = batch.positions.stop
        self.tokens_per_s = (self.arrived_until - batch.arrived_before) / seconds

    def take_until(self, position: int) -> tuple[TableRows, ...]:
        """Gives up the rows before a position, which must have arrived, and returns them in order."""
        taken = []
        while self.first < position:
            batch = self._batches.popleft()
            wanted = position - self.first
            if wanted < len(batch):
                self._batches.appendleft(batch[wanted:])
            taken.append(batch[:wanted])
            self.first += len(taken[-1])
        return tuple(taken)


class NgramQueue:
    """The prompts whose rows are wanted. The one that a pass has last asked for comes first, and then the oldest."""

    def __init__(self) -> None:
        self._prompts: dict[int, PromptRows] = {}  # by request, in order of arrival
        self._awaited: int | None = None

    def expect(self, request_id: int, tokens: TokenIds, first: int) -> None:
        """Notes a prompt whose first pass will probably begin at this position."""
        self._prompts[request_id] = PromptRows(tokens, first)

    def await_from(self, request_id: int, tokens: TokenIds, first: int) -> PromptRows:
        """Puts a prompt first, since a pass needs its rows from this position on. Earlier ones are dropped.

        The prefix cache may have changed since the request arrived, and a preempted sequence has its reply to read too.
        Then the reading starts again.
        """
        prompt = self._prompts.get(request_id)
        if not prompt or not prompt.first <= first <= prompt.arrived_until or len(tokens) > len(prompt.tokens):
            prompt = self._prompts[request_id] = PromptRows(tokens, first)
        prompt.take_until(first)
        self._awaited = request_id
        return prompt

    def forget(self, request_id: int) -> None:
        self._prompts.pop(request_id, None)

    def next_prompt(self) -> PromptRows | None:
        """Returns the prompt whose next batch is to be read now, if there is one and there is room for it."""
        awaited = None if self._awaited is None else self._prompts.get(self._awaited)
        if awaited and awaited.next_batch and awaited.held_tokens < _MOST_HELD_TOKENS:
            return awaited
        if sum(prompt.held_tokens for prompt in self._prompts.values()) >= _MOST_HELD_TOKENS:
            return None
        return next((prompt for prompt in self._prompts.values() if prompt.next_batch), None)
