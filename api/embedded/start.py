"""Starts an engine: finds the model, plans its memory, loads it, and takes it all down again."""

import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

import attrs
import sniffio
import trio

from strata.api.embedded import worker
from strata.api.embedded.constraints import ConstraintHook, ConstraintMaker
from strata.api.embedded.engine import Engine
from strata.api.embedded.loaded_model import describe_model, load_model
from strata.api.embedded.portal import AsyncioPortal, Portal, TrioPortal
from strata.api.embedded.worker_link import WorkerLink
from strata.errors import EngineError, SetupError, ungrouped
from strata.files import hub
from strata.kernels import system
from strata.kernels.devices.base import CardInUseError, Device, DeviceOpener
from strata.kernels.devices.cuda import CudaDevice
from strata.kernels.sizes import GIB
from strata.machine.topology import cpus_beside
from strata.planning.blueprint import Blueprint, make_blueprint
from strata.planning.calibration import calibrated
from strata.planning.card import START_WAIT_S, open_hardware
from strata.planning.memory import vram_bytes
from strata.scheduling.depth_tuner import DepthTuner
from strata.scheduling.drafting import Drafter
from strata.settings.configuration import Configuration
from strata.settings.fields import DEFAULT_MODEL
from strata.settings.sources import read_keywords

log = logging.getLogger(__name__)
_CACHE_CUTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # shares of the expert cache, one for each start that ran out of VRAM


@attrs.frozen
class Hooks:
    """The code that a program or a test passes into the engine."""

    drafter: Drafter | None = None  # see `open_engine`
    constrain: ConstraintHook | None = None
    open_gpu: DeviceOpener = CudaDevice
    new_depth_tuner: Callable[[int], DepthTuner] = DepthTuner  # takes the most drafts that a run may carry


NO_HOOKS = Hooks()


@attrs.frozen
class _Host:
    """How the engine sits in the program that starts it. `start_engine` describes the fields."""

    hooks: Hooks
    portal: Portal
    warm: bool
    pin_thread: bool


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
    warm: bool = False,
    pin_thread: bool = True,
) -> AsyncIterator[Engine]:
    """Runs an engine on the present trio loop. If the card has less VRAM than it reports, it retries with less.

    `portal` is the way in for callers that are not on this loop. `warm` starts the worker and indexes the vocabulary
    while the weights load, instead of at first use. `pin_thread` keeps this thread off the CPU pool's CPUs, which is
    faster, but is only for a thread that Strata owns: whatever the thread starts inherits the narrower set.
    """
    host = _Host(hooks=hooks, portal=portal or TrioPortal(), warm=warm, pin_thread=pin_thread)
    settings = configuration.settings
    cuts = iter(_CACHE_CUTS)
    with ungrouped(), system.at_full_speed():
        locate = functools.partial(hub.locate, configuration.service.model, trio.from_thread.check_cancelled)
        path = await trio.to_thread.run_sync(locate, abandon_on_cancel=True)
        while True:
            async with contextlib.AsyncExitStack() as owned:
                opening = open_hardware(settings, hooks.open_gpu, START_WAIT_S, trio.from_thread.check_cancelled)
                hardware, device = await trio.to_thread.run_sync(owned.enter_context, opening)
                blueprint = await trio.to_thread.run_sync(
                    make_blueprint, path, settings, hardware, abandon_on_cancel=True
                )
                blueprint, configuration = calibrated(blueprint, configuration)
                log.info("settings: %s", configuration.summary() or "the defaults")
                try:
                    engine = await owned.enter_async_context(_run_engine(blueprint, device, configuration, host))
                except SetupError as error:
                    cap_bytes = _smaller_vram_cap_bytes(blueprint, next(cuts, None))
                    if cap_bytes is None or not isinstance(error.__cause__, CardInUseError):
                        raise
                    log.warning("the card has less VRAM than it reported; trying a smaller expert cache")
                    settings = attrs.evolve(settings, vram=cap_bytes / GIB)
                else:
                    yield engine
                    return


def _smaller_vram_cap_bytes(blueprint: Blueprint, cut: float | None) -> float | None:
    """Returns the VRAM cap that takes the share `cut` from the expert cache, or None if there is nothing to take."""
    cache_bytes = blueprint.plan.arena_bytes - blueprint.program.sequences_bytes
    if not cut or not cache_bytes:
        return None
    return vram_bytes(blueprint.program, blueprint.plan) - cut * cache_bytes


@contextlib.asynccontextmanager
async def _run_engine(
    blueprint: Blueprint, device: Device | None, configuration: Configuration, host: _Host
) -> AsyncIterator[Engine]:
    """Runs the worker, loads the model that `blueprint` plans, and yields the engine that serves it."""
    info = describe_model(blueprint)
    spare_cpus = cpus_beside(blueprint.pool)
    worker_link = WorkerLink(worker.Setup(files=blueprint.files, max_context=info.max_context, cpus=spare_cpus))
    constraints = ConstraintMaker(info.tokenizer, host.hooks.constrain)
    engine = Engine(info, configuration, worker_link, constraints, host.portal)
    pinning = system.thread_pinned_to(spare_cpus) if host.pin_thread else contextlib.nullcontext()
    with ungrouped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(worker_link.run)
            if host.warm:
                nursery.start_soon(_start_worker, worker_link)
                nursery.start_soon(constraints.index)
            tuner = host.hooks.new_depth_tuner(blueprint.program.limits.drafts)
            async with load_model(blueprint, device, host.hooks.drafter, tuner) as model, engine.serving(model):
                with pinning:
                    yield engine
            nursery.cancel_scope.cancel()


async def _start_worker(worker_link: WorkerLink) -> None:
    try:
        await worker_link.call(worker.start_up)
    except EngineError as error:  # the first request starts it again
        log.warning("%s", error)
