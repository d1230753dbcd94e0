"""A model that is in memory, with its actors running.

The engine reaches the actors only through this file.
"""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import attrs
import trio

from strata.actors.channels import EngineEnds
from strata.actors.messages import (
    Cancel,
    Constraint,
    Drain,
    PixelReader,
    Report,
    Request,
    RestoreSlot,
    SaveSlot,
    SlotFile,
    Tune,
)
from strata.actors.nursery import run_actors
from strata.api.embedded.portal import STOPPED
from strata.errors import EngineError, StrataError
from strata.events import Event
from strata.kernels.devices.base import Device
from strata.planning import memory as memory_plan
from strata.planning.blueprint import Blueprint, Stage
from strata.runtime.conversation_store import ConversationStore
from strata.scheduling.depth_tuner import DepthTuner
from strata.scheduling.drafting import Drafter
from strata.scheduling.prompt import Prompt
from strata.scheduling.statistics import RouterStatistics, SchedulerStatistics
from strata.settings.fields import Settings
from strata.text.preparer import Prepared
from strata.text.sampling import Sampling
from strata.text.tokenizer import Tokenizer


@attrs.frozen
class PlannedBytes:
    """One row of the memory plan."""

    tier: str  # VRAM, RAM or the drive
    use: str
    bytes: int
    stage: int | None  # for VRAM, the index of its card in `ModelInfo.cards`


@attrs.frozen
class CardInfo:
    """One card, and its part of the model."""

    number: int
    name: str
    layers: range
    experts: range  # by their numbers in the expert table, with any draft layer's


@attrs.frozen
class ModelInfo:
    """What is known of a model and of how it was planned. It holds no weights or device, so it can outlive the load."""

    name: str
    file_name: str
    tokenizer: Tokenizer
    chat_template: str
    sampling: Sampling  # the model's own advice
    max_context: int
    sequence_slots: int
    has_drafts: bool
    picture_tokens: int  # the most of one picture, or 0 if the model takes no pictures
    cards: tuple[CardInfo, ...]  # one for each stage, or none without a GPU
    layers: int
    experts_per_layer: int
    expert_slot_bytes: tuple[int, ...]  # for each layer
    memory_plan: tuple[PlannedBytes, ...]


def _describe_card(stage: Stage) -> CardInfo:
    program = stage.program
    layers = program.cached_layers
    experts = range(program.shape.numbers(layers[0]).start, program.shape.numbers(layers[-1]).stop)
    return CardInfo(stage.card.number, stage.card.name, program.own_layers, experts)


def describe_model(blueprint: Blueprint) -> ModelInfo:
    """Returns the facts of a blueprint that the engine's callers need."""
    program = blueprint.program
    rows = memory_plan.describe(program, blueprint.plan, blueprint.ram_bytes)
    return ModelInfo(
        name=blueprint.files.name,
        file_name=blueprint.files.path.name,
        tokenizer=blueprint.tokenizer,
        chat_template=blueprint.chat.source,
        sampling=blueprint.sampling,
        max_context=program.limits.context,
        sequence_slots=program.limits.slots,
        has_drafts=program.limits.drafts > 0,
        picture_tokens=program.limits.picture_tokens,
        cards=tuple(map(_describe_card, blueprint.stages)),
        layers=program.shape.layers,
        experts_per_layer=program.shape.experts,
        expert_slot_bytes=tuple(layer.slot_bytes for layer in program.layers),
        memory_plan=tuple(PlannedBytes(*row) for row in rows),
    )


@attrs.frozen
class ModelStatistics:
    """What the actors report of themselves at one moment."""

    scheduler: SchedulerStatistics
    router: RouterStatistics


