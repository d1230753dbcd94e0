"""The set-up that the parts of the self-test share: made-up sequences on the GPU, and a few experts to stand for all.

The sequences begin far into the context, with zeros for all of their past. That takes no time to prepare, and yet the
attention kernels split their work and select blocks as they do in a long conversation.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata.errors import SetupError
from strata.experts.placement import Placement
from strata.kernels import abi
from strata.kernels.devices.base import Copy, DeviceError
from strata.kernels.devices.pool import Calls, Pool
from strata.kernels.sizes import MIB
from strata.kernels.steps import Kind
from strata.kernels.threads import CancellationCheck
from strata.planning.blueprint import Blueprint, Stage
from strata.program.program import CACHES
from strata.runtime.cache_memory import copy_in_ram
from strata.runtime.expert_copies import ExpertCopies
from strata.runtime.loading import Loaded
from strata.runtime.stage_graphs import StageGraphs
from strata.runtime.window_buffers import WindowBuffers
from strata.scheduling.runs import SlotContents

MOST_STAND_INS = 4  # With more than one, a kernel that takes the wrong expert's weights is caught.

_FAR_PAGE = 64  # The sequences begin here, or at the last page of a shorter context. Indexers select from page 33.
_MOST_SEQUENCES = 2
_SAMPLING = {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 0.5, "seed": 1}
_ZEROS_BYTES = 16 * MIB


class Rig:
    """A loaded model that no actor uses yet, and whose expert cache is still empty, as one of its stages sees it.

    One try of the test owns it.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        stage: Stage,
        loaded: Loaded,
        pool: Pool,
        seed: int,
        check_cancelled: CancellationCheck,
    ) -> None:
        program = stage.program
        self.blueprint = blueprint
        self.stage = stage
        self.program = program
        self.loaded = loaded
        self.backend = loaded.backend
        self.device = loaded.backend.devices[stage.number]
        self.on_device = loaded.backend.memory.on_devices[stage.number]
        self.arena = loaded.backend.memory.arenas[stage.number]
        self.pool = pool
        self.check_cancelled = check_cancelled
        self.sequences = min(_MOST_SEQUENCES, program.limits.slots)
        self.first_position = min(_FAR_PAGE, program.limits.pages - 1) * abi.PAGE_TOKENS
        self._random = np.random.default_rng(seed)
        self._zeros = np.zeros(_ZEROS_BYTES, np.uint8)

    # The sequences. Each has the slot and the page of its own number, and all pages of their past are the next one.

    def tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.integers(self.program.shape.vocabulary, size=count).tolist())

    def sequence(self, slot: int, tokens: Sequence[int] = ()) -> SlotContents:
        """Returns a sequence that has these tokens from `first_position` on."""
        sampling = self.blueprint.sampling.with_options(_SAMPLING)
        return SlotContents(
            slot=slot,
            tokens=np.array([*[0] * self.first_position, *tokens], np.int32),
            pages=(*[self.sequences] * (self.first_position // abi.PAGE_TOKENS), slot),
            sampling=sampling.for_device(self.first_position, self.program.shape.vocabulary, end_tokens=()),
        )

    @property
    def cache_bytes(self) -> dict[Kind, int]:
        """Returns how much the sequences use of each cache in the arena, from its start on."""
        program = self.program
        used_bytes = {}
        for cache in CACHES:
            records = self.sequences + 1 if cache.is_paged else self.sequences
            records = min(records, cache.records_in_arena(program.limits))
            used_bytes[cache.kind] = records * program.record_bytes[cache.kind]
        return used_bytes

    def clear(self) -> None:
        """Zeroes the sequences' caches and the windows' working buffers."""
        self.await_idle()
        cache_bytes = self.cache_bytes
        for buffer in self.program.buffers:
            if buffer.kind is Kind.SCRATCH or buffer.kind in cache_bytes:
                self.zero(self.on_device[buffer], cache_bytes.get(buffer.kind, buffer.size_bytes))

    def graphs_of(self, window: WindowBuffers) -> StageGraphs:
        return window.stages[self.stage.number]

    def restore_constants(self) -> None:
        """Undoes what the windows have added to the draft vocabulary, which is kept among the constants."""
        memory = self.backend.memory
        constants = self.program.constants
        self.upload(Copy(self.on_device[buffer], memory.host[buffer], buffer.size_bytes) for buffer in constants)

    # The experts

    def placement(self, table: NDArray[np.uint32], pcie_share: float) -> NDArray[np.uint32]:
        """Returns the words of a placement in which no fetch may land, and no other stage fetches."""
        expected = np.zeros(len(table), np.float32)
        shares = [pcie_share if stage is self.stage else 0 for stage in self.blueprint.stages]
        return Placement.pack(self.program.shape, 0, shares, table, [], expected, ()).words

    def stand_in_places(self, layer: int, count: int, arena_offset: int) -> NDArray[np.uint32]:
        """Returns a layer's part of an expert table in which its experts take turns with `count` slots."""
        slots = np.arange(len(self.program.shape.numbers(layer))) % count
        offsets = arena_offset + slots * self.program.layers[layer].slot_bytes
        return (abi.AT_VRAM + offsets // abi.SLOT_UNIT).astype(np.uint32)

    @contextlib.contextmanager
    def stand_ins(self, layer: int, count: int, vram_address: int) -> Iterator[int]:
        """Fills those slots with the layer's first experts, and yields the copies in which the CPU finds the same.

        So the test needs next to no VRAM, and reads little from the drive.
        """
        numbers = self.program.shape.numbers(layer)
        slots = {expert: expert % count for expert in range(len(numbers))}
        with contextlib.closing(ExpertCopies(slots, len(numbers), self.program.layers[layer].slot_bytes)) as copies:
            in_ram = copies.memory.address + copies.slots.start
            swaps = np.column_stack([numbers, self.stand_in_places(layer, count, 0)])[:count]
            copy_in_ram(map(Copy._make, self.loaded.weights.copies_for(swaps, arena=in_ram).tolist()))
            self.await_idle()
            self.upload([Copy(vram_address, in_ram, len(copies.slots))])
            yield copies.memory.address

    # Blocking calls

    def zero(self, address: int, size_bytes: int) -> None:
        starts = range(0, size_bytes, _ZEROS_BYTES)
        source = self._zeros.ctypes.data
        self.upload(Copy(address + start, source, min(_ZEROS_BYTES, size_bytes - start)) for start in starts)

    def upload(self, copies: Iterable[Copy]) -> None:
        self.device.queue_copies(copies)
        self.device.finish_copies()

    def await_idle(self) -> None:
        """Raises DeviceError if a kernel has failed."""
        deadline = time.monotonic() + abi.DEADLINE_S
        while not self.backend.is_idle():
            if time.monotonic() > deadline:
                raise DeviceError("no end in sight")

    def run_on_pool(self, calls: Calls) -> None:
        self.pool.run(calls, self.backend.mailbox_address)
        self.check_reads()

    def check_reads(self) -> None:
        """Raises a StrataError if the drive has failed, since the card would otherwise be blamed for that."""
        if self.backend.fault == abi.FAULT_READ:
            raise SetupError(f"{self.blueprint.files.path} could not be read. Check its drive, and start again.")

    def answer_every_ticket(self, stamp: int) -> None:
        """Lets a window's kernels run without the pool, up to this stamp."""
        abi.Mailbox.from_address(self.backend.mailbox_address).answer = stamp
