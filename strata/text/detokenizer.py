"""Turns chosen tokens into a reply's events, and decides where the reply ends."""

import codecs
from typing import Any, Literal

from strata.events import Event, Text, Token, ToolCall, ToolCallStart
from strata.text.reply_parser import CALL_TAGS, THINK, THINK_END, Part, ReplyFormat, ReplyParser
from strata.text.sampling import Sampling
from strata.text.scanner import Ending
from strata.text.tokenizer import Tokenizer


class ReplyText:
    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, max_tokens: int, form: ReplyFormat) -> None:
        self._tokenizer, self._left = tokenizer, max_tokens
        self._stops = [stop for stop in sampling.stop if stop]
        self._alternatives = min(sampling.logprobs or 0, tokenizer.size)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser, self._one_call = ReplyParser(form), form.one_call
        tags = CALL_TAGS * bool(form.tools) + (THINK, THINK_END) * (form.may_reason or form.starts_reasoning)
        self._tags = set(map(tokenizer.special.get, (*tags, *self._stops)))  # which must be seen, even if silent
        self._held = ""
        self._started_calls = self._complete_calls = self.reasoning_tokens = 0
        self.reason: Literal["stop", "length", "tool_calls"] | None = None
        self.stop_text: str | None = None

    def token(self, choice: Any) -> Token:
        """From window.h's Choice."""
        data = self._tokenizer.token_bytes
        top = [(choice.top_token[i], choice.top_logprob[i]) for i in range(self._alternatives)]
        return Token(
            choice.token, data(choice.token), choice.logprob, tuple(Token(id, data(id), logprob) for id, logprob in top)
        )

    def add(self, token: Token) -> list[Event]:
        """Sets `reason` if this token ends the reply. Gives nothing if there was no room for it."""
        self._left -= 1
        if self._left < 0:
            self.reason = "length"
            return []
        ends = token.id in self._tokenizer.end_tokens
        ending: Ending | None = "stop" if ends else None if self._left else "length"
        self.reason = ending
        is_silent = ends or (self._tokenizer.is_silent(token.id) and token.id not in self._tags)
        self.reasoning_tokens += self._parser.is_reasoning
        parts = self._parser.feed(self._decoder.decode(b"" if is_silent else token.data, final=bool(ending)), ending)
        events = self._events(parts, token)
        if self.reason == "stop" and 0 < self._started_calls == self._complete_calls:
            self.reason = "tool_calls"
        return events

    def _events(self, parts: list[Part], token: Token) -> list[Event]:
        """The token's one Text comes before any call that it starts, and otherwise last."""
        events: list[Event] = []
        text, place = "", None
        for part in parts:
            if isinstance(part, str):
                text += self._release(part)
                if self.stop_text:
                    break
                continue
            if isinstance(part, ToolCallStart):
                text, self._held = text + self._held, ""
                place = len(events) if place is None else place
                self._started_calls += 1
            events.append(part)
            self._complete_calls += isinstance(part, ToolCall)
            if self._one_call and self._complete_calls:
                self.reason = "stop"
                break
        events.insert(len(events) if place is None else place, Text(text + self._held * bool(self.reason), token))
        return events

    def _release(self, more: str) -> str:
        """The answer up to a stop, or up to the earliest tail that could still grow into one."""
        if not self._stops:
            return more
        text, self._held = self._held + more, ""
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reason, (_, at, self.stop_text) = "stop", min(found)
            return text[:at]
        tails = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = next(tails, len(text))
        self._held = text[safe:]
        return text[:safe]
