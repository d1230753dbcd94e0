"""The verifier's dealings with the router: it takes placements, hands them back with traces, and borrows the arena."""

from collections.abc import Mapping

import numpy as np
import trio
from numpy.typing import NDArray

from strata.actors.channels import VerifierEnds, poll
from strata.actors.messages import AwaitSwaps, Borrow, Traced
from strata.experts.placement import LentRanges, Placement, Trace
from strata.planning.blueprint import Blueprint
from strata.program.program import Reservation


class Placements:
    """Keeps the verifier's messages to the router back until `send_traces`, so that the router delays no launch.

    Without a GPU there are no placements, and nothing is borrowed.
    """

    def __init__(self, ends: VerifierEnds, blueprint: Blueprint) -> None:
        program = blueprint.program
        self._ends = ends
        self._program = program
        self._has_gpu = blueprint.has_gpu
        self._latest: Placement | None = None
        self._unsent: list[Traced | Borrow] = []
        self._borrowed = self._ranges_of(program.limits.reservation((), ()), {})

    @property
    def latest(self) -> Placement:
        assert self._latest
        return self._latest

    async def take_first(self) -> None:
        if self._has_gpu:
            await self._skip_one()

    def for_next_window(self) -> tuple[Placement | None, NDArray[np.uint32] | None]:
        """Returns a new placement and its words. If the router has none ready, only the latest one's words."""
        if fresh := poll(self._ends.placements):
            self._latest = fresh
            return fresh, fresh.words
        if self._latest:
            return None, self._latest.words_without_offers(self._program.shape)
        return None, None

    def window_ended(self, placement: Placement | None, trace: Trace | None = None, seconds: float = 0) -> None:
        """Notes a window's end, with the placement that `for_next_window` gave it. A failed window has no trace."""
        self._unsent.append(Traced(trace, placement, seconds))

    async def send_traces(self) -> None:
        while self._unsent:
            await self._ends.router.send(self._unsent.pop(0))

    async def wait_for_swaps(self) -> None:
        """Returns once the swaps that all earlier windows have led to are complete."""
        await self.send_traces()
        awaited = AwaitSwaps(trio.Event())
        await self._ends.router.send(awaited)
        await awaited.are_complete.wait()

    def _ranges_of(self, reservation: Reservation, for_pass: Mapping[int, range]) -> LentRanges:
        ranges = [stage.reserved_ranges(reservation) for stage in self._program.stages]
        for stage, borrowed in for_pass.items():
            ranges[stage] += (borrowed,)
        return tuple(ranges)

    async def borrow(self, reservation: Reservation, for_pass: Mapping[int, range]) -> None:
        """Returns once the expert cache has left what the sequences and a pass need. No window may be in flight.

        `for_pass` has the range of each stage's arena that a pass or a picture needs, if it needs any.
        """
        ranges = self._ranges_of(reservation, for_pass)
        if not self._has_gpu or ranges == self._borrowed:
            return
        # This goes ahead of any unsent trace, which would make the router start swaps into the slots that it must lend.
        self._unsent.insert(0, Borrow(ranges))
        await self._skip_one()
        while self.latest.vacated != ranges:
            await self._skip_one()
        self._borrowed = ranges

    async def _skip_one(self) -> None:
        """Takes the next placement as the latest, and hands its offers back unused."""
        await self.send_traces()
        self._latest = await self._ends.placements.receive()
        self.window_ended(self._latest)
