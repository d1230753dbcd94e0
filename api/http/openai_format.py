"""Writes the replies of OpenAI's Chat Completions and Completions APIs, whole or as chunks."""

import abc
import json
from collections.abc import Sequence

import attrs

from strata.api.http.exchange import Exchange, new_id, openai_error, status_of, timings
from strata.api.http.openai_request import read_chat_completions
from strata.api.http.request_fields import custom_tool_input, refuse_unsupported, sampling_options
from strata.api.http.tokenizer_format import token_ids
from strata.errors import RequestError, StrataError
from strata.events import Event, Finish, Reasoning, Scored, Text, Token, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import Json, field
from strata.text.preparer import Preparer

_UTF8_CONTINUATION_BYTES = range(0x80, 0xC0)


def _usage(finish: Finish) -> Json:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.reply_tokens,
        "total_tokens": finish.prompt_tokens + finish.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
    }


class _ChoiceExchange(Exchange):
    """What the two APIs share: a reply, and each of its chunks, is an envelope around one choice."""

    id_prefix: str
    response_object: str  # the field `object` of a whole reply
    chunk_object: str  # the field `object` of a chunk

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        stream_options = field(body, "stream_options", dict, {})
        self._streams_usage = field(stream_options, "include_usage", bool, False)
        self._names_tokens_by_id = field(body, "return_tokens_as_token_ids", bool, False)
        self._head = {"id": new_id(self.id_prefix), "created": self._created_at, "model": self._model_name}

    @abc.abstractmethod
    def _choice(self, events: Sequence[Event]) -> Json:
        """Returns the choice's fields for the reply's next events, or no fields if they are not worth a chunk."""

    @property
    def _wants_logprobs(self) -> bool:
        return self.prepared.sampling.logprobs is not None

    def _token_name(self, token_id: int, data: bytes) -> str:
        """Returns what a token is called in log-probabilities."""
        if self._names_tokens_by_id:
            return f"token_id:{token_id}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _envelope(self, object_name: str, choice: Json, finish: Finish | None) -> Json:
        choices = [{"index": 0, **choice, "finish_reason": finish.reason if finish else None}]
        envelope = {**self._head, "object": object_name, "choices": choices}
        if finish:
            envelope["timings"] = timings(finish)
        return envelope

    def response(self, events: Sequence[Event]) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        return self._envelope(self.response_object, self._choice(events), finish) | {"usage": _usage(finish)}

    def chunks(self, event: Event) -> list[Json]:
        choice = self._choice([event])
        if not choice:
            return []
        finish = event if isinstance(event, Finish) else None
        chunk = self._envelope(self.chunk_object, choice, finish)
        if finish and self._streams_usage:
            return [chunk, chunk | {"choices": [], "usage": _usage(finish)}]
        return [chunk]

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, error: StrataError) -> Json:
        return openai_error(status_of(error), error)

    def closing(self) -> str:
        return "data: [DONE]\n\n"

    def frame(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"


class Chat(_ChoiceExchange):
    """An exchange on /v1/chat/completions."""

    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        read = read_chat_completions(body)
        self.prepared = preparer.chat(read.request)
        self._custom_tools = read.custom_tools
        self._is_in_custom_call = False
        self._call_count = 0
        self._has_sent_role = False

    def _choice(self, events: Sequence[Event]) -> Json:
        texts = [event for event in events if isinstance(event, Text)]
        fields = {
            "content": "".join(event.text for event in texts),
            "reasoning_content": "".join(event.text for event in events if isinstance(event, Reasoning)),
            "tool_calls": self._tool_calls(events),
        }
        said = {name: value for name, value in fields.items() if value}
        logprobs = None
        if self._wants_logprobs and texts:
            logprobs = {"content": [self._logprob_with_alternatives(event.token) for event in texts]}

        if not self.is_streamed:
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
        if self.is_streamed:
            return [{"index": self._call_count - 1, **call} for call in calls]
        return calls

    def _logprob(self, token: Token) -> Json:
        return {"token": self._token_name(token.id, token.data), "logprob": token.logprob, "bytes": list(token.data)}

    def _logprob_with_alternatives(self, token: Token) -> Json:
        return self._logprob(token) | {"top_logprobs": [self._logprob(other) for other in token.alternatives]}


@attrs.frozen
class _LogprobRow:
    """What a completion's log-probabilities say of one token. The prompt's first token has only a name and a place."""

    name: str
    text_offset: int
    logprob: float | None = None
    top_logprobs: dict[str, float] | None = None


def _completion_prompt(body: Json) -> str | list[int]:
    """Returns a completion's prompt. Clients that can send a batch of prompts send a single one as a batch too."""
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        (prompt,) = prompt
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list):
        return token_ids(prompt, "A prompt that is no single text")
    raise RequestError("prompt must be a text or a list of token ids.")


class Completion(_ChoiceExchange):
    """An exchange on /v1/completions."""

    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        refuse_unsupported(body, best_of=[1], suffix=[""], json_schema=[], response_format=[{"type": "text"}])
        echoes = field(body, "echo", bool, False)
        logprobs = body.get("logprobs")
        if isinstance(logprobs, bool):  # as in a chat, where it is no number of alternatives
            logprobs = 0 if logprobs else None
        self.prepared = preparer.completion(
            _completion_prompt(body),
            sampling_options(body, logprobs=logprobs),
            score_prompt=echoes and logprobs is not None,
        )

        # The first choice begins with the echo. No event tells of the prompt's first token, as nothing predicts it.
        self._text_offset = 0
        self._unsent_text = ""
        self._unsent_rows: list[_LogprobRow] = []
        if echoes and self.prepared.tokens:
            self._unsent_text = preparer.tokenizer.decode(self.prepared.tokens)
            first_token = self.prepared.tokens[0]
            self._unsent_rows.append(self._next_row(first_token, preparer.tokenizer.token_bytes(first_token)))

    def _choice(self, events: Sequence[Event]) -> Json:
        text = self._unsent_text + "".join(event.text for event in events if isinstance(event, Text))
        self._unsent_text = ""
        if not self._wants_logprobs:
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
        row = _LogprobRow(name=self._token_name(token_id, data), text_offset=self._text_offset)
        self._text_offset += len([byte for byte in data if byte not in _UTF8_CONTINUATION_BYTES])
        return row

    def _next_scored_row(self, token: Token) -> _LogprobRow:
        top = {self._token_name(one.id, one.data): one.logprob for one in (*token.alternatives, token)}
        return attrs.evolve(self._next_row(token.id, token.data), logprob=token.logprob, top_logprobs=top)
