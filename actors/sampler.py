"""The sampler, which owns each request's sampling options, its grammar and its text.

Tokens are drawn by a kernel. This actor prepares that kernel's inputs, which are the options and the masks, and turns
the tokens that it drew into events. Whatever goes wrong with one reply here fails only that request.
"""

import logging

from strata.actors.channels import SamplerEnds
from strata.actors.messages import (
    CloseReply,
    Events,
    MaskedRuns,
    MaskRuns,
    Opened,
    OpenReply,
    PrefillAdvanced,
    Request,
    TakeTokens,
    TowerAdvanced,
)
from strata.errors import EngineError, StrataError
from strata.events import Event, Finish, Scored
from strata.scheduling.runs import Outcome, Run
from strata.text.detokenizer import ReplyText
from strata.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def _as_requests_error(error: Exception) -> StrataError:
    """Returns what a client is told of an exception. One that nobody foresaw is also logged, with its traceback."""
    if isinstance(error, StrataError):
        return error
    log.error("a reply failed", exc_info=error)
    return EngineError(f"The request failed: its reply could not be handled ({error!r}).")


class _Reply:
    """One request's reply so far, and the figures for its Finish."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self._text = ReplyText(tokenizer, request.sampling, request.max_tokens, request.reply_format)
        self._tokens = 0
        self._drafts = 0
        self._drafts_accepted = 0
        self._passes: list[str] = []
        self._cached_tokens = 0
        self._started_at: float | None = None
        self._first_token_at: float | None = None

    def note_work(self, began_at: float, position: int) -> None:
        """The first work on a request shows how much of its prompt came from the prefix cache."""
        if self._started_at is None:
            self._started_at = began_at
            self._cached_tokens = position

    def note_layer(self, advanced: PrefillAdvanced) -> None:
        self.note_work(advanced.layer.began_at, advanced.position)
        if advanced.layer.completed:
            self._passes.append(str(advanced.layer.completed))

    def take(self, outcome: Outcome, window: TakeTokens) -> list[Event]:
        """Returns the events for a run's tokens. If one of them ends the reply, the later ones are dropped."""
        run = outcome.run
        self.note_work(window.launched_at, run.position)
        self._drafts += run.guessed
        events: list[Event] = [Scored(self._text.token(choice)) for choice in outcome.choices[: run.scored]]
        for index, choice in enumerate(outcome.choices[run.scored :]):
            if self._first_token_at is None:
                self._first_token_at = window.ended_at
            if index > 0:  # This row stands only because the draft before it was right.
                self._drafts_accepted += 1
            if added := self._text.add(self._text.token(choice)):
                events += added
                self._tokens += 1
            if self._text.reason:
                events.append(self._finish(window.ended_at))
                break
        return events

    def _finish(self, ended_at: float) -> Finish:
        assert self._text.reason and self._started_at is not None and self._first_token_at is not None
        return Finish(
            reason=self._text.reason,
            prompt_tokens=len(self.request.prompt),
            reply_tokens=self._tokens,
            prompt_ms=1000 * (self._first_token_at - self._started_at),
            reply_ms=1000 * (ended_at - self._first_token_at),
            drafts=self._drafts,
            drafts_accepted=self._drafts_accepted,
            prompt_passes=tuple(self._passes),
            cached_tokens=self._cached_tokens,
            reasoning_tokens=self._text.reasoning_tokens,
            stop_text=self._text.stop_text,
        )


class Sampler:
    """It never waits for anything but its inbox, so the scheduler and the verifier can both wait for it."""

    def __init__(self, ends: SamplerEnds, tokenizer: Tokenizer) -> None:
        self._ends = ends
        self._tokenizer = tokenizer
        self._replies: dict[int, _Reply] = {}  # by request id

    async def run(self) -> None:
        async for message in self._ends.inbox:
            match message:
                case TakeTokens(outcomes):
                    events = {outcome.run.request_id: self._take(outcome, message) for outcome in outcomes}
                    self._ends.scheduler.send_nowait(Events(events))
                case MaskRuns(runs, replies):
                    masked = tuple(self._masked(run, replies.get(run.request_id)) for run in runs)
                    self._ends.verifier.send_nowait(MaskedRuns(masked))
                case OpenReply(request_id, request):
                    self._ends.scheduler.send_nowait(self._open(request_id, request))
                case PrefillAdvanced(request_id):
                    self._replies[request_id].note_layer(message)
                case TowerAdvanced(request_id, position, began_at):
                    self._replies[request_id].note_work(began_at, position)
                case CloseReply(request_id):
                    del self._replies[request_id]

    def _open(self, request_id: int, request: Request) -> Opened | StrataError:
        tokenizer = self._tokenizer
        try:
            sampling = request.sampling.for_device(len(request.prompt), tokenizer.size, tokenizer.end_tokens)
            self._replies[request_id] = _Reply(request, tokenizer)
        except Exception as error:
            return _as_requests_error(error)
        return Opened(sampling)

    def _masked(self, run: Run, reply_so_far: tuple[int, ...] | None) -> Run:
        """Returns a run under its grammar. Its request may have ended meanwhile, and then its rows do not matter."""
        reply = self._replies.get(run.request_id)
        if reply_so_far is None or reply is None or reply.request.constraint is None:
            return run
        try:
            return run.with_masks(reply.request.constraint.masks(reply_so_far, run.tokens[run.first_draft :]))
        except Exception as error:
            return run._replace(failure=_as_requests_error(error))

    def _take(self, outcome: Outcome, window: TakeTokens) -> tuple[Event | StrataError, ...]:
        request_id = outcome.run.request_id
        events: tuple[Event | StrataError, ...]
        try:
            events = tuple(self._replies[request_id].take(outcome, window))
        except Exception as error:
            events = (_as_requests_error(error),)
        if events and isinstance(events[-1], Finish | StrataError):
            del self._replies[request_id]
        return events
