"""The expert loader owns host memory: the mappings, the locked pages and the n-gram table's file. It makes an
expert's bytes ready before the swapper copies them, and with little RAM it says which stay in the file cache."""

import logging
from collections.abc import Callable, Iterable

import trio

from strata.actors.messages import Inboxes, Swaps, Used
from strata.errors import EngineError
from strata.experts.ram_tier import RamTier
from strata.kernels.abi import C
from strata.kernels.sizes import GIB
from strata.kernels.steps import Buffer, Kind
from strata.planning.blueprint import Blueprint
from strata.planning.memory import bytes_of
from strata.runtime.host_weights import HostWeights

log = logging.getLogger(__name__)
_TRIMS_PER_SWEEP = 32


class Loader:
    def __init__(self, inboxes: Inboxes, blueprint: Blueprint, weights: HostWeights) -> None:
        self._inboxes, self._blueprint, self._weights = inboxes, blueprint, weights
        budget_bytes, self._trims = blueprint.plan.cached_bytes, 0
        self._tier = None if budget_bytes is None else RamTier(blueprint.program, budget_bytes)

    async def run(self) -> None:
        try:
            await self._serve()
        except OSError as error:
            raise EngineError(f"The model's file could not be read: {error}. Check its drive.") from error

    async def _serve(self) -> None:
        while True:
            match await self._inboxes.loader.receive():
                case Swaps(swaps) as message:
                    if self._tier:
                        self._tier.add(experts := swaps[:, 0])
                        await trio.to_thread.run_sync(self._each_part, self._weights.read_ahead, experts.tolist())
                    await self._inboxes.swapper.send(message)
                case Used(experts, table, expected) if self._tier:
                    self._tier.add(experts)
                    await trio.to_thread.run_sync(self._drop, self._tier.trim(table, expected).tolist())

    def load(self) -> list[int]:
        """Before `run`. Blocks until the weights are in place, and gives where each layer's experts are."""
        blueprint, weights, program = self._blueprint, self._weights, self._blueprint.program
        total = bytes_of(program, Kind.EXPERTS)
        fits = not self._tier and bytes_of(program, Kind.WEIGHTS) + total < blueprint.ram_bytes
        for buffer in program.tensors:
            if buffer.kind is Kind.WEIGHTS or (buffer.kind is Kind.EXPERTS and fits):
                weights.read_ahead(buffer, 0, buffer.size_bytes)
        if self._tier:
            weights.read_only_as_asked()
            log.info(
                "RAM keeps %.1f of the experts' %.1f GiB, and none that VRAM has; the rest is read from the drive, and "
                "misses go to the CPU",
                (blueprint.plan.cached_bytes or 0) / GIB,
                total / GIB,
            )
        elif blueprint.device:
            weights.lock_experts(blueprint.device)
            log.info(
                "%.1f of %.1f GiB of experts are page-locked; misses among any others go to the CPU",
                sum(buffer.size_bytes for buffer in weights.mapped) / GIB,
                total / GIB,
            )
        if blueprint.device and blueprint.plan.store.blocks:  # last, in case the driver locks only so much
            weights.lock_store(blueprint.device)
            if not weights.is_store_locked:
                log.info("the conversation store is not page-locked, so switching conversations is slower")
        unlocked = C.AT_DRIVE if self._tier else C.AT_RAM
        return [C.AT_LOCKED if weights.is_locked(layer) else unlocked for layer in range(len(program.layers))]

    def _each_part(self, act: Callable[[Buffer, int, int], None], experts: Iterable[int]) -> None:
        for expert in experts:
            for pointer, size_bytes in self._blueprint.program.expert_parts(expert):
                act(pointer.buffer, pointer.offset, size_bytes)

    def _drop(self, experts: list[int]) -> None:
        """Now and then also the n-gram rows that were read, and at first the weights that have been copied."""
        self._each_part(self._weights.drop, experts)
        for buffer in self._blueprint.program.tensors if self._trims % _TRIMS_PER_SWEEP == 0 else ():
            if buffer.kind is Kind.FILE or (buffer.kind is not Kind.EXPERTS and not self._trims):
                self._weights.drop(buffer, 0, buffer.size_bytes)
        self._trims += 1
