"""The CPU pool owns the pinned native threads, and reports their speed.

Their work does not pass through this task: the verifier starts them with each window, and the GPU rings them
directly (window.h).
"""

import contextlib
import logging

from strata.actors.messages import Inboxes, PoolSpeed
from strata.kernels.devices import pool as native
from strata.machine.topology import PoolCpus

log = logging.getLogger(__name__)
_TELLING_NS = 20_000_000


def open_pool(chosen: PoolCpus) -> contextlib.closing[native.Pool]:
    """Closing waits for a window in flight."""
    pool = native.Pool(native.instruction_sets()[0], chosen.cpus, chosen.pinned)
    where = f"pinned to CPUs {','.join(map(str, sorted(chosen.cpus)))}" if chosen.pinned else "not pinned"
    log.info("CPU pool: %d %s threads, %s (%s)", len(chosen.cpus), pool.instruction_set, where, chosen.why)
    return contextlib.closing(pool)


class CpuPool:
    def __init__(self, inboxes: Inboxes, pool: native.Pool) -> None:
        self._inboxes, self._pool = inboxes, pool

    async def run(self) -> None:
        reported_bytes, reported_ns = 0, 0
        while True:
            await self._inboxes.pool.receive()
            size_bytes, ns = self._pool.totals()
            if ns - reported_ns >= _TELLING_NS:
                await self._inboxes.router.send(PoolSpeed(1e9 * (size_bytes - reported_bytes) / (ns - reported_ns)))
                reported_bytes, reported_ns = size_bytes, ns
