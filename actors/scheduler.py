"""The scheduler owns the requests, their sequences and the conversation store. It admits, picks what runs next, and
cancels."""

import time

import attrs

from strata.actors.messages import (
    Cancel,
    Carry,
    Ended,
    Failed,
    Inboxes,
    Judge,
    LayerRead,
    Open,
    ReadLayer,
    Reads,
    Renew,
    Report,
    Request,
    RunWindow,
    Tune,
)
from strata.errors import EngineError, RequestError, StrataError
from strata.events import Event, Finish
from strata.planning.blueprint import Blueprint
from strata.scheduling.batch import Batch, Sequence
from strata.scheduling.prefix_store import Store
from strata.scheduling.runs import Reading
from strata.scheduling.statistics import SchedulerStatistics

_NOT_FINITE = "The request failed: the model's logits are not finite, so its file may be damaged."
_WINDOWS_SHARE = 0.15  # after a layer of a pass, windows go on for this much of its time


class Scheduler:
    def __init__(self, inboxes: Inboxes, blueprint: Blueprint) -> None:
        program = blueprint.program
        self._inboxes, self._batch = inboxes, Batch(program.limits, Store(blueprint.plan.store))
        self._block_bytes = program.block_bytes
        self._turn_starts = blueprint.chat.dialect.turn_start_tokens(blueprint.tokenizer)
        self._requests: dict[Sequence, Request] = {}
        self._generated = 0
        self._unsent: list[tuple[Request, Event | StrataError]] = []
        self._tune: Tune | None = None  # for the verifier, which takes no order while its windows follow each other

    async def run(self) -> None:
        inboxes, batch, layer_due_at = self._inboxes, self._batch, 0.0
        while True:
            await self._take_messages()
            if self._tune:
                await inboxes.verifier.send(self._tune)
                self._tune = None
            window, reading = batch.next_window(), batch.next_reading()
            for move in batch.take_moves():
                await inboxes.verifier.send(Carry(move, batch.holding, bool(reading)))
            if reading and (not window or time.perf_counter() >= layer_due_at):
                began_at = time.perf_counter()
                await self._read_layer(*reading)
                layer_due_at = began_at + (1 + _WINDOWS_SHARE) * (time.perf_counter() - began_at)
            if window:
                await inboxes.verifier.send(RunWindow(list(window.values()), batch.holding, bool(reading)))
                await inboxes.windows.receive()
                while await self._see_through(list(window)):
                    pass
            elif not reading:
                await self._wait()

    async def _wait(self) -> None:
        self._send_events()
        if self._batch.is_moving:
            await self._inboxes.moved.receive()
            self._batch.moved()
        else:
            await self._take(await self._inboxes.scheduler.receive())

    async def _read_layer(self, sequence: Sequence, reading: Reading) -> None:
        await self._inboxes.verifier.send(ReadLayer(reading, self._batch.holding))
        self._send_events()
        layer = await self._inboxes.windows.receive()
        if isinstance(layer, Failed):
            return await self._fail(sequence, layer.error)
        assert isinstance(layer, LayerRead)
        await self._inboxes.sampler.send(Reads(self._requests[sequence], reading.position, layer))
        return self._batch.end_pass(layer.plan.rows) if layer.plan else None

    async def _see_through(self, sequences: list[Sequence]) -> bool:
        """Sees the window in flight to its end. Returns whether the verifier has begun the next by itself."""
        await self._take_messages()
        self._inboxes.renewals.send_nowait(Renew(self._batch.renew(sequences)))
        self._send_events()  # only now, so that what their readers do overlaps the window
        window = await self._inboxes.windows.receive()
        if isinstance(window, Failed):
            for sequence in sequences:
                sequence.is_sound = False
                await self._fail(sequence, window.error)
            return False
        assert isinstance(window, Ended)
        outcomes = dict(zip(sequences, window.outcomes, strict=True))
        for sequence, outcome in outcomes.items():
            sequence.commit(outcome)
            self._generated += len(outcome.chosen) * (sequence in self._requests)
            if not outcome.is_finite:
                sequence.is_sound = False
                self._batch.store.clear()  # a checkpoint may be the cause, or may hold the NaN by now
                await self._fail(sequence, EngineError(_NOT_FINITE))
            elif outcome.run.failure:
                await self._fail(sequence, RequestError(outcome.run.failure))
        live = {sequence: self._requests[sequence] for sequence in sequences if sequence in self._requests}
        await self._inboxes.sampler.send(
            Judge({request: outcomes[sequence] for sequence, request in live.items()}, window)
        )
        events = (await self._inboxes.answers.receive()).events
        for sequence, request in live.items():
            for event in events[request]:
                if isinstance(event, Finish):
                    checkpoints = len(sequence.conversation.checkpoints)
                    event = attrs.evolve(event, checkpoints=checkpoints, parted_at=sequence.parted_at)
                    self._remove(sequence)
                self._unsent.append((request, event))
        return window.goes_on

    async def _take_messages(self) -> None:
        while self._inboxes.moved.poll():
            self._batch.moved()
        while message := self._inboxes.scheduler.poll():
            await self._take(message)

    async def _take(self, message: Request | Cancel | Report | Tune) -> None:
        match message:
            case Tune():
                self._tune = message
            case Report(answer):
                answer.send_nowait(self._statistics())
            case Cancel(cancelled):
                for sequence in [s for s, request in self._requests.items() if request is cancelled]:
                    await self._cancel(sequence)
            case Request():
                await self._inboxes.sampler.send(Open(message))
                opened, length = await self._inboxes.answers.receive(), len(message.prompt)
                scored, end = 1 if message.score_prompt else length, length + max(message.max_tokens - 1, 0)
                sequence = Sequence(
                    list(message.prompt), opened.sampling, scored, end, message.constraint, message.is_stored
                )
                sequence.mark_turns(self._turn_starts)
                self._requests[sequence] = message
                self._batch.add(sequence)

    def _statistics(self) -> SchedulerStatistics:
        batch, store = self._batch, self._batch.store
        return SchedulerStatistics(
            running=batch.running,
            waiting=len(self._requests) - len(batch.running),
            generated=self._generated,
            kv_bytes=batch.used_pages * self._block_bytes,
            stored_bytes=store.used_blocks * self._block_bytes,
            conversations=len(store.conversations),
        )

    def _send_events(self) -> None:
        for request, event in self._unsent:
            request.events.send_nowait(event)
        self._unsent.clear()

    def _remove(self, sequence: Sequence) -> Request:
        self._batch.remove(sequence)
        return self._requests.pop(sequence)

    async def _cancel(self, sequence: Sequence) -> None:
        await self._inboxes.sampler.send(Cancel(self._remove(sequence)))

    async def _fail(self, sequence: Sequence, error: StrataError) -> None:
        if sequence in self._requests:
            self._unsent.append((self._requests[sequence], error))
            await self._cancel(sequence)
