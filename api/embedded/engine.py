"""The embedded async API. The HTTP routes and the command line are translations onto it."""

import array
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import attrs

from strata.actors.messages import SlotFile
from strata.api.embedded.lifecycle import Lifecycle, ModelState
from strata.api.embedded.loaded_model import LoadedModel, ModelInfo, ModelStatistics
from strata.api.embedded.model_source import ModelSource
from strata.api.embedded.portal import STOPPED, Mailbox, Portal
from strata.api.embedded.request_queue import Admitted, RequestQueue, Submission, Totals, WhenFull
from strata.api.embedded.worker_link import WorkerLink
from strata.errors import EngineError, RequestError, StrataError
from strata.events import Event, Finish, Reasoning, Reply, Text, ToolCall
from strata.planning.blueprint import Blueprint
from strata.scheduling.statistics import RouterStatistics, SchedulerStatistics
from strata.settings.configuration import Configuration
from strata.settings.fields import Settings
from strata.text.messages import ChatRequest, Message
from strata.text.preparer import Prepared, Preparer, overflow
from strata.text.sampling import Sampling

log = logging.getLogger(__name__)
T = TypeVar("T")
P = ParamSpec("P")
Prompt = str | Sequence[int]
_CHAT_OPTIONS = attrs.fields_dict(ChatRequest).keys() - {"sampling", "tools_in_messages"}


@attrs.frozen
class EngineStatistics:
    """The engine's state at one moment."""

    state: ModelState
    loads: int  # since the start; the actors' counters begin anew with each
    scheduler: SchedulerStatistics
    router: RouterStatistics | None  # None while no model is loaded
    waiting: int  # requests that do not run yet, whether the scheduler has them or they wait for a place
    totals: Totals


class _Events:
    """Iterates over a reply's events for the caller who made the request. It ends with Finish, or raises the error."""

    def __init__(self, mailbox: Mailbox[Any]) -> None:
        self._mailbox = mailbox
        self._has_ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if self._has_ended:
            raise StopAsyncIteration
        event: Event | StrataError = await self._mailbox.get()
        self._has_ended = isinstance(event, Finish | StrataError)
        if isinstance(event, StrataError):
            raise type(event)(*event.args)  # a copy, since one error can end several requests
        return event


async def _gather(events: AsyncIterator[Event]) -> Reply:
    """Reads all events of a reply, and joins them."""
    *parts, finish = [event async for event in events]
    assert isinstance(finish, Finish)
    texts = [event for event in parts if isinstance(event, Text)]
    return Reply(
        text="".join(event.text for event in texts),
        tokens=tuple(event.token for event in texts),
        finish=finish,
        reasoning="".join(event.text for event in parts if isinstance(event, Reasoning)),
        tool_calls=tuple(event for event in parts if isinstance(event, ToolCall)),
    )


def _chat_request(messages: Sequence[Message], options: dict[str, Any]) -> ChatRequest:
    """Sorts a call's keywords into the chat's own options and those of sampling."""
    chat_options = {name: value for name, value in options.items() if name in _CHAT_OPTIONS}
    sampling_options = {name: value for name, value in options.items() if name not in _CHAT_OPTIONS}
    return ChatRequest(messages=messages, sampling=sampling_options, **chat_options)


