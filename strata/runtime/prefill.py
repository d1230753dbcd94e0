"""Binds the steps of a prefill pass to the memory that the pass has borrowed, and launches them.

A span (prompt.h's Span) is some consecutive rows of the pass, and each launch works on one span.
"""

import ctypes
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.abi import Span
from strata.kernels.devices.base import Copy
from strata.kernels.devices.pool import Calls
from strata.kernels.launch.base import PrefillStep
from strata.kernels.sizes import ceil_div
from strata.kernels.steps import Buffer, Step
from strata.planning.blueprint import Blueprint, Stage
from strata.planning.passes import PassPlan
from strata.program.prefill import ROW_UNIT, PrefillExperts, PrefillNgrams, PrefillProgram
from strata.runtime.backend import Backend
from strata.runtime.memory import AddressBook, array_at
from strata.runtime.timing import PassTiming
from strata.scheduling.ngram_queue import TableRows
from strata.scheduling.pictures import ShownPicture, rows_within
from strata.scheduling.runs import PrefillJob


class PackedArguments:
    """The arguments of every step of a pass, packed once, since packing takes tens of milliseconds.

    The working buffers' offsets grow in proportion to a chunk's rows, and all arguments lie in one array of words. So
    one sum over that array moves every pointer to the buffers of another size, and a second those to carried values.
    """

    def __init__(self, prefill: PrefillProgram, working_memory: int, on_device: AddressBook) -> None:
        steps = prefill.device_steps()

        def packed_for(rows: int, carried_at: int) -> NDArray[np.uint64]:
            offsets, _ = prefill.lay_out(rows)
            offsets[prefill.carried] = carried_at
            addresses = on_device | {buffer: working_memory + offset for buffer, offset in offsets.items()}
            packed = b"".join(step.pack(lambda buffer: addresses.get(buffer, 0)) for step in steps)
            return np.frombuffer(packed, np.uint64)

        self._for_no_rows = packed_for(0, carried_at=0)
        self._growth = packed_for(ROW_UNIT, carried_at=0) - self._for_no_rows
        self._points_to_carried = packed_for(0, carried_at=1) - self._for_no_rows
        self._words = self._for_no_rows.copy()
        self.of: dict[PrefillStep, Any] = {}  # Each step's struct is a view of the words.
        offset = 0
        for step in steps:
            self.of[step] = step.struct().from_buffer(self._words.data, offset)
            offset += ctypes.sizeof(step.struct())

    def make_room(self, chunk_rows: int, carried_at: int) -> None:
        """Points the steps at the buffers for such chunks, and at the carried values at this offset behind them."""
        self._words[:] = self._for_no_rows + self._growth * ceil_div(chunk_rows, ROW_UNIT)
        self._words += self._points_to_carried * carried_at


