"""The CPU pool's actor, which owns the pinned native threads and the estimate of their speed.

A prefill pass sends it work as messages. A decode window has no time for that: the back end starts the threads with the
window, and the GPU rings them through the doorbell (see window.h). The verifier orders both, so they never overlap.
"""

import logging

import trio

from strata.actors.channels import PoolEnds
from strata.actors.messages import ComputeExperts, MeasureDecoding, PoolDone
from strata.experts.costs import PoolSpeed
from strata.kernels.devices import pool
from strata.kernels.devices.pool import Calls, Pool, PoolTotals
from strata.machine.topology import PoolCpus

log = logging.getLogger(__name__)

_LEAST_MEASURED_NS = 20_000_000  # Less work than this says too little about the speed.


class CpuPool:
    """Starts the threads. Call `close` in the end, which blocks until they have ended."""

    def __init__(self, ends: PoolEnds, cpus: PoolCpus) -> None:
        self._ends = ends
        self.threads = Pool(pool.instruction_sets()[0], cpus.cpus, pinned=cpus.pinned)
        self._thread_count = len(cpus.cpus)
        self._speed = PoolSpeed.guess(self._thread_count)
        self._accounted = PoolTotals(expert_bytes=0, nanoseconds=0)  # The work beyond this was for decode windows.
        where = f"pinned to CPUs {','.join(map(str, sorted(cpus.cpus)))}" if cpus.pinned else "not pinned"
        log.info("CPU pool: %d %s threads, %s (%s)", len(cpus.cpus), self.threads.instruction_set, where, cpus.why)

    def close(self) -> None:
        self.threads.close()

    async def run(self, mailbox: int) -> None:
        """`mailbox` is the address of window.h's Mailbox, where the threads report a failed read."""
        async for message in self._ends.inbox:
            match message:
                case ComputeExperts(stage, calls, rows, expert_bytes):
                    seconds = await self._run_calls(calls, mailbox)
                    self._speed = self._speed.after_prefill(rows, expert_bytes, seconds)
                    self._ends.verifier[stage].send_nowait(PoolDone(self._speed))
                case MeasureDecoding():
                    await self._measure_decoding()

    async def _run_calls(self, calls: Calls, mailbox: int) -> float:
        """Returns the seconds that the threads spent on experts. It polls, since a core that has slept is slow."""
        before = self.threads.totals()
        self.threads.start(calls, mailbox)
        while not self.threads.done.take():
            await trio.lowlevel.checkpoint()
        work = self.threads.totals().since(before)
        self._accounted = self._accounted.plus(work)
        return work.nanoseconds / 1e9

    async def _measure_decoding(self) -> None:
        totals = self.threads.totals()
        work = totals.since(self._accounted)
        if work.nanoseconds >= _LEAST_MEASURED_NS:
            self._accounted = totals
            self._speed = self._speed.after_decode(work.expert_bytes, work.nanoseconds / 1e9)
        else:
            self._speed = self._speed.after_little_decoding(self._thread_count)
        await self._ends.router.send(self._speed)
