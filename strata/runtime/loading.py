"""Loads a model as its blueprint says. This takes seconds or minutes, in a thread, and can be cancelled.

The order matters. What the engine cannot do without is allocated first. Only then are the experts and the prefix cache
page-locked, as far as the driver allows: under WSL2 and Windows it locks only so much, and once that is used up, every
other allocation fails too. Windows may tell that budget. Otherwise it is found by locking until the driver refuses.
The first device does the locking for all.
"""

import contextlib
import logging
import math
import sys
from collections.abc import Sequence

import attrs
import numpy as np

from strata.experts.locking import choose_locked
from strata.kernels import abi
from strata.kernels.devices.base import CardInUseError, Device, PageLockError
from strata.kernels.devices.pool import Pool
from strata.kernels.sizes import GIB, MIB, ceil_div
from strata.kernels.steps import Buffer, Kind
from strata.kernels.system import AnonymousMemory
from strata.kernels.threads import CancellationCheck, meanwhile
from strata.machine.folders import cache_folder
from strata.planning.blueprint import Blueprint
from strata.planning.memory import SPARE_RAM_BYTES, bytes_of
from strata.runtime.backend import Backend
from strata.runtime.cache_memory import FrameMemory, PrefixCacheMemory
from strata.runtime.host_weights import HostWeights
from strata.runtime.memory import ProgramMemory

log = logging.getLogger(__name__)

# This much is always left unlocked, for the graphs and for the driver's own needs.
_LEAST_RESERVE_BYTES = 128 * MIB
# The desktop shares the driver's limit. Where there is a limit, this share of it is left as well.
_RESERVE_SHARE = 1 / 8
_MOST_RESERVE_BYTES = 4 * GIB

_MAPPING_THREADS = 8


def _less_reserve(limit_bytes: int) -> int:
    return limit_bytes - min(math.ceil(_RESERVE_SHARE * limit_bytes), _MOST_RESERVE_BYTES)


def _lockable_bytes(devices: Sequence[Device]) -> int:
    """Returns how much more may be locked, as far as the system tells. Each card maps it all."""
    budgets = filter(None, (device.budget() for device in devices))
    return min((_less_reserve(budget.lockable_bytes) for budget in budgets), default=sys.maxsize)


def _check_vram_budget(device: Device) -> None:
    """Windows would move the excess into RAM, and every window would then read it over PCIe."""
    budget = device.budget()
    if budget and budget.vram_bytes < 0:
        raise CardInUseError(f"it is {ceil_div(-budget.vram_bytes, MIB)} MiB over the VRAM that Windows grants it")


@attrs.frozen
class Loaded:
    """A model in memory. The actors divide it among themselves."""

    weights: HostWeights
    backend: Backend
    homes: tuple[int, ...]  # window.h's place of each expert while it is not in VRAM


