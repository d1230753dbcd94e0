"""The router owns the expert table, the usage scores and the split of misses between PCIe and the CPU."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import trio

from strata.actors.messages import Borrow, Inboxes, PoolSpeed, Report, ReportSpeed, Swapped, Swaps, Traced, Tune, Used
from strata.experts.cache import ExpertCache, Placement, Trace
from strata.experts.costs import CORE_SPEED, LINK_SPEED, SwapCost, fetch_speed, pcie_share
from strata.experts.profile import learned_path, write_profile
from strata.experts.slots import PLACEMENTS
from strata.kernels.abi import C
from strata.planning.blueprint import Blueprint
from strata.planning.card import ReserveWatch
from strata.scheduling.statistics import RouterStatistics

log = logging.getLogger(__name__)
_WINDOWS_PER_REPORT, _WINDOWS_PER_SAVE = 64, 1 << 14
_TELLING_BYTES = 1 << 28  # smaller batches of swaps time the call more than the link


class Router:
    def __init__(self, inboxes: Inboxes, blueprint: Blueprint, homes: Sequence[int]) -> None:
        self._inboxes, self._blueprint, self._pinned_share = inboxes, blueprint, blueprint.settings.pcie_frac
        program = blueprint.program
        lent = program.lent(program.limits.holding((), ()))
        self._cache = (
            ExpertCache(program.shape, blueprint.plan, homes, blueprint.profile, lent) if blueprint.device else None
        )
        self._link_speed, self._pool_speed = LINK_SPEED, CORE_SPEED * len(blueprint.pool.cpus)
        self._swap_cost, self._has_little_ram = SwapCost(), blueprint.plan.cached_bytes is not None
        self._reserve = ReserveWatch(blueprint.device, blueprint.settings) if blueprint.device else None
        self._windows = self._last_swaps = 0
        self._picks = np.zeros(C.BY_SKIP + 1, np.int64)  # by route
        self._for_loader: list[Swaps | Used] = []

    @property
    def _share(self) -> float:
        return pcie_share(self._link_speed, self._pool_speed) if self._pinned_share is None else self._pinned_share

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Has started once the cache is full. Without a GPU there is nothing to place, and it only takes the traces."""
        inboxes, cache = self._inboxes, self._cache
        if cache:
            await self._fill(cache)
            log.info(
                "expert cache filled; PCIe carries %.1f GB/s and takes %.0f%% of the misses",
                self._link_speed / 1e9,
                100 * self._share,
            )
            for _ in range(PLACEMENTS):
                inboxes.placements.send_nowait(cache.publish(self._share))
        task_status.started()
        try:
            while True:
                message = await inboxes.router.receive()
                if isinstance(message, Report):
                    table = cache.table.copy() if cache else None
                    message.answer.send_nowait(RouterStatistics(table, tuple(self._picks.tolist()), self._share))
                elif cache:
                    self._handle(message, cache)
                while self._for_loader:
                    await inboxes.loader.send(self._for_loader.pop(0))
        finally:
            self._save_profile()

    async def _fill(self, cache: ExpertCache) -> None:
        """With little RAM, a batch at a time, so that each leaves RAM before the next comes."""
        swaps = cache.first_fill()
        size = self._blueprint.program.shape.experts if self._has_little_ram else max(len(swaps), 1)
        for first in range(0, len(swaps), size):
            await self._inboxes.loader.send(Swaps(np.array(swaps[first : first + size])))
            self._handle(await self._inboxes.router.receive(), cache)
            if self._has_little_ram:
                await self._inboxes.loader.send(Used(np.zeros(0, np.intp), cache.table.copy(), cache.expected))

    def _save_profile(self) -> None:
        blueprint, wanted = self._blueprint, self._blueprint.settings.expert_profile_save
        if self._cache and wanted != "off" and self._windows >= _WINDOWS_PER_REPORT:
            path = learned_path(blueprint.files) if wanted == "auto" else Path(wanted).expanduser()
            try:
                write_profile(path, blueprint.program.shape, self._cache.ranking(), blueprint.plan.slots)
            except OSError as error:
                log.warning("the expert profile was not saved to %s: %s", path, error)

    def _handle(self, message: Traced | Borrow | Swapped | PoolSpeed | Report | Tune, cache: ExpertCache) -> None:
        match message:
            case Traced(trace, placement, seconds):
                if trace:
                    self._observe(cache, trace, placement, seconds)
                elif placement:
                    cache.take_back(placement, {})
                if placement:
                    self._inboxes.placements.send_nowait(cache.publish(self._share))
            case Borrow(stretches):
                cache.lend(stretches)
            case Swapped(swaps, size_bytes, seconds):
                cache.swapped(swaps.tolist())
                if size_bytes >= _TELLING_BYTES:
                    self._link_speed = fetch_speed(size_bytes, 3 * len(swaps), seconds)
            case PoolSpeed(bytes_per_s):
                self._pool_speed = bytes_per_s
            case Tune(settings):
                self._pinned_share = settings.pcie_frac

    def _observe(self, cache: ExpertCache, trace: Trace, placement: Placement | None, seconds: float) -> None:
        """The swaps that were ordered at the last trace ran beside this window."""
        routes = np.bincount(trace.picks["route"].ravel(), minlength=len(self._picks)).tolist()
        self._picks += routes
        self._swap_cost.add(len(trace.picks), routes[C.BY_FETCH], routes[C.BY_CPU], self._last_swaps, seconds)
        if swaps := cache.observe(trace, placement, self._swap_cost.in_misses):
            self._for_loader.append(Swaps(np.array(swaps)))
        if self._has_little_ram:
            on_cpu = trace.experts(self._blueprint.program.shape)[trace.flat("route") == C.BY_CPU]
            self._for_loader.append(Used(on_cpu, cache.table.copy(), cache.expected))
        self._windows, self._last_swaps = self._windows + 1, len(swaps)
        if self._windows % _WINDOWS_PER_SAVE == 0:
            self._save_profile()
        if self._windows % _WINDOWS_PER_REPORT == 0:
            self._report()

    def _report(self) -> None:
        if self._reserve and (warning := self._reserve.check()):
            log.warning("%s", warning)
        with contextlib.suppress(trio.WouldBlock):
            self._inboxes.pool.send_nowait(ReportSpeed())
        if self._blueprint.settings.decode_timing:
            log.info(
                "tuning: pool %.1f GB/s, PCIe share %.2f, a swap costs %.2f misses",
                self._pool_speed / 1e9,
                self._share,
                self._swap_cost.in_misses,
            )
