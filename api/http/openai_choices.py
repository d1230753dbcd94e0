"""Writes one choice of a reply of OpenAI's Chat Completions or Completions API. openai_format.py wraps the choices."""

import abc
import json
from collections.abc import Sequence

import attrs

from strata.api.http.request_fields import custom_tool_input
from strata.events import Event, Finish, Reasoning, Scored, Text, Token, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import Json

_UTF8_CONTINUATION_BYTES = range(0x80, 0xC0)


@attrs.frozen(kw_only=True)
class ChoiceStyle:
    """What a request says about the form of all its choices."""

    is_streamed: bool
    wants_logprobs: bool
    names_tokens_by_id: bool

    def token_name(self, token_id: int, data: bytes) -> str:
        """Returns what a token is called in log-probabilities."""
        if self.names_tokens_by_id:
            return f"token_id:{token_id}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Choice(abc.ABC):
    """What has been written of one choice so far. Its exchange owns it."""

    @abc.abstractmethod
    def fields(self, events: Sequence[Event]) -> Json:
        """Returns the choice's fields for its next events, or no fields if they are not worth a chunk."""


class ChatChoice(Choice):
    """A choice that is a message of the assistant."""

    def __init__(self, style: ChoiceStyle, custom_tools: frozenset[str]) -> None:
        self._style = style
        self._custom_tools = custom_tools
        self._is_in_custom_call = False
        self._call_count = 0
        self._has_sent_role = False

    def opening(self) -> Json:
        """Returns the fields of a chunk that only opens the message."""
        self._has_sent_role = True
        return {"delta": {"role": "assistant"}, "logprobs": None}

    def fields(self, events: Sequence[Event]) -> Json:
        texts = [event for event in events if isinstance(event, Text)]
        parts = {
            "content": "".join(event.text for event in texts),
            "reasoning_content": "".join(event.text for event in events if isinstance(event, Reasoning)),
            "tool_calls": self._tool_calls(events),
        }
        said = {name: value for name, value in parts.items() if value}
        logprobs = None
        if self._style.wants_logprobs and texts:
            logprobs = {"content": [self._logprob_with_alternatives(event.token) for event in texts]}

        if not self._style.is_streamed:
            empty_content = None if self._call_count else ""
            return {"message": {"role": "assistant", "content": empty_content, **said}, "logprobs": logprobs}
        if not (said or logprobs or isinstance(events[-1], Finish)):
            return {}
        delta = said if self._has_sent_role else {"role": "assistant", **said}
        self._has_sent_role = True
        return {"delta": delta, "logprobs": logprobs}

    def _tool_calls(self, events: Sequence[Event]) -> list[Json]:
        """Returns the calls in these events, or in a stream the piece of one.

        A custom tool's call is told only once it is complete, because its input is one value within the arguments.
        """
        calls: list[Json] = []
        for event in events:
            match event:
                case ToolCallStart(call_id, name):
                    self._is_in_custom_call = name in self._custom_tools
                    if not self._is_in_custom_call:
                        calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}})
                        self._call_count += 1
                case ToolCallArguments(text) if not self._is_in_custom_call:
                    if not calls:  # the call began in an earlier chunk
                        calls.append({"function": {"arguments": ""}})
                    calls[-1]["function"]["arguments"] += text
                case ToolCall(call_id, name, arguments) if self._is_in_custom_call:
                    custom = {"name": name, "input": custom_tool_input(json.loads(arguments))}
                    calls.append({"id": call_id, "type": "custom", "custom": custom})
                    self._call_count += 1
        if self._style.is_streamed:
            return [{"index": self._call_count - 1, **call} for call in calls]
        return calls

    def _logprob(self, token: Token) -> Json:
        return {
            "token": self._style.token_name(token.id, token.data),
            "logprob": token.logprob,
            "bytes": list(token.data),
        }

    def _logprob_with_alternatives(self, token: Token) -> Json:
        return self._logprob(token) | {"top_logprobs": [self._logprob(other) for other in token.alternatives]}


@attrs.frozen
class _LogprobRow:
    """What a completion's log-probabilities say of one token. The prompt's first token has only a name and a place."""

    name: str
    text_offset: int
    logprob: float | None = None
    top_logprobs: dict[str, float] | None = None


@attrs.frozen
class Echo:
    """A prompt that its choices begin with. No event tells of its first token, as nothing predicts that."""

    text: str
    first_token: int
    first_token_bytes: bytes


class CompletionChoice(Choice):
    """A choice that continues a raw prompt."""

    def __init__(self, style: ChoiceStyle, echo: Echo | None) -> None:
        self._style = style
        self._text_offset = 0
        self._unsent_text = echo.text if echo else ""
        self._unsent_rows = [self._next_row(echo.first_token, echo.first_token_bytes)] if echo else []

    def fields(self, events: Sequence[Event]) -> Json:
        text = self._unsent_text + "".join(event.text for event in events if isinstance(event, Text))
        self._unsent_text = ""
        if not self._style.wants_logprobs:
            return {"text": text, "logprobs": None}
        scored_rows = [self._next_scored_row(event.token) for event in events if isinstance(event, Scored | Text)]
        rows = [*self._unsent_rows, *scored_rows]
        self._unsent_rows = []
        logprobs = {
            "tokens": [row.name for row in rows],
            "token_logprobs": [row.logprob for row in rows],
            "top_logprobs": [row.top_logprobs for row in rows],
            "text_offset": [row.text_offset for row in rows],
        }
        return {"text": text, "logprobs": logprobs}

    def _next_row(self, token_id: int, data: bytes) -> _LogprobRow:
        """Returns the row of the text's next token, and moves the offset past the characters that begin in it."""
        row = _LogprobRow(name=self._style.token_name(token_id, data), text_offset=self._text_offset)
        self._text_offset += len([byte for byte in data if byte not in _UTF8_CONTINUATION_BYTES])
        return row

    def _next_scored_row(self, token: Token) -> _LogprobRow:
        top = {self._style.token_name(one.id, one.data): one.logprob for one in (*token.alternatives, token)}
        return attrs.evolve(self._next_row(token.id, token.data), logprob=token.logprob, top_logprobs=top)
