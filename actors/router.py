"""The router owns the expert table, the usage scores and the split of misses between PCIe and the CPU."""

import contextlib
import logging
from collections.abc import Sequence

import trio

from strata.actors.messages import Inboxes, PoolSpeed, ReportSpeed, Swapped, Swaps, Traced
from strata.blueprint import Blueprint
from strata.expert_cache import ExpertCache, pcie_share

log = logging.getLogger(__name__)
_WINDOWS_PER_REPORT = 64
# Until they are measured, in bytes a second.
_LINK_SPEED, _CORE_SPEED = 20e9, 3e9
_TELLING_BYTES = 1 << 28  # smaller batches of swaps time the call more than the link


class Router:
    def __init__(self, inboxes: Inboxes, blueprint: Blueprint, homes: Sequence[int]) -> None:
        self._inboxes, self._pinned_share = inboxes, blueprint.settings.pcie_frac
        self._cache = ExpertCache(blueprint.program.shape, blueprint.plan, homes) if blueprint.device else None
        self._link_speed, self._pool_speed = _LINK_SPEED, _CORE_SPEED * len(blueprint.cpus)
        self._windows = 0

    @property
    def _share(self) -> float:
        return pcie_share(self._link_speed, self._pool_speed) if self._pinned_share is None else self._pinned_share

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Has started once the cache is full. Without a GPU there is nothing to place, and it only takes the traces."""
        inboxes, cache = self._inboxes, self._cache
        if cache:
            await inboxes.loader.send(Swaps(cache.first_fill()))
            self._handle(await inboxes.router.receive(), cache)
            log.info(
                "expert cache filled at %.1f GB/s; PCIe takes %.0f%% of the misses",
                self._link_speed / 1e9,
                100 * self._share,
            )
            for _ in range(2):
                inboxes.placements.send_nowait(cache.publish(self._share))
        task_status.started()
        while True:
            message = await inboxes.router.receive()
            if cache:
                self._handle(message, cache)

    def _handle(self, message: Traced | Swapped | PoolSpeed, cache: ExpertCache) -> None:
        match message:
            case Traced(picks, placement):
                if swaps := cache.observe(picks, placement):
                    self._inboxes.loader.send_nowait(Swaps(swaps))
                if placement:
                    self._inboxes.placements.send_nowait(cache.publish(self._share))
                self._windows += 1
                if self._windows % _WINDOWS_PER_REPORT == 0:
                    with contextlib.suppress(trio.WouldBlock):
                        self._inboxes.pool.send_nowait(ReportSpeed())
            case Swapped(swaps, size_bytes, seconds):
                cache.swapped(swaps)
                if size_bytes >= _TELLING_BYTES:
                    self._link_speed = size_bytes / seconds
            case PoolSpeed(bytes_per_s):
                self._pool_speed = bytes_per_s
