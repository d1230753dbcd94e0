"""The overlap swapper owns the copy stream. It lands swaps while windows run, and reports them when complete."""

import time

import trio

from strata.actors.messages import Inboxes, Swapped
from strata.errors import EngineError
from strata.expert_cache import MAX_SWAPS, Swap
from strata.host_weights import HostWeights
from strata.kernels.abi import C
from strata.kernels.driver import CudaError, Device
from strata.program import Program


class Swapper:
    def __init__(self, inboxes: Inboxes, device: Device, program: Program, weights: HostWeights, arena: int) -> None:
        self._inboxes, self._device, self._program, self._weights, self._arena = (
            inboxes,
            device,
            program,
            weights,
            arena,
        )

    async def run(self) -> None:
        """Copies in flight at cancellation end when the device is closed."""
        while True:
            message = await self._inboxes.swapper.receive()
            try:
                swapped = await self._copy(message.swaps)
            except CudaError as error:
                raise EngineError(
                    f"Copying an expert to the GPU failed with {error}. Start the engine again."
                ) from error
            await self._inboxes.router.send(swapped)

    async def _copy(self, swaps: list[Swap]) -> Swapped:
        copies, is_locked = [], True
        for swap in swaps:
            target = self._arena + (swap.place - C.AT_VRAM) * C.SLOT_UNIT
            for pointer, size_bytes in self._program.expert_parts(swap.expert):
                copies.append((target, self._weights.host[pointer.buffer] + pointer.offset, size_bytes))
                target, is_locked = target + size_bytes, is_locked and pointer.buffer in self._weights.mapped
        began = time.perf_counter()
        if is_locked and len(swaps) <= MAX_SWAPS:  # these only queue, and a thread would disturb the pool's
            self._device.copy_ahead(copies)
        else:
            await trio.to_thread.run_sync(self._device.copy_ahead, copies)
        while not self._device.has_copied():
            await trio.sleep(0.001)
        return Swapped(swaps, sum(size_bytes for *_, size_bytes in copies), time.perf_counter() - began)
