"""Gives a program its memory and runs its windows: on the GPU with the pool beside it, or on the pool alone."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata.batching import Outcome, Run, outcome
from strata.blueprint import CAPACITIES, Blueprint
from strata.host_weights import HostWeights, address_of, anonymous_memory
from strata.kernels.abi import C
from strata.kernels.driver import Device, Graph
from strata.kernels.native import Calls, Pool
from strata.kernels.steps import Buffer, Kind, Step
from strata.memory_plan import VRAM_KINDS, lay_out
from strata.settings import cache_folder

PICK = np.dtype(C.Pick)


class Backend:
    """One window at a time: fill, start, wait for the pool's `done_fd`, then read `outcomes` and `trace`."""

    def __init__(self, blueprint: Blueprint, weights: HostWeights, pool: Pool) -> None:
        """Blocks while it uploads the dense weights and compiles the kernels."""
        program, self._device, self._pool = blueprint.program, blueprint.device, pool
        self._program = program
        self._constants = {buffer: values() for buffer, values in program.constants.items()}
        self._host = weights.host | {buffer: values.ctypes.data for buffer, values in self._constants.items()}
        self._on_device = dict(weights.mapped)
        self._graphs: dict[tuple[int, bool], Graph] = {}
        self.graph = CAPACITIES[0], False  # the last one launched
        self.arena, self._clock = 0, (0, 0)
        steps: dict[bool, Sequence[Step | None]] = {False: program.steps, True: program.drafting_steps}
        if self._device:
            self._fill_device(self._device, blueprint)
            served = [step for step in program.steps if step.name in ("ngram_rows", "experts") and not step.drafts]
            by_ticket = {step["ticket"]: step for step in served}
            steps = dict.fromkeys(steps, tuple(map(by_ticket.get, range(program.shape.layers + 1))))
        else:
            offsets, size_bytes = lay_out(buffer for buffer in program.buffers if buffer not in self._host)
            self._memory = anonymous_memory(size_bytes)
            self._host |= {buffer: address_of(self._memory) + offset for buffer, offset in offsets.items()}
        self._calls = {
            drafts: Calls(
                pool.instruction_set, own, lambda buffer: self._host.get(buffer, 0), serving=bool(self._device)
            )
            for drafts, own in steps.items()
        }

        exchange, shape = program.exchange, program.shape
        self._window = C.Window.from_address(self._host[exchange.window])
        self._mailbox = C.Mailbox.from_address(self._host[exchange.mailbox])
        self._sampling = (C.Sampling * program.limits.slots).from_address(self._host[exchange.sampling])
        self._choices = (C.Choice * program.limits.rows).from_address(self._host[exchange.choices])
        self._drafts = (C.Choice * program.limits.slots * C.MAX_DRAFTS).from_address(self._host[exchange.drafts])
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
        arguments = {
            step: step.pack(lambda buffer: self._on_device.get(buffer, 0))
            for step in {*program.steps, *program.drafting_steps}
        }
        if blueprint.settings.decode_timing:
            zeros = np.zeros(max(map(len, blueprint.graphs.values())), np.uint64)
            self._clock = device.allocate(zeros.nbytes), zeros.nbytes
            device.copy_ahead([(self._clock[0], zeros.ctypes.data, zeros.nbytes)])
            device.finish_copies()
        for key, graph in blueprint.graphs.items():
            bound = [(launch, arguments[step]) for launch, step in graph]
            self._graphs[key] = device.record(bound, blueprint.overlaps_kernels, self._clock[0])

    def start(self, runs: list[Run]) -> None:
        window, rows, outputs, drafts = self._window, 0, 0, False
        for i, run in enumerate(runs):
            slot, position, tokens, pages, count, sampled = *run[:4], len(run.tokens), run.sampled
            if position == 0:
                self._sampling[slot] = run.sampling
            for n, token in enumerate(tokens):
                window.row[rows + n] = token, position + n, slot, pages[(position + n) // C.PAGE_TOKENS], n
            for n in range(count - sampled - run.scored, count):
                given = (1, tokens[n + 1] if n + 1 < count else run.next_token) if n < count - sampled else ()
                window.output[outputs] = rows + n, outputs, *given
                outputs += 1
            next_page = pages[min((position + count - 1) // C.PAGE_TOKENS + 1, len(pages) - 1)]
            window.run[i] = (
                rows,
                count,
                run.replay,
                sampled,
                outputs - sampled,
                run.next_token or 0,
                next_page,
                run.drafts,
            )
            rows, drafts = rows + count, drafts or run.drafts > 0
        window.serial += 1
        window.rows, window.runs, window.outputs = rows, len(runs), outputs
        self._mailbox.fault = C.FAULT_NONE
        self._pool.start(self._calls[drafts], ctypes.addressof(window), ctypes.addressof(self._mailbox))
        if self._device:
            self.graph = next(capacity for capacity in CAPACITIES if capacity >= rows), drafts
            self._device.launch(self._graphs[self.graph])

    def outcomes(self, runs: list[Run]) -> list[Outcome]:
        """Of the last window, whose runs these are."""
        choices, outcomes, first = (C.Choice * self._window.outputs).from_buffer_copy(self._choices), [], 0
        for i, run in enumerate(runs):
            proposal = []
            for depth in range(run.drafts):
                draft = self._drafts[depth][i]
                if draft.logprob < self._program.limits.least_draft_logprob:
                    break
                proposal.append(draft.token)
            outcomes.append(outcome(run, choices[first : first + run.scored + run.sampled], proposal))
            first += run.scored + run.sampled
        return outcomes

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

    def logits(self, outputs: int | None = None) -> NDArray[np.float32]:
        """The last window's logits, by output. If it drafted, the draft layer's last step has overwritten the first."""
        buffer, size_bytes = (
            self._program.logits,
            4 * (outputs or self._window.outputs) * self._program.shape.vocabulary,
        )
        raw = (
            self._device.read(self._on_device[buffer], size_bytes)
            if self._device
            else bytes(self._view(buffer)[:size_bytes])
        )
        return np.frombuffer(raw, np.float32).reshape(-1, self._program.shape.vocabulary)
