"""The first and the last step of every decode window, and the step that takes it from one card to the next."""

import attrs

from strata.kernels.c_types import I32, U32
from strata.kernels.devices.base import Card, Launch
from strata.kernels.launch.base import MAX_THREADS, QUAD, DecodeStep, launch
from strata.kernels.sizes import ceil_div
from strata.kernels.steps import Ptr

_COPYING_THREADS = 256


@attrs.frozen(kw_only=True, eq=False)
class Begin(DecodeStep):
    """Brings the window and the placement to the device, and notes each row's token and page."""

    name = "begin"

    host_window: Ptr = None
    host_earlier: Ptr = None
    window: Ptr = None  # declared again, since it is not the first field of this struct
    host_placement: Ptr = None
    placement: Ptr = None
    host_sampling: Ptr = None
    sampling: Ptr = None
    history: Ptr = None
    page_table: Ptr = None
    mailbox: Ptr = None
    prefetch_signals: Ptr = None
    guesses: Ptr = None
    pages: I32 = 0
    placement_words: I32 = 0
    prefetch_blocks: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        blocks = ceil_div(self.placement_words, QUAD * MAX_THREADS)
        begin = launch(self, card, "window.cu", "begin", grid=[blocks], threads=MAX_THREADS)
        return [begin, self._prefetcher_launch(card)] if self.prefetch_blocks else [begin]

    def _prefetcher_launch(self, card: Card) -> Launch:
        """Reads of RAM stall a multiprocessor's other loads, so a block takes enough of it to keep others away."""
        prefetcher = launch(
            self,
            card,
            "prefetcher.cu",
            "prefetcher",
            grid=[self.prefetch_blocks],
            threads=MAX_THREADS,
            shared_bytes=card.shared_bytes,
        )
        return attrs.evolve(prefetcher, runs_beside=True)


@attrs.frozen(kw_only=True, eq=False)
class CopyRows(DecodeStep):
    """Copies the window's rows of a buffer to RAM for the next stage, or from there."""

    name = "copy_rows"

    source: Ptr = None
    copy: Ptr = None
    row_words: U32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        blocks = ceil_div(capacity * self.row_words, QUAD * _COPYING_THREADS)
        return [launch(self, card, "window.cu", "copy_rows", grid=[blocks], threads=_COPYING_THREADS)]


@attrs.frozen(kw_only=True, eq=False)
class Finish(DecodeStep):
    """Sends the trace of picks to the host, and rings the last ticket."""

    name = "finish"

    picks: Ptr = None
    host_picks: Ptr = None
    mailbox: Ptr = None
    draft_picks: I32 = 0
    row_picks: I32 = 0

    def launches(self, capacity: int, card: Card) -> list[Launch]:
        return [launch(self, card, "window.cu", "finish", grid=[1], threads=512)]
