"""The verifier's part in a prompt pass: takes it through one layer at a time, and brings that layer's missing experts.

As many as the link can carry during the layer's dense steps are fetched before the routing is known. Of the others only
those that were picked are fetched, or computed by the pool. No window is in flight meanwhile.
"""

import logging
import time
from typing import Any

import attrs
import numpy as np
import trio
from numpy.typing import NDArray

from strata.actors.messages import Inboxes, Swaps
from strata.backend import Backend
from strata.batching import Reading
from strata.blueprint import Blueprint
from strata.expert_cache import Swap
from strata.kernels.abi import C
from strata.kernels.driver import CudaError
from strata.kernels.native import Pool
from strata.prompt_pass import PromptPasses
from strata.prompt_plan import MissSplit, PassPlan
from strata.prompt_program import PromptExperts

log = logging.getLogger(__name__)
_ROW_S = 1e-6  # of a layer's dense steps, until they are timed


@attrs.define
class Pass:
    reading: Reading
    plan: PassPlan
    spans: list[Any]
    dense_s: float
    layer: int = 0


@attrs.define
class _Staging:
    """The missing experts of one layer."""

    first: int  # the number of the layer's first expert
    slot_bytes: int
    slots: NDArray[np.uint32]
    absent: NDArray[np.bool_]
    places: NDArray[np.uint32]  # of those that are staged, or on their way
    used: int = 0
    in_flight: int = 0

    @property
    def unstaged(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.absent & (self.places == C.AT_DRIVE))


class PromptReader:
    def __init__(self, inboxes: Inboxes, backend: Backend, pool: Pool, blueprint: Blueprint) -> None:
        assert blueprint.prompt
        self._inboxes, self._backend, self._pool, self._program = inboxes, backend, pool, blueprint.program
        self._layers, self._passes = blueprint.prompt.layers, PromptPasses(blueprint, backend, pool)
        self._split = MissSplit(blueprint.settings.prefill_cpu_share, len(blueprint.pool.cpus))
        self._most_shared_rows = blueprint.settings.prefill_cpu_share_max

    def begin(self, reading: Reading, plan: PassPlan) -> Pass:
        """The plan's stretch of the arena is borrowed."""
        return Pass(reading, plan, self._passes.begin(reading, plan), _ROW_S * plan.rows)

    async def read_layer(self, one: Pass, table: NDArray[np.uint32]) -> bool:
        """Returns, with the device idle, whether the pass is complete. Sets the back end's fault if a read fails."""
        layer, passes = self._layers[one.layer], self._passes
        staging = self._staging(layer.experts.layer, one.plan, table) if layer.experts else None
        for span in one.spans:
            if layer.ngram_rows:
                await self._idle()
                passes.start_pool(layer.ngram_rows, span)
                await self._pool_done()
            began = time.perf_counter()
            passes.run(layer.steps, span)
            if layer.experts and staging:
                if span is one.spans[0]:
                    ahead = int(1.1 * one.dense_s * self._split.link_speed / staging.slot_bytes)
                    await self._stage(staging, staging.unstaged[: None if len(one.spans) > 1 else ahead])
                await self._experts(one, layer.experts, staging, span, began)
        await self._idle()
        passes.read_clocks()
        one.layer += 1
        if one.layer == len(self._layers) and passes.stage_us:
            stages = "".join(f"\n  {name:24}{us / 1000:9.1f}" for name, us in passes.stage_us.items())
            log.info("prompt timing: %s, %.1f ms on the GPU%s", one.plan, passes.stage_us.total() / 1000, stages)
            passes.stage_us.clear()
        return one.layer == len(self._layers)

    def _staging(self, layer: int, plan: PassPlan, table: NDArray[np.uint32]) -> _Staging:
        numbers, slot_bytes = self._program.shape.numbers(layer), self._program.layers[layer].slot_bytes
        offsets = np.arange(plan.staging.start, plan.staging.stop - slot_bytes + 1, slot_bytes)
        own = table[numbers.start : numbers.stop]
        self._passes.set_places(0, own)
        return _Staging(
            numbers.start, slot_bytes, C.AT_VRAM + offsets // C.SLOT_UNIT, own < C.AT_VRAM, np.zeros_like(own)
        )

    async def _stage(self, staging: _Staging, experts: NDArray[np.intp]) -> NDArray[np.intp]:
        """Starts to fetch as many as have room, and returns the others."""
        places = staging.slots[staging.used :][: len(experts)]
        experts, left = experts[: len(places)], experts[len(places) :]
        if len(experts):
            staging.places[experts], staging.used = places, staging.used + len(places)
            swaps = list(map(Swap, (staging.first + experts).tolist(), places.tolist()))
            await self._inboxes.loader.send(Swaps(swaps, for_pass=True))
            staging.in_flight += 1
        return left

    async def _experts(self, one: Pass, experts: PromptExperts, staging: _Staging, span: Any, began: float) -> None:
        passes, wanted = self._passes, staging.unstaged
        counts = on_pool = wanted[:0]
        if len(wanted):
            await self._idle()
            one.dense_s = time.perf_counter() - began
            picks = passes.picks(span.count * self._program.shape.used)
            counts = np.bincount(picks, minlength=len(staging.absent))
            wanted = wanted[counts[wanted] > 0]
            is_shared = self._split.on_pool(counts[wanted]) & (span.count <= self._most_shared_rows)
            on_pool, wanted = wanted[is_shared], wanted[~is_shared]
        if len(on_pool):
            pool_span, pool_ns = passes.send_to_pool(experts, picks, on_pool), self._pool.totals()[1]
            await self._idle()
            passes.start_pool(experts.on_pool)
        passes.run(experts.products[0], span)
        wanted = await self._stage(staging, wanted)
        while staging.used:
            await self._staged(staging)
            passes.run(experts.products[1], span)
            if not len(wanted):
                break
            await self._idle()
            staging.places[:], staging.used = C.AT_DRIVE, 0
            wanted = await self._stage(staging, wanted)
        if len(on_pool):
            await self._pool_done()
            self._split.pool_took(counts[on_pool], staging.slot_bytes, (self._pool.totals()[1] - pool_ns) / 1e9)
            passes.run([experts.from_host], pool_span)
        passes.run([experts.add], span)

    async def _staged(self, staging: _Staging) -> None:
        if staging.in_flight:
            for _ in range(staging.in_flight):
                copied = await self._inboxes.staged.receive()
                self._split.link_took(copied.size_bytes, copied.seconds)
            staging.in_flight = 0
            self._passes.set_places(1, staging.places)

    async def _idle(self) -> None:
        deadline = trio.current_time() + C.DEADLINE_S
        while not self._backend.is_idle():
            if trio.current_time() > deadline:
                raise CudaError("a kernel that does not end")
            await trio.lowlevel.checkpoint()

    async def _pool_done(self) -> None:
        while not self._pool.acknowledge():
            await trio.lowlevel.checkpoint()
