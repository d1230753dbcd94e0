"""The verifier, which owns the back end: the compute streams, the graphs, and the sequences' state and drafts.

It carries out the scheduler's orders one at a time. It is named for its main work, the decode windows that verify
drafts, which are in windows.py. Prefill passes are in passes.py and prefill.py, and pictures in tower.py.
"""

import math
import time

import trio

from strata.actors.channels import Order, Result, VerifierEnds
from strata.actors.messages import (
    LayerEnded,
    RunLayer,
    RunTower,
    RunTransfer,
    RunWindow,
    TowerTurn,
    TransferCopies,
    Transferred,
    Tune,
)
from strata.actors.passes import Prefiller
from strata.actors.placements import Placements
from strata.actors.tower import PictureEncoder
from strata.actors.waiting import recover_from_fault
from strata.actors.windows import WindowLoop
from strata.errors import EngineError
from strata.kernels import abi
from strata.kernels.devices.base import DeviceError
from strata.planning.blueprint import Blueprint
from strata.program.program import Reservation
from strata.runtime.cache_memory import copy_in_ram
from strata.runtime.loading import Loaded
from strata.scheduling.drafting import Drafting
from strata.scheduling.transfers import KvTransfer
from strata.settings.fields import Settings

STALL_S = 120  # for a window or a layer, which from a slow drive can take far longer than a spin may


class Verifier:
    """A fault fails only the requests that it touched. A lost GPU, a stall or a changed model file ends the engine."""

    def __init__(
        self, ends: VerifierEnds, blueprint: Blueprint, loaded: Loaded, instruction_set: str, drafting: Drafting
    ) -> None:
        """Blocks while the arguments of the prefill kernels are packed."""
        self._ends = ends
        self._limits = blueprint.program.limits
        self._backend = loaded.backend
        self._check_model_files = loaded.weights.check_unchanged
        self._drafting = drafting
        self._placements = Placements(ends, blueprint)
        self._windows = WindowLoop(ends, blueprint, loaded.backend, drafting, self._placements)
        self._prefiller = None
        if blueprint.has_passes:
            self._prefiller = Prefiller(ends, blueprint, loaded.backend, instruction_set, self._placements)
        self._encoder = PictureEncoder(blueprint, loaded.backend, self._placements) if loaded.backend.tower else None
        self._stall_timer = trio.CancelScope()
        self._tune(blueprint.settings)

    def abort(self) -> None:
        """Cuts short whatever is in flight, so that the CPU pool and the device can be closed."""
        self._backend.fault = abi.FAULT_ABORTED

    async def run(self) -> None:
        """Raises EngineError if the engine cannot go on. Cancellation leaves work in flight, so call `abort` then."""
        try:
            with self._stall_timer:
                await self._placements.take_first()
                async for order in self._ends.orders:
                    self._stall_timer.relative_deadline = STALL_S
                    await self._carry_out(order)
                    self._stall_timer.deadline = math.inf
        except* DeviceError as errors:  # The stages of a pass run side by side, and each may fail.
            error = errors.exceptions[0]
            self._check_model_files()
            raise EngineError(f"The GPU failed with {error}. Start the engine again.") from error
        raise EngineError(f"A thread, the drive or the GPU has stalled for {STALL_S} s. Start the engine again.")

    async def _carry_out(self, order: Order) -> None:
        match order:
            case RunWindow():
                await self._make_room(order.reservation, keeps_pass=order.keeps_pass)
                await self._windows.run(order.runs, self._report)
            case RunLayer():
                await self._run_layer(order)
            case RunTower():
                await self._run_tower(order)
            case RunTransfer():
                await self._make_room(order.reservation, keeps_pass=order.keeps_pass)
                await self._transfer(order.transfer)
            case Tune(settings):
                self._tune(settings)

    def _report(self, result: Result) -> None:
        """Gives the scheduler a result, unless that may have been computed from a file that has changed."""
        self._check_model_files()
        self._stall_timer.relative_deadline = STALL_S
        self._ends.results.send_nowait(result)

    async def _make_room(self, reservation: Reservation, *, keeps_pass: bool) -> None:
        """Borrows what the sequences need of the arena, and gives back what an abandoned pass or picture had."""
        if self._prefiller and not keeps_pass:
            await self._prefiller.drop_passes()
        if self._encoder and not keeps_pass:
            self._encoder.drop_picture()
        for_pass = self._prefiller.borrowed if self._prefiller else {}
        for_picture = self._encoder.borrowed if self._encoder else {}
        await self._placements.borrow(reservation, for_pass or for_picture)

    async def _run_tower(self, order: RunTower) -> None:
        assert self._encoder
        if self._prefiller:
            await self._prefiller.drop_passes()
        self._report(TowerTurn(await self._encoder.run_turn(order.job, order.reservation)))

    async def _run_layer(self, order: RunLayer) -> None:
        assert self._prefiller
        if self._encoder:
            self._encoder.drop_picture()
        job = order.job
        began_at = time.perf_counter()
        completed = await self._prefiller.run_layer(job, order.reservation)
        if self._backend.fault:
            self._report(await recover_from_fault(self._backend))
            return
        if completed:
            if job.position == 0:
                self._drafting.begin(job.sequence.slot)
            self._drafting.catch_up(job.sequence.slot, job.sequence.tokens[: job.position + completed.rows])
        self._report(LayerEnded(began_at, completed, self._prefiller.rows_inside, self._prefiller.awaits_drive))

    async def _transfer(self, transfer: KvTransfer) -> None:
        prefix_cache = self._backend.prefix_cache
        copies = tuple(prefix_cache.copies_for(transfer, stage) for stage in range(1 + len(self._limits.split)))
        if self._backend.devices:
            await self._ends.relay.send(TransferCopies(transfer.id, copies, prefix_cache.copies_block))
        else:
            await trio.to_thread.run_sync(copy_in_ram, copies[0])
            await self._ends.transferred.send(Transferred(transfer.id))
        if resumed := transfer.resumed:
            self._backend.fill_slot(resumed, range(len(resumed.tokens)))
            self._drafting.begin(resumed.slot)
            self._drafting.catch_up(resumed.slot, resumed.tokens)

    def _tune(self, settings: Settings) -> None:
        self._drafting.tuner.most = min(settings.drafts, self._limits.drafts)
        if self._prefiller:
            self._prefiller.tune(settings)