class Engine:
    """Generates text with one model. `open_engine` makes it, and any number of tasks may use it at once.

    The `options` of its methods are those of docs/api.md. A call that finds the queue full waits for its turn.

    The engine owns what outlasts a load: the configuration, the request queue and the stored conversations. The
    weights, the device and the actors belong to a LoadedModel, which its Lifecycle loads and unloads.
    """

    def __init__(
        self,
        source: ModelSource,
        lifecycle: Lifecycle,
        queue: RequestQueue,
        configuration: Configuration,
        worker: WorkerLink,
        portal: Portal,
    ) -> None:
        self._source = source
        self._lifecycle = lifecycle
        self._queue = queue
        self._configuration = configuration
        self._worker = worker
        self._portal = portal

    # The public API

    @property
    def name(self) -> str:
        """The name under which the model is served."""
        return self._configuration.defaults.name or self.info.name

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self.info.max_context

    @property
    def vocabulary_size(self) -> int:
        """The number of token ids."""
        return self.info.tokenizer.size

    @property
    def sees_pictures(self) -> bool:
        """Whether the model has a vision tower, so that messages may hold pictures."""
        return self.info.picture_tokens > 0

    @property
    def state(self) -> ModelState:
        """Where the model is: "loaded", "unloading", "unloaded" or "loading". Requests are taken in every state."""
        return self._lifecycle.state

    async def unload(self) -> None:
        """Lets the open requests end, frees all VRAM and the weights' RAM, and returns when that is done.

        Stored conversations stay, and the next request loads the model again. Cancellation only ends the wait.
        """
        await self._portal.call(self._lifecycle.unload)

    async def load(self) -> None:
        """Returns once the model is loaded. If it cannot be, this raises SetupError, and the engine stays unloaded."""
        await self._portal.call(self._lifecycle.load)

    async def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """Returns the token ids of a text.

        `add_special` adds the start token of a model that wants one. `parse_special` recognises control tokens.
        """
        return list(await self.prepare(Preparer.tokenize, text, add_special, parse_special))

    def token_bytes(self, token: int) -> bytes:
        """Returns the UTF-8 of one token, which may be only part of a character."""
        (checked,) = self.info.tokenizer.checked([token])
        return self.info.tokenizer.token_bytes(checked)

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Returns the text of these token ids."""
        return self.info.tokenizer.decode(self.info.tokenizer.checked(tokens))

    async def count_tokens(self, messages: Sequence[Message], **options: Any) -> int:
        """Returns the length of the prompt that `chat` would make of these messages. It takes no place in the queue."""
        return await self.prepare(Preparer.count, _chat_request(messages, options))

    async def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        """Returns the assistant's next turn, whole."""
        async with self.stream(messages, **options) as events:
            return await _gather(events)

    async def complete(self, prompt: Prompt, **options: Any) -> Reply:
        """Returns the continuation of a text or of token ids, whole."""
        async with self.stream_completion(prompt, **options) as events:
            return await _gather(events)

    @contextlib.asynccontextmanager
    async def stream(self, messages: Sequence[Message], **options: Any) -> AsyncIterator[AsyncIterator[Event]]:
        """Yields the events of the assistant's next turn. Entering may raise RequestError, and leaving cancels."""
        prepared = await self.prepare(Preparer.chat, _chat_request(messages, options))
        async with self.run(prepared, WhenFull.WAIT) as events:
            yield events

    @contextlib.asynccontextmanager
    async def stream_completion(
        self, prompt: Prompt, *, score_prompt: bool = False, **options: Any
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yields events as `stream` does, for a text or token ids that are continued as they stand."""
        if isinstance(prompt, str):
            prepared = await self.prepare(Preparer.completion, prompt, options, score_prompt)
        else:  # token ids need no worker, so a program that has only those never starts one
            sampling = self.default_sampling.with_options(options)
            tokens = array.array("i", self.info.tokenizer.checked(prompt))
            prepared = Prepared(tokens=tokens, sampling=sampling, score_prompt=score_prompt)
        async with self.run(prepared, WhenFull.WAIT) as events:
            yield events

    # The interface for Strata's own server, command line and benchmarks. It is not public, and may change.

    @property
    def info(self) -> ModelInfo:
        """The facts about the model and its latest plan."""
        return self._source.info

    @property
    def blueprint(self) -> Blueprint:
        """The plan of the latest load, or that of the start before the first load."""
        return self._source.blueprint

    @property
    def configuration(self) -> Configuration:
        """The settings in force, with their sources."""
        return self._configuration

    @property
    def default_sampling(self) -> Sampling:
        """The sampling of a request that sets no option."""
        return self.info.sampling.with_options(self._configuration.defaults.sampling)

    @property
    def has_stopped(self) -> bool:
        """Whether the engine has been left or has failed, and so can never generate again."""
        return self._lifecycle.has_stopped

    @property
    def has_conversation_folder(self) -> bool:
        return self._source.store.folder is not None

    @property
    def open_requests(self) -> int:
        """How many requests wait or run."""
        return self._queue.open_requests

    @property
    def totals(self) -> Totals:
        """A copy of the sums over the requests that have ended."""
        return attrs.evolve(self._queue.totals)

    async def prepare(self, function: Callable[Concatenate[Preparer, P], T], *arguments: P.args, **_: P.kwargs) -> T:
        """Returns `function(preparer, *arguments)` as the worker computes it under the configuration's defaults.

        Cancellation drops the job, unless the worker has begun it.
        """
        defaults = self._configuration.defaults
        return await self._portal.call(self._worker.call, Preparer.under, defaults, function, *arguments)

    @contextlib.asynccontextmanager
    async def run(self, prepared: Prepared, when_full: WhenFull) -> AsyncIterator[AsyncIterator[Event]]:
        """Yields the events of a prepared request, once it has a place in the queue. Leaving cancels the request."""
        max_tokens = self._checked_max_tokens(prepared)
        for picture in prepared.pictures:  # Each is a job of its own, so that other requests are prepared in between.
            if not picture.is_proven:
                await self.prepare(Preparer.prove_picture, picture)
        submission = Submission(
            prepared=prepared,
            max_tokens=max_tokens,
            when_full=when_full,
            read_pixels=lambda picture: self._worker.call(Preparer.pixels, picture),
            mailbox=self._portal.new_mailbox(),  # `max_tokens` bounds what it holds
        )
        self._portal.call_soon(functools.partial(self._queue.submit, submission))
        try:
            answer = await submission.mailbox.get()
            if isinstance(answer, StrataError):
                raise answer
            assert isinstance(answer, Admitted)
            yield _Events(submission.mailbox)
        finally:
            with contextlib.suppress(EngineError):  # an engine whose loop has ended has no requests left
                self._portal.call_soon(functools.partial(self._queue.withdraw, submission))

    def configure(self, configuration: Configuration) -> None:
        """Puts a configuration in force for the requests that come next, and logs what changes."""
        old = self._configuration
        self._configuration = configuration
        for line in configuration.changes_from(old):
            log.info("%s", line)
        if configuration.settings != old.settings:
            self.tune(configuration.settings)

    def tune(self, settings: Settings) -> None:
        """Has the actors use the live ones of these settings, without changing the configuration."""
        if not self.has_stopped:
            self._portal.call_soon(functools.partial(self._lifecycle.tune, settings))

    async def save_slot(self, slot: int, name: str) -> SlotFile:
        """Saves the conversation that last ended in a slot under this name. It needs a folder, and loads the model."""
        return await self._portal.call(self._with_model, lambda model: model.save_slot(slot, name))

    async def restore_slot(self, name: str) -> SlotFile:
        """Brings a saved slot into the prefix cache. It needs a folder, and loads the model."""
        return await self._portal.call(self._with_model, lambda model: model.restore_slot(name))

    async def statistics(self) -> EngineStatistics:
        """Returns the engine's present state. Raises EngineError if it has stopped."""
        return await self._portal.call(self._collect_statistics)

    def _checked_max_tokens(self, prepared: Prepared) -> int:
        """Returns the most tokens that the reply may have. Raises RequestError if the request cannot run at all."""
        room = self.max_context - len(prepared.tokens)
        if room <= 0:
            raise overflow(len(prepared.tokens), self.max_context)
        if not prepared.tokens:
            raise RequestError("The prompt is empty. Give at least one token.")
        self.info.tokenizer.checked(prepared.sampling.logit_bias or ())
        wanted = prepared.sampling.max_tokens
        return room if wanted is None else min(room, wanted)

    # These run on the engine's loop, where no other thread can take the model away meanwhile.

    async def _with_model(self, act: Callable[[LoadedModel], Awaitable[SlotFile]]) -> SlotFile:
        with self._lifecycle.use() as load:
            return await act(await load.model())

    async def _collect_statistics(self) -> EngineStatistics:
        of_model = await self._model_statistics()
        scheduler = of_model.scheduler if of_model else self._source.store.statistics()
        return EngineStatistics(
            state=self.state,
            loads=self._lifecycle.loads,
            scheduler=scheduler,
            router=of_model.router if of_model else None,
            waiting=scheduler.waiting + self._queue.waiting_before_the_scheduler,
            totals=self.totals,
        )

    async def _model_statistics(self) -> ModelStatistics | None:
        """Returns None if there is no model, or if it is unloaded before it answers."""
        model = self._lifecycle.model
        statistics = await model.statistics() if model else None
        if self.has_stopped:
            raise EngineError(STOPPED)
        return statistics
