"""The sampler owns each request's sampling and text. It prepares the device sampler's inputs, and turns the tokens
that it chose into events and stop decisions."""

import attrs

from strata.actors.messages import Cancel, Ended, Inboxes, Judge, Open, Opened, Reads, Request, Verdicts
from strata.events import Event, Finish, Scored
from strata.scheduling.runs import Outcome
from strata.text.detokenizer import ReplyText
from strata.text.reply_parser import ReplyFormat
from strata.text.tokenizer import Tokenizer


@attrs.frozen(eq=False)
class FormattedRequest(Request):
    """A request whose reply has reasoning or tool calls to be told from its answer."""

    reply_format: ReplyFormat = attrs.field(kw_only=True)


@attrs.define
class _Reply:
    text: ReplyText
    tokens: int = 0
    drafts: int = 0
    drafts_accepted: int = 0
    passes: list[str] = attrs.Factory(list)
    started_at: float | None = None
    first_token_at: float | None = None
    cached_tokens: int = 0

    def note_start(self, at: float, position: int) -> None:
        if self.started_at is None:
            self.started_at, self.cached_tokens = at, position


class Sampler:
    def __init__(self, inboxes: Inboxes, tokenizer: Tokenizer) -> None:
        self._inboxes, self._tokenizer = inboxes, tokenizer
        self._replies: dict[Request, _Reply] = {}

    async def run(self) -> None:
        tokenizer, answers = self._tokenizer, self._inboxes.answers
        while True:
            match await self._inboxes.sampler.receive():
                case Judge(outcomes, window):
                    answers.send_nowait(
                        Verdicts({r: self._judge(r, outcome, window) for r, outcome in outcomes.items()})
                    )
                case Open(request):
                    form = request.reply_format if isinstance(request, FormattedRequest) else ReplyFormat()
                    self._replies[request] = _Reply(ReplyText(tokenizer, request.sampling, request.max_tokens, form))
                    answers.send_nowait(
                        Opened(request.sampling.for_device(len(request.prompt), tokenizer.size, tokenizer.end_tokens))
                    )
                case Reads(request, position, layer):
                    reply = self._replies[request]
                    reply.note_start(layer.began_at, position)
                    reply.passes += [str(layer.plan)] * bool(layer.plan)
                case Cancel(request):
                    del self._replies[request]

    def _judge(self, request: Request, outcome: Outcome, window: Ended) -> list[Event]:
        reply, run = self._replies[request], outcome.run
        reply.note_start(window.launched_at, run.position)
        assert reply.started_at
        reply.drafts += run.guessed
        events: list[Event] = [Scored(reply.text.token(choice)) for choice in outcome.choices[: run.scored]]
        for n, choice in enumerate(outcome.choices[run.scored :]):
            reply.first_token_at = reply.first_token_at or window.ended_at
            reply.drafts_accepted += n > 0
            if added := reply.text.add(reply.text.token(choice)):
                events += added
                reply.tokens += 1
            if reply.text.reason:
                del self._replies[request]
                finish = Finish(
                    reason=reply.text.reason,
                    prompt_tokens=len(request.prompt),
                    reply_tokens=reply.tokens,
                    prompt_ms=1000 * (reply.first_token_at - reply.started_at),
                    reply_ms=1000 * (window.ended_at - reply.first_token_at),
                    drafts=reply.drafts,
                    drafts_accepted=reply.drafts_accepted,
                    prompt_passes=tuple(reply.passes),
                    cached_tokens=reply.cached_tokens,
                    reasoning_tokens=reply.text.reasoning_tokens,
                    stop_text=reply.text.stop_text,
                )
                return [*events, finish]
        return events
