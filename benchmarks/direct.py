"""Runs decode windows on a back end without the actors, to see whole logits and to place experts at will."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError
from strata.experts.cache import ExpertCache
from strata.experts.placement import Swap
from strata.kernels import abi
from strata.kernels.devices.base import Device
from strata.kernels.devices.pool import Calls, Pool, instruction_sets
from strata.kernels.threads import never_cancelled
from strata.planning.blueprint import Blueprint
from strata.runtime.cache_memory import FrameMemory
from strata.runtime.loading import Loaded, ModelMemory
from strata.runtime.window_buffers import WindowBuffers
from strata.scheduling.pictures import Rows
from strata.scheduling.runs import Run
from strata.text.pictures import Pixels

_DEFAULT_PCIE_SHARE = 0.5


def run_on_pool(pool: Pool, calls: Calls) -> None:
    """Runs steps that need no GPU on the CPU pool, and blocks until they have ended."""
    mailbox = abi.Mailbox()
    pool.run(calls, ctypes.addressof(mailbox))


class Direct:
    """A loaded model that runs one window at a time, and blocks until it has ended."""

    def __init__(self, blueprint: Blueprint, loaded: Loaded, pool: Pool) -> None:
        self.blueprint = blueprint
        self.loaded = loaded
        self.backend = loaded.backend
        self.pool = pool
        self._cache = None
        if blueprint.has_gpu:
            program = blueprint.program
            layout = blueprint.plan.expert_cache
            lent = tuple(tuple(stage.sequence_ranges.values()) for stage in program.stages)
            self._cache = ExpertCache(program.shape, layout, loaded.homes, blueprint.profile, lent)
            self._swap(self._cache, self._cache.first_fill())

    def _swap(self, cache: ExpertCache, swaps: list[Swap]) -> None:
        rows = np.array(swaps, np.int64).reshape(-1, len(Swap._fields))
        experts, _places = rows.T
        for stage, device in enumerate(self.backend.devices):
            own_rows = rows[cache.stage_of[experts] == stage]
            device.queue_copies(self.loaded.weights.copies_for(own_rows, self.backend.memory.arenas[stage]).tolist())
            device.finish_copies()
        cache.swapped(swaps)

    def placed_window(self, runs: Sequence[Run], placement: NDArray[np.uint32] | None) -> WindowBuffers:
        """Runs a window with the words of a placement that the caller has made."""
        window = self.backend.run(runs, placement)
        if self.backend.fault:
            raise EngineError(f"the window ended with fault {self.backend.fault}")
        return window

    def picture_rows(self, pixels: Pixels) -> Rows:
        """Takes a picture through the vision tower. With a GPU, the arena must have room for it beside the experts."""
        backend = self.backend
        assert backend.tower
        backend.tower.begin(pixels)
        for stage in range(backend.tower.stages):
            backend.tower.start(stage)
            while not (backend.is_idle() if backend.devices else backend.window_ended.take()):
                backend.window_ended.wait_blocking(timeout_s=0 if backend.devices else 1)
        return backend.tower.take_rows()

    def window(self, runs: Sequence[Run]) -> WindowBuffers:
        """Runs a window. With a GPU, the expert cache places its experts and learns from it."""
        if not self._cache:
            return self.placed_window(runs, None)
        share = self.blueprint.settings.pcie_frac
        placement = self._cache.publish([_DEFAULT_PCIE_SHARE if share is None else share] * len(self.backend.devices))
        window = self.placed_window(runs, placement.words)
        self._swap(self._cache, self._cache.observe(window.trace(), placement, swap_cost=1))
        return window


@contextlib.contextmanager
def open_direct(
    blueprint: Blueprint, devices: Sequence[Device], instruction_set: str | None = None
) -> Iterator[Direct]:
    """Loads a model. Leaving closes the devices."""
    with (
        contextlib.closing(FrameMemory(blueprint.program, blueprint.plan.prefix_cache.frames)) as frames,
        contextlib.closing(ModelMemory(blueprint, devices, frames)) as memory,
        contextlib.closing(Pool(instruction_set or instruction_sets()[0], blueprint.pool.cpus)) as pool,
    ):
        yield Direct(blueprint, memory.load(pool, never_cancelled), pool)
