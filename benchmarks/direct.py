"""Runs windows on a back end without the actors, to see whole logits and to place experts at will."""

import contextlib
import select
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from strata.errors import EngineError
from strata.experts.cache import ExpertCache, Swap
from strata.kernels.abi import C
from strata.kernels.devices import pool as native
from strata.planning.blueprint import Blueprint
from strata.runtime.backend import Backend, Flight
from strata.runtime.host_weights import HostWeights
from strata.scheduling.runs import Run


class Direct:
    def __init__(self, blueprint: Blueprint, weights: HostWeights, pool: native.Pool) -> None:
        self.blueprint, self.pool, self._weights = blueprint, pool, weights
        self.backend = Backend(blueprint, weights, pool)
        if blueprint.device:
            program = blueprint.program
            homes = [C.AT_LOCKED] * len(program.layers)
            self.cache = ExpertCache(program.shape, blueprint.plan, homes, blueprint.profile, program.stretches)
            self._swap(self.cache.first_fill())

    def _swap(self, swaps: list[Swap]) -> None:
        assert self.blueprint.device
        rows = np.array(swaps, np.int64).reshape(-1, 2)
        self.blueprint.device.copy_ahead(self._weights.copies(rows, self.backend.arena).tolist())
        self.blueprint.device.finish_copies()
        self.cache.swapped(swaps)

    def placed_window(self, runs: list[Run], placement: NDArray[np.uint32] | None) -> Flight:
        flight = self.backend.start(runs, placement)
        select.select([self.pool.done_fd], [], [])
        self.pool.acknowledge()
        if self.backend.fault:
            raise EngineError(f"the window ended with fault {self.backend.fault}")
        return flight

    def window(self, runs: list[Run]) -> Flight:
        """On a GPU, the cache learns from it."""
        if not self.blueprint.device:
            return self.placed_window(runs, None)
        share = self.blueprint.settings.pcie_frac
        placement = self.cache.publish(0.5 if share is None else share)
        flight = self.placed_window(runs, placement.words)
        self._swap(self.cache.observe(flight.trace(), placement, swap_cost=1))
        return flight


@contextlib.contextmanager
def open_direct(blueprint: Blueprint, instruction_set: str | None = None) -> Iterator[Direct]:
    with contextlib.ExitStack() as owned:
        weights = owned.enter_context(contextlib.closing(HostWeights(blueprint.program)))
        if blueprint.device:
            owned.callback(blueprint.device.close)
            weights.lock_experts(blueprint.device)
        pool = native.Pool(instruction_set or native.instruction_sets()[0], blueprint.pool.cpus)
        yield Direct(blueprint, weights, owned.enter_context(contextlib.closing(pool)))
