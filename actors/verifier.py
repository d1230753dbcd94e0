"""The verifier owns the back end: the compute stream, the graphs, the sequences' state and their drafts."""

import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import trio

from strata.actors.messages import (
    Borrow,
    Carry,
    Copies,
    Ended,
    Failed,
    Inboxes,
    Launched,
    LayerRead,
    Moved,
    ReadLayer,
    Traced,
    Tune,
)
from strata.actors.prefill import Pass, PromptReader, until_idle
from strata.errors import EngineError
from strata.experts.cache import Placement, without_offers
from strata.kernels.abi import C
from strata.kernels.devices.cuda import CudaError
from strata.kernels.devices.pool import Pool
from strata.planning.blueprint import Blueprint
from strata.planning.passes import PassPlanner
from strata.program.program import Holding
from strata.runtime.backend import Backend, Flight, copy_in_ram
from strata.runtime.timing import WindowTiming
from strata.scheduling.drafting import Drafter, Drafting
from strata.scheduling.runs import Move, Run, ahead_of, following
from strata.settings.fields import Settings

log = logging.getLogger(__name__)
_STALL_S = 120  # for a window or a layer, which from a slow drive can take far longer than a spin may
_FAULTS = {
    C.FAULT_POOL_LATE: f"the GPU waited {C.DEADLINE_S} s for the CPU pool",
    C.FAULT_GPU_LATE: f"the GPU did not answer within {C.DEADLINE_S} s",
    C.FAULT_READ: "a row of the n-gram table could not be read from the drive",
}


class _Window(NamedTuple):
    flight: Flight
    placement: Placement | None  # if this window is the first to use it
    launched_at: float


