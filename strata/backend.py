"""Gives a program its memory and runs its windows: on the GPU with the pool beside it, or on the pool alone."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.batching import Run
from strata.blueprint import Blueprint
from strata.host_weights import HostWeights, address_of, anonymous_memory
from strata.kernels.abi import C
from strata.kernels.driver import Device, Graph
from strata.kernels.native import Calls, Pool
from strata.kernels.steps import Buffer, Kind, Step
from strata.memory_plan import VRAM_KINDS, lay_out
from strata.settings import cache_folder

PICK = np.dtype(C.Pick)


class Backend:
    """One window at a time: fill, start, wait for the pool's `done_fd`, then read `choices` and `trace`."""

    def __init__(self, blueprint: Blueprint, weights: HostWeights, pool: Pool) -> None:
        """Blocks while it uploads the dense weights and compiles the kernels."""
        program, self._device, self._pool = blueprint.program, blueprint.device, pool
        self._program = program
        self._constants = {buffer: values() for buffer, values in program.constants.items()}
        self._host = weights.host | {buffer: values.ctypes.data for buffer, values in self._constants.items()}
        self._on_device = dict(weights.mapped)
        self._graphs: dict[int, Graph] = {}
        self.arena, self._clock = 0, (0, 0)
        steps: list[Step | None]
        if self._device:
            self._fill_device(self._device, blueprint)
            served = [step for step in program.steps if step.name in ("ngram_rows", "experts")]
            by_ticket = {step["ticket"]: step for step in served}
            steps = [by_ticket.get(ticket) for ticket in range(program.shape.layers + 1)]
        else:
            offsets, size_bytes = lay_out(buffer for buffer in program.buffers if buffer not in self._host)
            self._memory = anonymous_memory(size_bytes)
            self._host |= {buffer: address_of(self._memory) + offset for buffer, offset in offsets.items()}
            steps = list(program.steps)
        self._calls = Calls(
            pool.instruction_set, steps, lambda buffer: self._host.get(buffer, 0), serving=bool(self._device)
        )

        exchange, shape = program.exchange, program.shape
        self._window = C.Window.from_address(self._host[exchange.window])
        self._mailbox = C.Mailbox.from_address(self._host[exchange.mailbox])
        self._sampling = (C.Sampling * program.limits.slots).from_address(self._host[exchange.sampling])
        self.choices = (C.Choice * program.limits.rows).from_address(self._host[exchange.choices])
        self.placement = self._view(exchange.placement).view(np.uint32)
        self._picks = self._view(exchange.picks).view(PICK).reshape(-1, shape.layers, shape.used)

    def _view(self, buffer: Buffer) -> NDArray[np.uint8]:
        return np.ctypeslib.as_array((ctypes.c_uint8 * buffer.size_bytes).from_address(self._host[buffer]))

    def _fill_device(self, device: Device, blueprint: Blueprint) -> None:
        program = self._program
        offsets, size_bytes = lay_out(buffer for buffer in program.buffers if buffer.kind is Kind.SHARED)
        host, mapped = device.allocate_shared(size_bytes)
        ctypes.memset(host, 0, size_bytes)
        self._host |= {buffer: host + offset for buffer, offset in offsets.items()}
        self._on_device |= {buffer: mapped + offset for buffer, offset in offsets.items()}

        offsets, size_bytes = lay_out(buffer for buffer in program.buffers if buffer.kind in VRAM_KINDS)
        base = device.allocate(size_bytes + blueprint.plan.arena_bytes)
        self.arena = base + size_bytes
        self._on_device |= {buffer: base + offset for buffer, offset in offsets.items()}
        self._on_device |= {buffer: self.arena for buffer in program.buffers if buffer.kind is Kind.ARENA}
        device.copy_ahead([(base + at, self._host[b], b.size_bytes) for b, at in offsets.items() if b in self._host])
        device.finish_copies()

        device.load([launch for graph in blueprint.graphs.values() for launch, _ in graph], cache_folder() / "kernels")
        arguments = {step: step.pack(lambda buffer: self._on_device.get(buffer, 0)) for step in program.steps}
        if blueprint.settings.decode_timing:
            zeros = np.zeros(len(blueprint.graphs[1]), np.uint64)
            self._clock = device.allocate(zeros.nbytes), zeros.nbytes
            device.copy_ahead([(self._clock[0], zeros.ctypes.data, zeros.nbytes)])
            device.finish_copies()
        for capacity, graph in blueprint.graphs.items():
            bound = [(launch, arguments[step]) for launch, step in graph]
            self._graphs[capacity] = device.record(bound, blueprint.overlaps_kernels, self._clock[0])

    def start(self, runs: list[Run]) -> None:
        window, rows, outputs = self._window, 0, 0
        for i, run in enumerate(runs):
            if run.position == 0:
                self._sampling[run.slot] = run.sampling
            window.run[i] = rows, len(run.tokens), run.replay
            for earlier, token in enumerate(run.tokens):
                position = run.position + earlier
                window.row[rows + earlier] = token, position, run.slot, run.pages[position // C.PAGE_TOKENS], earlier
            for earlier, given in run.outputs:
                window.output[outputs] = rows + earlier, given is not None, given or 0
                outputs += 1
            rows += len(run.tokens)
        window.serial += 1
        window.rows, window.runs, window.outputs = rows, len(runs), outputs
        self._mailbox.fault = C.FAULT_NONE
        self._pool.start(self._calls, ctypes.addressof(window), ctypes.addressof(self._mailbox))
        if self._device:
            self._device.launch(next(graph for capacity, graph in self._graphs.items() if capacity >= rows))

    @property
    def fault(self) -> int:
        return int(self._mailbox.fault)

    def abort(self) -> None:
        """Ends every spin of the window in flight."""
        self._mailbox.fault = C.FAULT_ABORTED

    def is_idle(self) -> bool:
        """After a fault the pool ends first, and the graph follows. Raises CudaError if a kernel failed."""
        return self._device is None or self._device.is_idle()

    def trace(self) -> NDArray[Any]:
        """The last window's picks, by row, layer and rank."""
        return np.array(self._picks[: self._window.rows])

    def launch_ends(self) -> NDArray[np.int64]:
        """With decode_timing, the nanosecond at which each launch of the last window ended."""
        assert self._device
        return np.frombuffer(self._device.read(*self._clock), np.int64)

    def logits(self) -> NDArray[np.float32]:
        """The last window's logits, by output."""
        buffer, size_bytes = self._program.logits, 4 * self._window.outputs * self._program.shape.vocabulary
        raw = (
            self._device.read(self._on_device[buffer], size_bytes)
            if self._device
            else bytes(self._view(buffer)[:size_bytes])
        )
        return np.frombuffer(raw, np.float32).reshape(-1, self._program.shape.vocabulary)
