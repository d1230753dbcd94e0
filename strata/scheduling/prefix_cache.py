"""The conversation store: checkpoints in RAM that a prompt can resume from, and which of them to give up.

RAM is cut into blocks of a KV page's size. A checkpoint has a block for each page, which others with that prefix share,
and a few for its recurrent state.
"""

import heapq
from collections.abc import Iterable

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.scheduling.kv_pages import Page

Ids = NDArray[np.int32]
NEARBY = 16  # tokens that cost less to read again than a checkpoint does
_LATEST = 2  # a conversation goes on from its reply's end, or from before the reply if the template rewrites that


@attrs.frozen
class StoreLimits:
    blocks: int = 0
    state_blocks: int = 0  # of one checkpoint
    checkpoints: int = 0  # of one conversation
    conversations: int = 0


@attrs.define(eq=False)
class Conversation:
    length: int  # of its last prompt
    asked: int  # how many of those tokens the next prompt has too, if it belongs to this conversation
    checkpoints: list["Checkpoint"] = attrs.Factory(list)  # the oldest first


@attrs.define(eq=False)
class Checkpoint:
    """The state is that at `base`, with the later rows' updates pending, so it serves for any position from there on.

    `ids` has one token more than was read, since the draft layer's KV looks that far.
    """

    conversation: Conversation
    ids: Ids
    base: int
    pages: list[Page]
    state: list[int]  # its blocks
    used_at: int = 0

    @property
    def position(self) -> int:
        return len(self.ids) - 1

    def shares(self, ids: Ids) -> int:
        """How many of its first tokens those have too."""
        differs = ids[: len(self.ids)] != self.ids[: len(ids)]
        return int(differs.argmax()) if differs.any() else len(differs)

    def resumes_at(self, ids: Ids) -> int:
        """The position from which this leaves those tokens to be read, or 0."""
        if min(len(ids), len(self.ids)) <= self.base or ids[self.base] != self.ids[self.base]:
            return 0
        position = self.shares(ids) - 1
        return position if position >= self.base else 0


