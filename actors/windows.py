"""The verifier's window loop, which runs decode windows one after another for as long as the scheduler renews them.

Python runs once for each window, and never for a layer. So that the GPU does not wait even for that, the next window
is queued while the one before it still runs, and takes its last token from that one's result on the GPU.
"""

import logging
import time
from collections.abc import Callable, Sequence

import attrs
import trio

from strata.actors.channels import VerifierEnds
from strata.actors.messages import Failed, Launched, MaskRuns, WindowEnded
from strata.actors.placements import Placements
from strata.actors.waiting import recover_from_fault
from strata.experts.placement import Placement
from strata.planning.blueprint import Blueprint
from strata.runtime.backend import Backend
from strata.runtime.timing import WindowTiming
from strata.runtime.window_buffers import WindowBuffers
from strata.scheduling.drafting import Drafting
from strata.scheduling.runs import Run, runs_after, runs_ahead_of

log = logging.getLogger(__name__)

_FLUSH_INTERVAL_S = 0.002  # While a window runs, a driver that holds launches back is asked about them this often.

Results = Callable[[Launched | WindowEnded | Failed], None]


@attrs.define
class _Window:
    """A window in flight."""

    buffers: WindowBuffers
    placement: Placement | None  # if this window is the first to use it
    launched_at: float
    has_ended: bool = False


class WindowLoop:
    """The part of the verifier that runs windows. Scheduler._run_windows is the other side of its messages."""

    def __init__(
        self, ends: VerifierEnds, blueprint: Blueprint, backend: Backend, drafting: Drafting, placements: Placements
    ) -> None:
        self._ends = ends
        self._backend = backend
        self._drafting = drafting
        self._placements = placements
        self._end_tokens = blueprint.tokenizer.end_tokens
        self._timings = list(map(WindowTiming, blueprint.stages)) if blueprint.settings.decode_timing else []
        self._waits_for_swaps = blueprint.has_gpu and not blueprint.settings.adapt_overlap
        self._last_end = 0.0

    async def run(self, runs: Sequence[Run], report: Results) -> None:
        """Runs a window, and those that follow it. Each one's result goes to `report`."""
        drafting = self._drafting
        if self._waits_for_swaps:
            await self._placements.wait_for_swaps()
        window: _Window | None = await self._launch(runs)
        self._last_end = time.perf_counter()
        report(Launched())
        while window:
            buffers = window.buffers
            allowances = (await self._ends.renewals.receive()).allowances
            if self._waits_for_swaps:  # The next window cannot be queued before this one's swaps are known.
                allowances = None
            drafting.retune(len(buffers.runs))

            # 1. Without drafts, the next window depends on nothing but this one's tokens, so it is queued at once.
            following = None
            if allowances and drafting.is_idle(buffers.runs):
                following = await self._launch_if_any(runs_ahead_of(buffers.runs, allowances))
            await self._placements.send_traces()
            is_gpu_waiting = bool(self._backend.devices) and following is None

            # 2. Wait for this window's tokens, which are known when its draft chain begins, and accept drafts by them.
            await self._wait(window, polls=is_gpu_waiting, until_depth=0 if buffers.depth else None)
            if self._backend.fault:
                break
            outcomes = buffers.outcomes()
            drafting.observe(outcomes)
            next_runs = runs_after(outcomes, allowances, self._end_tokens) if allowances and not following else None

            # 3. Wait for the new drafts, and queue the next window with them. The last draft need not be known yet,
            # unless a grammar has to see it, or it is the only one and may prove too unlikely to carry.
            is_early = buffers.depth > 1 and next_runs is not None and not any(run.is_constrained for run in next_runs)
            await self._wait(window, polls=is_gpu_waiting, until_depth=buffers.depth if is_early else None)
            if self._backend.fault:
                break
            drafting.propose(buffers.runs, buffers.proposals(last_is_pending=is_early))
            following = following or await self._launch_if_any(next_runs)

            # 4. Wait for this window's end, and report it.
            await self._wait(window, polls=False)
            if self._backend.fault:
                break
            if following:
                following.buffers.learn_awaited_tokens(buffers)
            ended_at = self._account_for(window)
            report(WindowEnded(tuple(outcomes), window.launched_at, ended_at, goes_on=following is not None))
            window = following

        if window:
            report(await self._fail([window, following] if following else [window]))

    async def _launch_if_any(self, runs: Sequence[Run] | None) -> _Window | None:
        return await self._launch(runs) if runs else None

    async def _launch(self, runs: Sequence[Run]) -> _Window:
        now = time.perf_counter()
        runs = await self._constrained(self._drafting.add_drafts(runs))
        placement, words = self._placements.for_next_window()
        return _Window(self._backend.start(runs, words), placement, now)

    async def _constrained(self, runs: Sequence[Run]) -> Sequence[Run]:
        """Has the sampler give masks to the runs that are under a grammar. If there are none, it does not wait."""
        needing_masks = [run for run in runs if run.is_constrained and run.sampled]
        if not needing_masks:
            return runs
        replies = {run.request_id: self._drafting.reply_before_drafts(run) for run in needing_masks}
        await self._ends.sampler.send(MaskRuns(tuple(runs), replies))
        return (await self._ends.masked_runs.receive()).runs

    async def _wait(self, window: _Window, *, polls: bool, until_depth: int | None = None) -> None:
        """Waits until the oldest window in flight has ended.

        While the GPU is waiting for the next window, it polls, since a core that has slept is slow for a while. Only
        then can it return early, when the GPU has reached `until_depth` of the draft chain.

        A window that has timed out is run again, and the caller sees only that it took longer.
        """
        await self._wait_once(window, polls, until_depth)
        while self._backend.has_timed_out(window.buffers):
            for _ in self._backend.start_again(window.buffers, has_ended=window.has_ended):
                await trio.lowlevel.checkpoint()
            window.has_ended = False
            await self._wait_once(window, polls, until_depth)

    async def _wait_once(self, window: _Window, polls: bool, until_depth: int | None) -> None:
        backend = self._backend
        flush_at = trio.current_time() + _FLUSH_INTERVAL_S
        while not window.has_ended:
            if polls and until_depth is not None and window.buffers.has_reached(until_depth):
                return
            if polls:
                await trio.lowlevel.checkpoint()
            elif backend.devices:
                with trio.move_on_at(flush_at):
                    await backend.window_ended.wait()
            else:
                await backend.window_ended.wait()
            window.has_ended = backend.window_ended.take()
            if not window.has_ended and trio.current_time() >= flush_at:
                backend.flush()
                flush_at = trio.current_time() + _FLUSH_INTERVAL_S

    def _account_for(self, window: _Window) -> float:
        """Gives an ended window's time and trace to those who learn from them, and returns when it ended."""
        now = time.perf_counter()
        seconds = now - self._last_end
        self._last_end = now
        self._drafting.time(window.buffers.runs, seconds)
        trace = window.buffers.trace()
        self._placements.window_ended(window.placement, trace, seconds)
        for timing in self._timings:
            if report := timing.add(window.buffers, trace.picks, now):
                log.info("%s", report)
        return now

    async def _fail(self, in_flight: Sequence[_Window]) -> Failed:
        """Sees out the windows that a fault has cut short."""
        for window in in_flight:
            await self._wait(window, polls=False)
            self._placements.window_ended(window.placement)
        return await recover_from_fault(self._backend)
