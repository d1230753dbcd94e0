"""Starts the seven actors, and takes them and their memory down in order."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator

import trio

from strata.actors.cpu_pool import CpuPool, open_pool
from strata.actors.loader import Loader
from strata.actors.messages import Inboxes
from strata.actors.router import Router
from strata.actors.sampler import Sampler
from strata.actors.scheduler import Scheduler
from strata.actors.swapper import Swapper
from strata.actors.verifier import Verifier
from strata.errors import SetupError
from strata.kernels.devices.cuda import CudaError, Device
from strata.planning.blueprint import Blueprint
from strata.planning.summary import describe_choices
from strata.runtime.backend import Backend
from strata.runtime.host_weights import HostWeights
from strata.scheduling.drafting import Drafter

log = logging.getLogger(__name__)
_CLOSING_S = 10


@contextlib.asynccontextmanager
async def _closed_in_time(device: Device | None) -> AsyncIterator[contextlib.ExitStack]:
    """If a thread or a kernel has stalled, what it could still touch stays until the process ends."""
    owned = contextlib.ExitStack()
    try:
        yield owned
    finally:
        with trio.move_on_after(_CLOSING_S, shield=True) as closing:
            await trio.to_thread.run_sync(owned.close, abandon_on_cancel=True)
        if closing.cancelled_caught:
            log.warning("the engine did not stop within %d s, so its memory is not freed", _CLOSING_S)
            if device:
                device.abandon()


@contextlib.contextmanager
def _as_setup_error(blueprint: Blueprint) -> Iterator[None]:
    try:
        yield
    except (CudaError, OSError) as error:
        raise SetupError(f"{blueprint.files.path} failed to load: {error}.") from error


@contextlib.asynccontextmanager
async def run_actors(blueprint: Blueprint, drafter: Drafter | None) -> AsyncIterator[Inboxes]:
    """An actor's failure cancels the body, and is raised from here. Leaving frees the GPU."""
    inboxes, program, device = Inboxes(), blueprint.program, blueprint.device
    for choice in describe_choices(blueprint):
        log.info("%s", choice)
    # In reverse: the threads stop reading, then the device unlocks the pages, then those are unmapped.
    async with _closed_in_time(device) as owned:
        with _as_setup_error(blueprint):
            weights = owned.enter_context(contextlib.closing(HostWeights(program, blueprint.plan.store.blocks)))
            if device:
                owned.callback(device.close)
            in_use: list[Backend] = []  # by the threads, until they have ended
            owned.callback(in_use.clear)
            pool = owned.enter_context(open_pool(blueprint.pool))
            loader = Loader(inboxes, blueprint, weights)
            homes = await trio.to_thread.run_sync(loader.load)
            backend = await trio.to_thread.run_sync(Backend, blueprint, weights, pool)
            in_use.append(backend)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(CpuPool(inboxes, pool).run)
            nursery.start_soon(loader.run)
            if device:
                nursery.start_soon(Swapper(inboxes, device, weights, backend.arena).run)
            await nursery.start(Router(inboxes, blueprint, homes).run)
            nursery.start_soon(Verifier(inboxes, backend, pool, blueprint, drafter).run)
            nursery.start_soon(Sampler(inboxes, blueprint.tokenizer).run)
            nursery.start_soon(Scheduler(inboxes, blueprint).run)
            yield inboxes
            nursery.cancel_scope.cancel()
