"""The n-gram reader, which owns the rows of the n-gram table that have been read for prefill passes.

The rows follow from the tokens alone, so it starts on a prompt when the request arrives, and reads on while the GPU
works on earlier tokens or on other requests. Its native threads are not the CPU pool's, so no window waits for them.
"""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import trio

from strata.actors.channels import NgramReaderEnds
from strata.actors.messages import ExpectPrompt, ForgetPrompt, NgramRowsTaken, TakeNgramRows
from strata.actors.verifier import STALL_S
from strata.errors import EngineError
from strata.kernels.ops.ngram_table import NgramTable
from strata.kernels.ops.ngrams import NgramRows
from strata.machine.topology import PoolCpus, cpus_beside
from strata.runtime.memory import AddressBook
from strata.scheduling.ngram_queue import Batch, NgramQueue, PromptRows, TableRows

_BATCHES_AT_ONCE = 2  # One keeps the drive busy while the other's threads end and the next one's start.


class _Reading(NamedTuple):
    """A batch under way."""

    prompt: PromptRows
    batch: Batch
    rows: Future[TableRows | None]
    began_at: float


class NgramReader:
    """Run `read` and `take_messages` side by side, so that no answer waits for the drive.

    Call `close` before the table's file is closed. That blocks until the batches under way have ended.
    """

    def __init__(self, ends: NgramReaderEnds, look_up: NgramRows, addresses: AddressBook, pool: PoolCpus) -> None:
        # Reading keeps several CPUs busy. Where the pool leaves few, it has to share the pool's and not the engine's.
        shares_pools_cpus = pool.pinned and len(cpus_beside(pool)) < len(pool.cpus)
        self._ends = ends
        self._table = NgramTable(
            look_up, lambda buffer: addresses.get(buffer, 0), pool.cpus if shares_pools_cpus else []
        )
        self._queue = NgramQueue()
        self._queue_changed = trio.Event()
        self._threads = ThreadPoolExecutor(_BATCHES_AT_ONCE, "strata n-gram reader")

    def close(self) -> None:
        self._threads.shutdown()

    async def read(self) -> None:
        """Raises EngineError if the drive stalls. Cancellation leaves the batches under way running."""
        under_way: deque[_Reading] = deque()
        while True:
            if len(under_way) < _BATCHES_AT_ONCE and (prompt := self._queue.next_prompt()):
                under_way.append(self._start_batch(prompt))
            elif under_way:
                await self._finish_batch(under_way.popleft())
            else:
                self._queue_changed = trio.Event()
                await self._queue_changed.wait()

    async def take_messages(self) -> None:
        async for message in self._ends.inbox:
            match message:
                case ExpectPrompt(request_id, tokens, first):
                    self._queue.expect(request_id, tokens, first)
                case ForgetPrompt(request_id):
                    self._queue.forget(request_id)
                case TakeNgramRows(request_id, tokens, positions):
                    prompt = self._queue.await_from(request_id, tokens, positions.start)
                    rows = prompt.take_until(positions.stop) if positions.stop <= prompt.arrived_until else ()
                    self._ends.verifier.send_nowait(NgramRowsTaken(rows, prompt.progress))
            self._queue_changed.set()

    def _start_batch(self, prompt: PromptRows) -> _Reading:
        batch = prompt.order_batch()
        began_at = time.perf_counter()
        rows = self._threads.submit(self._table.read, prompt.tokens, batch.positions)
        return _Reading(prompt, batch, rows, began_at)

    async def _finish_batch(self, reading: _Reading) -> None:
        with trio.move_on_after(STALL_S) as stall_timer:
            rows = await trio.to_thread.run_sync(reading.rows.result, abandon_on_cancel=True)
        if stall_timer.cancelled_caught:
            raise EngineError(f"A thread, the drive or the GPU has stalled for {STALL_S} s. Start the engine again.")
        reading.prompt.add(reading.batch, rows, time.perf_counter() - reading.began_at)
