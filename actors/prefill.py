"""One stage's part of a prefill pass. It goes through one layer at a time, and brings that layer's missing experts.

While a layer's dense steps run, PCIe carries the missing experts that are likeliest to be picked, or all of them in a
pass of several chunks. Once the routing is known, the other picked ones are fetched too, or computed by the CPU pool.
To a stage of a split model, each micro-batch (passes.py) is a pass of its own.

A pass of several chunks leaves out those whose n-gram rows are still far off, so that the drive reads them while the
GPU works on the earlier ones. In a split model, the micro-batches have that effect.

For a checkpoint, the layer's token mixer stops at that row, and the layer's part of the state is saved.

A layer with a Tail runs only the last rows before each checkpoint and before the prompt's end, so many passes skip it.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import NDArray

from strata.actors.channels import VerifierEnds
from strata.actors.messages import ComputeExperts, ExpertsUsed, NgramRowsTaken, Swaps, TakeNgramRows
from strata.actors.placements import Placements
from strata.actors.waiting import until_idle
from strata.experts.costs import PoolSpeed
from strata.experts.staging import ExpertNumbers, MissSplit, Staging, next_estimate
from strata.experts.usage import PassUsage
from strata.kernels.abi import DEADLINE_S, FAULT_READ, Span
from strata.kernels.launch.base import PrefillStep
from strata.planning.blueprint import Blueprint, Stage
from strata.planning.passes import PassPlan, PassPlanner, tails
from strata.program.prefill import PrefillExperts, PrefillLayer, PrefillNgrams
from strata.runtime.backend import Backend
from strata.runtime.prefill import PassLauncher
from strata.scheduling.runs import PrefillJob
from strata.settings.fields import Settings

log = logging.getLogger(__name__)

_FIRST_SPARE_S_PER_ROW = 2e-6  # a guess at Pass.spare_s, until that is timed
_SPARE_FACTOR = 1.2  # PCIe is free until the routed fetches are queued, which is a little after the time is taken.
_LEAST_EXPECTED_PICKS = 0.8  # in a pass, of an expert that is fetched before its layer's routing is known
_LEAST_BATCH_SHARE = 1 / 8  # A further batch of likely experts must add this share to those that are staged.

# A further pass brings the missing experts over PCIe again, and its own work hides about half of that time.
_UNHIDDEN_FETCH_SHARE = 0.5


@attrs.define
class Pass:
    """A pass, or a micro-batch, in one stage."""

    job: PrefillJob
    plan: PassPlan
    chunks: list[Span]
    pieces_without_ngrams: deque[Span]
    spare_s: float  # the time that PCIe has for a layer's likeliest experts, until the layer's routing is known
    has_arrived: bool  # whether the stage before has handed its residual over, or there is none
    pcie_free_since: float = attrs.Factory(time.perf_counter)  # when it began on those
    may_be_shortened: bool = False  # No layer runs until that is decided.
    layer: int = 0  # the next to run
    awaits_drive: bool = False  # whether its last turn ended for lack of n-gram rows
    staged_ahead: Staging | None = None  # for the next layer

    def last_rows(self, rows: int | None) -> list[range]:
        """Returns the pass's positions that lie within so many rows before a tail's end. None stands for all rows."""
        own = range(self.job.position, self.job.position + self.plan.rows)
        return [own] if rows is None else tails(self.job.tail_ends, rows, within=own)

    def with_outputs(self, layer: PrefillLayer) -> list[range]:
        """Returns the positions that go through the whole of a layer."""
        return self.last_rows(layer.tail.output_rows if layer.tail else None)


@attrs.frozen(eq=False)
class _Misses:
    """The experts that one chunk needs and that are neither cached nor staged, and who is to take them."""

    to_fetch: ExpertNumbers
    on_pool: ExpertNumbers = attrs.Factory(lambda: np.zeros(0, np.intp))
    picks: NDArray[np.int32] = attrs.Factory(lambda: np.zeros(0, np.int32))  # the expert of each of the chunk's picks
    rows: NDArray[np.intp] = attrs.Factory(lambda: np.zeros(0, np.intp))  # the number of picks of each expert


class StagePrefiller:
    """Runs the layers of one card. The Prefiller owns it, and the passes that it begins."""

    def __init__(
        self,
        ends: VerifierEnds,
        blueprint: Blueprint,
        stage: Stage,
        backend: Backend,
        instruction_set: str,
        placements: Placements,
    ) -> None:
        assert stage.prefill
        self._ends = ends
        self._on_card = stage.on_card
        self._number = stage.number
        self._program = stage.program
        self._memory_plan = blueprint.plan
        self._layers = stage.prefill.layers
        self._may_shorten = stage.prefill.ngrams is not None and len(blueprint.stages) == 1
        self._backend = backend
        self._device = backend.devices[stage.number]
        self._placements = placements
        self.planner = PassPlanner(stage.program, stage.prefill, blueprint.settings.pass_rows)
        self.launcher = PassLauncher(blueprint, stage, backend, instruction_set)
        self._split = MissSplit(PoolSpeed.guess(len(blueprint.pool.cpus)))
        self._routed_layers = {layer.experts.layer: layer for layer in self._layers if layer.experts}
        self._usage = {layer: PassUsage(stage.program.shape.experts) for layer in self._routed_layers}
        self._last_run: Pass | None = None  # The launcher's working buffers are laid out for this one.
        self.last_layer_s = 0.0
        self.tune(blueprint.settings)

    def tune(self, settings: Settings) -> None:
        self._split.fixed_cpu_share = settings.prefill_cpu_share
        self._most_rows_for_pool = settings.prefill_cpu_share_max

    def begin(self, job: PrefillJob, plan: PassPlan) -> Pass:
        """Returns the pass of this plan's rows from the job's position on. Nothing runs yet."""
        chunks = self.launcher.chunks_of(job, plan)
        pieces = deque(piece for chunk in chunks for piece in self.launcher.cut(chunk, job.checkpoint_frames))
        return Pass(
            job,
            plan,
            chunks,
            pieces,
            spare_s=_FIRST_SPARE_S_PER_ROW * plan.rows,
            has_arrived=self._number == 0,
            may_be_shortened=self._may_shorten and len(chunks) > 1,
        )

    def has_finished(self, current: Pass) -> bool:
        return current.layer == len(self._layers)

    async def await_copies(self, current: Pass) -> None:
        """Returns once a pass has no copy in flight. No layer of it may be running."""
        if current.staged_ahead:
            await self._await_staged(current, current.staged_ahead)

    async def stage_first_layer(self, current: Pass) -> None:
        """Starts on the first layer's likely experts, once, while the pass is still on the card before."""
        first = self._program.own_layers.start
        if current.staged_ahead or first not in self._routed_layers:
            return
        ahead = Staging(self._program, first, current.plan.staging)
        ahead.look_at(self._placements.latest.table)
        current.staged_ahead = ahead
        await self._stage(ahead, self._likeliest(attrs.evolve(current, spare_s=DEADLINE_S), ahead))

    async def run_layer(self, current: Pass) -> None:
        """Runs a pass's next layer, as far as the drive allows. Its last kernels may still be running afterwards."""
        began_at = time.perf_counter()
        if current is not self._last_run:
            self._last_run = current
            self.launcher.make_room(current.plan)
            current.pcie_free_since = began_at

        layer = self._layers[current.layer]
        if current.may_be_shortened:
            await self._leave_out_late_chunks(current)
        if current.may_be_shortened:
            current.awaits_drive = True
        elif layer.ngrams:
            await self._add_ngrams(current, layer, layer.ngrams)
            current.awaits_drive = bool(current.pieces_without_ngrams)
        else:
            await self._run_branches(current, layer)
            current.awaits_drive = False
        self.last_layer_s = time.perf_counter() - began_at
        if current.awaits_drive:
            return
        current.layer += 1

        if timing := self.launcher.timing:
            await until_idle(self._device)
            timing.read()
            if self.has_finished(current):
                log.info("prompt timing%s: %s, %s", self._on_card, current.plan, timing.take_report())

    def _mix(self, current: Pass, layer: PrefillLayer, piece: Span, steps: Sequence[PrefillStep]) -> None:
        """Runs steps that look at earlier rows, and saves their state if a checkpoint lies at the piece's end."""
        if layer is self._layers[0] and self._number == 0:
            self.launcher.set_picture_rows(current.job.sequence.pictures, piece)
        self.launcher.run(steps, piece)
        if frames := current.job.checkpoint_frames.get(piece.position + piece.count):
            self.launcher.save_state(layer.state, piece.slot, frames)

    # N-gram rows

    async def _take_ngram_rows(self, job: PrefillJob, positions: range) -> NgramRowsTaken:
        await self._ends.ngram_reader.send(TakeNgramRows(job.request_id, job.sequence.tokens, positions))
        taken = await self._ends.ngram_rows.receive()
        if taken.progress.has_failed:
            self._backend.fault = FAULT_READ
        return taken

    async def _leave_out_late_chunks(self, current: Pass) -> None:
        """Shortens a new pass to the chunks that are worth waiting for, once the first has its rows."""
        job = current.job
        progress = (await self._take_ngram_rows(job, range(job.position, job.position))).progress
        if progress.arrived_until < job.position + current.chunks[0].count:
            return
        current.may_be_shortened = False
        fetch_s = self.planner.missing_bytes(self._placements.latest.table) * self._split.pcie.seconds_per_byte
        end = progress.expected_until(wait_s=_UNHIDDEN_FETCH_SHARE * fetch_s)
        kept = sum(chunk.position + chunk.count <= end for chunk in current.chunks)
        if kept < len(current.chunks):
            why = "the drive is still reading the later n-gram rows"
            current.plan = attrs.evolve(current.plan, chunks=current.plan.chunks[:kept], why=why)
            del current.chunks[kept:]
            while current.pieces_without_ngrams[-1].position >= job.position + current.plan.rows:
                current.pieces_without_ngrams.pop()

    async def _add_ngrams(self, current: Pass, layer: PrefillLayer, ngrams: PrefillNgrams) -> None:
        """Takes the pieces whose rows have arrived through the n-gram layer."""
        pieces = current.pieces_without_ngrams
        while pieces:
            positions = range(pieces[0].position, pieces[0].position + pieces[0].count)
            batches = (await self._take_ngram_rows(current.job, positions)).batches
            if not batches:
                return
            await until_idle(self._device)  # The last piece's rows are in the same buffer.
            self.launcher.set_ngram_rows(ngrams, batches)
            self._mix(current, layer, pieces.popleft(), layer.mixing)

    # The other layers

    async def _run_branches(self, current: Pass, layer: PrefillLayer) -> None:
        """Takes every chunk through a layer's token mixer, and then through its experts if it has any."""
        placement = self._placements.latest
        staging = None
        if layer.experts:
            staging = current.staged_ahead or Staging(self._program, layer.experts.layer, current.plan.staging)
            current.staged_ahead = None
            self.launcher.set_cached_places(staging.look_at(placement.table))
        with_outputs = current.with_outputs(layer)
        for chunk in current.chunks:  # All come first, since no chunk's experts can run until the copies have arrived.
            self._mix_chunk(current, layer, chunk, with_outputs)
        spans = [span for chunk in current.chunks for span in self.launcher.within(chunk, with_outputs)]
        for span in spans:
            self.launcher.run(layer.routing, span)
            if layer.experts and staging:
                await self._stage(staging, self._likeliest(current, staging))
                await self._run_experts(current, layer.experts, staging, span, is_last_chunk=span is spans[-1])
        if staging and self._memory_plan.has_little_ram:
            on_pool = staging.first_expert + np.flatnonzero(staging.was_on_pool)
            await self._ends.loader.send(ExpertsUsed(on_pool, placement.table, placement.expected))

    def _mix_chunk(self, current: Pass, layer: PrefillLayer, chunk: Span, with_outputs: list[range]) -> None:
        """Takes a chunk through a layer's token mixer. Rows whose outputs are not wanted only fill the caches."""
        tail = layer.tail
        cuts = [*current.job.checkpoint_frames, *(positions.start for positions in with_outputs)]
        for span in self.launcher.within(chunk, current.last_rows(tail.stored_rows if tail else None)):
            for piece in self.launcher.cut(span, cuts):
                has_outputs = any(piece.position in positions for positions in with_outputs)
                self._mix(current, layer, piece, tail.storing if tail and not has_outputs else layer.mixing)

    async def _run_experts(
        self, current: Pass, experts: PrefillExperts, staging: Staging, chunk: Span, *, is_last_chunk: bool
    ) -> None:
        """Computes a chunk's experts: those in the cache, those that are fetched, and those that the pool takes."""
        launcher = self.launcher
        backlog_until = current.pcie_free_since + staging.used_bytes * self._split.pcie.seconds_per_byte
        misses = await self._divide_misses(current, staging, chunk, backlog_until)

        # Set the pool, PCIe and the GPU to work, in the order of how long each takes.
        pool_span = await self._start_pool(experts, staging, misses) if len(misses.on_pool) else None
        fetches_begin_at = max(time.perf_counter(), backlog_until)
        without_room = await self._stage(staging, misses.to_fetch)
        has_all_staged = not staging.batches_in_flight and not len(without_room)
        if has_all_staged:  # This is usual from a pass's second chunk on.
            launcher.set_staged_places(staging.places)
        launcher.run(experts.all_products if has_all_staged else experts.cached_products, chunk)
        spare_s = _SPARE_FACTOR * (time.perf_counter() - current.pcie_free_since)
        current.spare_s = next_estimate(current.spare_s, spare_s)

        while len(without_room):  # If the staging is too small, the experts come in waves.
            await self._multiply_staged(current, experts, staging, chunk)
            await until_idle(self._device)  # The next wave overwrites this one.
            staging.clear()
            without_room = await self._stage(staging, without_room)
        if is_last_chunk or not len(staging.unstaged):
            await self._stage_next_layer(current, staging)
        if not has_all_staged:
            await self._multiply_staged(current, experts, staging, chunk)

        # After the last chunk, the next layer overwrites the places and the staging, and swaps may change the cache.
        if pool_span or is_last_chunk:
            await until_idle(self._device)
        if pool_span:
            self._split.gpu_took(len(misses.to_fetch) * staging.slot_bytes, time.perf_counter() - fetches_begin_at)
            self._split.pool = (await self._ends.pool_done[self._number].receive()).speed
            launcher.run([experts.from_host], pool_span)
        launcher.run([experts.add], chunk)

    async def _divide_misses(self, current: Pass, staging: Staging, chunk: Span, backlog_until: float) -> _Misses:
        """Waits for a chunk's routing if any expert is unstaged, and shares the picked ones out."""
        unstaged = staging.unstaged
        # A lone chunk waits even if all are staged, or `spare_s` would never be timed again.
        times_spare = len(current.chunks) == 1 and staging.used_slots > 0
        if not len(unstaged) and not times_spare:
            return _Misses(to_fetch=unstaged)
        await until_idle(self._device)  # The routing's last kernel writes the picks to RAM.
        picks = self.launcher.picks(chunk.count * self._program.shape.used)
        rows = np.bincount(picks, minlength=len(staging.places))
        self._usage[staging.layer].count(rows, chunk.count)
        picked = unstaged[rows[unstaged] > 0]
        if chunk.count > self._most_rows_for_pool:
            return _Misses(to_fetch=picked)
        backlog_s = max(backlog_until - time.perf_counter(), 0)
        is_for_pool = self._split.on_pool(rows[picked], staging.slot_bytes, backlog_s)
        return _Misses(picked[~is_for_pool], picked[is_for_pool], picks, rows)

    async def _start_pool(self, experts: PrefillExperts, staging: Staging, misses: _Misses) -> Span:
        """Sends the pool its share, and returns the span of those picks."""
        span = self.launcher.send_to_pool(experts, misses.picks, misses.rows, misses.on_pool)
        await until_idle(self._device)  # A kernel copies the pool's inputs to RAM.
        calls = self.launcher.pool_calls(experts.on_pool)
        await self._ends.pool.send(ComputeExperts(self._number, calls, misses.rows[misses.on_pool], staging.slot_bytes))
        staging.was_on_pool[misses.on_pool] = True
        return span

    # Staging

    def _likeliest(self, current: Pass, staging: Staging) -> ExpertNumbers:
        """Returns the missing experts to fetch before the routing is known: as many as PCIe has time for."""
        unstaged = staging.unstaged
        rows = sum(map(len, current.with_outputs(self._routed_layers[staging.layer])))
        if rows > current.plan.chunk_rows:  # So many rows pick nearly every expert.
            return unstaged
        time_for = int(current.spare_s * self._split.pcie.copy_bytes_per_s / staging.slot_bytes) - staging.used_slots
        if time_for <= _LEAST_BATCH_SHARE * staging.used_slots:
            return unstaged[:0]
        by_windows = staging.own_part(self._placements.latest.expected)
        expected_picks = rows * self._usage[staging.layer].expected(by_windows)[unstaged]
        count = min(time_for, int(np.sum(expected_picks >= _LEAST_EXPECTED_PICKS)))
        return unstaged[np.argsort(-expected_picks)[:count]]

    async def _stage(self, staging: Staging, experts: ExpertNumbers) -> ExpertNumbers:
        """Starts to fetch as many of these experts as there is room for, and returns the others."""
        swaps = staging.take(experts)
        if len(swaps):
            await self._ends.loader.send(Swaps(self._number, swaps, for_pass=True))
            staging.batches_in_flight += 1
        return experts[len(swaps) :]

    async def _stage_next_layer(self, current: Pass, staging: Staging) -> None:
        """Starts on the next layer's likeliest experts, in the room that this layer leaves."""
        if current.staged_ahead or staging.layer + 1 not in self._routed_layers:
            return
        ahead = Staging(self._program, staging.layer + 1, current.plan.staging)
        ahead.look_at(self._placements.latest.table)
        current.staged_ahead = ahead
        await self._stage(ahead, self._likeliest(current, ahead)[: ahead.room_beside(staging)])
        current.pcie_free_since = time.perf_counter()

    async def _multiply_staged(self, current: Pass, experts: PrefillExperts, staging: Staging, chunk: Span) -> None:
        await self._await_staged(current, staging)
        if staging.used_slots:
            self.launcher.set_staged_places(staging.places)
            self.launcher.run(experts.staged_products, chunk)

    async def _await_staged(self, current: Pass, staging: Staging) -> None:
        """Waits for a layer's copies, which are the oldest in flight."""
        while staging.batches_in_flight:
            swapped = await self._ends.staged[self._number].receive()
            staging.batches_in_flight -= 1
            self._split.pcie = swapped.pcie
            current.pcie_free_since = max(current.pcie_free_since, swapped.ended_at)
