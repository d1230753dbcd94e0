"""The scheduler, which owns the requests, their sequences and the prefix cache's books.

It takes requests in, orders windows, layers of passes and KV transfers from the verifier, and hands each request its
events. What runs next is decided by strata/scheduling/batch.py. disk_tier.py is its part for the conversation folder,
and pictures.py that for pictures.
"""

import itertools
import time

import attrs
import trio

from strata.actors.channels import SchedulerEnds, ToScheduler, poll
from strata.actors.disk_tier import DiskTier
from strata.actors.messages import (
    Cancel,
    CloseReply,
    Drain,
    Events,
    ExpectPrompt,
    Failed,
    ForgetPrompt,
    LayerEnded,
    Opened,
    OpenReply,
    PixelsRead,
    PrefillAdvanced,
    Renew,
    Report,
    Request,
    RestoreSlot,
    RunLayer,
    RunTower,
    RunTransfer,
    RunWindow,
    SaveSlot,
    TakeTokens,
    TowerAdvanced,
    TowerTurn,
    Tune,
    WindowEnded,
)
from strata.actors.pictures import Encoding, PictureFeed
from strata.errors import EngineError, StrataError
from strata.events import Event, Finish
from strata.planning.blueprint import Blueprint
from strata.runtime.conversation_store import ConversationStore
from strata.scheduling.batch import Batch, Prefill
from strata.scheduling.pictures import ShownPicture
from strata.scheduling.runs import Outcome, Run
from strata.scheduling.sequence import Sequence
from strata.scheduling.statistics import SchedulerStatistics

_NOT_FINITE = "The request failed: the model's logits are not finite, so its file may be damaged."
_WINDOWS_SHARE = 0.15  # After a turn of a pass, the other sequences get windows for this share of the turn's time.
_DRIVE_POLL_S = 0.001  # A pass that waits for n-gram rows looks again after this long, or after each window.


