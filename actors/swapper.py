"""The overlap swapper owns the copy stream. It lands swaps while windows run, and reports them when complete."""

import time

import trio

from strata.actors.messages import Inboxes, Swapped
from strata.errors import EngineError
from strata.expert_cache import MAX_REFILLS, Swap
from strata.host_weights import HostWeights
from strata.kernels.driver import CudaError, Device


class Swapper:
    def __init__(self, inboxes: Inboxes, device: Device, weights: HostWeights, arena: int) -> None:
        self._inboxes, self._device, self._weights, self._arena = inboxes, device, weights, arena

    async def run(self) -> None:
        """Copies in flight at cancellation end when the device is closed."""
        while True:
            message = await self._inboxes.swapper.receive()
            try:
                swapped = await self._copy(message.swaps, message.for_pass)
            except CudaError as error:
                raise EngineError(
                    f"Copying an expert to the GPU failed with {error}. Start the engine again."
                ) from error
            await (self._inboxes.staged if message.for_pass else self._inboxes.router).send(swapped)

    async def _copy(self, swaps: list[Swap], is_awaited: bool) -> Swapped:
        copies, began = self._weights.copies(swaps, self._arena), time.perf_counter()
        # Copies from locked pages only queue, and a thread would disturb the pool's.
        if (is_awaited or len(swaps) <= MAX_REFILLS) and self._weights.are_locked(swaps):
            self._device.copy_ahead(copies)
        else:
            await trio.to_thread.run_sync(self._device.copy_ahead, copies)
        while not self._device.has_copied():
            await trio.sleep(0 if is_awaited else 0.001)
        return Swapped(swaps, sum(size_bytes for *_, size_bytes in copies), time.perf_counter() - began)
