"""Answers a generating route: runs its requests, writes the reply whole or as a stream, and logs a line for each."""

import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import anyio
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strata.api.embedded.engine import Engine
from strata.api.embedded.request_queue import WhenFull
from strata.api.http.asgi import StreamWriter, json_response, while_connected
from strata.api.http.exchange import Exchange, reason_for_log
from strata.errors import StrataError, ungrouped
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
        f"{finish.reply_tokens} generated {_took(finish.decoded_tokens, finish.reply_ms)}",
        f"drafts accepted {finish.drafts_accepted} of {finish.drafts}",
    ]
    if finish.checkpoints is not None:
        parts.append(f"{finish.checkpoints} checkpoints")
        if finish.parted_at:
            parts.append(f"parted from a stored conversation at token {finish.parted_at}")
    return ", ".join(parts)


# Returns the next event of any of an exchange's requests, with that request's index. It can be cancelled without loss.
NextEvent = Callable[[], Awaitable[tuple[int, Event]]]


@contextlib.asynccontextmanager
async def _merged(streams: Sequence[AsyncIterator[Event]]) -> AsyncIterator[NextEvent]:
    """Yields a function that gives the events of all streams as they come, and raises the first of their errors."""
    if len(streams) == 1:  # This spares the usual request a switch of tasks for each token.

        async def next_of_the_one() -> tuple[int, Event]:
            return 0, await anext(streams[0])

        yield next_of_the_one
        return

    # As in the streams' own mailboxes, `max_tokens` bounds what waits here.
    arrived: deque[tuple[int, Event | StrataError]] = deque()
    arrivals = anyio.Semaphore(0)

    async def forward(index: int) -> None:
        try:
            async for event in streams[index]:
                arrived.append((index, event))
                arrivals.release()
        except StrataError as error:
            arrived.append((index, error))
            arrivals.release()

    async def next_of_any() -> tuple[int, Event]:
        await arrivals.acquire()
        index, event = arrived.popleft()
        if isinstance(event, StrataError):
            raise event
        return index, event

    with ungrouped():
        async with anyio.create_task_group() as tasks:
            for index in range(len(streams)):
                tasks.start_soon(forward, index)
            yield next_of_any
            tasks.cancel_scope.cancel()


class Generation(Response):
    """The response to one exchange, whose requests run while it is answered. So a client that leaves cancels them."""

    def __init__(self, engine: Engine, exchange: Exchange) -> None:
        self._engine = engine
        self._exchange = exchange
        self._open_requests = dict.fromkeys(range(len(exchange.requests)), 0)  # the tokens so far, by index

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._exchange.is_streamed:
                writer = StreamWriter(send, "text/event-stream; charset=utf-8")
                last_text = await while_connected(receive, self._stream, writer)
                await writer.end(last_text)
            else:
                replies = await while_connected(receive, self._collect)
                await json_response(self._exchange.response(*replies))(scope, receive, send)
        except ClientDisconnect:
            self._log_early_end("cancelled")

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[NextEvent]:
        """Runs all of the requests. If the engine refuses one, entering cancels the others and raises the error."""
        async with contextlib.AsyncExitStack() as running:
            streams = [
                await running.enter_async_context(self._engine.run(prepared, WhenFull.REFUSE))
                for prepared in self._exchange.requests
            ]
            yield await running.enter_async_context(_merged(streams))

    async def _collect(self) -> list[list[Event]]:
        """Runs the requests, and returns all events of each."""
        replies: list[list[Event]] = [[] for _ in self._exchange.requests]
        async with self._running() as next_event:
            while self._open_requests:
                index, event = await next_event()
                self._note(index, event)
                replies[index].append(event)
        return replies

    async def _stream(self, writer: StreamWriter) -> str:
        """Runs the requests and writes their stream, except for the last piece, which it returns."""
        exchange = self._exchange
        async with self._running() as next_event:
            await writer.start({"strata-prompt-tokens": str(len(exchange.prepared.tokens))})
            text = "".join(map(exchange.frame, exchange.opening()))
            try:
                while self._open_requests:
                    await writer.write(text)
                    text = await self._next_text(next_event)
            except StrataError as error:
                self._log_early_end(f"failed with {type(error).__name__}: {reason_for_log(error)}")
                return exchange.frame(exchange.failure(error))
            return text + exchange.closing()

    async def _next_text(self, next_event: NextEvent) -> str:
        """Returns the frames of the next event that has any, or a keep-alive if none comes in time."""
        exchange = self._exchange
        with anyio.move_on_after(KEEP_ALIVE_S):
            while self._open_requests:
                index, event = await next_event()
                self._note(index, event)
                if chunks := exchange.chunks(event, index):
                    return "".join(map(exchange.frame, chunks))
        return exchange.keep_alive()

    def _note(self, index: int, event: Event) -> None:
        if isinstance(event, Text):
            self._open_requests[index] += 1
        elif isinstance(event, Finish):
            del self._open_requests[index]
            log.info("%s", _summary(event))

    def _log_early_end(self, how: str) -> None:
        for index, tokens in self._open_requests.items():
            log.info("prompt %d tokens, %d generated, %s", len(self._exchange.requests[index].tokens), tokens, how)
        self._open_requests.clear()