class Scheduler:
    """Sequences leave and enter only between two series of windows, which is why it can decline to renew one."""

    def __init__(
        self, ends: SchedulerEnds, blueprint: Blueprint, store: ConversationStore, nursery: trio.Nursery
    ) -> None:
        """The jobs of the conversation folder, and the waits for pictures' pixels, run in `nursery`."""
        self._ends = ends
        self._batch = Batch(blueprint.program.limits, store.cache)
        self._disk = DiskTier(store, store.folder, self._batch, nursery, ends.itself) if store.folder else None
        self._frame_bytes = blueprint.program.frame_bytes
        self._turn_starts = blueprint.chat.dialect.turn_start_tokens(blueprint.tokenizer)
        self._has_ngram_reader = blueprint.ngrams_of_passes is not None
        self._request_ids = itertools.count()
        self._requests: dict[Sequence, Request] = {}  # those that have not ended
        self._pictures = PictureFeed(self._batch, self._requests, nursery, ends.itself)
        self._generated = 0
        self._unsent_events: list[tuple[Request, Event | StrataError]] = []
        self._unsent_tune: Tune | None = None  # The verifier takes no order during a series of windows.
        self._next_layer_at = 0.0
        self._drain: Drain | None = None

    async def run(self) -> None:
        batch = self._batch
        while True:
            await self._take_messages()
            if self._unsent_tune:
                await self._ends.verifier.send(self._unsent_tune)
                self._unsent_tune = None
            window = batch.next_window()
            if self._disk:
                self._disk.look()
            picture = self._pictures.next_for_tower()
            prefill = None if picture else batch.next_prefill()
            keeps_pass = bool(picture or prefill)
            for transfer in batch.take_transfers():
                await self._ends.verifier.send(RunTransfer(transfer, batch.reservation, keeps_pass))
            if picture and (not window or time.perf_counter() >= self._next_layer_at):
                await self._run_tower(picture)
            if prefill and (not window or time.perf_counter() >= self._next_layer_at):
                await self._run_layer(prefill, is_alone=not window)
            if window:
                await self._run_windows(window, keeps_pass=keeps_pass)
            elif not keeps_pass:
                await self._wait_for_work()

    async def _wait_for_work(self) -> None:
        self._send_events()
        if self._batch.is_transferring:
            transferred = await self._ends.transferred.receive()
            self._batch.transferred(transferred.transfer_id)
            return
        is_storing = self._disk and self._disk.is_busy
        if self._drain and not self._batch and not is_storing:
            self._batch.vacate()
            self._drain.is_done.set()
        await self._take(await self._ends.inbox.receive())

    async def _run_layer(self, prefill: Prefill, *, is_alone: bool) -> None:
        sequence, job = prefill
        began_at = time.perf_counter()
        await self._ends.verifier.send(RunLayer(job, self._batch.reservation))
        self._send_events()
        layer = await self._ends.results.receive()
        if isinstance(layer, Failed):
            await self._fail(sequence, layer.error)
            return
        assert isinstance(layer, LayerEnded)
        await self._ends.sampler.send(PrefillAdvanced(sequence.request_id, job.position, layer))
        if layer.completed:
            self._batch.end_pass(layer.completed.rows)
        else:
            self._batch.end_layer(layer.rows_inside)
        self._give_windows_a_share(began_at)
        if layer.awaits_drive and is_alone:
            await trio.sleep(_DRIVE_POLL_S)

    async def _run_tower(self, encoding: Encoding) -> None:
        assert encoding.job
        began_at = time.perf_counter()
        await self._ends.verifier.send(RunTower(encoding.job, self._batch.reservation))
        self._send_events()
        turn = await self._ends.results.receive()
        assert isinstance(turn, TowerTurn)
        await self._ends.sampler.send(TowerAdvanced(encoding.sequence.request_id, encoding.sequence.read, began_at))
        if turn.rows is not None:
            self._pictures.take_rows(turn.rows)
        self._give_windows_a_share(began_at)

    def _give_windows_a_share(self, began_at: float) -> None:
        """Puts the next layer or turn of the tower off, by a share of the time that the last has taken."""
        now = time.perf_counter()
        self._next_layer_at = now + _WINDOWS_SHARE * (now - began_at)

    async def _run_windows(self, window: dict[Sequence, Run], *, keeps_pass: bool) -> None:
        """Orders a window, and follows it and all that the verifier goes on to. actors/windows.py is the other side."""
        ends = self._ends
        sequences = list(window)
        await ends.verifier.send(RunWindow(tuple(window.values()), self._batch.reservation, keeps_pass))
        await ends.results.receive()  # Launched
        while True:
            # While the window runs, take in what has come, and say whether the next may follow at once.
            await self._take_messages()
            ends.renewals.send_nowait(Renew(self._batch.renew(sequences)))
            self._send_events()  # They wait until now, so that what their readers do overlaps a window.

            result = await ends.results.receive()
            if isinstance(result, Failed):
                for sequence in sequences:
                    sequence.is_sound = False
                    await self._fail(sequence, result.error)
                return
            assert isinstance(result, WindowEnded)
            outcomes = dict(zip(sequences, result.outcomes, strict=True))
            for sequence, outcome in outcomes.items():
                await self._commit(sequence, outcome)
            await self._make_events(outcomes, result)
            if not result.goes_on:
                return

    async def _commit(self, sequence: Sequence, outcome: Outcome) -> None:
        sequence.commit(outcome)
        if sequence in self._requests:
            self._generated += len(outcome.chosen)
        if not outcome.is_finite:
            sequence.is_sound = False
            self._batch.cache.clear()  # A checkpoint may be the cause, or may hold the NaN by now.
            if self._disk:
                self._disk.forget(sequence.prefix(outcome.run.position + 1))
            await self._fail(sequence, EngineError(_NOT_FINITE))
        elif outcome.run.failure:
            await self._fail(sequence, outcome.run.failure)

    async def _make_events(self, outcomes: dict[Sequence, Outcome], window: WindowEnded) -> None:
        """Has the sampler turn the open requests' tokens into events, and ends those that it says are over."""
        live = [sequence for sequence in outcomes if sequence in self._requests]
        live_outcomes = tuple(outcomes[sequence] for sequence in live)
        await self._ends.sampler.send(TakeTokens(live_outcomes, window.launched_at, window.ended_at))
        answer = await self._ends.from_sampler.receive()
        assert isinstance(answer, Events)
        for sequence in live:
            request = self._requests[sequence]
            for event in answer.by_request[sequence.request_id]:
                if isinstance(event, Finish):
                    checkpoints = len(sequence.conversation.checkpoints)
                    event = attrs.evolve(event, checkpoints=checkpoints, parted_at=sequence.parted_at)
                if isinstance(event, Finish | StrataError):
                    await self._remove(sequence)
                self._unsent_events.append((request, event))

    def _send_events(self) -> None:
        for request, event in self._unsent_events:
            request.deliver(event)
        self._unsent_events.clear()

    # Messages from outside

    async def _take_messages(self) -> None:
        while transferred := poll(self._ends.transferred):
            self._batch.transferred(transferred.transfer_id)
        while message := poll(self._ends.inbox):
            await self._take(message)
        if self._disk:
            self._disk.look()

    async def _take(self, message: ToScheduler) -> None:
        match message:
            case Request():
                await self._add(message)
            case Cancel(cancelled):
                for sequence in [sequence for sequence, request in self._requests.items() if request is cancelled]:
                    await self._cancel(sequence)
            case Drain():
                self._drain = message
            case SaveSlot() | RestoreSlot():
                assert self._disk
                self._disk.take(message)
            case PixelsRead(pixels):
                sequence = self._pictures.take_pixels(message)
                if isinstance(pixels, StrataError):
                    await self._fail(sequence, pixels)
            case Report(answer):
                answer.send_nowait(self._statistics())
            case Tune():
                self._unsent_tune = message
                await self._ends.router.send(message)

    async def _add(self, request: Request) -> None:
        request_id = next(self._request_ids)
        await self._ends.sampler.send(OpenReply(request_id, request))
        answer = await self._ends.from_sampler.receive()
        if isinstance(answer, StrataError):
            self._unsent_events.append((request, answer))
            return
        assert isinstance(answer, Opened)
        length = len(request.prompt)
        sequence = Sequence(
            request_id,
            request.prompt,
            answer.sampling,
            end=length + max(request.max_tokens - 1, 0),
            scored=1 if request.score_prompt else length,
            is_constrained=request.constraint is not None,
            is_stored=request.is_stored,
            awaits_disk=request.is_stored and self._disk is not None,
            pictures=tuple(map(ShownPicture, request.pictures)),
        )
        self._pictures.give_cached_rows(sequence)
        sequence.plan_checkpoints(self._turn_starts, self._batch.checkpoint_interval)
        self._requests[sequence] = request
        self._batch.add(sequence)
        if self._has_ngram_reader and (first := self._batch.likely_pass_start(sequence)) is not None:
            await self._ends.ngram_reader.send(ExpectPrompt(request_id, request.prompt.ids, first))

    async def _remove(self, sequence: Sequence) -> None:
        self._batch.remove(sequence)
        del self._requests[sequence]
        if self._has_ngram_reader:
            await self._ends.ngram_reader.send(ForgetPrompt(sequence.request_id))

    async def _cancel(self, sequence: Sequence) -> None:
        await self._remove(sequence)
        await self._ends.sampler.send(CloseReply(sequence.request_id))

    async def _fail(self, sequence: Sequence, error: StrataError) -> None:
        if sequence in self._requests:
            self._unsent_events.append((self._requests[sequence], error))
            await self._cancel(sequence)

    def _statistics(self) -> SchedulerStatistics:
        batch = self._batch
        running = batch.running
        return SchedulerStatistics(
            running=running,
            waiting=len(self._requests) - len(running),
            generated=self._generated,
            kv_bytes=batch.used_pages * self._frame_bytes,
            stored_bytes=batch.cache.used_frames * self._frame_bytes,
            conversations=len(batch.cache.conversations),
        )
