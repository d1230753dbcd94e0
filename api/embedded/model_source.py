"""Makes each load of a model: opens the GPUs, fits the plan to the memory that is free, and runs the actors."""

import contextlib
import functools
import gc
import logging
from collections.abc import AsyncIterator, Callable, Sequence

import attrs
import trio

from strata.api.embedded.constraints import ConstraintHook
from strata.api.embedded.loaded_model import LoadedModel, describe_model, load_model
from strata.errors import SetupError, ungrouped
from strata.kernels import system
from strata.kernels.devices.base import CardInUseError, CardLister, Device, DeviceOpener, Vendor
from strata.kernels.devices.cuda import CudaDevice
from strata.kernels.devices.cuda_cards import list_cuda_cards
from strata.kernels.devices.hip import list_hip_cards, open_hip_card
from strata.kernels.sizes import GIB
from strata.machine.topology import cpus_beside
from strata.planning.blueprint import Blueprint, replan
from strata.planning.card import START_WAIT_S, Gpus, OpenHardware, open_hardware
from strata.planning.memory import stage_vram_bytes
from strata.runtime.conversation_store import ConversationStore
from strata.scheduling.depth_tuner import DepthTuner
from strata.scheduling.drafting import Drafter
from strata.settings.fields import Settings

log = logging.getLogger(__name__)
_CACHE_CUTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # shares of the expert cache, one for each try that ran out of VRAM


@attrs.frozen
class Hooks:
    """The code that a program or a test passes into the engine."""

    drafter: Drafter | None = None  # see `open_engine`
    constrain: ConstraintHook | None = None
    open_gpu: DeviceOpener = CudaDevice  # opens the default one of NVIDIA's cards
    list_cards: CardLister = list_cuda_cards
    new_depth_tuner: Callable[[int], DepthTuner] = DepthTuner  # takes the most drafts that a run may carry

    @property
    def gpus(self) -> Gpus:
        return Gpus(self.open_gpu, self.list_cards, amd=Gpus(open_hip_card, list_hip_cards))


@attrs.frozen
class Host:
    """How the engine sits in the program that starts it. `start_engine` describes the fields."""

    hooks: Hooks
    owns_process: bool
    pin_thread: bool


async def enter_hardware(owned: contextlib.AsyncExitStack, settings: Settings, hooks: Hooks) -> OpenHardware:
    """Opens the GPUs that the settings ask for, if there are any. Closing `owned` closes them."""
    opening = open_hardware(settings, hooks.gpus, START_WAIT_S, trio.from_thread.check_cancelled)
    return await trio.to_thread.run_sync(owned.enter_context, opening)


def _device_of(blueprint: Blueprint) -> str:
    """Returns the value of --device that leads to the same kind of hardware again."""
    if not blueprint.has_gpu:
        return "cpu"
    return "hip" if blueprint.stages[0].card.vendor is Vendor.AMD else "cuda"


def _smaller_vram_caps(blueprint: Blueprint, cut: float | None) -> float | str | None:
    """Returns the --vram that takes the share `cut` from each expert cache, or None if there is nothing to take."""
    if not cut or blueprint.plan.arena_bytes == blueprint.program.sequences_bytes:
        return None
    caps_gib = []
    for stage in blueprint.stages:
        cache_bytes = stage.plan.arena_bytes - stage.program.sequences_bytes
        caps_gib.append((stage_vram_bytes(stage.program, stage.plan) - cut * cache_bytes) / GIB)
    return ",".join(map(str, caps_gib)) if len(caps_gib) > 1 else caps_gib[0]


class ModelSource:
    """Loads one model as often as it is needed. The engine owns it, with the stored conversations that all loads share.

    `blueprint` and `info` are those of the latest load, or of the start's plan before the first.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        settings: Settings,
        store: ConversationStore,
        host: Host,
        opened: OpenHardware | None,
    ) -> None:
        """`settings` are those that the blueprint was made from. The first load takes `opened`, and keeps the plan."""
        self.blueprint = blueprint
        self.info = describe_model(blueprint)
        self.store = store
        self._settings = attrs.evolve(settings, device=_device_of(blueprint))
        self._host = host
        self._opened = opened

    @contextlib.asynccontextmanager
    async def open_model(self) -> AsyncIterator[LoadedModel]:
        """Keeps the model loaded during the block. Entering raises SetupError, and then holds no memory."""
        try:
            with ungrouped():
                async with contextlib.AsyncExitStack() as owned:
                    model = await self._load_what_fits(owned)
                    if self._host.pin_thread:
                        owned.enter_context(system.thread_pinned_to(cpus_beside(self.blueprint.pool)))
                    if self._host.owns_process:
                        gc.freeze()  # or each full collection would stall a decode window
                        owned.callback(gc.unfreeze)
                    yield model
        finally:
            self.store.shrink()
        gc.collect()  # The actors refer to each other, and an idle program may never collect them.

    async def _load_what_fits(self, owned: contextlib.AsyncExitStack) -> LoadedModel:
        """If the card has less VRAM than it reports, this tries again with less."""
        hooks = self._host.hooks
        settings = self._settings
        cuts = iter(_CACHE_CUTS)
        while True:
            async with contextlib.AsyncExitStack() as attempt:
                blueprint, devices = await self._plan(attempt, settings)
                tuner = hooks.new_depth_tuner(blueprint.program.limits.drafts)
                try:
                    loading = load_model(blueprint, devices, self.store, hooks.drafter, tuner)
                    model = await attempt.enter_async_context(loading)
                except SetupError as error:
                    caps = _smaller_vram_caps(blueprint, next(cuts, None))
                    if caps is None or not isinstance(error.__cause__, CardInUseError):
                        raise
                    log.warning("the card has less VRAM than it reported; trying a smaller expert cache")
                    settings = attrs.evolve(settings, vram=caps)
                else:
                    owned.push_async_exit(attempt.pop_all())
                    self.blueprint = blueprint
                    self.info = describe_model(blueprint)
                    return model

    async def _plan(self, owned: contextlib.AsyncExitStack, settings: Settings) -> tuple[Blueprint, Sequence[Device]]:
        """Returns the open devices, and a plan for the memory that is free now."""
        if opened := self._opened:
            self._opened = None
            return self.blueprint, opened.devices
        hardware, devices = await enter_hardware(owned, settings, self._host.hooks)
        planning = functools.partial(replan, self.blueprint, settings, hardware, self.store.used_bytes)
        return await trio.to_thread.run_sync(planning, abandon_on_cancel=True), devices
