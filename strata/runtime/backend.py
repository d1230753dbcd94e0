"""Gives a program its memory and runs its windows: on the GPU with the pool beside it, or on the pool alone."""

import ctypes
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.experts.cache import Trace
from strata.kernels.abi import C
from strata.kernels.devices.cuda import Device, Graph
from strata.kernels.devices.pool import Calls, Pool
from strata.kernels.steps import Buffer, Kind
from strata.machine.folders import cache_folder
from strata.planning.blueprint import FINISH, Blueprint, GraphKey, capacity_for
from strata.planning.memory import VRAM_KINDS, lay_out
from strata.runtime.host_weights import HostWeights, address_of, anonymous_memory
from strata.runtime.store_memory import Copy, StoreMemory
from strata.scheduling.runs import Outcome, Proposal, Reading, Run, outcome

PICK = np.dtype(C.Pick)
_Addresses = dict[Buffer, int]


def array_at(address: int, buffer: Buffer) -> NDArray[np.uint8]:
    return np.ctypeslib.as_array((ctypes.c_uint8 * buffer.size_bytes).from_address(address))


def copy_in_ram(copies: Sequence[Copy]) -> None:
    for copy in copies:
        ctypes.memmove(*copy)


def new_clock(device: Device, launches: int) -> tuple[int, int]:
    """Its address and bytes."""
    if not launches:
        return 0, 0
    zeros = np.zeros(launches, np.uint64)
    address = device.allocate(zeros.nbytes)
    device.copy_ahead([(address, zeros.ctypes.data, zeros.nbytes)])
    device.finish_copies()
    return address, zeros.nbytes


