"""How an Engine's callers reach the engine's loop: the trio loop on which the actors run.

Under trio, that is the caller's own loop. Under asyncio, it runs in a thread of its own. No call occupies a thread
while it waits, so any number of them can wait at once.
"""

import asyncio
import concurrent.futures
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, TypeVar

import attrs
import trio

from strata.errors import EngineError, ungrouped

T = TypeVar("T")
STOPPED = "The engine has stopped."


@attrs.frozen
class Mailbox(Generic[T]):
    """A queue from the engine's loop to one caller. Putting never waits, so a slow caller holds up nobody."""

    put: Callable[[T], None]
    get: Callable[[], Awaitable[T]]


class Portal(Protocol):
    """The way from the callers' event loop to the engine's loop. One Engine owns it."""

    @property
    def has_own_thread(self) -> bool:
        """Whether the engine's loop runs in a thread that the host program does not use."""

    def enter(self, manager: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
        """Holds `manager` open on the engine's loop, which exists at least for as long as that."""

    async def call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Awaits `function(*arguments)` on the engine's loop. Cancelling the caller cancels the function too."""

    def call_soon(self, function: Callable[[], None]) -> None:
        """Has the engine's loop call `function`, after all earlier ones. Raises EngineError if the loop has ended."""

    def new_mailbox(self) -> Mailbox[Any]:
        """Returns a mailbox for the engine's loop to fill and the present caller to read."""


class TrioPortal:
    """The portal for callers under trio, whose loop is the engine's loop."""

    has_own_thread = False

    def enter(self, manager: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[T]:
        return manager

    async def call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        return await function(*arguments)

    def call_soon(self, function: Callable[[], None]) -> None:
        function()

    def new_mailbox(self) -> Mailbox[Any]:
        sender, receiver = trio.open_memory_channel[Any](math.inf)
        return Mailbox(put=sender.send_nowait, get=receiver.receive)


class AsyncioPortal:
    """The portal for callers under asyncio. `enter` starts the thread that runs the engine's loop, and ends it."""

    has_own_thread = True

    def __init__(self) -> None:
        self._token = Future[trio.lowlevel.TrioToken]()

    @contextlib.asynccontextmanager
    async def enter(self, manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Holds `manager` open in the thread. If it fails there after it has opened, the error is raised on leaving."""
        entered = Future[Any]()
        scope = trio.CancelScope()

        async def hold_open() -> None:
            self._token.set_result(trio.lowlevel.current_trio_token())
            with ungrouped(), scope:
                async with manager as value:
                    entered.set_result(value)
                    await trio.sleep_forever()

        with ThreadPoolExecutor(max_workers=1, thread_name_prefix="strata") as thread:
            running: Future[Any] = thread.submit(trio.run, hold_open)
            # This takes no longer than a thread's start. If trio cannot even start, its error is raised below.
            concurrent.futures.wait([self._token, running], return_when=concurrent.futures.FIRST_COMPLETED)
            ended = asyncio.wrap_future(running)
            try:
                await asyncio.wait([asyncio.wrap_future(entered), ended], return_when=asyncio.FIRST_COMPLETED)
                if entered.done():
                    yield entered.result()
            finally:
                self._cancel(scope)
                await asyncio.shield(ended)

    async def call(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        result = Future[T]()
        result.set_running_or_notify_cancel()  # so that only the engine's loop can complete it
        scope = trio.CancelScope()

        async def run() -> None:
            try:
                with scope:
                    result.set_result(await function(*arguments))
            except Exception as error:
                result.set_exception(error)
            finally:
                if not result.done():
                    result.set_exception(EngineError(STOPPED))

        def spawn() -> None:
            try:
                trio.lowlevel.spawn_system_task(run)
            except RuntimeError:  # the loop is in its last moments, and takes no more tasks
                result.set_exception(EngineError(STOPPED))

        self.call_soon(spawn)
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            self._cancel(scope)
            raise

    def call_soon(self, function: Callable[[], None]) -> None:
        if not self._token.done():
            raise EngineError(STOPPED)
        try:
            self._token.result().run_sync_soon(function)
        except trio.RunFinishedError:
            raise EngineError(STOPPED) from None

    def new_mailbox(self) -> Mailbox[Any]:
        loop = asyncio.get_running_loop()
        queue = asyncio.Queue[Any]()

        def put(value: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's loop is closed, so nobody is left to read
                loop.call_soon_threadsafe(queue.put_nowait, value)

        return Mailbox(put=put, get=queue.get)

    def _cancel(self, scope: trio.CancelScope) -> None:
        with contextlib.suppress(EngineError):  # a loop that has ended has nothing left to cancel
            self.call_soon(scope.cancel)
