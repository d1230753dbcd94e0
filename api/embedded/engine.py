"""The embedded async API. The HTTP routes and the command line are translations onto it."""

import array
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import attrs
import trio
from llguidance import LLTokenizer

from strata.actors.messages import Cancel, Inbox, Inboxes, Report, Request, Tune
from strata.actors.sampler import FormattedRequest
from strata.api.embedded.portal import STOPPED, Portal
from strata.api.embedded.worker_link import WorkerLink
from strata.errors import BusyError, EngineError, RequestError, StrataError
from strata.events import Event, Finish, Reasoning, Reply, Text, ToolCall
from strata.planning.blueprint import Blueprint
from strata.scheduling.statistics import RouterStatistics, SchedulerStatistics
from strata.settings.configuration import Configuration
from strata.settings.fields import Settings
from strata.text.constraint import ReplyConstraint, compile_grammar
from strata.text.messages import ChatRequest, Message
from strata.text.preparer import Prepared, Preparer, overflow
from strata.text.sampling import Sampling

log = logging.getLogger(__name__)
T = TypeVar("T")
P = ParamSpec("P")
Prompt = str | Sequence[int]
MAX_WAITING = 64  # requests, beyond those that run
_CHAT_OPTIONS = attrs.fields_dict(ChatRequest).keys() - {"sampling", "tools_in_messages"}


@attrs.define
class Totals:
    """Of the requests that have ended. Tokens and times are those of the ones that finished."""

    requests: int = 0  # all that were admitted: finished, failed or cancelled
    failed: int = 0
    cancelled: int = 0
    refused: int = 0  # by a full queue
    prompt_tokens: int = 0  # the cached ones included
    cached_tokens: int = 0
    reply_tokens: int = 0
    prompt_ms: float = 0
    reply_ms: float = 0
    drafts: int = 0
    drafts_accepted: int = 0

    def add(self, end: Finish | StrataError | None) -> None:
        self.requests += 1
        self.failed += isinstance(end, StrataError)
        self.cancelled += end is None
        if isinstance(end, Finish):
            for name in attrs.fields_dict(Totals).keys() & attrs.fields_dict(Finish).keys():
                setattr(self, name, getattr(self, name) + getattr(end, name))


class _Events:
    """A reply's events, which end with Finish or raise a StrataError."""

    def __init__(self, inbox: Inbox[Any]) -> None:
        self._inbox = inbox
        self.end: Finish | StrataError | None = None

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> Event:
        if self.end:
            raise StopAsyncIteration
        event: Event | StrataError = await self._inbox.receive()
        if isinstance(event, Finish | StrataError):
            self.end = event
        if isinstance(event, StrataError):
            raise type(event)(*event.args)
        return event


async def _gather(events: AsyncIterator[Event]) -> Reply:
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
    own = {name: options.pop(name) for name in options.keys() & _CHAT_OPTIONS}
    return ChatRequest(messages=messages, sampling=options, **own)