class ModelMemory:
    """Owns the memory that `load` takes, even if that fails half-way. Close it once the pool's threads have ended."""

    def __init__(self, blueprint: Blueprint, devices: Sequence[Device], frames: FrameMemory) -> None:
        self._blueprint = blueprint
        self._frames = frames
        self._devices = devices
        self._owned = contextlib.ExitStack()
        self._loaded: Loaded | None = None  # The pool's threads read what this holds, so it is kept until `close`.

    def close(self) -> None:
        """Closes the devices too, since pages must be unlocked before they are unmapped."""
        for device in reversed(self._devices):
            device.close()
        self._owned.close()
        self._loaded = None

    def load(self, pool: Pool, check_cancelled: CancellationCheck) -> Loaded:
        """Raises DeviceError, OSError or SetupError."""
        blueprint = self._blueprint
        program = blueprint.program
        devices = self._devices
        weights = self._owned.enter_context(contextlib.closing(HostWeights(program)))
        if blueprint.plan.has_little_ram:
            weights.read_only_as_asked()
        read_at_start = self._tensors_read_at_start()
        for buffer in read_at_start:
            check_cancelled()
            weights.read_ahead(buffer, range(buffer.size_bytes))
        with meanwhile(weights.map_now, read_at_start, _MAPPING_THREADS):
            memory = ProgramMemory(program, blueprint.plan, weights.host_addresses(), devices, check_cancelled)
            for stage, device in zip(blueprint.stages, devices, strict=True):
                device.load_kernels(stage.launches, cache_folder() / "kernels", check_cancelled)
        cache = PrefixCacheMemory(program, self._frames, memory)
        if devices:
            if devices[0].card.locks_in_place:
                self._lock(devices[0], weights, cache, check_cancelled)
            else:
                self._copy_experts_into_drivers_ram(devices[0], weights, check_cancelled)
            self._log_locks(weights, cache)
            memory.add_locked_experts(weights)
        backend = Backend(blueprint, memory, cache, devices, pool, check_cancelled)
        for device in devices:
            _check_vram_budget(device)
        self._loaded = Loaded(weights, backend, self._homes(weights))
        return self._loaded

    def _tensors_read_at_start(self) -> list[Buffer]:
        """Returns the dense weights, and then the experts too if RAM can hold them."""
        blueprint = self._blueprint
        program = blueprint.program
        kinds = [Kind.WEIGHTS]
        if not blueprint.plan.has_little_ram and bytes_of(program, Kind.WEIGHTS, Kind.EXPERTS) < blueprint.ram_bytes:
            kinds.append(Kind.EXPERTS)
        return [buffer for kind in kinds for buffer in program.tensors if buffer.kind is kind]

    def _lock(
        self, device: Device, weights: HostWeights, cache: PrefixCacheMemory, check_cancelled: CancellationCheck
    ) -> None:
        """Page-locks the experts and then the prefix cache, and leaves the driver a reserve."""
        reserve = self._owned.enter_context(contextlib.closing(AnonymousMemory(_LEAST_RESERVE_BYTES)))
        if device.lock(reserve.address, reserve.size_bytes, read_only=False) is None:
            return
        has_little_ram = self._blueprint.plan.has_little_ram
        if not has_little_ram:
            self._lock_experts(device, weights, check_cancelled)
        has_room_for_cache = self._frames.ram.size_bytes <= _lockable_bytes(self._devices)
        if (has_little_ram or weights.is_locked.all()) and has_room_for_cache:
            cache.lock(device, check_cancelled)
        if cache.is_locked or not self._frames.frames:
            self._lock_tower(device, weights)
        device.unlock(reserve.address)
        reserve.close()

    def _copy_experts_into_drivers_ram(
        self, device: Device, weights: HostWeights, check_cancelled: CancellationCheck
    ) -> None:
        """Is `_lock` for a card that cannot lock in place. The prefix cache outlives the device, and stays unlocked."""
        try:
            reserve = device.allocate_shared(_LEAST_RESERVE_BYTES)
        except PageLockError:
            return
        if not self._blueprint.plan.has_little_ram:
            self._lock_experts(device, weights, check_cancelled)
        device.free_shared(reserve.host_address)

    def _lock_tower(self, device: Device, weights: HostWeights) -> None:
        """The vision tower is seldom read, so it is locked only in RAM that nothing else has a use for."""
        program = self._blueprint.program
        planned_bytes = bytes_of(program, Kind.EXPERTS, Kind.SHARED) + self._frames.ram.size_bytes + SPARE_RAM_BYTES
        room_bytes = min(self._blueprint.ram_bytes - planned_bytes, _lockable_bytes(self._devices))
        if weights.is_locked.all() and bytes_of(program, Kind.TOWER) <= room_bytes:
            weights.lock_tower(device)

    def _lock_experts(self, device: Device, weights: HostWeights, check_cancelled: CancellationCheck) -> None:
        """Locks all the experts in place if it can, and otherwise copies of as many as fit."""
        blueprint = self._blueprint
        program = blueprint.program
        room_bytes = _lockable_bytes(self._devices)
        if bytes_of(program, Kind.EXPERTS) <= room_bytes:
            limit_bytes = weights.lock_in_place(device, check_cancelled)
            if limit_bytes is None:
                return
            if limit_bytes > 0:
                room_bytes = _less_reserve(limit_bytes)

        shape = program.shape
        slot_bytes = np.array([layer.slot_bytes for layer in program.layers])
        expert_bytes = slot_bytes[shape.layers_of(np.arange(shape.all_experts))]
        while True:
            chosen = choose_locked(
                shape, expert_bytes, blueprint.profile, blueprint.plan.expert_cache.slots, room_bytes
            )
            limit_bytes = weights.lock_copies(device, chosen, check_cancelled)
            if limit_bytes is None:
                return
            room_bytes = _less_reserve(min(limit_bytes, room_bytes))

    def _log_locks(self, weights: HostWeights, cache: PrefixCacheMemory) -> None:
        plan = self._blueprint.plan
        expert_gib = bytes_of(self._blueprint.program, Kind.EXPERTS) / GIB
        if plan.expert_ram_bytes is None:
            log.info(
                "%.1f of %.1f GiB of experts are page-locked; misses among any others go to the CPU",
                min(weights.locked_bytes / GIB, expert_gib),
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
        return tuple(np.where(weights.is_locked, abi.AT_LOCKED, unlocked).tolist())
