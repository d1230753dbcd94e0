"""The expert loader, which owns the model's memory on the host: the open files, their mappings and the page locks.

It loads and unloads the model. If RAM cannot hold all the experts, it also has each read from the drive before the
swapper copies it, and decides which stay in the file cache.
"""

from collections.abc import Callable, Iterable, Sequence

import trio

from strata.actors.channels import LoaderEnds
from strata.actors.messages import ExpertsUsed, Swaps
from strata.errors import EngineError
from strata.experts.ram_tier import RamTier
from strata.kernels import system
from strata.kernels.devices.base import Device
from strata.kernels.devices.pool import Pool
from strata.kernels.steps import Buffer, Kind
from strata.planning.blueprint import Blueprint
from strata.runtime.cache_memory import FrameMemory
from strata.runtime.host_weights import HostWeights
from strata.runtime.loading import Loaded, ModelMemory
from strata.self_test.run import load_and_prove

_TRIMS_PER_SWEEP = 32  # The n-gram rows that were read are dropped at every so many trims.


class Loader:
    """Call `load`, then `run`, and in the end `unload`, whatever became of the other two."""

    def __init__(self, ends: LoaderEnds, blueprint: Blueprint, devices: Sequence[Device], frames: FrameMemory) -> None:
        self._ends = ends
        self._blueprint = blueprint
        self._devices = devices
        self._program = blueprint.program
        self._cpus = system.allowed_cpus()
        self._memory = ModelMemory(blueprint, devices, frames)
        budget_bytes = blueprint.plan.expert_ram_bytes
        self._ram_tier = None if budget_bytes is None else RamTier(blueprint.program, budget_bytes)
        self._trims = 0

    async def load(self, pool: Pool) -> Loaded:
        """Cancellation takes effect after the tensor, layer or kernel that is being worked on."""
        return await trio.to_thread.run_sync(self._load_on_all_cpus, pool)

    def _load_on_all_cpus(self, pool: Pool) -> Loaded:
        """Trio reuses its threads, and one that began while an earlier load was pinned has only a few CPUs."""
        with system.thread_pinned_to(self._cpus):
            return load_and_prove(self._memory, self._blueprint, self._devices, pool, trio.from_thread.check_cancelled)

    def unload(self) -> None:
        """Closes the devices, and frees the memory. It blocks, and nothing may be reading the model any more."""
        self._memory.close()

    async def run(self, weights: HostWeights) -> None:
        try:
            async for message in self._ends.inbox:
                match message:
                    case Swaps():
                        await self._read_ahead(weights, message)
                        await self._ends.swappers[message.stage].send(message)
                    case ExpertsUsed():
                        await self._trim(weights, message)
        except OSError as error:
            raise EngineError(f"The model's file could not be read: {error}. Check its drive.") from error

    async def _read_ahead(self, weights: HostWeights, message: Swaps) -> None:
        if self._ram_tier:
            experts, _places = message.swaps.T
            self._ram_tier.add(experts)
            await trio.to_thread.run_sync(self._for_each_matrix, weights.read_ahead, experts.tolist())

    async def _trim(self, weights: HostWeights, used: ExpertsUsed) -> None:
        assert self._ram_tier
        self._ram_tier.add(used.experts)
        dropped = self._ram_tier.trim(used.table, used.expected)
        await trio.to_thread.run_sync(self._drop, weights, dropped.tolist())

    def _drop(self, weights: HostWeights, experts: list[int]) -> None:
        """Drops these experts from RAM. The first time, the weights that were uploaded go too."""
        self._for_each_matrix(weights.drop, experts)
        if self._trims % _TRIMS_PER_SWEEP == 0:
            for buffer in self._program.tensors:
                is_uploaded = self._trims == 0 and buffer.kind is not Kind.EXPERTS
                if is_uploaded or buffer.kind is Kind.FILE:
                    weights.drop(buffer, range(buffer.size_bytes))
        self._trims += 1

    def _for_each_matrix(self, act: Callable[[Buffer, range], None], experts: Iterable[int]) -> None:
        for expert in experts:
            for pointer, size_bytes in self._program.expert_parts(expert):
                act(pointer.buffer, range(pointer.offset, pointer.offset + size_bytes))
