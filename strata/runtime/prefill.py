"""Binds the steps of a prompt pass to the memory that it has borrowed, and launches them."""

import ctypes
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.kernels.abi import C
from strata.kernels.devices.pool import Calls, Pool
from strata.kernels.sizes import ceil_div
from strata.kernels.steps import Buffer, Step
from strata.planning.blueprint import Blueprint
from strata.planning.passes import PassPlan
from strata.program.prefill import ROW_UNIT, PromptExperts, PromptProgram
from strata.runtime.backend import Backend, array_at, new_clock
from strata.scheduling.runs import Reading

_CLOCKS = 4096


class _Arguments:
    """Those of every step, packed beforehand, since that takes tens of milliseconds. They lie in one array, so
    that one sum moves all their pointers to the working buffers of another size."""

    def __init__(self, prompt: PromptProgram, start: int, on_device: dict[Buffer, int]) -> None:
        steps = prompt.device_steps()

        def packed(rows: int) -> NDArray[np.uint64]:
            addresses = on_device | {buffer: start + offset for buffer, offset in prompt.lay_out(rows)[0].items()}
            return np.frombuffer(b"".join(step.pack(lambda b: addresses.get(b, 0)) for step in steps), np.uint64)

        self._empty = packed(0)
        self._growth, self._words = packed(ROW_UNIT) - self._empty, self._empty.copy()
        starts = itertools.accumulate((ctypes.sizeof(step.struct) for step in steps), initial=0)
        self.of: dict[Step, Any] = {
            step: step.struct.from_buffer(self._words.data, at) for step, at in zip(steps, starts, strict=False)
        }

    def make_room(self, rows: int) -> None:
        self._words[:] = self._empty + self._growth * ceil_div(rows, ROW_UNIT)


class PromptPasses:
    """Nothing here waits. What is written to RAM for the GPU must stay until the device is idle."""

    def __init__(self, blueprint: Blueprint, backend: Backend, pool: Pool) -> None:
        assert blueprint.device and blueprint.prompt
        self._device, self._prompt, self._launches = blueprint.device, blueprint.prompt, blueprint.prompt_launches
        self._backend, self._pool = backend, pool
        self._arguments = _Arguments(self._prompt, backend.arena + blueprint.program.sequences_bytes, backend.on_device)
        on_pool = [layer.experts.on_pool if layer.experts else layer.ngram_rows for layer in self._prompt.layers]
        self._calls = {
            step: Calls(pool.instruction_set, [step], lambda buffer: backend.host.get(buffer, 0), serving=False)
            for step in filter(None, on_pool)
        }
        exchange = self._prompt.exchange
        self._picks, self._pool_picks = self._array(exchange.picks), self._array(exchange.pool_picks)
        self._jobs, self._places = self._array(exchange.pool_jobs, C.Job), self._array(exchange.places, np.uint32)
        self._jobs["place"] = C.AT_RAM if blueprint.plan.cached_bytes is None else C.AT_DRIVE
        self.is_timed = blueprint.settings.decode_timing
        self._clock = new_clock(self._device, _CLOCKS * self.is_timed)
        self._timed: list[str] = []
        self.stage_us: Counter[str] = Counter()

    def _array(self, buffer: Buffer, kind: Any = np.int32) -> NDArray[Any]:
        values: NDArray[Any] = array_at(self._backend.host[buffer], buffer).view(kind)
        return values

    def begin(self, reading: Reading, plan: PassPlan) -> list[Any]:
        """Returns the span of each chunk."""
        self._arguments.make_room(plan.chunk_rows)
        first = reading.position
        self._backend.take_up(reading, first, first + plan.rows + 1)
        whole = C.Span(self._backend.arena + plan.residual_at, reading.slot, first, plan.rows, reading.replay)
        return self.cut(whole, range(first, first + plan.rows, plan.chunk_rows))

    def cut(self, span: Any, positions: Iterable[int]) -> list[Any]:
        """Into pieces, at those of the positions that it has."""
        rows = sorted({0, span.count, *(at - span.position for at in positions if 0 < at - span.position < span.count)})
        return [
            C.Span(
                span.residual + first * self._prompt.residual_row_bytes,
                span.slot,
                span.position + first,
                end - first,
                0 if first else span.replay,
            )
            for first, end in itertools.pairwise(rows)
        ]

    def save_state(self, part: range, slot: int, blocks: list[int]) -> None:
        for copy in self._backend.store.state_saves(slot, blocks, part):
            self._device.copy_in_turn(*copy)

    def run(self, steps: Sequence[Step], span: Any) -> None:
        for step in steps:
            arguments, most = self._arguments.of[step], self._prompt.score_rows if step.name == "index" else span.count
            arguments.span = span
            for done in range(0, span.count, most):
                arguments.span.done, arguments.span.count = done, (rows := min(most, span.count - done))
                for one in self._launches[step]:
                    self._device.run(
                        one.launch, one.grid(rows), arguments, self._next_clock(step.label or one.launch.kernel.name)
                    )

    def _next_clock(self, name: str) -> int:
        if not self.is_timed or len(self._timed) == _CLOCKS:
            return 0
        self._timed.append(name)
        return self._clock[0] + 8 * (len(self._timed) - 1)

    def read_clocks(self) -> None:
        """With decode_timing, and the device idle. A stage's time includes any wait of the GPU before it."""
        if self._timed:
            ends = np.frombuffer(self._device.read(self._clock[0], 8 * len(self._timed)), np.int64)
            for name, ns in zip(self._timed[1:], np.diff(np.maximum.accumulate(ends)).tolist(), strict=True):
                self.stage_us[name] += ns // 1000
            self._timed.clear()

    def set_places(self, table: int, places: NDArray[np.uint32]) -> None:
        self._places.reshape(2, -1)[table] = places

    def picks(self, count: int) -> NDArray[np.int32]:
        """The expert of each, once the device has run the layer's steps."""
        return self._picks[:count]

    def send_to_pool(
        self, experts: PromptExperts, picks: NDArray[np.int32], counts: NDArray[np.intp], chosen: NDArray[np.intp]
    ) -> Any:
        """Has the inputs of the `chosen` experts, which ascend, copied, and makes their jobs. Returns their span."""
        is_chosen = np.zeros(len(counts), bool)
        is_chosen[chosen] = True
        (own,) = is_chosen.take(picks).nonzero()
        self._pool_picks[: len(own)] = own[picks[own].argsort(kind="stable")]
        self.run([experts.to_host], span := C.Span(count=len(own)))
        jobs, rows = self._jobs[: len(chosen)], counts[chosen]
        jobs["expert"], jobs["count"] = chosen, rows
        jobs["pick"] = (rows.cumsum() - rows)[:, None] + np.arange(C.MAX_ROWS)
        self._jobs["count"][len(chosen)] = 0
        return span

    def start_pool(self, step: Step, span: Any = None) -> None:
        """With no window in flight. The pool's `done_fd` tells when it has finished."""
        if span is not None:
            self._calls[step].arguments[0].span = span
        self._pool.start(self._calls[step], 0, self._backend.mailbox)