class Flight:
    """One of the two sets of buffers that windows take turns with, and the window that last used it."""

    def __init__(self, blueprint: Blueprint, pool: Pool, host: _Addresses, on_device: _Addresses) -> None:
        program, self._device, self._pool = blueprint.program, blueprint.device, pool
        exchange, shape, self._limits = program.exchange, program.shape, program.limits
        self._window = C.Window.from_address(host[exchange.window])
        self._mailbox = C.Mailbox.from_address(host[exchange.mailbox])
        self._choices = (C.Choice * self._limits.draft_choice(self._limits.drafts, 0)).from_address(
            host[exchange.choices]
        )
        self._placement = array_at(host[exchange.placement], exchange.placement).view(np.uint32)
        self._masks = array_at(host[exchange.masks], exchange.masks).view(np.uint32).reshape(self._limits.rows, -1)
        picks, draft_rows = (
            array_at(host[exchange.picks], exchange.picks).view(PICK),
            program.limits.drafts * program.limits.slots,
        )
        self._draft_picks = picks[: draft_rows * shape.used].reshape(-1, program.limits.slots, shape.used)
        self._picks = picks[draft_rows * shape.used :].reshape(-1, shape.layers, shape.used)
        steps_for = program.ticket_steps if self._device else program.window_steps
        self._calls = [  # by the number of draft steps
            Calls(pool.instruction_set, steps_for(drafts), lambda b: host.get(b, 0), bool(self._device))
            for drafts in range(1 + len(program.draft_chain))
        ]
        self._graphs: dict[GraphKey, Graph] = {}
        self._clocks: dict[GraphKey, tuple[int, int]] = {}
        if self._device:
            steps = program.window_steps(C.MAX_DRAFTS)
            arguments = {step: step.pack(lambda buffer: on_device.get(buffer, 0)) for step in steps}
            for key, graph in blueprint.graphs.items():
                bound = [(launch, arguments[step]) for launch, step in graph]
                self._clocks[key] = new_clock(self._device, len(graph) * blueprint.settings.decode_timing)
                self._graphs[key] = self._device.record(bound, blueprint.overlaps_kernels, self._clocks[key][0])
        self.runs: list[Run] = []
        self.depth = 0  # of its draft chain
        self.graphs: tuple[GraphKey, ...] = ()

    def start(self, serial: int, runs: list[Run], placement: NDArray[np.uint32] | None) -> None:
        window, rows, outputs, drafts = self._window, 0, 0, 0
        for i, run in enumerate(runs):
            slot, position, tokens, pages, count, sampled = *run[:4], len(run.tokens), run.sampled
            for n, token in enumerate(tokens):
                window.row[rows + n] = token, position + n, slot, pages[(position + n) // C.PAGE_TOKENS], n
            window.row[rows + count - 1].awaited = run.awaited
            for n in range(count - sampled - run.scored, count):
                given = (1, tokens[n + 1] if n + 1 < count else run.next_token) if n < count - sampled else ()
                window.output[outputs] = rows + n, outputs, *given
                outputs += 1
            for output, mask in enumerate(run.masks, outputs - sampled):
                if mask is not None:
                    window.output[output].masked, self._masks[output] = 1, mask[: self._masks.shape[1]]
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
            rows, drafts = rows + count, max(drafts, run.drafts)
        window.serial, window.rows, window.runs, window.outputs, self.runs = serial, rows, len(runs), outputs, runs
        self.depth = drafts
        if placement is not None:
            self._placement[:] = placement
        self._pool.start(self._calls[drafts], ctypes.addressof(window), ctypes.addressof(self._mailbox))
        if self._device:
            chain = ((capacity_for(len(runs)), 1 + depth) for depth in range(drafts))
            self.graphs = (capacity_for(rows), 0), *chain, (1, FINISH)
            for key in self.graphs:
                self._device.launch(self._graphs[key])

    def has_reached(self, depth: int) -> bool:
        """Whether the GPU has begun that depth of the draft chain, so that the choices before it can be read."""
        return bool(self._mailbox.progress >= self._window.serial * (C.TICKET_END + 1) + depth)

    def proposals(self, without_last: bool = False) -> list[Proposal]:
        """`without_last` is for while the last depth runs."""
        limits, proposals = self._limits, []
        for i, run in enumerate(self.runs):
            known = min(run.drafts, self.depth - without_last)
            drafts = (self._choices[limits.draft_choice(n, i)] for n in range(known))
            tokens = [d.token for d in itertools.takewhile(lambda d: d.logprob >= limits.least_draft_logprob, drafts)]
            proposals.append(
                Proposal(tokens, (len(tokens) == known < run.drafts) * (1 + limits.draft_choice(known, i)))
            )
        return proposals

    def complete(self, runs: list[Run]) -> None:
        """Once this window has ended, fills in the tokens that the next one's runs awaited."""
        for run in runs:
            if run.awaited:
                run.tokens[-1] = self._choices[run.awaited - 1].token

    def outcomes(self) -> list[Outcome]:
        choices, outcomes, first = (C.Choice * self._window.outputs).from_buffer_copy(self._choices), [], 0
        for run in self.runs:
            outcomes.append(outcome(run, choices[first : first + run.scored + run.sampled]))
            first += run.scored + run.sampled
        return outcomes

    def trace(self) -> Trace:
        depths = [min(run.drafts, 1 + len(made.tokens)) for run, made in zip(self.runs, self.proposals(), strict=True)]
        drafted = [picks[: sum(depth > n for depth in depths)] for n, picks in enumerate(self._draft_picks)]
        parts = self._picks[: self._window.rows], np.concatenate(drafted) if any(depths) else self._picks[:0, 0]
        return Trace(*(part.view(np.uint32).copy().view(PICK) for part in parts))  # faster than by field

    def launch_ends(self) -> NDArray[np.int64]:
        """With decode_timing, the nanosecond at which each launch of the window's graphs ended."""
        assert self._device
        return np.concatenate([np.frombuffer(self._device.read(*self._clocks[key]), np.int64) for key in self.graphs])


class Backend:
    """Start a window, wait for the pool's `done_fd`, then read its Flight. A second may be queued behind the first.

    `host` and `on_device` give each buffer's address, as the first Flight uses them.
    """

    def __init__(self, blueprint: Blueprint, weights: HostWeights, pool: Pool) -> None:
        """Blocks while it uploads the dense weights and compiles the kernels."""
        program, self._device, self._serial, self.arena = blueprint.program, blueprint.device, 0, 0
        exchange, self._program = program.exchange, program
        self._constants = {buffer: values() for buffer, values in program.constants.items()}
        self.host = weights.host | {buffer: values.ctypes.data for buffer, values in self._constants.items()}
        self.on_device = dict(weights.mapped)
        alternating = exchange.window, exchange.placement, exchange.masks, exchange.picks
        twins = {buffer: Buffer(buffer.kind, buffer.size_bytes) for buffer in alternating}
        buffers = [*program.buffers, *twins.values()]
        if self._device:
            self._fill_device(self._device, blueprint, buffers)
        else:
            offsets, size_bytes = lay_out(buffer for buffer in buffers if buffer not in self.host)
            self._memory = anonymous_memory(size_bytes + blueprint.plan.arena_bytes)
            self.host |= {buffer: address_of(self._memory) + offset for buffer, offset in offsets.items()}
            self.arena = address_of(self._memory) + size_bytes
            self.host |= self._in_arena(self.arena)
        self.store = StoreMemory(program, blueprint.plan.store.blocks, weights.store, self.arena, self.host)
        self.moves_only_queue = weights.is_store_locked and not program.far_pages.size_bytes
        self.mailbox = self.host[exchange.mailbox]
        self._mailbox = C.Mailbox.from_address(self.mailbox)
        self._sampling = (C.Sampling * program.limits.slots).from_address(self.host[exchange.sampling])

        twins |= {exchange.choices: exchange.earlier_choices, exchange.earlier_choices: exchange.choices}
        both = (self.host, self.on_device)
        second = [own | {buffer: own.get(twin, 0) for buffer, twin in twins.items()} for own in both]
        self._flights = Flight(blueprint, pool, *both), Flight(blueprint, pool, *second)

    def _in_arena(self, arena: int) -> _Addresses:
        starts = {Kind.ARENA: 0} | {kind: own.start for kind, own in self._program.stretches.by_kind().items()}
        return {buffer: arena + starts[buffer.kind] for buffer in self._program.buffers if buffer.kind in starts}

    def _fill_device(self, device: Device, blueprint: Blueprint, buffers: list[Buffer]) -> None:
        offsets, size_bytes = lay_out(buffer for buffer in buffers if buffer.kind is Kind.SHARED)
        host, mapped = device.allocate_shared(size_bytes)
        ctypes.memset(host, 0, size_bytes)
        for buffer in offsets.keys() & self.host:
            ctypes.memmove(host + offsets[buffer], self.host[buffer], buffer.size_bytes)
        self.host |= {buffer: host + offset for buffer, offset in offsets.items()}
        self.on_device |= {buffer: mapped + offset for buffer, offset in offsets.items()}

        offsets, size_bytes = lay_out(buffer for buffer in buffers if buffer.kind in VRAM_KINDS)
        base = device.allocate(size_bytes + blueprint.plan.arena_bytes)
        self.arena = base + size_bytes
        self.on_device |= {buffer: base + offset for buffer, offset in offsets.items()}
        self.on_device |= self._in_arena(self.arena)
        device.copy_ahead([(base + at, self.host[b], b.size_bytes) for b, at in offsets.items() if b in self.host])
        device.finish_copies()
        device.load(blueprint.launches, cache_folder() / "kernels")

    def take_up(self, reading: Reading, first: int, end: int) -> None:
        """Gives a slot its sequence's sampling, pages and those of its tokens, in turn with the kernels."""
        program, exchange = self._program, self._program.exchange
        self._sampling[reading.slot] = reading.sampling
        for own, mirror, at, values in (
            (program.history, exchange.history, first, reading.tokens[first:end]),
            (program.page_table, exchange.page_table, 0, reading.pages),
        ):
            at += reading.slot * own.size_bytes // 4 // program.limits.slots
            array_at(self.host[mirror], mirror).view(np.int32)[at : at + len(values)] = values
            source, size_bytes = self.host[mirror] + 4 * at, 4 * len(values)
            if self._device:
                self._device.copy_in_turn(self.on_device[own] + 4 * at, source, size_bytes)
            else:
                ctypes.memmove(self.host[own] + 4 * at, source, size_bytes)

    def start(self, runs: list[Run], placement: NDArray[np.uint32] | None = None) -> Flight:
        """The Flight is good until the next start but one. A sequence may begin only when nothing is in flight."""
        for run in runs:
            if run.position == 0:
                self._sampling[run.slot] = run.sampling
        self._serial += 1
        flight = self._flights[self._serial % 2]
        flight.start(self._serial, runs, placement)
        return flight

    @property
    def fault(self) -> int:
        return int(self._mailbox.fault)

    @fault.setter
    def fault(self, fault: int) -> None:
        """Any fault ends every spin of the windows in flight. Clear it only once they have ended."""
        self._mailbox.fault = fault

    def is_idle(self) -> bool:
        """After a fault the pool ends first, and the graph follows. Raises CudaError if a kernel failed."""
        return self._device is None or self._device.is_idle()

    def logits(self, outputs: int) -> NDArray[np.float32]:
        """Of the last window, with none in flight. If it drafted, the draft layer has overwritten the first ones."""
        buffer, vocabulary = self._program.logits, self._program.shape.vocabulary
        size_bytes = 4 * outputs * vocabulary
        raw = (
            self._device.read(self.on_device[buffer], size_bytes)
            if self._device
            else ctypes.string_at(self.host[buffer], size_bytes)
        )
        return np.frombuffer(raw, np.float32).reshape(-1, vocabulary)