class PassLauncher:
    """One GPU's side of prefill passes. The verifier owns it, and actors/prefill.py decides what it runs when.

    Nothing here waits. What a method writes to RAM for the GPU must stay as it is until the GPU is idle.
    """

    def __init__(self, blueprint: Blueprint, stage: Stage, backend: Backend, instruction_set: str) -> None:
        assert stage.prefill
        memory = backend.memory
        prefill = stage.prefill
        self._backend = backend
        self._stage = stage.number
        self._device = backend.devices[stage.number]
        self._arena = memory.arenas[stage.number]
        self._prefill = prefill
        self._launches = stage.prefill_launches
        self._working_start = stage.program.sequences_bytes  # in the arena
        working_memory = self._arena + self._working_start
        self._arguments = PackedArguments(prefill, working_memory, memory.on_devices[stage.number])
        self.timing = PassTiming(self._device) if blueprint.settings.decode_timing else None

        pool_steps = [layer.experts.on_pool for layer in prefill.layers if layer.experts]
        self._pool_calls = {
            step: Calls(instruction_set, [step], lambda buffer: memory.host.get(buffer, 0), by_ticket=False)
            for step in pool_steps
        }

        exchange = prefill.exchange
        self._picks = self._array(exchange.picks, np.int32)
        self._cached_places, self._staged_places = self._array(exchange.places, np.uint32).reshape(2, -1)
        self._pool_picks = self._array(exchange.pool_picks, np.int32)
        self._pool_jobs = self._array(exchange.pool_jobs, abi.Job)
        self._pool_jobs["place"] = abi.AT_DRIVE if blueprint.plan.has_little_ram else abi.AT_RAM

    def _array(self, buffer: Buffer, element: Any) -> NDArray[Any]:
        values: NDArray[Any] = array_at(self._backend.memory.host[buffer], buffer).view(element)
        return values

    def chunks_of(self, job: PrefillJob, plan: PassPlan) -> list[Span]:
        """Returns the span of each chunk of a pass. The back end's `fill_slot` must have been given their tokens."""
        whole = Span(
            residual=self._arena + plan.residual_at,
            slot=job.sequence.slot,
            position=job.position,
            count=plan.rows,
            replay=job.replay,
        )
        return self.cut(whole, itertools.accumulate(plan.chunks, initial=job.position))

    def make_room(self, plan: PassPlan) -> None:
        """Points the steps at the working buffers of a pass that begins or resumes."""
        self._arguments.make_room(plan.chunk_rows, carried_at=plan.working_end - self._working_start)

    def cut(self, span: Span, positions: Iterable[int]) -> list[Span]:
        """Cuts a span into pieces, at those of the positions that lie inside it."""
        rows = {position - span.position for position in positions}
        bounds = sorted({0, span.count, *(row for row in rows if 0 < row < span.count)})
        return [
            Span(
                residual=span.residual + first * self._prefill.residual_row_bytes,
                slot=span.slot,
                position=span.position + first,
                count=end - first,
                replay=span.replay if first == 0 else 0,
                row=span.row + first,
            )
            for first, end in itertools.pairwise(bounds)
        ]

    def within(self, span: Span, ranges: Sequence[range]) -> list[Span]:
        """Returns the pieces of a span that lie in these ranges of positions, which do not touch."""
        pieces = self.cut(span, [bound for positions in ranges for bound in (positions.start, positions.stop)])
        return [piece for piece in pieces if any(piece.position in positions for positions in ranges)]

    def run(self, steps: Sequence[PrefillStep], span: Span) -> None:
        """Queues the kernels of these steps for a span."""
        for step in steps:
            arguments = self._arguments.of[step]
            arguments.span = span
            most_rows = step.most_rows or span.count
            for done in range(0, span.count, most_rows):
                rows = min(most_rows, span.count - done)
                arguments.span.done = done
                arguments.span.count = rows
                for one in self._launches[step]:
                    clock = self.timing.clock_for(step.label or one.launch.kernel.name) if self.timing else None
                    self._device.launch_kernel(one.launch, one.grid(rows), arguments, clock)
        self._device.flush()

    def hand_over(self, plan: PassPlan, receiver: "PassLauncher", receivers_plan: PassPlan) -> None:
        """Queues the copies that take a pass's carried values and residual through RAM to the next stage.

        The pieces take turns with the two halves of a buffer, so one goes up while the one before it comes down.
        """
        sending = self._device
        receiving = receiver._device
        buffer = self._prefill.exchange.hand_over
        half_bytes = buffer.size_bytes // 2
        halves = itertools.cycle(self._backend.memory.host[buffer] + offset for offset in (0, half_bytes))
        source = self._arena + plan.working_end
        target = receiver._arena + receivers_plan.working_end
        all_bytes = plan.staging.start - plan.working_end
        for offset, in_ram in zip(range(0, all_bytes, half_bytes), halves, strict=False):
            size_bytes = min(half_bytes, all_bytes - offset)
            sending.copy_between_kernels(Copy(in_ram, source + offset, size_bytes))
            is_sent = sending.record_event()
            sending.wait_for_event(receiving.record_event())  # The next piece overwrites the one before this one.
            receiving.wait_for_event(is_sent)
            receiving.copy_between_kernels(Copy(target + offset, in_ram, size_bytes))

    def set_picture_rows(self, pictures: Sequence[ShownPicture], span: Span) -> None:
        """Queues the copies of a span's rows of pictures, for the embedding with which the first layer begins."""
        target = self._arguments.of[self._prefill.layers[0].mixing[0]].picture_rows
        for index, rows in rows_within(pictures, range(span.position, span.position + span.count)):
            self._device.copy_between_kernels(Copy(target + index * rows[0].nbytes, rows.ctypes.data, rows.nbytes))

    def save_state(self, part: range, slot: int, frames: Sequence[int]) -> None:
        """Queues the copies of one layer's part of a slot's state into a checkpoint's frames."""
        for copy in self._backend.prefix_cache.state_saves(self._stage, slot, frames, part):
            self._device.copy_between_kernels(copy)

    def set_ngram_rows(self, ngrams: PrefillNgrams, batches: Sequence[TableRows]) -> None:
        """Gives the n-gram layer the table's rows for its next span."""
        size_bytes = sum(batch.nbytes for batch in batches)
        np.concatenate(batches, axis=None, out=self._array(ngrams.rows, np.uint8)[:size_bytes])

    def set_cached_places(self, places: NDArray[np.uint32]) -> None:
        """Tells the first products of a layer where the expert cache has its experts."""
        self._cached_places[:] = places

    def set_staged_places(self, places: NDArray[np.uint32]) -> None:
        """Tells the second products of a layer where its staged experts are."""
        self._staged_places[:] = places

    def picks(self, count: int) -> NDArray[np.int32]:
        """Returns the expert of each pick, once the GPU has run a layer's routing."""
        return self._picks[:count]

    def send_to_pool(
        self, experts: PrefillExperts, picks: NDArray[np.int32], rows: NDArray[np.intp], chosen: NDArray[np.intp]
    ) -> Span:
        """Writes the pool's jobs for the `chosen` experts, and queues the copy of their inputs to RAM.

        `chosen` is in ascending order, and `rows` has the number of picks of every expert. Returns the span of the
        pool's picks, by which their results are fetched.
        """
        is_chosen = np.zeros(len(rows), bool)
        is_chosen[chosen] = True
        pool_picks = np.flatnonzero(is_chosen.take(picks))
        self._pool_picks[: len(pool_picks)] = pool_picks[picks[pool_picks].argsort(kind="stable")]
        span = Span(count=len(pool_picks))
        self.run([experts.to_host], span)

        chosen_rows = rows[chosen]
        first_picks = chosen_rows.cumsum() - chosen_rows
        jobs = self._pool_jobs[: len(chosen)]
        jobs["expert"] = chosen
        jobs["count"] = chosen_rows
        jobs["pick"] = first_picks[:, None] + np.arange(abi.MAX_ROWS)
        self._pool_jobs["count"][len(chosen)] = 0  # This ends the list.
        return span

    def pool_calls(self, step: Step) -> Calls:
        """Returns a step as work for the CPU pool."""
        return self._pool_calls[step]