class Engine:
    """Made by `open_engine`. Any number of tasks may use it at once. `options` are those of docs/api.md."""

    def __init__(
        self,
        blueprint: Blueprint,
        configuration: Configuration,
        inboxes: Inboxes,
        worker: WorkerLink,
        index: Callable[[], LLTokenizer],
        portal: Portal,
    ) -> None:
        self._blueprint, self._inboxes, self._worker, self._portal = blueprint, inboxes, worker, portal
        self._configuration = configuration
        self._index = index  # of the vocabulary, for grammars
        self._open: set[Request] = set()
        self._stopped = False
        self._totals = Totals()

    @property
    def name(self) -> str:
        return self._configuration.defaults.name or self._blueprint.files.name

    @property
    def max_context(self) -> int:
        return self._blueprint.program.limits.context

    @property
    def vocabulary_size(self) -> int:
        return self._blueprint.tokenizer.size

    async def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        """`add_special` adds the start token of a model that wants one. `parse_special` recognises control tokens."""
        return list(await self._prepare(Preparer.tokenize, text, add_special, parse_special))

    def token_bytes(self, token: int) -> bytes:
        return self._blueprint.tokenizer.token_bytes(*self._blueprint.tokenizer.checked([token]))

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._blueprint.tokenizer.decode(self._blueprint.tokenizer.checked(tokens))

    async def count_tokens(self, messages: Sequence[Message], **options: Any) -> int:
        """The length of the prompt that `chat` would read. It does not queue."""
        return await self._prepare(Preparer.count, _chat_request(messages, options))

    async def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        async with self.stream(messages, **options) as events:
            return await _gather(events)

    async def complete(self, prompt: Prompt, **options: Any) -> Reply:
        async with self.stream_completion(prompt, **options) as events:
            return await _gather(events)

    @contextlib.asynccontextmanager
    async def stream(self, messages: Sequence[Message], **options: Any) -> AsyncIterator[AsyncIterator[Event]]:
        """The events of the assistant's next turn. Entering raises RequestError or BusyError; leaving cancels."""
        async with self._run(await self._prepare(Preparer.chat, _chat_request(messages, options))) as events:
            yield events

    @contextlib.asynccontextmanager
    async def stream_completion(
        self, prompt: Prompt, *, score_prompt: bool = False, **options: Any
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """As `stream`, for a text or token ids that are continued as they stand."""
        if isinstance(prompt, str):
            prepared = await self._prepare(Preparer.completion, prompt, options, score_prompt)
        else:
            sampling = self._sampling.with_options(options)
            prepared = Prepared(array.array("i", self._blueprint.tokenizer.checked(prompt)), sampling, score_prompt)
        async with self._run(prepared) as events:
            yield events

    @property
    def _sampling(self) -> Sampling:
        return self._blueprint.sampling.with_options(self._configuration.defaults.sampling)

    async def _configure(self, configuration: Configuration) -> None:
        """Puts it in force for the requests that come next, and logs what changes."""
        old, self._configuration = self._configuration, configuration
        for line in configuration.changes_from(old):
            log.info("%s", line)
        if configuration.settings != old.settings:
            await self._tune(configuration.settings)

    async def _tune(self, settings: Settings) -> None:
        if not self._stopped:
            await self._portal.post(self._inboxes.router, Tune(settings))
            await self._portal.post(self._inboxes.scheduler, Tune(settings))

    async def _prepare(self, function: Callable[Concatenate[Preparer, P], T], *arguments: P.args, **_: P.kwargs) -> T:
        defaults = self._configuration.defaults
        return await self._portal.call(self._worker.call, Preparer.under, defaults, function, *arguments)

    @contextlib.asynccontextmanager
    async def _run(self, prepared: Prepared) -> AsyncIterator[AsyncIterator[Event]]:
        request = await self._request(prepared)
        if len(self._open) >= self._blueprint.program.limits.slots + MAX_WAITING:
            self._totals.refused += 1
            raise BusyError(f"{MAX_WAITING} requests are waiting already. Try again later.")
        self._open.add(request)
        events = _Events(request.events)
        try:
            if self._stopped:  # only now, since under asyncio another thread stops the engine
                events.end = EngineError(STOPPED)
                raise events.end
            await self._portal.post(self._inboxes.scheduler, request)
            yield events
        finally:
            self._open.remove(request)
            self._totals.add(events.end)
            if not events.end and not self._stopped:
                await self._portal.post(self._inboxes.scheduler, Cancel(request))

    async def _request(self, prepared: Prepared) -> Request:
        sampling, room = prepared.sampling, self.max_context - len(prepared.tokens)
        if room <= 0:
            raise overflow(len(prepared.tokens), self.max_context)
        if not prepared.tokens:
            raise RequestError("The prompt is empty. Give at least one token.")
        self._blueprint.tokenizer.checked(sampling.logit_bias or ())
        return FormattedRequest(
            prompt=prepared.tokens,  # type: ignore[arg-type]
            sampling=sampling,
            max_tokens=room if sampling.max_tokens is None else min(room, sampling.max_tokens),
            score_prompt=prepared.score_prompt,
            events=self._portal.new_inbox(),  # max_tokens bounds it
            constraint=await self._constraint(prepared),
            reply_format=prepared.reply_format,
            is_stored=prepared.is_stored,
        )

    async def _constraint(self, prepared: Prepared) -> ReplyConstraint | None:
        if not prepared.reply_format.is_constrained:
            return None
        tokenizer, matcher = self._blueprint.tokenizer, None
        if prepared.grammar:
            index = await self._portal.call(trio.to_thread.run_sync, self._index)
            matcher = await self._portal.call(trio.to_thread.run_sync, compile_grammar, index, prepared.grammar)
        return ReplyConstraint(tokenizer, prepared.reply_format, matcher, prepared.reasoning_budget)

    async def _statistics(self) -> tuple[SchedulerStatistics, RouterStatistics]:
        async def ask() -> tuple[SchedulerStatistics, RouterStatistics]:
            of_scheduler, of_router = Report(), Report()
            await self._inboxes.scheduler.send(of_scheduler)
            await self._inboxes.router.send(of_router)
            return await of_scheduler.answer.receive(), await of_router.answer.receive()

        return await self._portal.call(ask)

    def _stop(self) -> None:
        self._stopped = True
        for request in list(self._open):
            request.events.send_nowait(EngineError(STOPPED))
