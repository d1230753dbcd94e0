"""The router, which owns the expert cache's table and scores, and the split of misses between PCIe and the CPU.

It learns from each window's trace, orders swaps, and keeps the verifier supplied with placements. It does not choose a
token's experts: the model does that, on the GPU.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import trio

from strata.actors.channels import RouterEnds, ToRouter
from strata.actors.messages import (
    AwaitSwaps,
    Borrow,
    ExpertsUsed,
    MeasureDecoding,
    Report,
    Swapped,
    Swaps,
    Traced,
    Tune,
)
from strata.experts.cache import ExpertCache
from strata.experts.costs import PcieSpeed, PoolSpeed, SwapCost, pcie_share
from strata.experts.placement import Swap, Trace
from strata.experts.profile import learned_path, write_profile
from strata.experts.slots import PLACEMENTS
from strata.kernels import abi
from strata.kernels.devices.base import Device
from strata.kernels.sizes import ceil_div
from strata.planning.blueprint import Blueprint
from strata.planning.card import ReserveWatch
from strata.scheduling.statistics import RouterStatistics, StageStatistics

log = logging.getLogger(__name__)

_WINDOWS_PER_CHECK = 64  # of the pool's speed and the free VRAM
_WINDOWS_PER_SAVE = 1 << 14  # of the expert profile
_LEAST_WINDOWS_TO_SAVE = 64  # Fewer would replace a learned profile with noise.
_WINDOWS_PER_SWAP_LIMIT = 4  # --adapt-swaps counts as the C++ Strata does, which swaps after every fourth window.
_ROUTES = abi.BY_SKIP + 1


def _by_stage(cache: ExpertCache, swaps: list[Swap]) -> defaultdict[int, list[Swap]]:
    swaps_by_stage = defaultdict(list)
    for swap in swaps:
        swaps_by_stage[int(cache.stage_of[swap.expert])].append(swap)
    return swaps_by_stage


class Router:
    """Without a GPU there is no cache, and the router only answers for its statistics."""

    def __init__(self, ends: RouterEnds, blueprint: Blueprint, homes: Sequence[int], devices: Sequence[Device]) -> None:
        program = blueprint.program
        self._ends = ends
        self._blueprint = blueprint
        self._cache: ExpertCache | None = None
        if devices:
            reservation = program.limits.reservation((), ())
            for_the_first_request = tuple(stage.reserved_ranges(reservation) for stage in program.stages)
            layout = blueprint.plan.expert_cache
            most_swaps = ceil_div(blueprint.settings.adapt_swaps, _WINDOWS_PER_SWAP_LIMIT)
            self._cache = ExpertCache(
                program.shape, layout, homes, blueprint.profile, for_the_first_request, most_swaps
            )
        self._reserve_watches = [ReserveWatch(device, blueprint.settings.vram_reserve_mib) for device in devices]
        self._layers_of_stages = [
            slice(stage.program.own_layers.start, stage.program.own_layers.stop) for stage in blueprint.stages
        ]
        self._fixed_pcie_share = blueprint.settings.pcie_frac
        self._pcie = [PcieSpeed() for _ in devices]  # each swapper's latest estimate
        self._pool = PoolSpeed.guess(len(blueprint.pool.cpus))  # the CPU pool's latest estimate
        self._swap_cost = SwapCost()
        self._picks_by_route = np.zeros((len(devices), _ROUTES), np.int64)  # of each stage
        self._windows = 0
        self._swaps_awaited: AwaitSwaps | None = None
        self._last_swaps = 0  # These were ordered after the last trace, so they ran beside the next window.

    @property
    def _pcie_shares(self) -> list[float]:
        """The stages take turns, so each has the whole pool beside its own link."""
        if self._fixed_pcie_share is not None:
            return [self._fixed_pcie_share] * len(self._pcie)
        return [pcie_share(pcie, self._pool) for pcie in self._pcie]

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Counts as started once the cache is full. When it is cancelled, it saves what it has learned."""
        if self._cache:
            await self._fill(self._cache)
        task_status.started()
        try:
            async for message in self._ends.inbox:
                if isinstance(message, Report):
                    message.answer.send_nowait(self._statistics())
                elif self._cache:
                    await self._take(self._cache, message)
        finally:
            self._save_profile()

    async def _fill(self, cache: ExpertCache) -> None:
        """Fills the cache, one card after another, so that each link is timed alone as windows will use it."""
        swaps_by_stage = _by_stage(cache, cache.first_fill())
        for stage in self._blueprint.stages:
            await self._fill_stage(cache, stage.number, swaps_by_stage[stage.number])
            log.info(
                "expert cache filled%s; PCIe carries %.1f GB/s and takes %.0f%% of the misses",
                stage.on_card,
                self._pcie[stage.number].fetch_bytes_per_s / 1e9,
                100 * self._pcie_shares[stage.number],
            )
        for _ in range(PLACEMENTS):
            self._ends.placements.send_nowait(cache.publish(self._pcie_shares))

    async def _fill_stage(self, cache: ExpertCache, stage: int, swaps: list[Swap]) -> None:
        """With little RAM, each batch of experts leaves RAM before the next comes."""
        has_little_ram = self._blueprint.plan.has_little_ram
        batch_size = self._blueprint.program.shape.experts if has_little_ram else max(len(swaps), 1)
        for first in range(0, len(swaps), batch_size):
            await self._ends.loader.send(Swaps(stage, np.array(swaps[first : first + batch_size])))
            await self._take(cache, await self._ends.inbox.receive())
            if has_little_ram:
                await self._ends.loader.send(
                    ExpertsUsed(np.zeros(0, np.intp), cache.table.copy(), cache.usage.expected())
                )

    async def _take(self, cache: ExpertCache, message: ToRouter) -> None:
        match message:
            case Traced(trace=None, placement=placement) if placement:
                cache.take_back(placement, landed={})
                self._ends.placements.send_nowait(cache.publish(self._pcie_shares))
            case Traced(trace=Trace() as trace):
                await self._learn_from_window(cache, trace, message)
            case Borrow(ranges):
                cache.lend(ranges)
            case Swapped():
                cache.swapped(message.swaps.tolist())
                self._pcie[message.stage] = message.pcie
            case PoolSpeed():
                self._pool = message
            case Tune(settings):
                self._fixed_pcie_share = settings.pcie_frac
            case AwaitSwaps():
                self._swaps_awaited = message
        if self._swaps_awaited and not cache.is_swapping:
            self._swaps_awaited.are_complete.set()
            self._swaps_awaited = None

    async def _learn_from_window(self, cache: ExpertCache, trace: Trace, window: Traced) -> None:
        routes = np.zeros(_ROUTES, np.int64)
        for stage, layers in enumerate(self._layers_of_stages):
            own_routes = np.bincount(trace.picks["route"][:, layers].ravel(), minlength=_ROUTES)
            self._picks_by_route[stage] += own_routes
            routes += own_routes
        self._swap_cost.add(
            len(trace.picks), routes[abi.BY_FETCH], routes[abi.BY_CPU], self._last_swaps, window.seconds
        )
        swaps = cache.observe(trace, window.placement, self._swap_cost.in_misses)
        self._last_swaps = len(swaps)
        if window.placement:
            self._ends.placements.send_nowait(cache.publish(self._pcie_shares))

        for stage, own_swaps in _by_stage(cache, swaps).items():
            overlaps = self._blueprint.settings.adapt_overlap
            await self._ends.loader.send(Swaps(stage, np.array(own_swaps), holds_up_decoding=not overlaps))
        if self._blueprint.plan.has_little_ram:
            on_cpu = trace.experts(self._blueprint.program.shape)[trace.flat("route") == abi.BY_CPU]
            await self._ends.loader.send(ExpertsUsed(on_cpu, cache.table.copy(), cache.usage.expected()))

        self._windows += 1
        if self._windows % _WINDOWS_PER_SAVE == 0:
            self._save_profile()
        if self._windows % _WINDOWS_PER_CHECK == 0:
            self._check_the_machine()

    def _check_the_machine(self) -> None:
        for stage, watch in zip(self._blueprint.stages, self._reserve_watches, strict=True):
            if warning := watch.check(trio.current_time()):
                log.warning("%s", f"GPU {stage.card.number}: {warning}" if stage.program.limits.split else warning)
        with contextlib.suppress(trio.WouldBlock):  # The pool may be waiting for the router, so do not wait for it.
            self._ends.pool.send_nowait(MeasureDecoding())
        if self._blueprint.settings.decode_timing:
            log.info(
                "tuning: pool %.1f GB/s, PCIe share %s, a swap costs %.2f misses",
                self._pool.decode_bytes_per_s / 1e9,
                " and ".join(f"{share:.2f}" for share in self._pcie_shares),
                self._swap_cost.in_misses,
            )

    def _statistics(self) -> RouterStatistics:
        table = self._cache.table.copy() if self._cache else None
        stages = map(StageStatistics, map(tuple, self._picks_by_route.tolist()), self._pcie_shares)
        return RouterStatistics(table, tuple(stages))

    def _save_profile(self) -> None:
        blueprint = self._blueprint
        wanted = blueprint.settings.expert_profile_save
        if not self._cache or wanted == "off" or self._windows < _LEAST_WINDOWS_TO_SAVE:
            return
        path = learned_path(blueprint.files) if wanted == "auto" else Path(wanted).expanduser()
        try:
            write_profile(path, blueprint.program.shape, self._cache.usage.ranking(), blueprint.plan.expert_cache.slots)
        except OSError as error:
            log.warning("the expert profile was not saved to %s: %s", path, error)
