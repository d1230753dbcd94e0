"""Answers a generating route: runs its request, writes the reply whole or as a stream, and logs one line."""

import json
import logging
from collections.abc import AsyncIterator

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strata.api.embedded.engine import Engine
from strata.api.embedded.portal import STOPPED
from strata.api.http.exchange import Exchange
from strata.errors import StrataError, ungrouped
from strata.events import Event, Finish, Text

log = logging.getLogger(__name__)
KEEP_ALIVE_S = 1.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def engine_of(request: Request) -> Engine:
    engine: Engine | None = request.app.state.engine
    if engine is None or engine._stopped:
        raise HTTPException(503, STOPPED if engine else "The model is not loaded yet.")
    return engine


async def client_leaves(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which even half of a surrogate pair survives."""
    return Response(json.dumps(body), status, headers, "application/json")


def _summary(finish: Finish) -> str:
    """Users' scripts parse this form, which is the original Strata's."""

    def took(tokens: int, ms: float) -> str:
        return f"in {ms:.0f} ms ({1000 * tokens / ms if ms else 0:.1f} tok/s)"

    fresh, generated = finish.prompt_tokens - finish.cached_tokens, finish.reply_tokens
    parted = f", parted from a stored conversation at token {finish.parted_at}" if finish.parted_at else ""
    return (
        f"prompt {finish.prompt_tokens} tokens = {finish.cached_tokens} reused + {fresh} read "
        f"{took(fresh, finish.prompt_ms)}, {generated} generated {took(generated, finish.reply_ms)}, "
        f"drafts accepted {finish.drafts_accepted} of {finish.drafts}"
    ) + ("" if finish.checkpoints is None else f", {finish.checkpoints} checkpoints{parted}")


class Generation(Response):
    """Runs the request while it is being answered, so that a client who leaves cancels it, streamed or not."""

    def __init__(self, engine: Engine, exchange: Exchange) -> None:
        self._engine, self._exchange = engine, exchange
        self._generated, self._has_ended = 0, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_leaving() -> None:
            await client_leaves(receive)
            if not self._has_ended:
                self._log_end("cancelled")
            nursery.cancel_scope.cancel()

        with ungrouped():
            async with anyio.create_task_group() as nursery, self._engine._run(self._exchange.prepared) as events:
                nursery.start_soon(cancel_on_leaving)
                if self._exchange.is_streamed:
                    await self._stream(events, send)
                else:
                    whole = [self._noted(event) async for event in events]
                    await json_response(self._exchange.response(whole))(scope, receive, send)
                nursery.cancel_scope.cancel()

    def _noted(self, event: Event) -> Event:
        self._generated += isinstance(event, Text)
        if isinstance(event, Finish):
            self._has_ended = True
            log.info("%s", _summary(event))
        return event

    def _log_end(self, how: str) -> None:
        self._has_ended = True
        log.info("prompt %d tokens, %d generated, %s", len(self._exchange.prepared.tokens), self._generated, how)

    async def _stream(self, events: AsyncIterator[Event], send: Send) -> None:
        async def write(text: str, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        exchange = self._exchange
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        text = "".join(map(exchange.frame, exchange.opening()))
        try:
            while not self._has_ended:
                await write(text)
                text = ""
                with anyio.move_on_after(KEEP_ALIVE_S):
                    while not text:
                        text = "".join(map(exchange.frame, exchange.chunks(self._noted(await anext(events)))))
                text = text or exchange.keep_alive()
            text += exchange.closing()
        except StrataError as error:
            self._log_end(f"failed with {type(error).__name__}")
            text = exchange.frame(exchange.failure(error))
        await write(text, more=False)
