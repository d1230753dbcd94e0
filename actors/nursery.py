"""Starts the actors for one model, and takes them and their memory down in order."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence

import trio

from strata.actors.channels import EngineEnds, connect
from strata.actors.cpu_pool import CpuPool
from strata.actors.loader import Loader
from strata.actors.ngram_reader import NgramReader
from strata.actors.router import Router
from strata.actors.sampler import Sampler
from strata.actors.scheduler import Scheduler
from strata.actors.swapper import Swapper, relay_transfers
from strata.actors.verifier import Verifier
from strata.errors import EngineError, SetupError
from strata.kernels.devices.base import Device, DeviceError, PageLockError
from strata.planning.blueprint import Blueprint
from strata.planning.summary import describe_choices
from strata.runtime.conversation_store import ConversationStore
from strata.scheduling.depth_tuner import DepthTuner
from strata.scheduling.drafting import Drafter, Drafting

log = logging.getLogger(__name__)

_CLOSING_S = 10


@contextlib.asynccontextmanager
async def _closed_in_time(devices: Sequence[Device]) -> AsyncIterator[contextlib.ExitStack]:
    """Gives a stack that is closed in a thread. If that stalls, what is left stays until the process ends.

    The model cannot be loaded again then, so a block that has ended without an error raises EngineError.
    """
    owned = contextlib.ExitStack()
    try:
        yield owned
    finally:
        with trio.move_on_after(_CLOSING_S, shield=True) as closing:
            await trio.to_thread.run_sync(owned.close, abandon_on_cancel=True)
        if closing.cancelled_caught:
            log.warning("the engine did not stop within %d s, so its memory is not freed", _CLOSING_S)
            for device in devices:
                device.abandon()
    if closing.cancelled_caught:
        raise EngineError("The model could not be unloaded, since a thread or the GPU has stalled. Start it again.")


@contextlib.asynccontextmanager
async def run_actors(
    blueprint: Blueprint,
    devices: Sequence[Device],
    store: ConversationStore,
    drafter: Drafter | None,
    tuner: DepthTuner,
) -> AsyncIterator[EngineEnds]:
    """Loads a model and serves it until the block is left, which closes the devices and frees the memory.

    Entering raises SetupError, and can be cancelled. An actor's failure cancels the block, and is raised from here.
    """
    for choice in describe_choices(blueprint):
        log.info("%s", choice)
    wiring = connect(len(devices))
    program = blueprint.program
    drafting = Drafting(
        program.limits, program.shape.vocabulary, tuner, drafter, has_draft_layer=bool(program.draft_chain)
    )
    async with _closed_in_time(devices) as owned:
        # These close in reverse: the pool's threads stop reading, and only then is the model unloaded.
        loader = Loader(wiring.loader, blueprint, devices, store.memory)
        owned.callback(loader.unload)
        try:
            pool = owned.enter_context(contextlib.closing(CpuPool(wiring.pool, blueprint.pool)))
            loaded = await loader.load(pool.threads)
            verifier = await trio.to_thread.run_sync(
                Verifier, wiring.verifier, blueprint, loaded, pool.threads.instruction_set, drafting
            )
        except PageLockError as error:
            raise SetupError(
                f"{blueprint.files.path} failed to load: the GPU's driver has too little page-locked RAM ({error}). "
                "Close what else uses the card, leave --kv-resident out, or give WSL2 more memory."
            ) from error
        except (DeviceError, OSError) as error:
            raise SetupError(f"{blueprint.files.path} failed to load: {error}.") from error
        owned.callback(verifier.abort)

        async with trio.open_nursery() as nursery:
            if ngrams := blueprint.ngrams_of_passes:
                reader = NgramReader(wiring.ngram_reader, ngrams.look_up, loaded.backend.memory.host, blueprint.pool)
                owned.callback(reader.close)
                nursery.start_soon(reader.take_messages)
                nursery.start_soon(reader.read)
            nursery.start_soon(pool.run, loaded.backend.mailbox_address)
            nursery.start_soon(loader.run, loaded.weights)
            for stage, device in enumerate(devices):
                arena = loaded.backend.memory.arenas[stage]
                nursery.start_soon(Swapper(wiring.swappers[stage], stage, device, loaded.weights, arena).run)
            nursery.start_soon(relay_transfers, wiring.relay)
            await nursery.start(Router(wiring.router, blueprint, loaded.homes, devices).run)
            nursery.start_soon(verifier.run)
            nursery.start_soon(Sampler(wiring.sampler, blueprint.tokenizer).run)
            nursery.start_soon(Scheduler(wiring.scheduler, blueprint, store, nursery).run)
            yield wiring.engine
            nursery.cancel_scope.cancel()
