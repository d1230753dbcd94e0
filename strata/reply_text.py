"""Turns chosen tokens into a reply's text, and decides where the reply ends."""

import codecs
from typing import Any, Literal

from strata.events import Text, Token
from strata.sampling import Sampling
from strata.tokenizer import Tokenizer


class ReplyText:
    def __init__(self, tokenizer: Tokenizer, sampling: Sampling, max_tokens: int) -> None:
        self._tokenizer, self._left = tokenizer, max_tokens
        self._stops = [stop for stop in sampling.stop if stop]
        self._alternatives = min(sampling.logprobs or 0, tokenizer.size)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.reason: Literal["stop", "length"] | None = None

    def token(self, choice: Any) -> Token:
        """From window.h's Choice."""
        data = self._tokenizer.token_bytes
        top = [(choice.top_token[i], choice.top_logprob[i]) for i in range(self._alternatives)]
        return Token(
            choice.token, data(choice.token), choice.logprob, tuple(Token(id, data(id), logprob) for id, logprob in top)
        )

    def add(self, token: Token) -> Text | None:
        """Sets `reason` if this token ends the reply. None if there was no room for it."""
        self._left -= 1
        ends = token.id in self._tokenizer.end_tokens
        if ends or self._left <= 0:
            self.reason = "stop" if ends and self._left >= 0 else "length"
        if self._left < 0:
            return None
        data = b"" if ends or self._tokenizer.is_silent(token.id) else token.data
        text = self._held + self._decoder.decode(data, final=self.reason is not None)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reason, text = "stop", text[: min(found)]
        safe = len(text) if self.reason else self._safe_length(text)
        self._held = text[safe:]
        return Text(text[:safe], token)

    def _safe_length(self, text: str) -> int:
        """Where the earliest tail starts that could still grow into a stop."""
        return next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