class Verifier:
    def __init__(
        self, inboxes: Inboxes, backend: Backend, pool: Pool, blueprint: Blueprint, drafter: Drafter | None
    ) -> None:
        self._inboxes, self._backend, self._pool, self._program = inboxes, backend, pool, blueprint.program
        program, self._end_tokens = blueprint.program, blueprint.tokenizer.end_tokens
        self._drafting = Drafting(program.limits, bool(program.draft_chain), program.shape.vocabulary, drafter)
        self._traces: list[Traced | Borrow] = []
        self._has_gpu = blueprint.device is not None
        self._borrowed: tuple[range, ...] = program.lent(program.limits.holding((), ()))
        self._placement: Placement | None = None  # the latest, with a GPU
        self._has_ended, self._last_end = False, 0.0
        self._arena_bytes, prompt = blueprint.plan.arena_bytes, blueprint.prompt
        self._reader = PromptReader(inboxes, backend, pool, blueprint) if prompt else None
        self._planner = PassPlanner(program, prompt, blueprint.settings.pass_rows) if prompt else None
        self._pass: Pass | None = None
        self._patience = trio.CancelScope()
        self._pass_stretch: tuple[range, ...] = ()
        self._timing = WindowTiming(blueprint) if blueprint.settings.decode_timing and blueprint.device else None
        self._tune(blueprint.settings)

    def _tune(self, settings: Settings) -> None:
        self._drafting.tuner.most = min(settings.drafts, self._program.limits.drafts)
        if self._reader:
            self._reader.tune(settings)

    async def run(self) -> None:
        """Cancellation aborts the window in flight. Raises EngineError if the GPU is lost, or on a stall."""
        try:
            with self._patience:
                await self._run_windows()
            raise EngineError(f"A thread, the drive or the GPU has stalled for {_STALL_S} s. Start the engine again.")
        except CudaError as error:
            raise EngineError(f"The GPU failed with {error}. Start the engine again.") from error
        finally:
            self._backend.fault = C.FAULT_ABORTED

    async def _run_windows(self) -> None:
        if self._has_gpu:
            await self._skip_placement()
        while True:
            self._patience.deadline = math.inf
            order = await self._inboxes.verifier.receive()
            self._patience.relative_deadline = _STALL_S
            if isinstance(order, Tune):
                self._tune(order.settings)
                continue
            if isinstance(order, ReadLayer):
                self._inboxes.windows.send_nowait(await self._read_layer(order))
                continue
            if not order.beside_pass:
                await self._drop_pass()
            await self._borrow(order.holding)
            if isinstance(order, Carry):
                await self._carry(order.move)
                continue
            window: _Window | None = self._launch(order.runs)
            self._inboxes.windows.send_nowait(Launched())
            self._last_end = time.perf_counter()
            while window:
                self._patience.relative_deadline = _STALL_S
                window = await self._see_through(window)

    async def _carry(self, move: Move) -> None:
        backend = self._backend
        copies = backend.store.copies(move)
        if self._has_gpu:
            await self._inboxes.swapper.send(Copies(copies, not backend.moves_only_queue))
        else:
            await trio.to_thread.run_sync(copy_in_ram, copies)
            await self._inboxes.moved.send(Moved())
        if resumed := move.resumed:
            backend.take_up(resumed, 0, resumed.position)
            self._drafting.passed(resumed, 0, is_new=True)

    async def _send_traces(self) -> None:
        while self._traces:
            await self._inboxes.router.send(self._traces.pop(0))

    async def _read_layer(self, order: ReadLayer) -> LayerRead | Failed:
        assert self._reader and self._planner and self._placement
        reading, began_at = order.reading, time.perf_counter()
        if not self._pass or self._pass.reading is not reading:
            await self._drop_pass()
            plan = self._planner.plan(
                len(reading.tokens) - 1 - reading.position, self._placement.table, self._arena_bytes
            )
            self._pass_stretch = (range(self._program.sequences_bytes, plan.staging.stop),)
        await self._borrow(order.holding)
        one = self._pass = self._pass or self._reader.begin(reading, plan)
        is_complete = await self._reader.read_layer(one, self._placement)
        if self._backend.fault:
            return self._take_fault()
        if is_complete:
            self._drafting.passed(reading, one.plan.rows, is_new=reading.position == 0)
        return LayerRead(began_at, one.plan if is_complete else None)

    async def _drop_pass(self) -> None:
        if self._pass and self._reader:
            await self._reader.abandon(self._pass)
        self._pass, self._pass_stretch = None, ()

    async def _skip_placement(self) -> Placement:
        await self._send_traces()
        placement = self._placement = await self._inboxes.placements.receive()
        self._traces.append(Traced(None, placement, 0))
        return placement

    async def _borrow(self, holding: Holding) -> None:
        """With no window in flight, hands placements back unused until one says that the stretches are free."""
        stretches = (*self._program.lent(holding), *self._pass_stretch)
        if not self._has_gpu or stretches == self._borrowed:
            return
        self._traces.append(Borrow(stretches))
        while (await self._skip_placement()).lent != stretches:
            pass
        self._borrowed = stretches

    def _launch(self, runs: list[Run]) -> _Window:
        words = None
        if placement := self._inboxes.placements.poll():
            self._placement, words = placement, placement.words
        elif self._placement:
            words = without_offers(self._placement.words, self._program.shape)
        now = time.perf_counter()
        return _Window(self._backend.start(self._drafting.add_drafts(runs), words), placement, now)

    async def _see_through(self, window: _Window) -> _Window | None:
        """Sees a window to its end, and returns the next if the scheduler has allowed one.

        So that the GPU does not wait for Python, the next is queued while this one runs, and takes its last token on
        the device: at once without drafts, and with them while the last draft is being made.
        """
        inboxes, flight, drafting = self._inboxes, window.flight, self._drafting
        ends = (await inboxes.renewals.receive()).ends
        drafting.retune(len(flight.runs))
        runs = ahead_of(flight.runs, ends) if ends and drafting.is_idle(flight.runs) else None
        queued = self._launch(runs) if runs else None
        await self._send_traces()  # only now, so that the router's work delays no launch

        is_urgent = self._has_gpu and not queued
        await self._wait(is_urgent, lambda: flight.depth > 0 and flight.has_reached(0))
        if self._backend.fault:
            await self._fail(window, queued)
            return None
        outcomes = flight.outcomes()
        drafting.observe(outcomes)
        runs = following(outcomes, ends, self._end_tokens) if ends and not queued else None
        # A lone draft is waited for, since it may prove unlikely. A constraint must see every draft.
        is_early = flight.depth > 1 and runs is not None and not any(run.constraint for run in runs)
        await self._wait(is_urgent, lambda: is_early and flight.has_reached(flight.depth))
        if not self._backend.fault:
            drafting.propose(flight.runs, flight.proposals(without_last=is_early))
            queued = self._launch(runs) if runs else queued

        await self._wait(is_urgent=False)
        if self._backend.fault:
            await self._fail(window, queued)
            return None
        flight.complete(queued.flight.runs if queued else [])
        self._has_ended, now = False, time.perf_counter()
        self._account(window, now)
        inboxes.windows.send_nowait(Ended(outcomes, window.launched_at, now, goes_on=queued is not None))
        return queued

    async def _wait(self, is_urgent: bool, suffices: Callable[[], bool] = lambda: False) -> None:
        """Until the oldest window in flight has ended. An urgent wait polls, since a core that has slept is slow for a
        while, and may end sooner."""
        while not self._has_ended and not (is_urgent and suffices()):
            await (trio.lowlevel.checkpoint() if is_urgent else trio.lowlevel.wait_readable(self._pool.done_fd))
            self._has_ended = self._pool.acknowledge()

    def _account(self, window: _Window, now: float) -> None:
        flight, seconds, self._last_end = window.flight, now - self._last_end, now
        self._drafting.time(flight.runs, seconds)
        trace = flight.trace()
        self._traces.append(Traced(trace, window.placement, seconds))
        if self._timing and (report := self._timing.add(flight.graphs, trace.picks, now, flight.launch_ends)):
            log.info("%s", report)

    async def _fail(self, *in_flight: _Window | None) -> None:
        windows = [window for window in in_flight if window]
        for _ in windows:
            await self._wait(is_urgent=False)
            self._has_ended = False
        await until_idle(self._backend)
        self._traces += [Traced(None, window.placement, 0) for window in windows]
        self._inboxes.windows.send_nowait(self._take_fault())

    def _take_fault(self) -> Failed:
        fault, self._backend.fault = self._backend.fault, C.FAULT_NONE
        return Failed(EngineError(f"The request failed: {_FAULTS[fault]}."))
