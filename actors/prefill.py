"""The verifier's part in a prompt pass: takes it through one layer at a time, and brings that layer's missing experts.

While a layer's dense steps run, the link carries the missing experts that are likeliest to be picked, or all of them
in a pass of several chunks. Once the routing is known, the other picked ones are fetched or computed by the pool. No
window is in flight during a layer. For a checkpoint, the layer's token mixer stops at that row and its state is saved.
"""

import logging
import time
from collections import deque
from typing import Any

import attrs
import numpy as np
import trio
from numpy.typing import NDArray

from strata.actors.messages import Inboxes, Swaps, Used
from strata.experts.cache import Placement
from strata.kernels.abi import C
from strata.kernels.devices.cuda import CudaError
from strata.kernels.devices.pool import Pool
from strata.kernels.steps import Step
from strata.planning.blueprint import Blueprint
from strata.planning.passes import MissSplit, PassPlan, Staging, followed
from strata.program.prefill import NGRAM_ROWS, PromptExperts, PromptLayer
from strata.runtime.backend import Backend
from strata.runtime.prefill import PromptPasses
from strata.scheduling.runs import Reading
from strata.settings.fields import Settings

log = logging.getLogger(__name__)
_ROW_S = 2e-6  # that the link has to spare in a layer, until that is timed
_LATER = 1.2  # that time ends when the fetches are queued, which is a little after it is taken
_TURN_S = 0.05  # for reading n-gram rows
_LEAST_EXPECTED = 0.8  # picks in a pass, of an expert that is fetched before its layer's routing


async def until_idle(backend: Backend) -> None:
    deadline = trio.current_time() + C.DEADLINE_S
    while not backend.is_idle():
        if trio.current_time() > deadline:
            raise CudaError("a kernel that does not end")
        await trio.lowlevel.checkpoint()


@attrs.define
class Pass:
    reading: Reading
    plan: PassPlan
    spans: list[Any]
    without_ngrams: deque[Any]  # pieces of those
    spare_s: float  # that the link has for a layer's likeliest experts, until its routing is known
    link_since: float = attrs.Factory(time.perf_counter)  # when it began on those
    layer: int = 0
    ahead: Staging | None = None  # for the next layer


