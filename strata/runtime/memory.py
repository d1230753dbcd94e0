"""Allocates the memory that a program's buffers need, as the memory plan says, and knows each buffer's address."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata.kernels.devices.base import CLOCK_BYTES, Copy, Device
from strata.kernels.steps import Buffer, Kind
from strata.kernels.system import AnonymousMemory
from strata.kernels.threads import CancellationCheck
from strata.planning.memory import VRAM_KINDS, MemoryPlan, lay_out
from strata.program.program import Program
from strata.runtime.host_weights import HostWeights

AddressBook = dict[Buffer, int]


def array_at(address: int, buffer: Buffer) -> NDArray[np.uint8]:
    """Returns a view of a buffer that lies at this address in RAM."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * buffer.size_bytes).from_address(address))


class LaunchClock:
    """Words of VRAM in which timed launches leave the nanosecond of their end. It serves --decode-timing."""

    def __init__(self, device: Device, launches: int) -> None:
        self._device = device
        self.launches = launches
        zeros = np.zeros(launches, np.uint64)
        self.address = device.allocate(zeros.nbytes)
        device.queue_copies([Copy(self.address, zeros.ctypes.data, zeros.nbytes)])
        device.finish_copies()

    def address_of(self, launch: int) -> int:
        return self.address + CLOCK_BYTES * launch

    def read(self) -> NDArray[np.int64]:
        return np.frombuffer(self._device.read(self.address, CLOCK_BYTES * self.launches), np.int64)


class ProgramMemory:
    """Every buffer of a program but its experts, which stay in HostWeights. The loader owns it.

    With GPUs, each stage's dense weights are uploaded to its own, and the devices free everything when they are closed.
    Without any, the weights are read where the file is mapped, and the rest is RAM that lives as long as this object.

    `host` has the addresses for the CPU, and `on_devices` those for each stage's GPU. `arenas` has each stage's address
    of the memory that the sequences' state and KV, the prefill passes and the expert slots share.
    """

    def __init__(
        self,
        program: Program,
        plan: MemoryPlan,
        tensors: AddressBook,
        devices: Sequence[Device],
        check_cancelled: CancellationCheck,
    ) -> None:
        """`tensors` has the addresses of the mapped tensors. Blocks while the dense weights are uploaded."""
        self._program = program
        self._constants = {buffer: compute() for buffer, compute in program.constants.items()}
        self.host = tensors | {buffer: values.ctypes.data for buffer, values in self._constants.items()}
        self.on_devices: list[AddressBook] = []
        self.arenas: list[int] = []
        # A window is written while the one before it runs, so its buffers come in two sets.
        exchange = program.exchange
        alternating = (exchange.window, exchange.placement, exchange.masks, exchange.picks)
        self._twins = {buffer: Buffer(buffer.kind, buffer.size_bytes) for buffer in alternating}
        self._buffers = [*program.buffers, *self._twins.values()]
        if not devices:
            self._allocate_ram(plan.arena_bytes)
            return
        shared = self._allocate_shared(devices[0], check_cancelled)
        for stage, stage_plan, device in zip(program.stages, plan.stages, devices, strict=True):
            self.on_devices.append(shared | self._allocate_vram(stage, stage_plan.arena_bytes, device, check_cancelled))
        for device in devices:
            device.finish_copies()

    def add_locked_experts(self, weights: HostWeights) -> None:
        """Takes the addresses of the experts, once they have been page-locked."""
        on_device = weights.device_addresses()
        on_host = weights.host_addresses()
        for addresses in self.on_devices:
            addresses |= on_device
        self.host |= {buffer: on_host[buffer] for buffer in on_device}

    def second_set(self, addresses: AddressBook) -> AddressBook:
        """Takes `host` or a device's addresses, and returns those that every second window uses in their place."""
        exchange = self._program.exchange
        twins = self._twins | {exchange.choices: exchange.earlier_choices, exchange.earlier_choices: exchange.choices}
        return addresses | {buffer: addresses[twin] for buffer, twin in twins.items() if twin in addresses}

    def _allocate_ram(self, arena_bytes: int) -> None:
        offsets, size_bytes = lay_out(buffer for buffer in self._buffers if buffer not in self.host)
        self._ram = AnonymousMemory(size_bytes + arena_bytes)
        self.arenas.append(self._ram.address + size_bytes)
        self.host |= {buffer: self._ram.address + offset for buffer, offset in offsets.items()}
        self.host |= _addresses_in(self._program, self.arenas[-1])

    def _allocate_shared(self, device: Device, check_cancelled: CancellationCheck) -> AddressBook:
        """Makes the page-locked RAM that all sides use, and moves the tensors that belong there into it.

        Returns the addresses for the GPUs.
        """
        offsets, size_bytes = lay_out(buffer for buffer in self._buffers if buffer.kind is Kind.SHARED)
        shared = device.allocate_shared(size_bytes)
        ctypes.memset(shared.host_address, 0, size_bytes)
        for buffer, offset in offsets.items():
            check_cancelled()
            if buffer in self.host:
                ctypes.memmove(shared.host_address + offset, self.host[buffer], buffer.size_bytes)
            self.host[buffer] = shared.host_address + offset
        return {buffer: shared.device_address + offset for buffer, offset in offsets.items()}

    def _allocate_vram(
        self, stage: Program, arena_bytes: int, device: Device, check_cancelled: CancellationCheck
    ) -> AddressBook:
        """Returns the addresses of a stage's buffers on its card, and queues the copies that fill them."""
        offsets, size_bytes = lay_out(buffer for buffer in stage.buffers if buffer.kind in VRAM_KINDS)
        start = device.allocate(size_bytes + arena_bytes)
        self.arenas.append(start + size_bytes)
        addresses = {buffer: start + offset for buffer, offset in offsets.items()}
        for buffer, address in addresses.items():
            check_cancelled()
            if buffer in self.host:
                device.queue_copies([Copy(address, self.host[buffer], buffer.size_bytes)])
        return addresses | _addresses_in(stage, self.arenas[-1])


def _addresses_in(stage: Program, arena: int) -> AddressBook:
    """Returns the addresses of the buffers that stand for a part of a stage's arena."""
    starts = {kind: part.start for kind, part in stage.sequence_ranges.items()}
    starts[Kind.ARENA] = 0
    return {buffer: arena + starts[buffer.kind] for buffer in stage.buffers if buffer.kind in starts}
