"""The verifier owns the back end: the compute stream, the graphs, the sequences' state and their drafts."""

import logging
import time
from typing import NamedTuple

import trio

from strata.actors.messages import Ended, Failed, Inboxes, Launched, Traced
from strata.backend import Backend
from strata.batching import Run, following
from strata.blueprint import Blueprint
from strata.drafting import Drafter, Drafting
from strata.errors import EngineError
from strata.expert_cache import Placement, withdraw_offers
from strata.kernels.abi import C
from strata.kernels.driver import CudaError
from strata.kernels.native import Pool
from strata.window_timing import WindowTiming

log = logging.getLogger(__name__)
_FAULTS = {
    C.FAULT_POOL_LATE: f"the GPU waited {C.DEADLINE_S} s for the CPU pool",
    C.FAULT_GPU_LATE: f"the GPU did not answer within {C.DEADLINE_S} s",
    C.FAULT_READ: "a row of the n-gram table could not be read from the drive",
    C.FAULT_NAN: "the model's logits are not finite, so its file may be damaged",
}


class _Flight(NamedTuple):
    runs: list[Run]
    placement: Placement | None  # if this window is the first to use it
    launched_at: float


class Verifier:
    def __init__(
        self, inboxes: Inboxes, backend: Backend, pool: Pool, blueprint: Blueprint, drafter: Drafter | None
    ) -> None:
        self._inboxes, self._backend, self._pool, self._shape = inboxes, backend, pool, blueprint.program.shape
        program, self._end_tokens = blueprint.program, blueprint.tokenizer.end_tokens
        self._drafting = Drafting(program.limits, bool(program.drafting_steps), program.shape.vocabulary, drafter)
        self._traces: list[Traced] = []
        self._timing = WindowTiming(blueprint) if blueprint.settings.decode_timing and blueprint.device else None

    async def run(self) -> None:
        """Cancellation aborts the window in flight. Raises EngineError if the GPU is lost."""
        try:
            await self._run_windows()
        except CudaError as error:
            raise EngineError(f"The GPU failed with {error}. Start the engine again.") from error
        finally:
            self._backend.abort()

    async def _run_windows(self) -> None:
        inboxes = self._inboxes
        while True:
            runs = (await inboxes.verifier.receive()).runs
            inboxes.renewals.poll()  # one that came too late for its window
            flight: _Flight | None = self._launch(runs)
            inboxes.windows.send_nowait(Launched())
            while flight:
                await self._overlap(flight)
                await trio.lowlevel.wait_readable(self._pool.done_fd)
                self._pool.acknowledge()
                flight = await self._fail(flight) if self._backend.fault else self._land(flight)

    def _launch(self, runs: list[Run]) -> _Flight:
        if placement := self._inboxes.placements.poll():
            self._backend.placement[:] = placement.words
        else:
            withdraw_offers(self._backend.placement, self._shape)
        flight = _Flight(self._drafting.add_drafts(runs), placement, time.perf_counter())
        self._backend.start(flight.runs)
        return flight

    async def _overlap(self, flight: _Flight) -> None:
        """Work that waits until a window is in flight, so that the GPU does not wait for it."""
        self._drafting.retune(len(flight.runs))
        while self._traces:
            await self._inboxes.router.send(self._traces.pop(0))

    def _land(self, flight: _Flight) -> _Flight | None:
        """Goes straight on to the next window if the scheduler has allowed that."""
        backend, now = self._backend, time.perf_counter()
        outcomes = backend.outcomes(flight.runs)
        self._traces.append(Traced(backend.trace(), flight.placement, now - flight.launched_at))
        self._drafting.observe(outcomes, now - flight.launched_at)
        if self._timing and (
            report := self._timing.add(backend.graph, self._traces[-1].picks, now, backend.launch_ends)
        ):
            log.info("%s", report)
        renewal = self._inboxes.renewals.poll()
        runs = following(outcomes, renewal.ends, self._end_tokens) if renewal else None
        next_flight = self._launch(runs) if runs else None
        self._inboxes.windows.send_nowait(Ended(outcomes, flight.launched_at, now, goes_on=bool(runs)))
        return next_flight

    async def _fail(self, flight: _Flight) -> None:
        await self._drain()
        self._traces.append(Traced(self._backend.trace()[:0], flight.placement, 0))
        self._inboxes.windows.send_nowait(Failed(EngineError(f"The request failed: {_FAULTS[self._backend.fault]}.")))

    async def _drain(self) -> None:
        deadline = trio.current_time() + C.DEADLINE_S
        while not self._backend.is_idle():
            if trio.current_time() > deadline:
                raise CudaError("a kernel that does not end")
            await trio.sleep(0.001)
