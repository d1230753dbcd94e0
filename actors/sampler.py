"""The sampler owns each request's sampling and text. It prepares the device sampler's inputs, and turns the tokens
that it chose into events and stop decisions."""

from collections.abc import Iterator
from typing import Any

import attrs
import trio

from strata.actors.messages import Cancel, Inboxes, Judge, Open, Opened, Request, Verdict, Verdicts
from strata.batching import Run
from strata.events import Event, Finish, Scored
from strata.reply_text import ReplyText
from strata.tokenizer import Tokenizer


@attrs.define
class _Reply:
    text: ReplyText
    tokens: int = 0
    started_at: float | None = None
    first_token_at: float | None = None


class Sampler:
    def __init__(self, inboxes: Inboxes, tokenizer: Tokenizer) -> None:
        self._inboxes, self._tokenizer = inboxes, tokenizer
        self._replies: dict[Request, _Reply] = {}

    async def run(self) -> None:
        tokenizer, answers = self._tokenizer, self._inboxes.answers
        while True:
            match await self._inboxes.sampler.receive():
                case Judge(runs, choices, launched_at):
                    remaining = iter(choices)
                    answers.send_nowait(
                        Verdicts([self._judge(*entry, remaining, launched_at) for entry in runs.items()])
                    )
                case Open(request):
                    self._replies[request] = _Reply(ReplyText(tokenizer, request.sampling, request.max_tokens))
                    answers.send_nowait(
                        Opened(request.sampling.for_device(len(request.prompt), tokenizer.size, tokenizer.end_tokens))
                    )
                case Cancel(request):
                    del self._replies[request]

    def _judge(self, request: Request, run: Run, choices: Iterator[Any], launched_at: float) -> Verdict:
        reply, now, chosen = self._replies[request], trio.current_time(), None
        reply.started_at = reply.started_at or launched_at
        events: list[Event] = []
        for _, given in run.outputs:
            token = reply.text.token(next(choices))
            if given is not None:
                events.append(Scored(token))
                continue
            chosen, reply.first_token_at = token.id, reply.first_token_at or now
            if text := reply.text.add(token):
                events.append(text)
                reply.tokens += 1
            if reply.text.reason:
                prompt_ms, reply_ms = (
                    1000 * (reply.first_token_at - reply.started_at),
                    1000 * (now - reply.first_token_at),
                )
                events.append(Finish(reply.text.reason, len(request.prompt), reply.tokens, prompt_ms, reply_ms))
                del self._replies[request]
        return Verdict(events, chosen, reply.text.reason is not None)
