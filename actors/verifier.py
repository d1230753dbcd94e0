"""The verifier owns the back end: the compute stream, the graphs and the sequences' state. It runs each window."""

import logging

import trio

from strata.actors.messages import Chosen, Failed, Inboxes, Launched, Traced
from strata.backend import Backend
from strata.blueprint import Blueprint
from strata.errors import EngineError
from strata.expert_cache import withdraw_offers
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


class Verifier:
    def __init__(self, inboxes: Inboxes, backend: Backend, pool: Pool, blueprint: Blueprint) -> None:
        self._inboxes, self._backend, self._pool, self._shape = inboxes, backend, pool, blueprint.program.shape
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
        inboxes, backend = self._inboxes, self._backend
        traced = None
        while True:
            runs = (await inboxes.verifier.receive()).runs
            if placement := inboxes.placements.poll():
                backend.placement[:] = placement.words
            else:
                withdraw_offers(backend.placement, self._shape)
            backend.start(runs)
            inboxes.answers.send_nowait(Launched())
            if traced:  # only now, so that the router's work overlaps this window
                await inboxes.router.send(traced)
            await trio.lowlevel.wait_readable(self._pool.done_fd)
            self._pool.acknowledge()
            if backend.fault:
                await self._drain()
                traced = Traced(backend.trace()[:0], placement)
                inboxes.answers.send_nowait(Failed(EngineError(f"The request failed: {_FAULTS[backend.fault]}.")))
            else:
                traced = Traced(backend.trace(), placement)
                if self._timing and (
                    report := self._timing.add(traced.picks, trio.current_time(), backend.launch_ends)
                ):
                    log.info("%s", report)
                inboxes.answers.send_nowait(Chosen(backend.choices))

    async def _drain(self) -> None:
        deadline = trio.current_time() + C.DEADLINE_S
        while not self._backend.is_idle():
            if trio.current_time() > deadline:
                raise CudaError("a kernel that does not end")
            await trio.sleep(0.001)
