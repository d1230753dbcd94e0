"""OpenAI's chat and completion APIs, and llama-server's tokenizer routes."""

import abc
import json
from collections.abc import Sequence
from typing import Any

from strata.api.http.exchange import Exchange, new_id, openai_error, status_of, timings
from strata.api.http.openai_request import read_chat_completions
from strata.api.http.request_fields import custom_tool_input, refuse_unsupported, sampling_options
from strata.errors import RequestError, StrataError
from strata.events import Event, Finish, Reasoning, Scored, Text, Token, ToolCall, ToolCallArguments, ToolCallStart
from strata.text.messages import Json, field
from strata.text.preparer import Preparer


def _token_ids(values: list[Any], name: str) -> list[int]:
    if not all(type(value) is int for value in values):
        raise RequestError(f"{name} must be a list of token ids.")
    return values


def tokenize(preparer: Preparer, body: Json) -> str:
    def piece(token: int) -> Json:
        data = preparer.tokenizer.token_bytes(token)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}

    flags = field(body, "add_special", bool, False), field(body, "parse_special", bool, True)
    tokens = preparer.tokenize(field(body, "content", str, ""), *flags)
    return json.dumps({"tokens": list(map(piece, tokens) if field(body, "with_pieces", bool, False) else tokens)})


def detokenize(preparer: Preparer, body: Json) -> str:
    tokens = preparer.tokenizer.checked(_token_ids(field(body, "tokens", list, []), "tokens"))
    return json.dumps({"content": preparer.tokenizer.decode(tokens)})


def _usage(finish: Finish) -> Json:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.reply_tokens,
        "total_tokens": finish.prompt_tokens + finish.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": finish.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": finish.reasoning_tokens},
    }


class _Choices(Exchange):
    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        self._with_usage = field(field(body, "stream_options", dict, {}), "include_usage", bool, False)
        self._name_by_id = field(body, "return_tokens_as_token_ids", bool, False)
        self._head = {"id": new_id(self.id_prefix), "created": self._created, "model": self._model}

    @abc.abstractmethod
    def _choice(self, events: Sequence[Event]) -> Json:
        """What these events say, which follow those of the last call. Empty if that is not worth a chunk."""

    def _name(self, id: int, data: bytes) -> str:
        if self._name_by_id:
            return f"token_id:{id}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _body(self, kind: str, choice: Json, last: Event) -> Json:
        choice = {"index": 0, **choice, "finish_reason": last.reason if isinstance(last, Finish) else None}
        body = {**self._head, "object": kind, "choices": [choice]}
        return body | {"timings": timings(last)} if isinstance(last, Finish) else body

    def response(self, events: Sequence[Event]) -> Json:
        assert isinstance(events[-1], Finish)
        return self._body(self.response_object, self._choice(events), events[-1]) | {"usage": _usage(events[-1])}

    def chunks(self, event: Event) -> list[Json]:
        if not (choice := self._choice([event])):
            return []
        chunk = self._body(self.chunk_object, choice, event)
        if isinstance(event, Finish) and self._with_usage:
            return [chunk, chunk | {"choices": [], "usage": _usage(event)}]
        return [chunk]

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def failure(self, error: StrataError) -> Json:
        return openai_error(status_of(error), error)

    def closing(self) -> str:
        return "data: [DONE]\n\n"

    def frame(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"


class Chat(_Choices):
    id_prefix, response_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        read = read_chat_completions(body)
        self._custom_tools, self._is_in_custom_call = read.custom_tools, False
        self.prepared, self._role, self._calls = preparer.chat(read.request), {"role": "assistant"}, 0

    def _entry(self, token: Token) -> Json:
        return {"token": self._name(token.id, token.data), "logprob": token.logprob, "bytes": list(token.data)}

    def _tool_calls(self, events: Sequence[Event]) -> list[Json]:
        calls: list[Json] = []
        for event in events:
            if isinstance(event, ToolCallStart):
                self._is_in_custom_call = event.name in self._custom_tools
            if self._is_in_custom_call:
                if isinstance(event, ToolCall):
                    custom = {"name": event.name, "input": custom_tool_input(json.loads(event.arguments))}
                    calls.append({"id": event.id, "type": "custom", "custom": custom})
                    self._calls += 1
            elif isinstance(event, ToolCallStart):
                calls.append({"id": event.id, "type": "function", "function": {"name": event.name, "arguments": ""}})
                self._calls += 1
            elif isinstance(event, ToolCallArguments):
                calls = calls or [{"function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += event.text
        return [{"index": self._calls - 1} | call for call in calls] if self.is_streamed else calls

    def _choice(self, events: Sequence[Event]) -> Json:
        texts = [event for event in events if isinstance(event, Text)]
        said = {
            "content": "".join(event.text for event in texts),
            "reasoning_content": "".join(event.text for event in events if isinstance(event, Reasoning)),
            "tool_calls": self._tool_calls(events),
        }
        message, logprobs = {name: value for name, value in said.items() if value}, None
        if self.prepared.sampling.logprobs is not None and texts:
            tops = (list(map(self._entry, event.token.alternatives)) for event in texts)
            logprobs = {"content": [self._entry(event.token) | {"top_logprobs": next(tops)} for event in texts]}
        if not self.is_streamed:
            return {"message": self._role | {"content": None if self._calls else ""} | message, "logprobs": logprobs}
        if not (message or logprobs or isinstance(events[-1], Finish)):
            return {}
        delta, self._role = self._role | message, {}
        return {"delta": delta, "logprobs": logprobs}


class Completion(_Choices):
    id_prefix, response_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, preparer: Preparer, body: Json) -> None:
        super().__init__(preparer, body)
        refuse_unsupported(body, best_of=[1], suffix=[""], json_schema=[], response_format=[{"type": "text"}])
        prompt, logprobs, echo = body.get("prompt"), body.get("logprobs"), field(body, "echo", bool, False)
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not isinstance(prompt, str | list):
            raise RequestError("prompt must be a text or a list of token ids.")
        if isinstance(logprobs, bool):
            logprobs = 0 if logprobs else None
        self.prepared = preparer.completion(
            prompt if isinstance(prompt, str) else _token_ids(prompt, "A prompt that is no single text"),
            sampling_options(body, logprobs=logprobs),
            score_prompt=echo and logprobs is not None,
        )
        echoed = self.prepared.tokens[: None if echo else 0]
        self._echo, self._offset = preparer.tokenizer.decode(echoed), 0
        self._unscored = [(token, preparer.tokenizer.token_bytes(token)) for token in echoed[:1]]

    def _choice(self, events: Sequence[Event]) -> Json:
        text, self._echo = self._echo + "".join(event.text for event in events if isinstance(event, Text)), ""
        if self.prepared.sampling.logprobs is None:
            return {"text": text, "logprobs": None}
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        def add(id: int, data: bytes, logprob: float | None, top: Json | None) -> None:
            for values, value in zip(
                logprobs.values(), (self._name(id, data), logprob, top, self._offset), strict=True
            ):
                values.append(value)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the characters that start in this token

        if self._unscored:
            add(*self._unscored.pop(), None, None)
        for token in (event.token for event in events if isinstance(event, Scored | Text)):
            add(
                token.id,
                token.data,
                token.logprob,
                {self._name(t.id, t.data): t.logprob for t in (*token.alternatives, token)},
            )
        return {"text": text, "logprobs": logprobs}
