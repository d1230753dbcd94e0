"""OpenAI's chat and completion formats, translated to the embedded API and back."""

import abc
import secrets
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

import attrs

from strata.api.engine import Engine
from strata.errors import ContextOverflowError, RequestError, StrataError
from strata.events import Event, Finish, Scored, Text, Token
from strata.sampling import Sampling

T = TypeVar("T")
Json = dict[str, Any]

_ALIASES = {"max_completion_tokens": "max_tokens", "n_predict": "max_tokens", "repetition_penalty": "repeat_penalty"}
# Fields that would change the answer, with the values that ask for nothing.
_UNSUPPORTED = {
    "n": (1,),
    "best_of": (1,),
    "suffix": ("",),
    "grammar": ("",),
    "json_schema": (),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
}
_KINDS = {bool: "true or false", int: "a whole number", str: "a text", list: "a list", dict: "an object"}


def field(body: Mapping[str, Any], name: str, kind: type[T], default: T | None = None) -> T:
    """Required unless there is a default, which null selects too."""
    value = default if body.get(name) is None else body[name]
    if type(value) is not kind:
        raise RequestError(f"{name} must be {_KINDS[kind]}.")
    return value


def token_ids(values: list[Any], name: str) -> list[int]:
    if not all(type(value) is int for value in values):
        raise RequestError(f"{name} must be a list of token ids.")
    return values


def error_body(error: StrataError) -> Json:
    kind = "invalid_request_error" if isinstance(error, RequestError) else "server_error"
    code = "context_length_exceeded" if isinstance(error, ContextOverflowError) else None
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def _options(body: Json) -> Json:
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) not in (None, *harmless):
            raise RequestError(f"Strata cannot honour this value of {name}. Leave the field out.")
    options = {name: body.get(name) for name in attrs.fields_dict(Sampling)}
    options |= {name: body[alias] for alias, name in _ALIASES.items() if body.get(alias) is not None}
    if options["max_tokens"] == -1:
        options["max_tokens"] = None
    try:
        options["logit_bias"] = {int(token): bias for token, bias in field(body, "logit_bias", dict, {}).items()}
    except ValueError:
        raise RequestError("The keys of logit_bias must be token ids.") from None
    return options


def _timings(finish: Finish) -> Json:
    """llama-server's fields, and one more."""
    timings: Json = {"cache_n": 0}
    for name, n, ms in (
        ("prompt", finish.prompt_tokens, finish.prompt_ms),
        ("predicted", finish.reply_tokens, finish.reply_ms),
    ):
        timings |= {
            f"{name}_n": n,
            f"{name}_ms": ms,
            f"{name}_per_token_ms": ms / n if n else None,
            f"{name}_per_second": 1000 * n / ms if ms else None,
        }
    return timings | {
        "draft_n": finish.drafts,
        "draft_n_accepted": finish.drafts_accepted,
        "prompt_passes": finish.prompt_passes,
    }


