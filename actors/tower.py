"""The verifier's part that takes pictures through the vision tower, a few stages at a time.

On a GPU the tower has no VRAM of its own. It borrows the range of the first stage's arena that a prefill pass would, so
the two never run at once. Windows may run between two of its turns.
"""

import time

from strata.actors.messages import TowerJob
from strata.actors.placements import Placements
from strata.actors.waiting import until_idle
from strata.planning.blueprint import Blueprint
from strata.planning.memory import tower_bytes
from strata.program.program import Reservation
from strata.runtime.backend import Backend
from strata.scheduling.pictures import Rows

_TURN_S = 0.02  # Stages run for this long, which is about two windows, before the other sequences get a turn.


class PictureEncoder:
    """Reads at most one picture at a time. Between two turns, nothing of it is in flight."""

    def __init__(self, blueprint: Blueprint, backend: Backend, placements: Placements) -> None:
        assert backend.tower
        start = blueprint.program.stages[0].sequences_bytes
        self._ranges = {0: range(start, start + tower_bytes(blueprint.program))}
        self._backend = backend
        self._runner = backend.tower
        self._placements = placements
        self._job: TowerJob | None = None
        self._stage = 0  # the next to run

    @property
    def borrowed(self) -> dict[int, range]:
        """Returns, by stage, the range of the arena that the picture needs, until it is done or dropped."""
        return self._ranges if self._job else {}

    def drop_picture(self) -> None:
        self._job = None

    async def run_turn(self, job: TowerJob, reservation: Reservation) -> Rows | None:
        """Goes on with this job's picture, or begins it. Returns the rows if that completes it."""
        await self._placements.borrow(reservation, self._ranges)
        if job is not self._job:
            self._job = job
            self._stage = 0
            self._runner.begin(job.pixels)

        turn_ends_at = time.perf_counter() + _TURN_S
        while True:
            self._runner.start(self._stage)
            await self._until_stage_ends()
            self._stage += 1
            if self._stage == self._runner.stages:
                self._job = None
                return self._runner.take_rows()
            if time.perf_counter() > turn_ends_at:
                return None

    async def _until_stage_ends(self) -> None:
        backend = self._backend
        if backend.devices:
            await until_idle(backend)
            return
        while not backend.window_ended.take():  # The pool signals the end of any work so.
            await backend.window_ended.wait()
