"""The scheduler owns the requests and their sequences. It admits, picks each window, and cancels."""

import trio

from strata.actors.messages import Cancel, Failed, Inboxes, Judge, Open, Request, RunWindow
from strata.batching import Batch, Sequence, commit
from strata.errors import EngineError
from strata.events import Event
from strata.program import Limits


class Scheduler:
    def __init__(self, inboxes: Inboxes, limits: Limits) -> None:
        self._inboxes, self._batch = inboxes, Batch(limits)
        self._requests: dict[Sequence, Request] = {}
        self._unsent: list[tuple[Request, Event | EngineError]] = []

    async def run(self) -> None:
        inboxes = self._inboxes
        while True:
            await self._take_messages()
            window, launched_at = self._batch.next_window(), trio.current_time()
            inboxes.verifier.send_nowait(RunWindow(list(window.values())))
            await inboxes.answers.receive()
            self._send_events()  # only now, so that what their readers do overlaps the window
            result = await inboxes.answers.receive()
            if isinstance(result, Failed):
                for sequence in window:
                    self._unsent.append((self._requests[sequence], result.error))
                    await self._cancel(sequence)
                continue
            runs = {self._requests[sequence]: run for sequence, run in window.items()}
            inboxes.sampler.send_nowait(Judge(runs, result.choices, launched_at))
            for (sequence, run), verdict in zip(
                window.items(), (await inboxes.answers.receive()).verdicts, strict=True
            ):
                self._unsent += [(self._requests[sequence], event) for event in verdict.events]
                commit(sequence, run, verdict.chosen)
                if verdict.finished:
                    self._remove(sequence)

    async def _take_messages(self) -> None:
        """Returns when the inbox is empty and there is work."""
        while (message := self._inboxes.scheduler.poll()) or not self._batch:
            if message is None:
                self._send_events()
                message = await self._inboxes.scheduler.receive()
            if isinstance(message, Request):
                await self._inboxes.sampler.send(Open(message))
                opened = await self._inboxes.answers.receive()
                sequence = Sequence(
                    list(message.prompt), opened.sampling, 1 if message.score_prompt else len(message.prompt)
                )
                self._requests[sequence] = message
                self._batch.add(sequence)
            else:
                for sequence in [s for s, request in self._requests.items() if request is message.request]:
                    await self._cancel(sequence)

    def _send_events(self) -> None:
        for request, event in self._unsent:
            request.events.send_nowait(event)
        self._unsent.clear()

    def _remove(self, sequence: Sequence) -> Request:
        self._batch.remove(sequence)
        return self._requests.pop(sequence)

    async def _cancel(self, sequence: Sequence) -> None:
        await self._inboxes.sampler.send(Cancel(self._remove(sequence)))
