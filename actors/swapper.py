"""The overlap swapper owns the copy stream. It lands swaps and the conversation store's moves while windows run, in
turn, and reports each when complete. It queues the next meanwhile, so that no gap lies between them."""

import time
from collections import deque
from typing import NamedTuple

import numpy as np
import trio

from strata.actors.messages import Copies, Inboxes, Moved, Swapped, Swaps
from strata.errors import EngineError
from strata.experts.cache import MAX_REFILLS
from strata.kernels.abi import C
from strata.kernels.devices.cuda import CudaError, Device, Mark
from strata.runtime.host_weights import HostWeights

_MOST_QUEUED = 4


class _Queued(NamedTuple):
    message: Swaps | Copies
    size_bytes: int
    mark: Mark
    queued_at: float

    @property
    def is_awaited(self) -> bool:
        return isinstance(self.message, Copies) or self.message.for_pass


class Swapper:
    def __init__(self, inboxes: Inboxes, device: Device, weights: HostWeights, arena: int) -> None:
        self._inboxes, self._device, self._weights, self._arena = inboxes, device, weights, arena
        self._queued: deque[_Queued] = deque()
        self._began_at = 0.0  # of the oldest

    async def run(self) -> None:
        """Copies in flight at cancellation end when the device is closed."""
        inbox = self._inboxes.swapper
        try:
            while True:
                if not self._queued:
                    await self._queue(await inbox.receive())
                elif len(self._queued) < _MOST_QUEUED and (message := inbox.poll()):
                    await self._queue(message)
                else:
                    await self._look()
        except CudaError as error:
            raise EngineError(f"A copy to or from the GPU failed with {error}. Start the engine again.") from error

    async def _queue(self, message: Swaps | Copies) -> None:
        """Copies of locked pages only queue, and a thread would disturb the pool's."""
        if isinstance(message, Swaps):
            copies, is_few = self._weights.copies(message.swaps, self._arena), len(message.swaps) <= MAX_REFILLS
            blocks = not ((is_few or message.for_pass) and self._weights.are_locked(message.swaps[:, 0]))
        else:
            copies, blocks = np.array(message.copies, np.int64).reshape(-1, 3), message.blocks
        while blocks and self._queued:
            await self._look()
        if not self._queued:
            self._began_at = time.perf_counter()
        if blocks:
            mark = await trio.to_thread.run_sync(self._device.copy_ahead, copies.tolist())
        elif isinstance(message, Swaps):
            mark = self._device.copy_batch(copies)
        else:
            mark = self._device.copy_ahead(message.copies)
        self._queued.append(_Queued(message, int(copies[:, 2].sum()), mark, time.perf_counter()))

    async def _look(self) -> None:
        """Reports the oldest if it is complete, or else waits a moment."""
        (message, size_bytes, mark, queued_at), now = self._queued[0], time.perf_counter()
        if not self._device.has_copied(mark):
            if now - max(queued_at, self._began_at) > C.DEADLINE_S:
                raise CudaError(f"no end within {C.DEADLINE_S} s")
            return await trio.sleep(0 if any(queued.is_awaited for queued in self._queued) else 0.001)
        self._queued.popleft()
        seconds, self._began_at = now - self._began_at, now
        if isinstance(message, Copies):
            return await self._inboxes.moved.send(Moved())
        inbox = self._inboxes.staged if message.for_pass else self._inboxes.router
        return await inbox.send(Swapped(message.swaps, size_bytes, seconds, now))