def _usage(finish: Finish) -> Json:
    return {
        "prompt_tokens": finish.prompt_tokens,
        "completion_tokens": finish.reply_tokens,
        "total_tokens": finish.prompt_tokens + finish.reply_tokens,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


class Exchange(abc.ABC):
    """One request. `open` starts it; its events then go one by one to `chunks`, or all together to `response`."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(self, engine: Engine, body: Json) -> None:
        self._engine, self._options = engine, _options(body)
        self.streamed = field(body, "stream", bool, False)
        self._with_usage = field(field(body, "stream_options", dict, {}), "include_usage", bool, False)
        self._name_by_id = field(body, "return_tokens_as_token_ids", bool, False)
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": engine.name}

    @abc.abstractmethod
    async def open(self) -> AbstractAsyncContextManager[AsyncIterator[Event]]: ...

    @abc.abstractmethod
    def _choice(self, events: Sequence[Event]) -> Json:
        """The text and log-probabilities of these events, which follow those of the last call."""

    def _name(self, id: int, data: bytes) -> str:
        if self._name_by_id:
            return f"token_id:{id}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _body(self, kind: str, events: Sequence[Event]) -> Json:
        last = events[-1]
        choice = {
            "index": 0,
            **self._choice(events),
            "finish_reason": last.reason if isinstance(last, Finish) else None,
        }
        return {**self._head, "object": kind, "choices": [choice]} | (
            {"timings": _timings(last)} if isinstance(last, Finish) else {}
        )

    def response(self, events: Sequence[Event]) -> Json:
        assert isinstance(events[-1], Finish)
        return self._body(self.response_object, events) | {"usage": _usage(events[-1])}

    def chunks(self, event: Event) -> list[Json]:
        chunk = self._body(self.chunk_object, [event])
        if isinstance(event, Finish) and self._with_usage:
            return [chunk, chunk | {"choices": [], "usage": _usage(event)}]
        return [chunk]


class Chat(Exchange):
    id_prefix, response_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, engine: Engine, body: Json) -> None:
        super().__init__(engine, body)
        self._messages, self._role = field(body, "messages", list), {"role": "assistant"}
        self._options |= {
            "logprobs": field(body, "top_logprobs", int, 0) if field(body, "logprobs", bool, False) else None,
            "tools": None if body.get("tool_choice") == "none" else field(body, "tools", list, []) or None,
            "chat_template_kwargs": field(body, "chat_template_kwargs", dict, {}),
        }

    async def open(self) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        return self._engine.stream(self._messages, **self._options)

    def _entry(self, token: Token) -> Json:
        return {"token": self._name(token.id, token.data), "logprob": token.logprob, "bytes": list(token.data)}

    def _choice(self, events: Sequence[Event]) -> Json:
        texts = [event for event in events if isinstance(event, Text)]
        message, self._role = self._role | {"content": "".join(event.text for event in texts)}, {}
        logprobs = None
        if self._options["logprobs"] is not None and texts:
            logprobs = {
                "content": [
                    self._entry(e.token) | {"top_logprobs": list(map(self._entry, e.token.alternatives))} for e in texts
                ]
            }
        return {"delta" if self.streamed else "message": message, "logprobs": logprobs}


class Completion(Exchange):
    id_prefix, response_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, engine: Engine, body: Json) -> None:
        super().__init__(engine, body)
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if not isinstance(prompt, str | list):
            raise RequestError("prompt must be a text or a list of token ids.")
        self._prompt = prompt if isinstance(prompt, str) else token_ids(prompt, "A prompt that is no single text")
        self._echo, self._offset = field(body, "echo", bool, False), 0
        self._echoed: list[int] = []
        if isinstance(self._options["logprobs"], bool):
            self._options["logprobs"] = 0 if self._options["logprobs"] else None

    async def open(self) -> AbstractAsyncContextManager[AsyncIterator[Event]]:
        engine, prompt = self._engine, self._prompt
        if self._echo:
            prompt = self._echoed = (
                await engine.tokenize(prompt, add_special=True) if isinstance(prompt, str) else prompt
            )
        return engine.stream_completion(
            prompt, score_prompt=self._echo and self._options["logprobs"] is not None, **self._options
        )

    def _choice(self, events: Sequence[Event]) -> Json:
        echoed, self._echoed = self._echoed, []
        text = self._engine.detokenize(echoed) + "".join(event.text for event in events if isinstance(event, Text))
        if self._options["logprobs"] is None:
            return {"text": text, "logprobs": None}
        logprobs: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        def add(id: int, data: bytes, logprob: float | None, top: Json | None) -> None:
            for values, value in zip(
                logprobs.values(), (self._name(id, data), logprob, top, self._offset), strict=True
            ):
                values.append(value)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the characters that start in this token

        if echoed:
            add(echoed[0], self._engine.token_bytes(echoed[0]), None, None)
        for token in (event.token for event in events if isinstance(event, Scored | Text)):
            add(
                token.id,
                token.data,
                token.logprob,
                {self._name(t.id, t.data): t.logprob for t in (*token.alternatives, token)},
            )
        return {"text": text, "logprobs": logprobs}