class Store:
    """Gives up what costs least to read again. So that the old go too, the clock moves on by each loss, and a
    checkpoint is worth its cost plus the clock at its last use (GreedyDual). The longest conversation never makes room
    for one of under half its length."""

    def __init__(self, limits: StoreLimits) -> None:
        self.limits, self._clock, self._reserved = limits, 0, 0
        self._free = list(range(limits.blocks))  # a heap, so that neighbouring pages are copied together
        self.conversations: list[Conversation] = []

    @property
    def used_blocks(self) -> int:
        return self.limits.blocks - len(self._free)

    def find(self, ids: Ids) -> tuple[int, Checkpoint | None]:
        """The furthest position to resume from. Among equals, the latest checkpoint's."""
        found = [(one.resumes_at(ids), one) for own in self.conversations for one in own.checkpoints]
        position, best = max(reversed(found), key=lambda pair: pair[0], default=(0, None))
        return position, best if position else None

    def parting(self, ids: Ids) -> int:
        """Where those tokens first differ from the conversation that they follow furthest, or 0 if they never do."""
        lasts = (own.checkpoints[-1] for own in self.conversations)
        shared, spare = max(((n := one.shares(ids), n - len(one.ids)) for one in lasts), default=(0, 0))
        return shared if spare and shared < len(ids) else 0

    def resume(self, checkpoint: Checkpoint, ids: Ids, new: Conversation) -> Conversation:
        """Returns the checkpoint's conversation if those tokens go on with it, and else `new`."""
        own, checkpoint.used_at = checkpoint.conversation, self._clock
        if checkpoint.resumes_at(ids) + NEARBY < min(own.asked, own.checkpoints[-1].position):
            return new
        self._drop([one for one in own.checkpoints if not one.resumes_at(ids)])
        own.length, own.asked = new.length, new.asked
        return own

    def reserve_state(self, conversation: Conversation) -> list[int] | None:
        """Blocks for a checkpoint whose pages are yet to come. They go to `add`, or to `unreserve`."""
        if not self._make_room(conversation, [], self.limits.state_blocks):
            return None
        self._reserved += self.limits.state_blocks
        return self._take(self.limits.state_blocks)

    def unreserve(self, blocks: list[int]) -> None:
        self._reserved -= len(blocks)
        self._release(blocks)

    def add(self, checkpoint: Checkpoint) -> list[Page] | None:
        """Gives it the blocks that it lacks, and returns the pages to copy into theirs. None if there is no room."""
        own, limits = checkpoint.conversation, self.limits
        for page in checkpoint.pages:
            page.keepers += 1
        fresh = [page for page in checkpoint.pages if page.block is None]
        state_blocks = limits.state_blocks - len(checkpoint.state)
        if not self._make_room(own, checkpoint.pages, len(fresh) + state_blocks):
            self._let_go(checkpoint.pages)
            self.unreserve(checkpoint.state)
            return None
        self._reserved -= len(checkpoint.state)
        checkpoint.state, checkpoint.used_at = checkpoint.state + self._take(state_blocks), self._clock
        for page, block in zip(fresh, self._take(len(fresh)), strict=True):
            page.block = block
        self.conversations = [*(other for other in self.conversations if other is not own), own]
        own.checkpoints.append(checkpoint)
        most = limits.checkpoints if limits.state_blocks else 1
        while len(own.checkpoints) > most:  # the later half stays, since most edits are to the last message
            self._drop([min(own.checkpoints[: -max(most // 2, 1)], key=self._cost)])
        if len(self.conversations) > limits.conversations:
            spared = self._spared(own)
            others = (other for other in self.conversations[:-1] if other.checkpoints[-1] not in spared)
            self._evict(min(others, key=lambda other: self._worth(other.checkpoints[-1])).checkpoints)
        return fresh

    def clear(self) -> None:
        self._drop([one for own in self.conversations for one in own.checkpoints])

    def _cost(self, checkpoint: Checkpoint) -> int:
        """The tokens that its conversation would read again without it."""
        own, position = checkpoint.conversation.checkpoints, checkpoint.position
        if checkpoint in own[-_LATEST:]:
            return position
        return position - max((one.position for one in own if one.position < position), default=0)

    def _worth(self, checkpoint: Checkpoint) -> int:
        return checkpoint.used_at + self._cost(checkpoint)

    def _spared(self, newcomer: Conversation) -> list[Checkpoint]:
        longest = max(self.conversations, key=lambda own: own.checkpoints[-1].position, default=newcomer)
        is_long = longest is not newcomer and longest.checkpoints[-1].position > 2 * newcomer.length
        return longest.checkpoints[-_LATEST:] * is_long

    def _make_room(self, newcomer: Conversation, pages: list[Page], blocks: int) -> bool:
        """Gives up nothing unless that helps. `pages` are to stay."""
        spared, limits = self._spared(newcomer), self.limits
        if limits.conversations <= bool(spared):
            return False
        if blocks > len(self._free):
            staying = {page for page in pages if page.block is not None}.union(*(one.pages for one in spared))
            if len(staying) + len(spared) * limits.state_blocks + self._reserved + blocks > limits.blocks:
                return False
        while blocks > len(self._free):
            others = (one for own in self.conversations for one in own.checkpoints if one not in spared)
            self._evict([min(others, key=self._worth)])
        return True

    def _evict(self, checkpoints: list[Checkpoint]) -> None:
        self._clock = max(self._clock, self._worth(checkpoints[-1]))
        self._drop(list(checkpoints))

    def _drop(self, checkpoints: Iterable[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            checkpoint.conversation.checkpoints.remove(checkpoint)
            self._let_go(checkpoint.pages)
            self._release(checkpoint.state)
        self.conversations = [own for own in self.conversations if own.checkpoints]

    def _let_go(self, pages: list[Page]) -> None:
        for page in pages:
            page.keepers -= 1
            if not page.keepers and page.block is not None:
                self._release([page.block])
                page.block = None

    def _take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]

    def _release(self, blocks: list[int]) -> None:
        for block in blocks:
            heapq.heappush(self._free, block)
