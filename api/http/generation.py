"""Answers a generating route: runs its request, writes the reply whole or as a stream, and logs one line."""

import logging
from collections.abc import AsyncIterator

import anyio
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strata.api.embedded.engine import Engine
from strata.api.embedded.request_queue import WhenFull
from strata.api.http.asgi import StreamWriter, json_response, while_connected
from strata.api.http.exchange import Exchange
from strata.errors import StrataError
from strata.events import Event, Finish, Text

log = logging.getLogger(__name__)
KEEP_ALIVE_S = 1.0  # of silence, after which a stream shows clients and proxies that it is still there


def _took(tokens: int, ms: float) -> str:
    tokens_per_s = 1000 * tokens / ms if ms else 0
    return f"in {ms:.0f} ms ({tokens_per_s:.1f} tok/s)"


def _summary(finish: Finish) -> str:
    """Returns the log's line for a finished request. Users' scripts parse this form, which is the C++ Strata's."""
    fresh_tokens = finish.prompt_tokens - finish.cached_tokens
    parts = [
        f"prompt {finish.prompt_tokens} tokens = {finish.cached_tokens} reused + {fresh_tokens} read "
        + _took(fresh_tokens, finish.prompt_ms),
        f"{finish.reply_tokens} generated {_took(finish.reply_tokens, finish.reply_ms)}",
        f"drafts accepted {finish.drafts_accepted} of {finish.drafts}",
    ]
    if finish.checkpoints is not None:
        parts.append(f"{finish.checkpoints} checkpoints")
        if finish.parted_at:
            parts.append(f"parted from a stored conversation at token {finish.parted_at}")
    return ", ".join(parts)


class Generation(Response):
    """The response to one request, which runs while it is answered. So a client that leaves cancels it."""

    def __init__(self, engine: Engine, exchange: Exchange) -> None:
        self._engine = engine
        self._exchange = exchange
        self._generated_tokens = 0
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._exchange.is_streamed:
                writer = StreamWriter(send, "text/event-stream; charset=utf-8")
                last_text = await while_connected(receive, self._stream, writer)
                await writer.end(last_text)
            else:
                events = await while_connected(receive, self._collect)
                await json_response(self._exchange.response(events))(scope, receive, send)
        except ClientDisconnect:
            if not self._has_ended:
                self._log_early_end("cancelled")

    async def _collect(self) -> list[Event]:
        """Runs the request, and returns all of its events."""
        async with self._engine.run(self._exchange.prepared, WhenFull.REFUSE) as events:
            return [self._noted(event) async for event in events]

    async def _stream(self, writer: StreamWriter) -> str:
        """Runs the request and writes its stream, except for the last piece, which it returns."""
        exchange = self._exchange
        async with self._engine.run(exchange.prepared, WhenFull.REFUSE) as events:
            await writer.start()
            text = "".join(map(exchange.frame, exchange.opening()))
            try:
                while not self._has_ended:
                    await writer.write(text)
                    text = await self._next_text(events)
            except StrataError as error:
                self._log_early_end(f"failed with {type(error).__name__}")
                return exchange.frame(exchange.failure(error))
            return text + exchange.closing()

    async def _next_text(self, events: AsyncIterator[Event]) -> str:
        """Returns the frames of the next event that has any, or a keep-alive if none comes in time."""
        exchange = self._exchange
        with anyio.move_on_after(KEEP_ALIVE_S):
            async for event in events:
                if chunks := exchange.chunks(self._noted(event)):
                    return "".join(map(exchange.frame, chunks))
        return exchange.keep_alive()

    def _noted(self, event: Event) -> Event:
        """Takes note of an event for the log, and returns it."""
        if isinstance(event, Text):
            self._generated_tokens += 1
        elif isinstance(event, Finish):
            self._has_ended = True
            log.info("%s", _summary(event))
        return event

    def _log_early_end(self, how: str) -> None:
        self._has_ended = True
        log.info("prompt %d tokens, %d generated, %s", len(self._exchange.prepared.tokens), self._generated_tokens, how)
