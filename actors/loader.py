"""The expert loader owns host memory: the mappings, the locked pages and the n-gram table's file. It makes an
expert's bytes ready before the swapper copies them."""

import logging

import trio

from strata.actors.messages import Inboxes
from strata.blueprint import Blueprint
from strata.expert_cache import Swap
from strata.host_weights import HostWeights
from strata.kernels.abi import C
from strata.kernels.steps import Kind
from strata.memory_plan import GIB, bytes_of

log = logging.getLogger(__name__)


class Loader:
    def __init__(self, inboxes: Inboxes, blueprint: Blueprint, weights: HostWeights) -> None:
        self._inboxes, self._blueprint, self._weights = inboxes, blueprint, weights

    async def run(self, task_status: trio.TaskStatus[list[int]] = trio.TASK_STATUS_IGNORED) -> None:
        """Has started once the weights are in place, and gives where each layer's experts are."""
        homes = await trio.to_thread.run_sync(self._load)
        task_status.started(homes)
        shape = self._blueprint.program.shape
        while True:
            message = await self._inboxes.loader.receive()
            if cold := [swap for swap in message.swaps if homes[shape.layer_of(swap.expert)] == C.AT_DRIVE]:
                await trio.to_thread.run_sync(self._read, cold)
            await self._inboxes.swapper.send(message)

    def _load(self) -> list[int]:
        blueprint, weights, program = self._blueprint, self._weights, self._blueprint.program
        fits = bytes_of(program, Kind.WEIGHTS, Kind.EXPERTS) < blueprint.ram_bytes
        for buffer in program.tensors:
            if buffer.kind is Kind.WEIGHTS or (buffer.kind is Kind.EXPERTS and fits):
                weights.read_ahead(buffer, 0, buffer.size_bytes)
        if blueprint.device:
            weights.lock_experts(blueprint.device, blueprint.plan.lockable_bytes)
            locked, total = sum(buffer.size_bytes for buffer in weights.mapped), bytes_of(program, Kind.EXPERTS)
            log.info(
                "%.1f of %.1f GiB of experts are page-locked; misses among any others go to the CPU",
                locked / GIB,
                total / GIB,
            )
        unlocked = C.AT_RAM if fits else C.AT_DRIVE
        return [C.AT_LOCKED if weights.is_locked(layer) else unlocked for layer in range(len(program.layers))]

    def _read(self, swaps: list[Swap]) -> None:
        for swap in swaps:
            for pointer, size_bytes in self._blueprint.program.expert_parts(swap.expert):
                self._weights.read_ahead(pointer.buffer, pointer.offset, size_bytes)
