"""Starts an engine, and takes it down."""

import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

import attrs
import sniffio
import trio

from strata.actors.nursery import run_actors
from strata.api.embedded.engine import Engine
from strata.api.embedded.portal import AsyncioPortal, Portal
from strata.api.embedded.worker_link import WorkerLink
from strata.errors import SetupError, ungrouped
from strata.files import hub
from strata.kernels.devices.cuda import CardInUseError
from strata.kernels.sizes import GIB
from strata.machine.topology import beside
from strata.planning.blueprint import Blueprint, draw_up
from strata.planning.calibration import calibrated
from strata.planning.memory import vram_bytes
from strata.scheduling.drafting import Drafter
from strata.settings.configuration import Configuration
from strata.settings.fields import DEFAULT_MODEL
from strata.settings.sources import read_keywords
from strata.text.constraint import index_vocabulary
from strata.text.preparer import Preparer

log = logging.getLogger(__name__)
_CUTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the expert cache, after each start that ran out of VRAM


@contextlib.asynccontextmanager
async def open_engine(
    model: str | os.PathLike[str] = DEFAULT_MODEL, *, drafter: Drafter | None = None, **settings: Any
) -> AsyncIterator[Engine]:
    """Loads a model, under trio or asyncio. `settings` are the command line's options, with underscores.

    `drafter(tokens, count)` may replace the `count` drafts for a sequence. It runs between windows: keep it quick.

    Raises SetupError if the model cannot start. If the GPU fails later, the requests end in EngineError, and so does
    the block: at once under trio, and on leaving under asyncio. Leaving ends all requests and frees the memory.
    """
    portal = AsyncioPortal() if sniffio.current_async_library() == "asyncio" else Portal()
    configuration = Configuration.load(read_keywords(os.fspath(model), settings))
    async with portal.enter(start_engine(configuration, drafter, portal, warm=False)) as engine:
        yield engine


@contextlib.asynccontextmanager
async def start_engine(
    configuration: Configuration, drafter: Drafter | None, portal: Portal, warm: bool
) -> AsyncIterator[Engine]:
    """Under trio. `warm` starts the worker and indexes the vocabulary while the weights load, not at first use."""
    settings = configuration.settings
    with ungrouped():
        locate = functools.partial(hub.locate, configuration.service.model, trio.from_thread.check_cancelled)
        path = await trio.to_thread.run_sync(locate, abandon_on_cancel=True)
        for cut in (*_CUTS, 0):
            async with contextlib.AsyncExitStack() as owned:
                blueprint = await trio.to_thread.run_sync(owned.enter_context, draw_up(path, settings, starts=True))
                blueprint, configuration = calibrated(blueprint, configuration)
                log.info("settings: %s", configuration.summary() or "the defaults")
                try:
                    engine = await owned.enter_async_context(_running(blueprint, configuration, drafter, portal, warm))
                except SetupError as error:
                    cache_bytes = blueprint.plan.arena_bytes - blueprint.program.sequences_bytes
                    if not (cut and cache_bytes and isinstance(error.__cause__, CardInUseError)):
                        raise
                    log.warning("the card has less VRAM than it reported; trying a smaller expert cache")
                    cap_bytes = vram_bytes(blueprint.program, blueprint.plan) - cut * cache_bytes
                    settings = attrs.evolve(settings, vram=cap_bytes / GIB)
                else:
                    yield engine
                    return


@contextlib.asynccontextmanager
async def _running(
    blueprint: Blueprint, configuration: Configuration, drafter: Drafter | None, portal: Portal, warm: bool
) -> AsyncIterator[Engine]:
    worker = WorkerLink(blueprint.files.path, blueprint.program.limits.context)
    index = functools.cache(functools.partial(index_vocabulary, blueprint.tokenizer))
    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(worker.run)
            if warm:
                nursery.start_soon(worker.call, Preparer.tokenize, "", False, False)
                nursery.start_soon(trio.to_thread.run_sync, index)
            async with run_actors(blueprint, drafter) as inboxes:
                engine = Engine(blueprint, configuration, inboxes, worker, index, portal)
                try:
                    with beside(blueprint.pool):
                        yield engine
                finally:
                    engine._stop()
            nursery.cancel_scope.cancel()