class LoadedModel:
    """The way to a loaded model's actors. `load_model` owns it, and it is used on the engine's loop only.

    Its messages reach the actors in the order of the calls. They go through an outbox, so that a caller which is being
    cancelled can still send them, and never waits for an actor.
    """

    def __init__(self, actors: EngineEnds) -> None:
        self._actors = actors
        self._outbox, self._unsent = trio.open_memory_channel[tuple[trio.MemorySendChannel[Any], object]](math.inf)
        self._awaiting_answers: set[trio.CancelScope] = set()

    async def send_messages(self) -> None:
        """Empties the outbox into the actors' inboxes, until it is cancelled. That ends every wait for an answer."""
        try:
            async for inbox, message in self._unsent:
                await inbox.send(message)
        finally:
            for scope in self._awaiting_answers:
                scope.cancel()

    def _post(self, inbox: trio.MemorySendChannel[Any], message: object) -> None:
        self._outbox.send_nowait((inbox, message))

    def submit(
        self,
        prepared: Prepared,
        max_tokens: int,
        constraint: Constraint | None,
        deliver: Callable[[Event | StrataError], None],
        read_pixels: PixelReader,
    ) -> Callable[[], None]:
        """Hands a request to the scheduler, and returns the function that cancels it.

        `deliver` gets each event of the reply, of which the last is a Finish or a StrataError. It must not block.
        """
        request = Request(
            prompt=Prompt.of(prepared.tokens, prepared.pictures),
            sampling=prepared.sampling,
            max_tokens=max_tokens,
            score_prompt=prepared.score_prompt,
            deliver=deliver,
            constraint=constraint,
            reply_format=prepared.reply_format,
            is_stored=prepared.is_stored,
            pictures=prepared.pictures,
            read_pixels=read_pixels,
        )
        self._post(self._actors.scheduler, request)
        return functools.partial(self._post, self._actors.scheduler, Cancel(request))

    def tune(self, settings: Settings) -> None:
        """Puts the live ones of these settings in force for later requests."""
        self._post(self._actors.scheduler, Tune(settings))

    async def statistics(self) -> ModelStatistics | None:
        """Asks the scheduler and the router for their figures. Returns None if they stop before they answer."""
        to_us, from_scheduler = trio.open_memory_channel[SchedulerStatistics](1)
        self._post(self._actors.scheduler, Report(to_us))
        also_to_us, from_router = trio.open_memory_channel[RouterStatistics](1)
        self._post(self._actors.router, Report(also_to_us))
        with self._until_the_actors_stop():
            return ModelStatistics(
                scheduler=await from_scheduler.receive(),
                router=await from_router.receive(),
            )
        return None

    async def save_slot(self, slot: int, name: str) -> SlotFile:
        """Saves the conversation that last ended in a slot to the conversation folder. Raises StrataError."""
        return await self._ask_for_slot_file(functools.partial(SaveSlot, slot, name))

    async def restore_slot(self, name: str) -> SlotFile:
        """Brings a saved slot from the conversation folder into the prefix cache. Raises StrataError."""
        return await self._ask_for_slot_file(functools.partial(RestoreSlot, name))

    async def _ask_for_slot_file(
        self, make_message: Callable[[trio.MemorySendChannel[SlotFile | StrataError]], object]
    ) -> SlotFile:
        to_us, answers = trio.open_memory_channel[SlotFile | StrataError](1)
        self._post(self._actors.scheduler, make_message(to_us))
        with self._until_the_actors_stop():
            answer = await answers.receive()
            if isinstance(answer, StrataError):
                raise answer
            return answer
        raise EngineError(STOPPED)

    async def drain(self) -> None:
        """Returns once the scheduler has no sequence left, and their conversations are stored. Submit nothing after."""
        is_drained = trio.Event()
        self._post(self._actors.scheduler, Drain(is_drained))
        await is_drained.wait()

    @contextlib.contextmanager
    def _until_the_actors_stop(self) -> Iterator[None]:
        """Cuts the block short if the actors stop, without an error."""
        with trio.CancelScope() as scope:
            self._awaiting_answers.add(scope)
            try:
                yield
            finally:
                self._awaiting_answers.remove(scope)


@contextlib.asynccontextmanager
async def load_model(
    blueprint: Blueprint,
    devices: Sequence[Device],
    store: ConversationStore,
    drafter: Drafter | None,
    tuner: DepthTuner,
) -> AsyncIterator[LoadedModel]:
    """Loads the weights and runs the actors. An actor's failure cancels the block. Leaving frees the memory."""
    async with run_actors(blueprint, devices, store, drafter, tuner) as actors, trio.open_nursery() as nursery:
        model = LoadedModel(actors)
        nursery.start_soon(model.send_messages)
        yield model
        nursery.cancel_scope.cancel()
