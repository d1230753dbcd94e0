"""Runs a program's decode windows: on the GPUs with the CPU pool beside them, or on the pool alone."""

import ctypes
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels import abi
from strata.kernels.devices.base import Copy, Device, are_idle
from strata.kernels.devices.pool import Pool
from strata.kernels.steps import Buffer
from strata.kernels.threads import CancellationCheck
from strata.planning.blueprint import Blueprint
from strata.runtime.cache_memory import PrefixCacheMemory, copy_in_ram
from strata.runtime.memory import AddressBook, ProgramMemory, array_at
from strata.runtime.stage_graphs import StageGraphs, Turns
from strata.runtime.tower import TowerRunner
from strata.runtime.window_buffers import WindowBuffers
from strata.scheduling.pictures import ShownPicture, picture_table
from strata.scheduling.runs import Run, SlotContents

_FLUSH_INTERVAL_S = 0.002
_WATCHDOG_PATIENCE_S = 1.0  # for a window. Windows resets a card after 2 s, unless it can preempt the kernel.


class Backend:
    """The compute streams, the graphs and the sequences' state. The verifier owns it.

    Call `start`, wait until `window_ended` has a signal, take that, and read the window's buffers. A second window may
    be queued behind the first. Call `flush` while waiting. Results count only if `has_timed_out` is then false.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        memory: ProgramMemory,
        prefix_cache: PrefixCacheMemory,
        devices: Sequence[Device],
        pool: Pool,
        check_cancelled: CancellationCheck,
    ) -> None:
        """The kernels must be loaded and the experts locked. Blocks while the graphs are recorded."""
        program = blueprint.program
        self.memory = memory
        self.prefix_cache = prefix_cache
        self.devices = tuple(devices)  # one for each stage, or none
        self.window_ended = pool.done
        self.tower = TowerRunner(blueprint, memory, devices[0] if devices else None, pool) if program.tower else None
        self.mailbox_address = memory.host[program.exchange.mailbox]
        self._program = program
        self._mailbox = abi.Mailbox.from_address(self.mailbox_address)
        self._sampling = (abi.Sampling * program.limits.slots).from_address(memory.host[program.exchange.sampling])
        self._serial = 0
        has_watchdog = any(device.card.has_watchdog for device in devices)
        self._mailbox.patience_ns = int(1e9 * (_WATCHDOG_PATIENCE_S if has_watchdog else abi.DEADLINE_S))
        turns = Turns(len(devices))

        def new_buffers(host: AddressBook, on_devices: Iterable[AddressBook]) -> WindowBuffers:
            parts = zip(blueprint.stages, devices, on_devices, strict=True)
            stages = [StageGraphs(blueprint, *part, check_cancelled) for part in parts]
            return WindowBuffers(blueprint, pool, host, stages, turns)

        self._buffers = (
            new_buffers(memory.host, memory.on_devices),
            new_buffers(memory.second_set(memory.host), map(memory.second_set, memory.on_devices)),
        )

    @property
    def uses_graphs(self) -> bool:
        """Is whether windows are launched as graphs. It can be set to True only if the settings have them recorded."""
        return all(stage.uses_graphs for stage in self._buffers[0].stages)

    @uses_graphs.setter
    def uses_graphs(self, uses_graphs: bool) -> None:
        for buffers in self._buffers:
            for stage in buffers.stages:
                stage.uses_graphs = uses_graphs

    def start(self, runs: Sequence[Run], placement: NDArray[np.uint32] | None = None) -> WindowBuffers:
        """Starts a window, whose buffers stay valid until the next start but one.

        A run at position 0 begins a sequence, which is allowed only while no window is in flight.
        """
        buffers = self.write(runs, placement)
        buffers.launch()
        return buffers

    def write(self, runs: Sequence[Run], placement: NDArray[np.uint32] | None) -> WindowBuffers:
        """Does all that `start` does but for the launch."""
        for run in runs:
            if run.position == 0:
                self._sampling[run.slot] = run.sampling
                self._write_pictures(run.slot, run.pictures)
        self._serial += 1
        buffers = self._buffers[self._serial % 2]
        buffers.serial = self._serial
        buffers.write(runs, placement)
        return buffers

    def run(self, runs: Sequence[Run], placement: NDArray[np.uint32] | None) -> WindowBuffers:
        """Starts a window with none in flight, and blocks until it has ended. Look at `fault` then."""
        window = self.start(runs, placement)
        while True:
            while not self.window_ended.take():
                self.flush()
                self.window_ended.wait_blocking(_FLUSH_INTERVAL_S)
            if not self.has_timed_out(window):
                return window
            for _ in self.start_again(window, has_ended=True):
                time.sleep(0)

    def has_timed_out(self, window: WindowBuffers) -> bool:
        """Returns whether the GPU has given up waiting for the pool in this window, which then needs `start_again`."""
        return bool(self._mailbox.timed_out == window.serial)

    def start_again(self, window: WindowBuffers, *, has_ended: bool) -> Iterator[None]:
        """Starts a window again that has timed out, and any window that is queued behind it. It yields while it waits.

        `has_ended` says whether the window's signal has been taken. In the end, each window has a signal to come.
        """
        queued = [buffers for buffers in self._buffers if buffers.serial > window.serial]
        for _ in range(len(queued) if has_ended else 1 + len(queued)):
            while not self.window_ended.take():
                self.flush()
                yield
        while not self.is_idle():
            yield
        self._mailbox.timed_out = 0

        # The serials have to grow, and each has to keep its set of buffers.
        self._serial += len(self._buffers)
        for buffers in (window, *queued):
            buffers.serial += len(self._buffers)
        yield from window.launch_again_without_spins()
        for buffers in queued:
            buffers.launch()

    def fill_slot(self, sequence: SlotContents, positions: range) -> None:
        """Gives a slot a sequence's sampling, pages, pictures and tokens at these positions, in turn with kernels."""
        program = self._program
        self._sampling[sequence.slot] = sequence.sampling
        tokens = sequence.tokens[positions.start : positions.stop]
        self._write_row(program.history, program.exchange.history, sequence.slot, positions.start, tokens)
        self._write_row(program.page_table, program.exchange.page_table, sequence.slot, 0, sequence.pages)
        self._write_pictures(sequence.slot, sequence.pictures)

    def _write_pictures(self, slot: int, pictures: Sequence[ShownPicture]) -> None:
        program = self._program
        if program.pictures:
            words = np.frombuffer(bytes(picture_table(pictures)), np.int32)
            self._write_row(program.pictures, program.exchange.pictures, slot, 0, words)

    def _write_row(
        self, table: Buffer, mirror: Buffer, slot: int, first: int, values: Sequence[int] | NDArray[np.int32]
    ) -> None:
        """Writes into a table that has a row of 32-bit words for each slot, by way of its mirror in page-locked RAM."""
        mirrored = array_at(self.memory.host[mirror], mirror).view(np.int32)
        row_words = table.size_bytes // mirrored.itemsize // self._program.limits.slots
        start = slot * row_words + first
        source = mirrored[start : start + len(values)]
        source[:] = values
        offset = start * mirrored.itemsize
        for device, addresses in zip(self.devices, self.memory.on_devices, strict=True):
            if table in addresses:
                device.copy_between_kernels(Copy(addresses[table] + offset, source.ctypes.data, source.nbytes))
        if not self.devices:
            copy_in_ram([Copy(self.memory.host[table] + offset, source.ctypes.data, source.nbytes)])

    @property
    def fault(self) -> int:
        """Is one of window.h's faults. Setting one ends every spin in flight. Clear it only once those have ended."""
        return int(self._mailbox.fault)

    @fault.setter
    def fault(self, fault: int) -> None:
        self._mailbox.fault = fault

    def flush(self) -> None:
        """Makes the driver start any launch that it has held back."""
        for device in self.devices:
            device.flush()

    def is_idle(self) -> bool:
        """Returns whether the GPUs have finished, which after a fault is later than the pool. Raises DeviceError."""
        return are_idle(self.devices)

    def logits(self, outputs: int) -> NDArray[np.float32]:
        """Returns the last window's logits, with none in flight. A draft layer overwrites the first ones."""
        buffer = self._program.logits
        vocabulary = self._program.shape.vocabulary
        size_bytes = outputs * vocabulary * ctypes.sizeof(ctypes.c_float)
        if self.devices:
            logits = np.frombuffer(self.devices[-1].read(self.memory.on_devices[-1][buffer], size_bytes), np.float32)
        else:
            logits = np.frombuffer(ctypes.string_at(self.memory.host[buffer], size_bytes), np.float32)
        return logits.reshape(outputs, vocabulary)
