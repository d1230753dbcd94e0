"""The verifier's prefill passes: which one runs, and how its micro-batches go from card to card.

prefill.py takes a micro-batch through one stage's layers. With one card, that is the whole pass. With several, all the
stages that have a micro-batch run a layer at the same time. A stage that has finished one keeps it until the next stage
is free, and then hands its residual over.

No window is in flight during a layer, but windows may run between two layers. So may a whole pass for a far shorter
prompt, which then has the longer pass's working buffers for all its memory.
"""

import itertools
import time
from collections import deque

import attrs
import trio

from strata.actors.channels import VerifierEnds
from strata.actors.placements import Placements
from strata.actors.prefill import Pass, StagePrefiller
from strata.actors.waiting import until_idle
from strata.planning.blueprint import Blueprint
from strata.planning.passes import PassPlan, Room, plan_micro_batches
from strata.program.program import Reservation
from strata.runtime.backend import Backend
from strata.scheduling.runs import PrefillJob
from strata.settings.fields import Settings

# The way to the scheduler and back takes most of a millisecond, so a turn has as many short layers as fit in this time.
_TURN_S = 0.02


@attrs.define
class _WholePass:
    """A pass through all stages. Each list has an item for each stage."""

    job: PrefillJob
    queues: list[deque[Pass]]  # the micro-batches that the stage has yet to finish and pass on
    borrowed: dict[int, range]  # of each stage's arena
    narrowest: list[PassPlan]  # the micro-batch that has the smallest working buffers
    finished: list[PassPlan] = attrs.Factory(list)  # the micro-batches that have left the last stage
    awaits_drive: bool = False


