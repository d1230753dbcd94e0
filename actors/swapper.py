"""The overlap swapper, which owns one GPU's copy stream and the estimate of its link's speed. Each card has one.

It carries out swaps of experts and KV transfers while windows run, in the order in which they came, and reports each
when it is complete. It keeps a few queued, so that PCIe does not stand idle between them.
"""

import time
from collections import deque
from typing import NamedTuple

import trio

from strata.actors.channels import RelayEnds, SwapperEnds, ToSwapper, poll
from strata.actors.messages import Swapped, Swaps, TransferCopies, Transferred
from strata.errors import EngineError
from strata.experts.cache import MAX_REFILLS
from strata.experts.costs import PcieSpeed
from strata.kernels import abi
from strata.kernels.devices.base import CopyEvent, Device, DeviceError
from strata.kernels.sizes import MIB
from strata.runtime.host_weights import HostWeights

_MOST_QUEUED = 4
_SLEEP_S = 0.001  # between two looks at copies that nobody is waiting for
_LEAST_TIMED_BYTES = 256 * MIB  # The time of fewer such copies would be mostly that sleep.


class _Queued(NamedTuple):
    """A message whose copies are in the stream."""

    message: ToSwapper
    event: CopyEvent
    queued_at: float
    copies: int = 0  # These two are counted only for swaps.
    size_bytes: int = 0

    @property
    def is_awaited(self) -> bool:
        return isinstance(self.message, TransferCopies) or self.message.for_pass or self.message.holds_up_decoding


class Swapper:
    """Copies that are in flight when it is cancelled end when the device is closed."""

    def __init__(self, ends: SwapperEnds, stage: int, device: Device, weights: HostWeights, arena: int) -> None:
        self._ends = ends
        self._stage = stage
        self._device = device
        self._weights = weights
        self._arena = arena
        self._queued: deque[_Queued] = deque()
        self._oldest_began_at = 0.0
        self._pcie = PcieSpeed()

    async def run(self) -> None:
        inbox = self._ends.inbox
        try:
            while True:
                if not self._queued:
                    await self._queue(await inbox.receive())
                elif len(self._queued) < _MOST_QUEUED and (message := poll(inbox)):
                    await self._queue(message)
                else:
                    await self._look_at_oldest()
        except DeviceError as error:
            raise EngineError(f"A copy to or from the GPU failed with {error}. Start the engine again.") from error

    async def _queue(self, message: ToSwapper) -> None:
        """A call that may block goes to a thread. The others do not, since a thread would disturb the CPU pool's."""
        may_block = self._may_block(message)
        while may_block and self._queued:  # Their reports would wait for the thread.
            await self._look_at_oldest()
        if not self._queued:
            self._oldest_began_at = time.perf_counter()

        if isinstance(message, TransferCopies):
            if may_block:
                event = await trio.to_thread.run_sync(self._device.queue_copies, message.copies[self._stage])
            else:
                event = self._device.queue_copies(message.copies[self._stage])
            self._queued.append(_Queued(message, event, time.perf_counter()))
            return
        copies = self._weights.copies_for(message.swaps, self._arena)
        if may_block:
            event = await trio.to_thread.run_sync(self._device.queue_copies, copies.tolist())
        else:
            event = self._device.queue_copy_batch(copies)
        _targets, _sources, sizes = copies.T
        self._queued.append(_Queued(message, event, time.perf_counter(), len(copies), int(sizes.sum())))

    def _may_block(self, message: ToSwapper) -> bool:
        """Queueing blocks for RAM that is not page-locked, and for the first fill's thousands of copies."""
        if isinstance(message, TransferCopies):
            return message.may_block
        experts, _places = message.swaps.T
        is_first_fill = len(experts) > MAX_REFILLS and not message.for_pass
        return is_first_fill or not self._weights.are_locked(experts)

    async def _look_at_oldest(self) -> None:
        """Reports the oldest copies if they are complete, and otherwise waits a moment."""
        oldest = self._queued[0]
        now = time.perf_counter()
        if not self._device.has_copied(oldest.event):
            if now - max(oldest.queued_at, self._oldest_began_at) > abi.DEADLINE_S:
                raise DeviceError(f"no end within {abi.DEADLINE_S} s")
            is_urgent = any(queued.is_awaited for queued in self._queued)
            await trio.sleep(0 if is_urgent else _SLEEP_S)
            return

        self._queued.popleft()
        seconds = now - self._oldest_began_at
        self._oldest_began_at = now
        match oldest.message:
            case TransferCopies(transfer_id):
                await self._ends.relay.send(Transferred(transfer_id))
            case Swaps(swaps=swaps, for_pass=for_pass):
                if for_pass or oldest.size_bytes >= _LEAST_TIMED_BYTES:
                    experts, _places = swaps.T
                    are_locked = self._weights.are_locked(experts)
                    self._pcie = self._pcie.after(oldest.size_bytes, oldest.copies, seconds, are_locked=are_locked)
                swapped = Swapped(self._stage, swaps, now, self._pcie)
                if for_pass:
                    await self._ends.verifier.send(swapped)
                else:
                    await self._ends.router.send(swapped)


async def relay_transfers(ends: RelayEnds) -> None:
    """Gives each KV transfer to all swappers, and reports it when all have done their share.

    The next one waits until then, since on one card it may write a frame that another card is still reading.
    """
    async for transfer in ends.inbox:
        for swapper in ends.swappers:
            await swapper.send(transfer)
        for _ in ends.swappers:
            await ends.from_swappers.receive()
        await ends.scheduler.send(Transferred(transfer.transfer_id))
