"""KV transfers: the copies that save a sequence to the prefix cache's RAM, and that load one from there."""

import enum
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import attrs

from strata.kernels import abi
from strata.scheduling.kv_pages import Page
from strata.scheduling.prefix_cache import Checkpoint, Match, PrefixCache
from strata.scheduling.runs import SlotContents
from strata.scheduling.sequence import LEAST_STORED_TOKENS, Sequence


class Direction(enum.Enum):
    SAVE = enum.auto()  # from a sequence slot and the page pool, to the prefix cache
    LOAD = enum.auto()


class PageCopy(NamedTuple):
    """One KV page's place in the pool, and its frame in the prefix cache."""

    place: int
    frame: int

    @classmethod
    def of(cls, page: Page, place: int | None = None) -> "PageCopy":
        """Pairs a page's frame with its own place, or with another."""
        place = page.place if place is None else place
        assert place is not None and page.frame is not None
        return cls(place, page.frame)


@attrs.frozen
class KvTransfer:
    """Copies in one direction. Transfers must be carried out in the order in which they were made."""

    id: int
    direction: Direction
    slot: int
    state_frames: tuple[int, ...]  # empty if the recurrent state is not copied
    pages: tuple[PageCopy, ...]
    resumed: SlotContents | None  # the sequence that a load is for, with the tokens that count as read


class Transfers:
    """Turns saves and loads into KV transfers, and knows which are not complete yet. The scheduler's Batch owns it."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._ids = itertools.count()
        self._unsent: list[KvTransfer] = []
        self.pending: set[int] = set()

    def take_new(self) -> list[KvTransfer]:
        """Returns the transfers that were made since the last call."""
        transfers = self._unsent
        self._unsent = []
        return transfers

    def complete(self, transfer_id: int) -> None:
        self.pending.remove(transfer_id)

    def hold_up(self, sequence: Sequence) -> bool:
        """Returns whether a sequence has to stand still."""
        return not self.pending.isdisjoint(sequence.awaited_transfers)

    def _make(
        self,
        direction: Direction,
        slot: int,
        state_frames: tuple[int, ...],
        pages: Iterable[PageCopy],
        resumed: SlotContents | None = None,
    ) -> int:
        transfer = KvTransfer(next(self._ids), direction, slot, state_frames, tuple(pages), resumed)
        self._unsent.append(transfer)
        self.pending.add(transfer.id)
        return transfer.id

    def save(
        self, sequence: Sequence, slot: int, position: int, base: int, saved_state: tuple[int, ...] = ()
    ) -> Checkpoint | None:
        """Makes a checkpoint at a position, unless the cache has one there or has no room.

        The state comes from the slot, where it is that at `base`, unless a pass has put it into the reserved frames
        `saved_state` already. The sequence stands still only until its state and its unfinished page are copied. Its
        full pages never change, so they follow while it runs on.
        """
        cache = self._cache
        prompt = sequence.prefix(position + 1)
        if position < LEAST_STORED_TOKENS or not sequence.is_stored or cache.has(prompt):
            cache.unreserve(saved_state)
            return None

        full_pages, last_page_tokens = divmod(position, abi.PAGE_TOKENS)
        unshared_places = sequence.pages[len(sequence.shared_pages) : full_pages]
        sequence.shared_pages += [Page(place, users=1) for place in unshared_places]
        pages = sequence.shared_pages[:full_pages]
        if last_page_tokens:
            pages.append(Page())  # The sequence goes on writing its last page, so the checkpoint gets a copy.
        has_state = cache.limits.state_frames > 0
        settled = min(sequence.conversation.settled, position)
        checkpoint = Checkpoint(sequence.conversation, prompt, base if has_state else 0, pages, saved_state, settled)
        new_pages = cache.add(checkpoint)
        if new_pages is None:
            return None

        last_page = [PageCopy.of(new_pages.pop(), sequence.pages[full_pages])] if last_page_tokens else []
        state_frames = () if saved_state else checkpoint.state_frames
        sequence.awaited_transfers = frozenset([self._make(Direction.SAVE, slot, state_frames, last_page)])
        if new_pages:
            self._make(Direction.SAVE, slot, (), map(PageCopy.of, new_pages))
        return checkpoint

    def load(self, sequence: Sequence, slot: int, match: Match, absent: list[Page], *, has_state: bool) -> None:
        """Brings a checkpoint into a sequence's slot and pages. The sequence stands still until it has arrived.

        `absent` are the shared pages that the pool lacked. `has_state` says that the slot still holds the right state.
        """
        checkpoint = match.checkpoint
        pages = [PageCopy.of(page) for page in absent]
        full_pages, last_page_tokens = divmod(match.position, abi.PAGE_TOKENS)
        if last_page_tokens:
            pages.append(PageCopy.of(checkpoint.pages[full_pages], sequence.pages[full_pages]))
        state_frames = () if has_state else checkpoint.state_frames
        resumed = sequence.contents(slot, match.position)
        sequence.awaited_transfers = frozenset([self._make(Direction.LOAD, slot, state_frames, pages, resumed)])
