"""The CPU library's side of the self-test, which runs steps on its own copy of what the GPU has."""

import ctypes
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from strata.kernels.devices.pool import Calls
from strata.kernels.steps import Buffer, Kind, Pointer, Step
from strata.kernels.system import AnonymousMemory
from strata.planning.memory import lay_out
from strata.runtime.memory import AddressBook
from strata.runtime.window_buffers import WindowBuffers
from strata.self_test.rig import Rig

Words = NDArray[np.uint32]

# No step reads in these fields' buffers what was there before it. They are large, so they are not copied.
_UNREAD_FIELDS = ("staging", "partial", "adjusted", "scores")


def pointers_of(step: Step) -> list[tuple[str, Pointer]]:
    """Returns each pointer among a step's arguments, with the name of its field."""
    return [(field, value) for field, value in step.arguments() if isinstance(value, Pointer)]


class Reference:
    """RAM for every buffer that a step may write. The weights are read where they are. Close it in the end."""

    def __init__(self, rig: Rig) -> None:
        program = rig.program
        self._rig = rig
        self._cache_bytes = rig.cache_bytes
        pointers = [pointer for step in program.steps for _, pointer in pointers_of(step)]
        self._state_starts = {pointer.offset for pointer in pointers if pointer.buffer.kind is Kind.STATE}
        self._state_starts.add(program.slot_bytes)
        kinds = {Kind.SCRATCH, Kind.CONSTANT, Kind.SHARED, *self._cache_bytes}
        left_out = {*program.tensors, program.far_pages, program.exchange.mailbox}
        sized = {
            buffer: Buffer(buffer.kind, self._cache_bytes.get(buffer.kind, buffer.size_bytes))
            for buffer in program.buffers
            if buffer.kind in kinds and buffer not in left_out
        }
        offsets, size_bytes = lay_out(sized.values())
        self._memory = AnonymousMemory(size_bytes)
        self._own = {buffer: self._memory.address + offsets[sized[buffer]] for buffer in sized}
        self.addresses = rig.backend.memory.host | self._own
        for buffer in program.constants:
            ctypes.memmove(self._own[buffer], rig.backend.memory.host[buffer], buffer.size_bytes)

    def close(self) -> None:
        self._memory.close()

    def parts_at(self, pointer: Pointer) -> list[range]:
        """Returns the bytes of a pointer's buffer that a step can reach through it. Each slot's state has a part."""
        buffer = pointer.buffer
        if buffer.kind is not Kind.STATE:
            return [range(self._cache_bytes.get(buffer.kind, buffer.size_bytes))]
        end = min(start for start in self._state_starts if start > pointer.offset)
        slots = range(0, self._cache_bytes[Kind.STATE], self._rig.program.slot_bytes)
        return [range(slot + pointer.offset, slot + end) for slot in slots]

    def words(self, buffer: Buffer, part: range) -> Words:
        """Returns a view of these bytes on the CPU's side."""
        word_count = len(part) // ctypes.sizeof(ctypes.c_uint32)
        return np.ctypeslib.as_array((ctypes.c_uint32 * word_count).from_address(self._own[buffer] + part.start))

    def words_on_gpu(self, window: WindowBuffers, buffer: Buffer, part: range) -> Words:
        """Returns a copy of the same bytes on the GPU's side."""
        if buffer.kind is Kind.SHARED:
            data = bytearray(ctypes.string_at(window.host_addresses[buffer] + part.start, len(part)))
        else:
            data = self._rig.device.read(self._rig.graphs_of(window).addresses[buffer] + part.start, len(part))
        return np.frombuffer(data, np.uint32, count=len(part) // ctypes.sizeof(ctypes.c_uint32))

    def copy_inputs(self, window: WindowBuffers, steps: Iterable[Step]) -> None:
        """Makes all that these steps may read the same as it is on the GPU, once that is idle."""
        self._rig.await_idle()
        wanted = {
            (pointer.buffer, part)
            for step in steps
            for field, pointer in pointers_of(step)
            if pointer.buffer in self._own and field not in _UNREAD_FIELDS
            for part in self.parts_at(pointer)
        }
        for buffer, part in wanted:
            self.words(buffer, part)[:] = self.words_on_gpu(window, buffer, part)

    def run(self, step: Step, instead: AddressBook | None = None) -> None:
        """Runs a step on the CPU pool. `instead` has addresses to use in place of the reference's own."""
        first_choice = instead or {}

        def address_of(buffer: Buffer) -> int:
            return first_choice.get(buffer) or self.addresses.get(buffer, 0)

        self._rig.run_on_pool(Calls(self._rig.pool.instruction_set, [step], address_of, by_ticket=False))