class Prefiller:
    """The part of the verifier that runs passes. One runs at a time, and at most one more is paused for it."""

    def __init__(
        self, ends: VerifierEnds, blueprint: Blueprint, backend: Backend, instruction_set: str, placements: Placements
    ) -> None:
        self._program = blueprint.program
        self._backend = backend
        self._placements = placements
        self._stages = [
            StagePrefiller(ends, blueprint, stage, backend, instruction_set, placements) for stage in blueprint.stages
        ]
        self._rooms = [
            Room(prefiller.planner, stage.plan.arena_bytes)
            for prefiller, stage in zip(self._stages, blueprint.stages, strict=True)
        ]
        self._pass: _WholePass | None = None
        self._paused: _WholePass | None = None

    def tune(self, settings: Settings) -> None:
        for stage in self._stages:
            stage.tune(settings)

    @property
    def borrowed(self) -> dict[int, range]:
        """Returns the range of each stage's arena that the passes need, until they are dropped."""
        outer = self._paused or self._pass
        return outer.borrowed if outer else {}

    @property
    def rows_inside(self) -> int:
        """Returns the most rows of a pass that may interrupt the one under way."""
        if not self._pass or self._paused:
            return 0
        plans = zip(self._stages, self._pass.narrowest, strict=True)
        return min(stage.planner.rows_inside(plan) for stage, plan in plans)

    @property
    def awaits_drive(self) -> bool:
        """Returns whether the last `run_layer` has got nowhere, since n-gram rows were still to be read."""
        return bool(self._pass and self._pass.awaits_drive)

    async def drop_passes(self) -> None:
        """Forgets the passes, complete or not, and returns once no copy and no kernel uses their memory."""
        await self._let_settle()
        self._pass = None
        self._paused = None

    async def _let_settle(self) -> None:
        """Returns once the running pass has no copy and no kernel in flight."""
        if not self._pass:
            return
        for stage, micro_batch in self._at_hand(self._pass):
            await stage.await_copies(micro_batch)
        await until_idle(self._backend)

    def _at_hand(self, whole: _WholePass) -> list[tuple[StagePrefiller, Pass]]:
        """Returns each stage that has work left, with the micro-batch that it is on or is waiting for."""
        return [(stage, queue[0]) for stage, queue in zip(self._stages, whole.queues, strict=True) if queue]

    async def run_layer(self, job: PrefillJob, reservation: Reservation) -> PassPlan | None:
        """Takes this job's pass a turn further, as far as the drive allows. Returns the plan if that completes it.

        A turn has at least one layer. Its last kernels may still be running. A failed read sets the back end's fault.
        """
        whole = await self._switch_to(job)
        await self._placements.borrow(reservation, self.borrowed)

        working = []
        for stage, micro_batch in self._at_hand(whole):
            if not micro_batch.has_arrived:
                await stage.stage_first_layer(micro_batch)
            elif not stage.has_finished(micro_batch):
                working.append((stage, micro_batch))
        began_at = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for stage, micro_batch in working:
                others_s = max((other.last_layer_s for other, _ in working if other is not stage), default=0)
                turn_s = max(others_s, _TURN_S)  # A quick card goes on while a slower one is busy with its layer.
                nursery.start_soon(_run_layers, stage, micro_batch, began_at + turn_s)
        whole.awaits_drive = all(micro_batch.awaits_drive for _, micro_batch in working)

        await self._pass_on(whole)
        if whole.queues[-1]:
            return None
        return attrs.evolve(whole.finished[0], chunks=tuple(rows for plan in whole.finished for rows in plan.chunks))

    async def _pass_on(self, whole: _WholePass) -> None:
        """Takes each finished micro-batch off its stage, if there is no next stage or that one is waiting for it."""
        last_queue = whole.queues[-1]
        if self._stages[-1].has_finished(last_queue[0]):
            whole.finished.append(last_queue.popleft().plan)
            if last_queue:  # The next micro-batch may lay its memory out differently.
                await until_idle(self._backend)
        for number in reversed(range(len(self._stages) - 1)):
            stage, next_stage = self._stages[number : number + 2]
            queue, next_queue = whole.queues[number : number + 2]
            if queue and stage.has_finished(queue[0]) and not next_queue[0].has_arrived:
                stage.launcher.hand_over(queue.popleft().plan, next_stage.launcher, next_queue[0].plan)
                next_queue[0].has_arrived = True
                await until_idle(self._backend)

    async def _switch_to(self, job: PrefillJob) -> _WholePass:
        """Makes this job's pass the running one: it goes on, resumes, interrupts another or takes the place of all."""
        if self._pass and self._pass.job is job:
            return self._pass
        await self._let_settle()
        if self._paused and self._paused.job is job:
            self._pass = self._paused
            self._paused = None
        elif job.interrupts:
            assert self._pass and not self._paused
            self._paused = self._pass
            outer_plans = zip(self._stages, self._paused.narrowest, strict=True)
            plans = [[stage.planner.plan_inside(job.unread, outer)] for stage, outer in outer_plans]
            self._pass = self._begin(job, plans)
        else:
            self._paused = None
            table = self._placements.latest.table
            plans = plan_micro_batches(self._rooms, job.unread, table, self._program.limits.pass_rows)
            self._pass = self._begin(job, plans)
        return self._pass

    def _begin(self, job: PrefillJob, plans_by_stage: list[list[PassPlan]]) -> _WholePass:
        *positions, end = itertools.accumulate((plan.rows for plan in plans_by_stage[0]), initial=job.position)
        self._backend.fill_slot(job.sequence, range(job.position, end + 1))
        jobs = [job, *(attrs.evolve(job, position=position, replay=0) for position in positions[1:])]
        whole = _WholePass(job, queues=[], borrowed={}, narrowest=[])
        for number, (stage, plans) in enumerate(zip(self._stages, plans_by_stage, strict=True)):
            whole.queues.append(deque(map(stage.begin, jobs, plans)))
            start = self._program.stages[number].sequences_bytes
            whole.borrowed[number] = range(start, max(plan.staging.stop for plan in plans))
            whole.narrowest.append(min(plans, key=lambda plan: plan.chunk_rows))
        return whole


async def _run_layers(stage: StagePrefiller, micro_batch: Pass, turn_ends_at: float) -> None:
    """Runs a layer, and then further layers for as long as most of the next one would fit in the turn."""
    await stage.run_layer(micro_batch)
    while not stage.has_finished(micro_batch) and not micro_batch.awaits_drive:
        if time.perf_counter() + stage.last_layer_s / 2 > turn_ends_at:
            return
        await stage.run_layer(micro_batch)
