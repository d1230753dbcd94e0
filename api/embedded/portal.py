"""How an Engine's callers reach the actors: directly under trio, and from asyncio through a thread that runs trio."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import trio

from strata.actors.messages import Inbox
from strata.errors import EngineError, ungrouped

T = TypeVar("T")
STOPPED = "The engine has stopped."


class Portal:
    """For callers under trio."""

    async def call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        return await function(*arguments)

    async def post(self, inbox: Inbox[Any], message: object) -> None:
        """Cancellation does not stop it, and messages keep their order."""
        with trio.move_on_after(60, shield=True):  # bounded, in case the reader stops with a full inbox
            await inbox.send(message)

    def new_inbox(self) -> Inbox[Any]:
        """For the actors to fill and the caller to read."""
        return Inbox(sys.maxsize)

    def enter(self, manager: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
        return manager


class _AsyncioInbox(Inbox[Any]):
    def __init__(self) -> None:
        self._loop, self._queue = asyncio.get_running_loop(), asyncio.Queue[Any]()
        self.send_nowait, self.receive = self._put, self._queue.get

    def _put(self, value: Any) -> None:
        self._loop.call_soon_threadsafe(self._queue.put_nowait, value)


class AsyncioPortal(Portal):
    def __init__(self) -> None:
        self._token: trio.lowlevel.TrioToken | None = None
        self._poster = ThreadPoolExecutor(1)

    def _blocking(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        try:
            return trio.from_thread.run(function, *arguments, trio_token=self._token)
        except (trio.RunFinishedError, trio.Cancelled):
            raise EngineError(STOPPED) from None

    async def call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """If it is cancelled, the function still runs out."""
        return await asyncio.get_running_loop().run_in_executor(None, self._blocking, function, *arguments)

    async def post(self, inbox: Inbox[Any], message: object) -> None:
        self._poster.submit(self._blocking, inbox.send, message)

    def new_inbox(self) -> Inbox[Any]:
        return _AsyncioInbox()

    @contextlib.asynccontextmanager
    async def enter(self, manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Holds it open in the thread. If it fails there, the error is raised on leaving."""
        entered, scope, has_begun = Future[Any](), trio.CancelScope(), threading.Event()

        async def hold() -> None:
            self._token = trio.lowlevel.current_trio_token()
            has_begun.set()
            with ungrouped(), scope:
                async with manager as value:
                    entered.set_result(value)
                    await trio.sleep_forever()

        with self._poster, ThreadPoolExecutor(1, "strata") as thread:
            ended: asyncio.Future[Any] = asyncio.wrap_future(thread.submit(trio.run, hold))
            has_begun.wait()
            try:
                await asyncio.wait([asyncio.wrap_future(entered), ended], return_when=asyncio.FIRST_COMPLETED)
                if entered.done():
                    yield entered.result()
            finally:
                with contextlib.suppress(trio.RunFinishedError):
                    assert self._token
                    self._token.run_sync_soon(scope.cancel)
                await asyncio.shield(ended)
