"""The CPU pool's estimate of its own speed, by which the router shares the misses out."""

import contextlib
import types

import pytest
import trio

from strata.actors.cpu_pool import CpuPool
from strata.actors.messages import MeasureDecoding
from strata.experts.costs import PoolSpeed
from strata.kernels.devices.pool import PoolTotals
from strata.machine.topology import pool_cpus

GUESS = PoolSpeed.guess(threads=1).decode_bytes_per_s


@pytest.mark.parametrize(("measured", "in_the_end"), [(GUESS / 20, GUESS), (3 * GUESS, 3 * GUESS)])
async def test_a_pool_that_was_slow_for_a_while_gets_misses_again(measured, in_the_end, monkeypatch):
    """It works for one second, and then gets nothing more to do."""
    checks = 20
    to_pool, inbox = trio.open_memory_channel(checks)
    to_router, answers = trio.open_memory_channel(checks)
    for _ in range(checks):
        to_pool.send_nowait(MeasureDecoding())
    to_pool.close()

    ends = types.SimpleNamespace(inbox=inbox, router=to_router)
    with contextlib.closing(CpuPool(ends, pool_cpus(1, "auto", beside_gpu=False))) as pool:
        monkeypatch.setattr(pool.threads, "totals", lambda: PoolTotals(int(measured), nanoseconds=10**9))
        await pool.run(mailbox=0)
    to_router.close()

    speeds = [speed.decode_bytes_per_s async for speed in answers]
    assert speeds[0] == measured
    assert speeds[-1] == in_the_end
