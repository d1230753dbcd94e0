"""Starts an engine: finds the model, plans its memory, loads it, and takes it all down again."""

import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

import sniffio
import trio

from strata.api.embedded import worker
from strata.api.embedded.constraints import ConstraintMaker
from strata.api.embedded.engine import Engine
from strata.api.embedded.lifecycle import Lifecycle
from strata.api.embedded.model_source import Hooks as Hooks
from strata.api.embedded.model_source import Host, ModelSource, enter_hardware
from strata.api.embedded.portal import AsyncioPortal, Portal, TrioPortal
from strata.api.embedded.request_queue import RequestQueue
from strata.api.embedded.worker_link import WorkerLink
from strata.errors import EngineError, ungrouped
from strata.kernels import system
from strata.machine.topology import cpus_beside
from strata.planning.blueprint import make_blueprint
from strata.planning.calibration import calibrated
from strata.planning.model_files import gather
from strata.runtime.conversation_store import ConversationStore, open_folder
from strata.scheduling.drafting import Drafter
from strata.settings.configuration import Configuration
from strata.settings.fields import DEFAULT_MODEL
from strata.settings.sources import read_keywords

log = logging.getLogger(__name__)
NO_HOOKS = Hooks()
_STORING_AT_EXIT_S = 7  # llama-swap and Docker kill a server 10 s after they have asked it to end.


@contextlib.asynccontextmanager
async def open_engine(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, drafter: Drafter | None = None, **settings: Any
) -> AsyncIterator[Engine]:
    """Loads a model, under trio or asyncio. `settings` are the command line's options, with underscores.

    `drafter(tokens, count)` may replace the `count` drafts for a sequence. It runs between windows: keep it quick.

    Raises SetupError if the model cannot start. If the GPU fails later, the requests end in EngineError, and so does
    the block: at once under trio, and on leaving under asyncio. Leaving ends all requests and frees the memory.
    """
    portal: Portal = AsyncioPortal() if sniffio.current_async_library() == "asyncio" else TrioPortal()
    configuration = Configuration.load(read_keywords(os.fspath(model), settings))
    starting = start_engine(configuration, Hooks(drafter=drafter), portal=portal, pin_thread=portal.has_own_thread)
    async with portal.enter(starting) as engine:
        yield engine


@contextlib.asynccontextmanager
async def start_engine(
    configuration: Configuration,
    hooks: Hooks = NO_HOOKS,
    *,
    portal: Portal | None = None,
    owns_process: bool = False,
    pin_thread: bool = True,
) -> AsyncIterator[Engine]:
    """Runs an engine on the present trio loop.

    `portal` is the way in for callers that are not on this loop. With `owns_process`, the worker starts and the
    vocabulary is indexed at once instead of at first use, and the garbage collector leaves a loaded model alone.
    `pin_thread` keeps this thread off the CPU pool's CPUs, which is faster, but is only for a thread that Strata owns:
    whatever the thread starts inherits the narrower set.
    """
    host = Host(hooks=hooks, owns_process=owns_process, pin_thread=pin_thread)
    settings = configuration.settings
    with ungrouped(), system.at_full_speed():
        locate = functools.partial(gather, configuration.service.model, settings, trio.from_thread.check_cancelled)
        path = await trio.to_thread.run_sync(locate, abandon_on_cancel=True)
        async with contextlib.AsyncExitStack() as owned:
            opened = await enter_hardware(owned, settings, hooks)
            planning = functools.partial(make_blueprint, path, settings, opened.hardware)
            blueprint = await trio.to_thread.run_sync(planning, abandon_on_cancel=True)
            if settings.lazy_load:
                await owned.aclose()
            blueprint, configuration = calibrated(blueprint, configuration)
            log.info("settings: %s", configuration.summary() or "the defaults")
            folder = await trio.to_thread.run_sync(
                open_folder, blueprint, trio.from_thread.check_cancelled, abandon_on_cancel=True
            )
            store = owned.enter_context(contextlib.closing(ConversationStore(blueprint, folder)))
            source = ModelSource(blueprint, settings, store, host, None if settings.lazy_load else opened)
            yield await owned.enter_async_context(_run_engine(source, configuration, host, portal or TrioPortal()))


@contextlib.asynccontextmanager
async def _run_engine(
    source: ModelSource, configuration: Configuration, host: Host, portal: Portal
) -> AsyncIterator[Engine]:
    """Runs the worker, loads the model unless that is to wait, and yields the engine that serves it."""
    blueprint = source.blueprint
    info = source.info
    settings = configuration.settings
    setup = worker.Setup(
        files=blueprint.files,
        max_context=info.max_context,
        picture_tokens=info.picture_tokens,
        cpus=cpus_beside(blueprint.pool),
    )
    worker_link = WorkerLink(setup)
    constraints = ConstraintMaker(info.tokenizer, host.hooks.constrain)
    stopping_s = _STORING_AT_EXIT_S if source.store.folder else 0
    lifecycle = Lifecycle(source.open_model, idle_unload_s=settings.idle_unload_s, stopping_s=stopping_s)
    async with lifecycle.running() as nursery:
        nursery.start_soon(worker_link.run)
        if host.owns_process:
            nursery.start_soon(_start_worker, worker_link)
            nursery.start_soon(constraints.index)
        if settings.lazy_load:
            log.info("the model will be loaded by the first request (--lazy-load)")
        else:
            await lifecycle.load()
        queue = RequestQueue(info.sequence_slots, constraints, lifecycle, nursery)
        yield Engine(source, lifecycle, queue, configuration, worker_link, portal)


async def _start_worker(worker_link: WorkerLink) -> None:
    try:
        await worker_link.call(worker.start_up)
    except EngineError as error:  # the first request starts it again
        log.warning("%s", error)
