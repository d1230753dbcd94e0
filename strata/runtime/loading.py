"""Loads a model as its blueprint says. This takes seconds or minutes, in a thread, and can be cancelled.

The order matters. What the engine cannot do without is allocated first. Only then are the experts and the prefix cache
page-locked, as far as the driver allows: under WSL2 and Windows it locks only so much, and once that is used up, every
other allocation fails too.
"""

import contextlib
import logging

import attrs

from strata.kernels import abi
from strata.kernels.devices.base import Device
from strata.kernels.devices.pool import Pool
from strata.kernels.sizes import GIB, MIB
from strata.kernels.steps import Kind
from strata.kernels.system import AnonymousMemory
from strata.kernels.threads import CancellationCheck
from strata.machine.folders import cache_folder
from strata.planning.blueprint import Blueprint
from strata.planning.memory import bytes_of
from strata.runtime.backend import Backend
from strata.runtime.cache_memory import FrameMemory, PrefixCacheMemory
from strata.runtime.host_weights import HostWeights
from strata.runtime.memory import ProgramMemory

log = logging.getLogger(__name__)

# This much is always left unlocked, for the graphs and for the driver's own needs.
_LEAST_RESERVE_BYTES = 128 * MIB
# A driver that has refused a lock is at its limit, which the desktop shares. Then this share is given back as well.
_RESERVE_SHARE = 1 / 8
_MOST_RESERVE_BYTES = 4 * GIB


@attrs.frozen
class Loaded:
    """A model in memory. The actors divide it among themselves."""

    weights: HostWeights
    backend: Backend
    homes: tuple[int, ...]  # for each layer, window.h's place of its experts while they are not in VRAM


class ModelMemory:
    """Owns the memory that `load` takes, even if that fails half-way. Close it once the pool's threads have ended."""

    def __init__(self, blueprint: Blueprint, device: Device | None, frames: FrameMemory) -> None:
        self._blueprint = blueprint
        self._frames = frames
        self._device = device
        self._owned = contextlib.ExitStack()
        self._loaded: Loaded | None = None  # The pool's threads read what this holds, so it is kept until `close`.

    def close(self) -> None:
        """Closes the device too, since pages must be unlocked before they are unmapped."""
        if self._device:
            self._device.close()
        self._owned.close()
        self._loaded = None

    def load(self, pool: Pool, check_cancelled: CancellationCheck) -> Loaded:
        """Raises DeviceError, OSError or SetupError."""
        blueprint = self._blueprint
        program = blueprint.program
        device = self._device
        weights = self._owned.enter_context(contextlib.closing(HostWeights(program)))
        self._read_ahead(weights, check_cancelled)
        memory = ProgramMemory(program, blueprint.plan.arena_bytes, weights.host_addresses(), device, check_cancelled)
        cache = PrefixCacheMemory(program, self._frames, memory)
        if device:
            device.load_kernels(blueprint.launches, cache_folder() / "kernels", check_cancelled)
            self._lock(device, weights, cache, check_cancelled)
            self._log_locks(weights, cache)
            memory.add_locked_experts(weights)
        backend = Backend(blueprint, memory, cache, device, pool, check_cancelled)
        self._loaded = Loaded(weights, backend, self._homes(weights))
        return self._loaded

    def _read_ahead(self, weights: HostWeights, check_cancelled: CancellationCheck) -> None:
        """Starts to read the dense weights, and the experts too if RAM can hold them."""
        program = self._blueprint.program
        kinds = {Kind.WEIGHTS}
        if self._blueprint.plan.has_little_ram:
            weights.read_only_as_asked()
        elif bytes_of(program, Kind.WEIGHTS, Kind.EXPERTS) < self._blueprint.ram_bytes:
            kinds.add(Kind.EXPERTS)
        for buffer in program.tensors:
            check_cancelled()
            if buffer.kind in kinds:
                weights.read_ahead(buffer, range(buffer.size_bytes))

    def _lock(
        self, device: Device, weights: HostWeights, cache: PrefixCacheMemory, check_cancelled: CancellationCheck
    ) -> None:
        """Page-locks the experts and then the prefix cache, and leaves the driver a reserve."""
        reserve = self._owned.enter_context(contextlib.closing(AnonymousMemory(_LEAST_RESERVE_BYTES)))
        if device.lock(reserve.address, reserve.size_bytes, read_only=False) is None:
            return
        if self._blueprint.plan.has_little_ram or weights.lock_experts(device, check_cancelled):
            cache.lock(device, check_cancelled)
        else:
            self._give_back_locks(device, weights)
        device.unlock(reserve.address)
        reserve.close()

    def _give_back_locks(self, device: Device, weights: HostWeights) -> None:
        kept_bytes = weights.locked_bytes - min(_RESERVE_SHARE * weights.locked_bytes, _MOST_RESERVE_BYTES)
        for layer in reversed(range(len(self._blueprint.program.layers))):
            if weights.locked_bytes > kept_bytes:
                weights.unlock_layer(device, layer)

    def _log_locks(self, weights: HostWeights, cache: PrefixCacheMemory) -> None:
        plan = self._blueprint.plan
        expert_gib = bytes_of(self._blueprint.program, Kind.EXPERTS) / GIB
        if plan.expert_ram_bytes is None:
            log.info(
                "%.1f of %.1f GiB of experts are page-locked; misses among any others go to the CPU",
                weights.locked_bytes / GIB,
                expert_gib,
            )
        else:
            log.info(
                "RAM keeps %.1f of the experts' %.1f GiB, and none that VRAM has; the rest is read from the drive, and "
                "misses go to the CPU",
                plan.expert_ram_bytes / GIB,
                expert_gib,
            )
        if plan.prefix_cache.frames and not cache.is_locked:
            log.info("the conversation store is not page-locked, so switching conversations is slower")

    def _homes(self, weights: HostWeights) -> tuple[int, ...]:
        unlocked = abi.AT_DRIVE if self._blueprint.plan.has_little_ram else abi.AT_RAM
        layers = range(len(self._blueprint.program.layers))
        return tuple(abi.AT_LOCKED if weights.is_locked(layer) else unlocked for layer in layers)
