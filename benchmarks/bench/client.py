"""Sends timed requests to an OpenAI-compatible server, and finds out what that server takes."""

import contextlib
import enum
import functools
import json
import random
import re
import secrets
import time
from collections.abc import Iterator
from http import HTTPStatus
from pydoc_data.topics import topics
from typing import Any

import attrs
import httpx

from strata.benchmarks.bench.method import SAMPLING, SHORT_PROMPT, WARM_UP_TOKENS
from strata.errors import StrataError

Json = dict[str, Any]

# What talking to a server raises when it is absent, or when its answers lack the shape of OpenAI's.
PROTOCOL_ERRORS = (httpx.HTTPError, httpx.InvalidURL, AttributeError, LookupError, TypeError, ValueError)

_COMPLETIONS = "/v1/completions"
_CHAT_COMPLETIONS = "/v1/chat/completions"
_FIELDS_BEYOND_OPENAI = ("ignore_eos", "top_k", "min_p", "chat_template_kwargs")
_TIMEOUT = httpx.Timeout(3600, connect=5)  # A long prompt on a CPU may take most of an hour.
_QUOTED_CHARACTERS = 300  # An error message quotes no more than this of what the server said.

# Prompts are made of Python's help texts, which are English prose that every installation has.
_WORDS = re.findall(r"[A-Za-z]+[.,]?", " ".join(topics.values()))
_PROBE_WORDS = 300  # This many words are sent to find out how many tokens a word has.
_MOST_TOKENS_PER_WORD = 8  # The probe has to fit in the context even with a tokenizer that spells words out.


class PromptStyle(enum.Enum):
    """The ways to send a random prompt, best first. The values are shown in the report."""

    TOKEN_IDS = "token ids"
    TEXT = "text"
    CHAT = "chat messages"
    PLAIN_CHAT = "chat messages, with OpenAI's fields only"


class ServerError(StrataError):
    """The server refused a request, or its reply cannot be measured."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@attrs.frozen(kw_only=True)
class TimedReply:
    """The counts and times of one request. A field is None if the server does not report it."""

    text: str
    fresh_tokens: int  # the part of the prompt that the server had to read
    cached_tokens: int | None  # the part of the prompt that came from its prefix cache
    decoded_tokens: int  # the reply without its first token, which prefill produces
    server_prompt_s: float | None
    server_decode_s: float | None
    # These three are readings of the client's `time.perf_counter`.
    sent_at: float
    first_token_at: float
    last_token_at: float

    @property
    def prompt_tokens(self) -> int:
        return self.fresh_tokens + (self.cached_tokens or 0)

    @property
    def first_token_ms(self) -> float:
        return 1000 * (self.first_token_at - self.sent_at)


@attrs.frozen
class _Chunk:
    """One event of a streamed reply, and when it arrived."""

    arrived_at: float
    data: Json

    @property
    def has_token(self) -> bool:
        """A chat may open with a chunk that holds only the role, before its prompt is read. That is no token."""
        return any(
            "delta" not in choice
            or choice.get("finish_reason")
            or any(value for name, value in choice["delta"].items() if name != "role")
            for choice in self.data.get("choices") or ()
        )


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def with_unique_start(text: str) -> str:
    """Puts a random tag before the text, so that the server's prefix cache cannot help with it."""
    return f"{secrets.token_hex(4)} {text}"


def _raise_if_refused(response: httpx.Response) -> None:
    if response.is_success:
        return
    said = " ".join(response.read().decode(errors="replace").split())[:_QUOTED_CHARACTERS]
    message = f"{response.url.path} answered {response.status_code}: {said}"
    if response.status_code == HTTPStatus.UNAUTHORIZED:
        message += " Check --api-key."
    raise ServerError(message, response.status_code)


def _read_chunks(response: httpx.Response) -> Iterator[_Chunk]:
    """Yields the JSON events of a stream. Lines are split here, since `iter_lines` also splits at a reply's U+2028."""
    unfinished_line = b""
    for received in response.iter_bytes():
        arrived_at = time.perf_counter()
        *lines, unfinished_line = (unfinished_line + received).split(b"\n")
        for line in lines:
            if re.match(rb"data: ?\{", line):
                yield _Chunk(arrived_at, json.loads(line.removeprefix(b"data:").decode(errors="replace")))