class PromptReader:
    def __init__(self, inboxes: Inboxes, backend: Backend, pool: Pool, blueprint: Blueprint) -> None:
        assert blueprint.prompt
        self._inboxes, self._backend, self._pool, self._program = inboxes, backend, pool, blueprint.program
        self._layers, self._passes = blueprint.prompt.layers, PromptPasses(blueprint, backend, pool)
        self._split = MissSplit(blueprint.settings.prefill_cpu_share, len(blueprint.pool.cpus))
        self._routed_layers = sum(layer.experts is not None for layer in self._layers)
        self._has_little_ram = blueprint.plan.cached_bytes is not None
        self._most_shared_rows = blueprint.settings.prefill_cpu_share_max

    def tune(self, settings: Settings) -> None:
        self._split.cpu_share, self._most_shared_rows = settings.prefill_cpu_share, settings.prefill_cpu_share_max

    def begin(self, reading: Reading, plan: PassPlan) -> Pass:
        """The plan's stretch of the arena is borrowed."""
        spans, cuts = self._passes.begin(reading, plan), range(reading.position, len(reading.tokens), NGRAM_ROWS)
        pieces = deque(piece for span in spans for piece in self._passes.cut(span, [*reading.marks, *cuts]))
        return Pass(reading, plan, spans, pieces, _ROW_S * plan.rows)

    async def abandon(self, one: Pass) -> None:
        """Returns once nothing uses its stretch."""
        if one.ahead:
            await self._arrived(one, one.ahead)
        await until_idle(self._backend)

    async def read_layer(self, one: Pass, placement: Placement) -> bool:
        """Returns whether the pass is complete, and then the device is idle. Before, kernels may still be adding up the
        experts' results. Sets the back end's fault if a read fails."""
        layer, passes = self._layers[one.layer], self._passes
        if layer.ngram_rows:
            one.layer += await self._ngrams(one, layer, layer.ngram_rows)
        else:
            await self._branches(one, layer, placement)
            one.layer += 1
        passes.read_clocks()
        if one.layer == len(self._layers) and passes.stage_us:
            stages = "".join(f"\n  {name:24}{us / 1000:9.1f}" for name, us in passes.stage_us.items())
            log.info("prompt timing: %s, %.1f ms on the GPU%s", one.plan, passes.stage_us.total() / 1000, stages)
            passes.stage_us.clear()
        return one.layer == len(self._layers)

    def _mix(self, one: Pass, layer: PromptLayer, piece: Any) -> None:
        self._passes.run(layer.mixing, piece)
        self._passes.save_state(layer.state, piece.slot, one.reading.marks.get(piece.position + piece.count, []))

    async def _ngrams(self, one: Pass, layer: PromptLayer, read: Step) -> bool:
        """Returns whether all rows have theirs. A slow drive takes several turns, so that windows run in between."""
        due_at = time.perf_counter() + _TURN_S
        while True:
            self._passes.start_pool(read, piece := one.without_ngrams.popleft())
            await self._pool_done()
            self._mix(one, layer, piece)
            await until_idle(self._backend)
            if not one.without_ngrams or time.perf_counter() > due_at:
                return not one.without_ngrams

    async def _branches(self, one: Pass, layer: PromptLayer, placement: Placement) -> None:
        table, expected, staging = placement.table, placement.expected, None
        if layer.experts:
            staging, one.ahead = one.ahead or Staging(self._program, layer.experts.layer, one.plan.staging), None
            self._passes.set_places(0, staging.look_at(table))
        for span in one.spans:
            for piece in self._passes.cut(span, one.reading.marks):
                self._mix(one, layer, piece)
            self._passes.run(layer.routing, span)
            if layer.experts and staging:
                await self._stage(staging, self._likeliest(one, staging, expected))
                await self._experts(one, layer.experts, staging, span, placement)
        if not staging or self._passes.is_timed:
            await until_idle(self._backend)
        if staging and self._has_little_ram:
            await self._inboxes.loader.send(Used(staging.first + np.flatnonzero(staging.on_pool), table, expected))

    def _likeliest(self, one: Pass, staging: Staging, expected: NDArray[np.float32]) -> NDArray[np.intp]:
        experts = staging.unstaged
        if len(one.spans) > 1:
            return experts
        count = int(one.spare_s * self._split.link_speed / staging.slot_bytes) - staging.used
        if count <= staging.used // 8:  # not worth a batch
            return experts[:0]
        picks = one.plan.rows * expected[staging.first + experts]
        return experts[np.argsort(-picks)[: min(count, np.sum(picks >= _LEAST_EXPECTED))]]

    async def _stage(self, staging: Staging, experts: NDArray[np.intp]) -> NDArray[np.intp]:
        """Starts to fetch as many as have room, and returns the others."""
        if len(swaps := staging.take(experts)):
            await self._inboxes.loader.send(Swaps(swaps, for_pass=True))
            staging.in_flight += 1
        return experts[len(swaps) :]

    async def _stage_ahead(self, one: Pass, before: Staging, placement: Placement) -> None:
        if not one.ahead and before.layer + 1 < self._routed_layers:
            one.ahead = Staging(self._program, before.layer + 1, one.plan.staging)
            one.ahead.look_at(placement.table)
            likeliest = self._likeliest(one, one.ahead, placement.expected)
            await self._stage(one.ahead, likeliest[: one.ahead.room_beside(before)])
            one.link_since = time.perf_counter()

    async def _experts(
        self,
        one: Pass,
        experts: PromptExperts,
        staging: Staging,
        span: Any,
        placement: Placement,
    ) -> None:
        passes, split, wanted, pool_ns = self._passes, self._split, staging.unstaged, self._pool.totals()[1]
        needs_picks, on_pool = len(wanted) > 0 or (len(one.spans) == 1 and staging.used > 0), wanted[:0]
        backlog_until = one.link_since + staging.used * staging.slot_bytes / split.link_speed
        if needs_picks:  # a lone chunk waits even with all staged, or `spare_s` would not be timed again
            await until_idle(self._backend)
            picks = passes.picks(span.count * self._program.shape.used)
            counts = np.bincount(picks, minlength=len(staging.places))
            wanted, backlog_s = wanted[counts[wanted] > 0], max(backlog_until - time.perf_counter(), 0)
            is_shared = split.on_pool(counts[wanted], staging.slot_bytes, backlog_s)
            is_shared &= span.count <= self._most_shared_rows
            on_pool, wanted = wanted[is_shared], wanted[~is_shared]
        if len(on_pool):
            pool_span = passes.send_to_pool(experts, picks, counts, on_pool)
            await until_idle(self._backend)
            passes.start_pool(experts.on_pool)
            staging.on_pool[on_pool] = True
        began_at, fetched_bytes = max(time.perf_counter(), backlog_until), len(wanted) * staging.slot_bytes
        wanted = await self._stage(staging, wanted)
        passes.run(experts.products[0], span)
        one.spare_s = followed(one.spare_s, _LATER * (time.perf_counter() - one.link_since))
        while len(wanted):  # in waves, if the staging is too small
            await self._multiply_staged(one, experts, staging, span)
            await until_idle(self._backend)
            staging.clear()
            wanted = await self._stage(staging, wanted)
        if span is one.spans[-1] or not len(staging.unstaged):
            await self._stage_ahead(one, staging, placement)
        await self._multiply_staged(one, experts, staging, span)
        if len(on_pool) or span is one.spans[-1]:
            await until_idle(self._backend)
        if len(on_pool):
            split.gpu_took(fetched_bytes, time.perf_counter() - began_at)
            await self._pool_done()
            split.pool_took(counts[on_pool], staging.slot_bytes, (self._pool.totals()[1] - pool_ns) / 1e9)
            passes.run([experts.from_host], pool_span)
        passes.run([experts.add], span)

    async def _multiply_staged(self, one: Pass, experts: PromptExperts, staging: Staging, span: Any) -> None:
        await self._arrived(one, staging)
        if staging.used:
            self._passes.set_places(1, staging.places)
            self._passes.run(experts.products[1], span)

    async def _arrived(self, one: Pass, staging: Staging) -> None:
        count, staging.in_flight = staging.in_flight, 0
        for _ in range(count):
            copied = await self._inboxes.staged.receive()
            self._split.link_took(copied.size_bytes, copied.seconds)
            one.link_since = max(one.link_since, copied.ended_at)

    async def _pool_done(self) -> None:
        while not self._pool.acknowledge():
            await trio.lowlevel.checkpoint()
