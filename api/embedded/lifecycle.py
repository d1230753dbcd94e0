"""Loads the model when something needs it, and unloads it when that is asked for or when it has been idle.

Whoever needs the model joins the latest load, or orders a new one if that is closed to newcomers. An unload closes the
latest load, which ends once those who have joined it are done. Loads follow each other and never overlap.
"""

import contextlib
import enum
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager

import attrs
import trio

from strata.api.embedded.loaded_model import LoadedModel
from strata.api.embedded.portal import STOPPED
from strata.errors import EngineError, SetupError, StrataError
from strata.settings.fields import Settings

log = logging.getLogger(__name__)

# Entering loads the model or raises SetupError, and leaving frees its memory.
ModelOpener = Callable[[], AbstractAsyncContextManager[LoadedModel]]


class ModelState(enum.StrEnum):
    """Where the model is. The routes show these words."""

    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"
    UNLOADING = "unloading"  # The requests that came before the unload may still be running.


@attrs.define(eq=False)
class Load:
    """One stay of the model in memory, from the moment that it is ordered. Only the Lifecycle changes it."""

    users: int = 0
    is_closed: bool = False  # to new users
    outcome: LoadedModel | StrataError | None = None  # None until the loading has ended
    has_outcome: trio.Event = attrs.Factory(trio.Event)
    has_ended: trio.Event = attrs.Factory(trio.Event)  # Its memory is free.
    _in_turn: trio.StrictFIFOLock = attrs.Factory(trio.StrictFIFOLock)

    async def model(self) -> LoadedModel:
        """Waits for the loading, and returns to the callers in their order. Raises SetupError if it has failed."""
        if self.outcome is None or self._in_turn.locked():
            async with self._in_turn:
                await self.has_outcome.wait()
        if isinstance(self.outcome, StrataError):
            # A failure that stops the engine also cancels its block, which is to end with that failure alone.
            await trio.lowlevel.checkpoint_if_cancelled()
            raise type(self.outcome)(*self.outcome.args)  # a copy, since one error reaches all who waited
        assert self.outcome
        return self.outcome

    def settle(self, outcome: LoadedModel | StrataError) -> None:
        self.outcome = outcome
        self.has_outcome.set()

    def end(self, error: StrataError) -> None:
        """Lets go of the model. Whoever still asks for it gets the error."""
        self.is_closed = True
        self.settle(error)
        self.has_ended.set()


class Lifecycle:
    """Owns the loaded model, while there is one. The engine owns it, and changes it on the engine's loop only.

    A model without users is unloaded after `idle_unload_s`, or never if that is 0. When the engine stops, the actors
    get `stopping_s` to store its conversations.
    """

    def __init__(self, open_model: ModelOpener, *, idle_unload_s: float, stopping_s: float) -> None:
        self.model: LoadedModel | None = None  # while its actors run
        self.loads = 0  # how many have succeeded
        self.has_stopped = False
        self._open_model = open_model
        self._idle_unload_s = idle_unload_s or math.inf
        self._stopping_s = stopping_s
        self._live_settings: Settings | None = None
        self._loads: list[Load] = []  # those that have not ended, in order
        self._changed = trio.Event()

    @property
    def state(self) -> ModelState:
        loads = self._loads[:1]  # The caller may be on another thread.
        if not loads:
            return ModelState.UNLOADED
        if loads[0].outcome is None:
            return ModelState.LOADING
        return ModelState.UNLOADING if loads[0].is_closed else ModelState.LOADED

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[trio.Nursery]:
        """Serves during the block, and yields a nursery for the users' tasks. Leaving cancels those, and unloads.

        An actor's failure cancels the block at once, and is raised from here once the memory is free.
        """
        serving = trio.CancelScope(shield=True)  # The model outlasts the block's cancellation by `stopping_s`.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._serve_loads, serving, nursery.cancel_scope)
            try:
                yield nursery
            finally:
                self.has_stopped = True
                self._close_latest()
                serving.relative_deadline = self._stopping_s if self.model else 0
            nursery.cancel_scope.cancel()

    @contextlib.contextmanager
    def use(self) -> Iterator[Load]:
        """Has the model loaded, and keeps it so during the block. Raises EngineError if the engine has stopped."""
        if self.has_stopped:
            raise EngineError(STOPPED)
        if not self._loads or self._loads[-1].is_closed:
            self._loads.append(Load())
        load = self._loads[-1]
        load.users += 1
        self._changed.set()
        try:
            yield load
        finally:
            load.users -= 1
            self._changed.set()

    async def load(self) -> None:
        """Returns once the model is loaded. Raises SetupError if it cannot be. Cancellation lets the loading go on."""
        with self.use() as load:
            await load.model()

    async def unload(self) -> None:
        """Returns once the present users are done and the memory is free. Cancellation lets the unloading go on."""
        if load := self._close_latest():
            await load.has_ended.wait()
        if self.has_stopped:
            raise EngineError(STOPPED)

    def tune(self, settings: Settings) -> None:
        """Puts the live ones of these settings in force, now and after each later load."""
        self._live_settings = settings
        if self.model:
            self.model.tune(settings)

    def _close_latest(self) -> Load | None:
        self._changed.set()
        if not self._loads:
            return None
        self._loads[-1].is_closed = True
        return self._loads[-1]

    async def _next_change(self) -> None:
        self._changed = trio.Event()
        await self._changed.wait()

    async def _serve_loads(self, serving: trio.CancelScope, block: trio.CancelScope) -> None:
        try:
            with serving:
                while not self.has_stopped:
                    if self._loads:
                        await self._serve(self._loads[0], block)
                        del self._loads[0]
                    else:
                        await self._next_change()
        finally:
            self.has_stopped = True
            for load in self._loads:
                load.end(EngineError(STOPPED))
            self._loads = []

    async def _serve(self, load: Load, block: trio.CancelScope) -> None:
        """Sees one load from its loading to its end. One that fails to load leaves the engine as it was."""
        if not load.users:  # They have left while an earlier load was ending.
            load.end(EngineError(STOPPED))
            return
        began_at = time.monotonic()
        async with contextlib.AsyncExitStack() as loaded:
            try:
                model = await loaded.enter_async_context(self._open_model())
            except SetupError as error:
                load.end(error)
                return
            self.loads += 1
            if self.loads > 1:
                log.info("loaded again in %.1f s", time.monotonic() - began_at)
            with self._holding(model, block):
                load.settle(model)
                await self._until_unwanted(load)
                began_at = time.monotonic()
                await model.drain()
        if not self.has_stopped:
            log.info("unloaded in %.1f s", time.monotonic() - began_at)
        load.end(EngineError(STOPPED))

    @contextlib.contextmanager
    def _holding(self, model: LoadedModel, block: trio.CancelScope) -> Iterator[None]:
        """Shows the model during the block. If an actor's failure cuts that short, the engine stops without delay."""
        self.model = model
        if self._live_settings:
            model.tune(self._live_settings)
        try:
            yield
        except BaseException:
            self.has_stopped = True
            block.cancel()
            raise
        finally:
            self.model = None

    async def _until_unwanted(self, load: Load) -> None:
        while load.users or not load.is_closed:
            with trio.move_on_after(math.inf if load.users else self._idle_unload_s) as idle:
                await self._next_change()
            if idle.cancelled_caught and not load.users:
                log.info("no request has come for %g s", self._idle_unload_s)
                load.is_closed = True