def _counts_from_timings(timings: Json) -> dict[str, Any]:
    """Returns the fields of a TimedReply that llama.cpp's `timings` give."""
    return {
        "fresh_tokens": timings["prompt_n"],
        "cached_tokens": timings.get("cache_n"),
        "decoded_tokens": timings["predicted_n"] - 1,
        "server_prompt_s": timings["prompt_ms"] / 1000,
        "server_decode_s": timings["predicted_ms"] / 1000,
    }


def _counts_from_usage(usage: Json) -> dict[str, Any]:
    """Returns the fields of a TimedReply that OpenAI's `usage` gives."""
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return {
        "fresh_tokens": usage["prompt_tokens"] - (cached_tokens or 0),
        "cached_tokens": cached_tokens,
        "decoded_tokens": usage["completion_tokens"] - 1,
        "server_prompt_s": None,
        "server_decode_s": None,
    }


class Client:
    """A connection to one model of a server. `connect` makes and owns it, and several threads may use it at once.

    Making it warms the server up, with the first style of prompt that the server accepts.
    """

    def __init__(self, http: httpx.Client, model: str | None, context: int | None) -> None:
        self._http = http
        response = http.get("/v1/models")
        _raise_if_refused(response)
        served = response.json()["data"]
        self.model: str = model or served[0]["id"]
        entry: Json = next((entry for entry in served if entry["id"] == self.model), {})
        meta = entry.get("meta") or {}
        self.context: int | None = context or meta.get("n_ctx") or entry.get("max_model_len") or meta.get("n_ctx_train")
        # Special tokens are at the end of a vocabulary, so random prompts leave its last tenth out.
        self._ordinary_tokens = meta.get("n_vocab", 0) * 9 // 10
        self.style = PromptStyle.TOKEN_IDS if self._ordinary_tokens else PromptStyle.TEXT
        self.has_timings = self._warm_up().server_prompt_s is not None

    def _warm_up(self) -> TimedReply:
        """Asks for the first reply, and falls back to the next style for as long as the server refuses."""
        styles = list(PromptStyle)
        while True:
            try:
                return self.complete(SHORT_PROMPT, self.tokens_that_fit(WARM_UP_TOKENS))
            except ServerError as error:
                if self.style is styles[-1] or error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    raise
            self.style = styles[styles.index(self.style) + 1]

    def properties(self) -> Json:
        """Returns the server's /props, or nothing if it has none. A proxy finds the server by the model's name."""
        try:
            properties = self._http.get("/props", params={"model": self.model}).raise_for_status().json()
        except PROTOCOL_ERRORS:
            return {}
        return properties if isinstance(properties, dict) else {}

    def tokens_that_fit(self, wanted: int, in_other_use: int = 0) -> int:
        """Returns how many of the wanted tokens fit after a short prompt, while some of the context is in other use."""
        if not self.context:
            return wanted
        prompt_tokens = 2 * SHORT_PROMPT  # A prompt of words, or a chat template, may come out longer than planned.
        return min(wanted, self.context - in_other_use - prompt_tokens)

    def _count_prompt_tokens(self, text: str) -> int:
        if self.style is PromptStyle.TEXT:
            return self._timed_request(_COMPLETIONS, {"prompt": text, "max_tokens": 1}).prompt_tokens
        return self.chat([user_message(text)], reply_tokens=1).prompt_tokens

    @functools.cached_property
    def _tokens_per_word(self) -> float:
        """Asks the server to count a sample that has short and long words in their true shares."""
        sample_size = self.tokens_that_fit(_MOST_TOKENS_PER_WORD * _PROBE_WORDS) // _MOST_TOKENS_PER_WORD
        step = len(_WORDS) // max(1, sample_size)
        by_length = sorted(_WORDS, key=lambda word: (len(word), word))
        sample = by_length[step // 2 :: step]
        without_sample = self._count_prompt_tokens(with_unique_start(""))
        with_sample = self._count_prompt_tokens(with_unique_start(" ".join(sample)))
        return max(1, (with_sample - without_sample) / len(sample))

    def words(self, tokens: int) -> str:
        """Returns random words, of about that many tokens."""
        count = max(1, round(tokens / self._tokens_per_word))
        return " ".join(random.choices(_WORDS, k=count))

    def passage(self, tokens: int, index: int) -> str:
        """Returns running text of about that many tokens. Each index continues the one before."""
        count = round(tokens / self._tokens_per_word)
        return " ".join(_WORDS[index * count : (index + 1) * count])

    def chat(self, messages: list[Json], reply_tokens: int, **fields: Any) -> TimedReply:
        """Times a chat. It is greedy and without reasoning, unless `fields` say otherwise."""
        body = {
            "messages": messages,
            "max_tokens": reply_tokens,
            "temperature": 0,
            "presence_penalty": 0,
            "chat_template_kwargs": {"enable_thinking": False},
        }
        return self._timed_request(_CHAT_COMPLETIONS, body | fields)

    def complete(self, prompt_tokens: int, reply_tokens: int) -> TimedReply:
        """Times a sampled reply to a random prompt, which is never used again."""
        route, body = self._random_request(prompt_tokens, reply_tokens)
        return self._timed_request(route, body)

    def token_arrivals(self, reply_tokens: int) -> Iterator[float]:
        """Yields the time at which each token of a reply arrives. Closing the iterator cancels the request."""
        route, body = self._random_request(SHORT_PROMPT, reply_tokens)
        return (chunk.arrived_at for chunk in self._stream(route, body) if chunk.has_token)

    def _random_request(self, prompt_tokens: int, reply_tokens: int) -> tuple[str, Json]:
        """Returns the route and the body of a request with a random prompt."""
        body = {"max_tokens": reply_tokens, **SAMPLING}
        if self.style is PromptStyle.TOKEN_IDS:
            return _COMPLETIONS, body | {"prompt": random.choices(range(self._ordinary_tokens), k=prompt_tokens)}
        if self.style is PromptStyle.TEXT:
            return _COMPLETIONS, body | {"prompt": self.words(prompt_tokens)}
        return _CHAT_COMPLETIONS, body | {"messages": [user_message(self.words(prompt_tokens))]}

    def _stream(self, route: str, body: Json) -> Iterator[_Chunk]:
        body = body | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        if self.style is PromptStyle.PLAIN_CHAT:
            body = {name: value for name, value in body.items() if name not in _FIELDS_BEYOND_OPENAI}
        with self._http.stream("POST", route, json=body) as response:
            _raise_if_refused(response)
            for chunk in _read_chunks(response):
                if error := chunk.data.get("error"):
                    raise ServerError(f"{route} failed in its reply: {str(error)[:_QUOTED_CHARACTERS]}")
                yield chunk

    def _timed_request(self, route: str, body: Json) -> TimedReply:
        arrivals = []
        text = ""
        timings: Json = {}
        usage: Json = {}
        sent_at = time.perf_counter()
        for chunk in self._stream(route, body):
            timings = chunk.data.get("timings") or timings
            usage = chunk.data.get("usage") or usage
            if chunk.has_token:
                arrivals.append(chunk.arrived_at)
                text += chunk.data["choices"][0].get("delta", {}).get("content") or ""
        if not arrivals or not (timings or usage):
            raise ServerError(f"{route} streamed no reply with `timings` or `usage`, so its tokens cannot be counted.")
        counts = _counts_from_timings(timings) if timings else _counts_from_usage(usage)
        return TimedReply(text=text, sent_at=sent_at, first_token_at=arrivals[0], last_token_at=arrivals[-1], **counts)


@contextlib.contextmanager
def connect(
    url: str, *, api_key: str | None = None, model: str | None = None, context: int | None = None
) -> Iterator[Client]:
    """Yields a client of the server at `url`, which has been warmed up."""
    with contextlib.ExitStack() as stack:
        try:
            http = httpx.Client(
                base_url=url.rstrip("/").removesuffix("/v1"),
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=_TIMEOUT,
                # llama-server closes a connection just after a stream, under the next request.
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                trust_env=False,
            )
            client = Client(stack.enter_context(http), model, context)
        except PROTOCOL_ERRORS as error:
            raise StrataError(f"{url} did not answer as an OpenAI server would ({error!r}). Check --url.") from None
        yield client
