"""Turns a reply's tokens into its events, and decides where the reply ends."""

import codecs
from typing import Literal

from strata.events import Event, Text, Token, ToolCall, ToolCallStart
from strata.kernels import abi
from strata.text.markup import MARKER
from strata.text.reply_parser import Part, ReplyFormat, ReplyParser
from strata.text.sampling import Sampling
from strata.text.scanner import Ending
from strata.text.tokenizer import Tokenizer


class ReplyText:
    """The text of one reply so far. The sampler actor owns it, and adds each token as it is chosen."""

    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, max_tokens: int, form: ReplyFormat) -> None:
        self._tokenizer = tokenizer
        self._tokens_left = max_tokens
        self._stops = [stop for stop in sampling.stop if stop]
        self._alternative_count = min(sampling.logprobs or 0, tokenizer.size)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = ReplyParser(form)
        self._one_call = form.one_call
        self._reasoning_start = tokenizer.special.get(form.dialect.reasoning_start)
        self._reasoning_end = tokenizer.special.get(form.dialect.reasoning_end)
        self._marker = tokenizer.special.get(form.dialect.calls.marker or "")

        # Control tokens add no text to a reply, except those that the parser or a stop must see.
        shown_texts = list(self._stops)
        if form.tools:
            shown_texts += form.dialect.calls.tags
        if form.may_reason or form.starts_reasoning:
            shown_texts += [form.dialect.reasoning_start, form.dialect.reasoning_end]
        self._shown_tokens = {tokenizer.special.get(text) for text in shown_texts}

        self._held_text = ""  # The end of the answer, if it could still grow into a stop.
        self._started_calls = 0
        self._complete_calls = 0
        self.reasoning_tokens = 0
        self.reason: Literal["stop", "length", "tool_calls"] | None = None
        self.stop_text: str | None = None

    def token(self, choice: abi.Choice) -> Token:
        """Returns the token that the device's sampler wrote into a `Choice`, which window.h declares."""
        token_bytes = self._tokenizer.token_bytes
        alternatives = tuple(
            Token(choice.top_token[rank], token_bytes(choice.top_token[rank]), choice.top_logprob[rank])
            for rank in range(self._alternative_count)
        )
        return Token(choice.token, token_bytes(choice.token), choice.logprob, alternatives)

    def add(self, token: Token) -> list[Event]:
        """Returns the events of the next token, or none if there was no room for it. Sets `reason` at the end."""
        self._tokens_left -= 1
        if self._tokens_left < 0:
            self.reason = "length"
            return []
        ending: Ending | None = None
        if token.id in self._tokenizer.end_tokens:
            ending = "stop"
        elif self._tokens_left == 0:
            ending = "length"
        self.reason = ending
        if self._parser.is_reasoning:
            self.reasoning_tokens += 1
        parts = self._parse(token, ending)
        if self._parser.is_over:
            self.reason = ending or "stop"
        events = self._events(parts, token)
        if self.reason == "stop" and 0 < self._started_calls == self._complete_calls:
            self.reason = "tool_calls"
        return events

    def _parse(self, token: Token, ending: Ending | None) -> list[Part]:
        parser = self._parser
        if token.id == self._marker:
            return parser.feed(self._decoder.decode(b"", final=True) + MARKER, ending)
        is_silent = self._tokenizer.is_silent(token.id) and token.id not in self._shown_tokens
        data = b"" if is_silent or ending == "stop" else token.data
        if token.id == self._reasoning_start and parser.may_open_reasoning:
            parser.open_reasoning()
            data = b""
        elif token.id == self._reasoning_end and parser.is_reasoning:
            parser.close_reasoning(self._decoder.decode(b"", final=True))
            data = b""
        return parser.feed(self._decoder.decode(data, final=bool(ending)), ending)

    def _events(self, parts: list[Part], token: Token) -> list[Event]:
        """Returns a token's events. Its one `Text` comes before any call that it starts, and otherwise last."""
        events: list[Event] = []
        text = ""
        text_index = None
        for part in parts:
            if isinstance(part, str):
                text += self._release(part)
                if self.stop_text:
                    break
                continue
            if isinstance(part, ToolCallStart):
                text += self._held_text
                self._held_text = ""
                self._started_calls += 1
                if text_index is None:
                    text_index = len(events)
            events.append(part)
            if isinstance(part, ToolCall):
                self._complete_calls += 1
                if self._one_call:
                    self.reason = "stop"
                    break
        if self.reason:
            text += self._held_text
        events.insert(len(events) if text_index is None else text_index, Text(text, token))
        return events

    def _release(self, more: str) -> str:
        """Returns the new answer up to a stop, or up to the earliest tail that could still grow into a stop."""
        if not self._stops:
            return more
        text = self._held_text + more
        self._held_text = ""
        if found := [stop for stop in self._stops if stop in text]:
            # The stop that is complete first wins, as it would if the text came one character at a time.
            self.stop_text = min(found, key=lambda stop: (text.index(stop) + len(stop), text.index(stop)))
            self.reason = "stop"
            return text[: text.index(self.stop_text)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held_text = text[start:]
                return text[:start]
        return text
